"""The ops that give a runtime's exact bits. Users reach some of them, and a model's layers all.

An op is in the file of its name, with its float twin and a `RuleTable` of each runtime's
arithmetic. What they share is in `core`.
"""

from quant._ops import operators  # noqa: F401  # Importing it installs them on `QArray`.
