"""The binning ops."""

__all__: list[str] = []
