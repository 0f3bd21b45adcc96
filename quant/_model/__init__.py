"""Whole models: one graph, which readers build and the executor and writers read."""

from quant._model.model import Model

__all__ = ["Model"]
