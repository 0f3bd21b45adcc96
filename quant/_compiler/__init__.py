"""What quant does because of how XLA compiles, gathered with the reason for each.

`python -m benchmarks compiler` tries each one's work without it,
to show whether it is still needed.
"""
