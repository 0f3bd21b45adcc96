"""From a float JAX function to a quantized `Model`. `convert.py` lists the stages in order."""
