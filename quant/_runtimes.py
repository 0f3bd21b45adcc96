"""The runtimes whose arithmetic `quant` reproduces. A name's arithmetic never changes.

Each op holds its own rule for each of them, in a `quant._ops.rules.RuleTable`.
"""

RUNTIMES = ("litert_reference", "litert_xnnpack", "tflite_micro", "onnxruntime")
