"""What a user's type checker sees. `make lint` has mypy check `typed_program.py` too."""

import inspect
import re
import tomllib
import typing
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import pytest

import quant
import xops
import xops_grad

ROOT = Path(__file__).parents[1]
FUNCTIONS = {
    f"{package.__name__}.{name}": getattr(package, name)
    for package in (xops, xops.extend, xops_grad, quant, quant.tflite)
    for name in package.__all__
    if inspect.isfunction(getattr(package, name))
}
# These return a pytree or a value whose type follows from an argument's.
RETURN_ANYTHING = {
    "quant.apply",
    "xops.map",
    "xops.output_spec",
    "xops.vectorized_map",
    "xops.extend.static_value",
    "xops.extend.unwrap",
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_public_function_has_a_real_signature(name):
    first, *_ = typing.get_overloads(FUNCTIONS[name]) or [FUNCTIONS[name]]
    signature = inspect.signature(first)
    parameters = signature.parameters.values()
    assert [p.kind.name for p in parameters] != ["VAR_POSITIONAL", "VAR_KEYWORD"]
    assert [p.name for p in parameters if p.annotation is p.empty] == []
    assert signature.return_annotation is not signature.empty
    assert (signature.return_annotation is Any) == (name in RETURN_ANYTHING)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_an_option_that_is_a_string_lists_its_choices(name):
    parameters = inspect.signature(FUNCTIONS[name]).parameters.values()
    options = [p for p in parameters if isinstance(p.default, str)]
    assert [p.name for p in options if str in (p.annotation, *typing.get_args(p.annotation))] == []


def test_an_op_names_the_choices_that_its_type_has():
    choices = "must be one of 'nearest', 'linear', 'cubic', got 'bilinear'."
    with pytest.raises(ValueError, match=re.escape(choices)):
        xops.resize(jnp.ones((2, 1)), (4,), method="bilinear")


@pytest.mark.parametrize("package", ["xops", "xops_grad", "quant"])
def test_a_package_says_that_it_is_typed(package):
    assert (ROOT / package / "py.typed").is_file()


def test_mypy_checks_the_program_and_lets_no_decorator_hide_a_signature():
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["tool"]["mypy"]
    assert "tests/typed_program.py" in settings["files"]
    assert settings["warn_unused_ignores"]
    assert settings["disallow_untyped_decorators"]
