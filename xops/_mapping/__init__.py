"""Mapping functions over pytrees, and predicting what they return."""

from xops._mapping.spec import Spec, output_spec

__all__ = ["Spec", "output_spec"]
