"""Matrix products and convolutions of codes, with no runtime's rounding in them."""

from quant._products import cpu_conv, cpu_matmul, integer_accelerators  # noqa: F401  # They register lowerings.
