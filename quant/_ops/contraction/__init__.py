"""Products of quantized and float arrays whose results are floats.

`subscripts` turns an `einsum` into a `dot_general`, which `primitive` binds. Its `lowering` has
`matrices` lay the operands out, and `integers` multiply two sets of codes. A CPU multiplies floats
by codes in `floats`, or for a row or two in `streaming`. A GPU and a TPU use `accelerators`.
"""

from quant._ops.contraction.lowering import FloatProduct
from quant._ops.contraction.primitive import dot_general, dot_in_place_of
from quant._ops.contraction.subscripts import einsum

__all__ = ["FloatProduct", "dot_general", "dot_in_place_of", "einsum"]
