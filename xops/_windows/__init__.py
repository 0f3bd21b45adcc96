"""The windows ops."""

__all__: list[str] = []
