"""Reading a file into a `Model`. Start at `load.py`.

Below `load`, a damaged file raises `ValueError`, and an unsupported one `NotImplementedError`.
"""
