"""Every threshold and compiler trick has a benchmark row that shows whether it is still needed."""

import inspect

import pytest

from benchmarks import compiler

MODULES = [compiler.thresholds, compiler.tricks, compiler.quant_thresholds, compiler.quant_tricks]


@pytest.mark.parametrize("module", MODULES, ids=lambda module: module.__name__)
def test_each_has_a_row(module):
    own = {
        name
        for name, value in vars(module).items()
        if name.isupper() or (inspect.isfunction(value) and value.__module__ == module.__name__)
    }
    checks = [*compiler.CHECKS, *compiler.ACCELERATOR_CHECKS]
    assert {name for name in own if not name.startswith("_")} == {
        check.name for check in checks if check.module is module
    }
