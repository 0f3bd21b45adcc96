"""The examples in the docstrings of methods run, after the example of their class.

Doctest does not find these methods by itself, since their classes name `quant` as their module.
"""

import doctest
import inspect
from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import quant

MEMBERS = [
    pytest.param(cls, member, id=f"{cls.__name__}.{name}")
    for cls in (quant.Model, quant.Observer, quant.QArray, quant.QParams)
    for name, member in vars(cls).items()
    if ">>> " in (getattr(member, "__doc__", None) or "")
    or (cls is quant.Model and not name.startswith(("_", "tree_")))
]


def run_examples(member, names):
    test = doctest.DocTestParser().get_doctest(inspect.getdoc(member), names, "quant", None, None)
    runner = doctest.DocTestRunner(optionflags=doctest.NORMALIZE_WHITESPACE | doctest.ELLIPSIS)
    failed, attempted = runner.run(test, clear_globs=False)
    assert attempted and not failed
    return test.globs


@cache
def names_after(cls):
    return run_examples(cls, {"jax": jax, "jnp": jnp, "np": np, "quant": quant})


@pytest.mark.parametrize(("cls", "member"), MEMBERS)
def test_example(cls, member):
    run_examples(member, names_after(cls))
