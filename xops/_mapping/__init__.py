"""Mapping functions over pytrees, and predicting what they return."""
