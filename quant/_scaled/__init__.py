"""Integer ops that rescale an accumulator."""

__all__: list[str] = []
