"""Writing a `Model` to a file. Start at `save.py`."""
