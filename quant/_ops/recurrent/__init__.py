"""The layers that have state."""
