"""The table of ops. Each module here lists `ENTRIES`; `tests/test_laws.py` takes them through
every law."""

import importlib
import pkgutil

ENTRIES = [
    entry
    for module in pkgutil.iter_modules(__path__)
    for entry in getattr(importlib.import_module(f"{__name__}.{module.name}"), "ENTRIES", [])
]
