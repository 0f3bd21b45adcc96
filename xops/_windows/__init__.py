"""Pooling, patches, resizing and depthwise convolution."""
