"""Mapping functions over pytrees, and predicting what they return."""

from xops._mapping.maps import map, vectorized_map
from xops._mapping.spec import Spec, output_spec

__all__ = ["Spec", "map", "output_spec", "vectorized_map"]
