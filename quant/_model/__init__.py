"""`Model`, and what runs its graph on a batch."""

from quant._model.model import Model

__all__ = ["Model"]
