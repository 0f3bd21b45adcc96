"""xops side by side with stock JAX and other libraries. Run `python -m benchmarks --help`."""
