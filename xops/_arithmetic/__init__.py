"""Elementwise arithmetic that equals NumPy's bit for bit."""
