"""What LiteRT and TFLite Micro can run. `target.py` gathers it as the `Target` named `LITERT`."""
