"""From a calibrated float graph to a quantized one."""
