"""Integer ops with a kernel of their own."""

__all__: list[str] = []
