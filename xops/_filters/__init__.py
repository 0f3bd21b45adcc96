"""Filters over images and signals."""
