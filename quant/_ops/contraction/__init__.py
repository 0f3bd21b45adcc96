"""Products of quantized and float arrays whose results are floats.

`subscripts` turns an `einsum` into a `dot_general`, which `primitive` binds. Its `lowering` has
`matrices` lay the operands out, and `integers` or `floats` multiply them. `streaming` is a CPU's
way for a row or two.
"""

from quant._ops.contraction.primitive import dot_general, multiplies_as_integers
from quant._ops.contraction.subscripts import einsum

__all__ = ["dot_general", "einsum", "multiplies_as_integers"]
