"""Measuring what quantizing lost, and warning where it lost too much."""
