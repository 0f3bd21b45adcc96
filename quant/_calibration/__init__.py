"""Choosing parameters for an array, or for a stream of batches."""

from quant._calibration.arrays import calibrate
from quant._calibration.observer import Observer

__all__ = ["Observer", "calibrate"]
