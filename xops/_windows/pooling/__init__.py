"""Pooling, and its reverse."""
