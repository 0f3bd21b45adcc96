"""The examples in the docstrings of `Model` run, on the model that the class's own example makes.

Doctest does not find the methods by itself, since the class names `quant` as its module.
"""

import doctest
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import quant

MEMBERS = [name for name in vars(quant.Model) if not name.startswith(("_", "tree_"))]


def run_examples(member, names):
    test = doctest.DocTestParser().get_doctest(inspect.getdoc(member), names, "Model", None, None)
    runner = doctest.DocTestRunner(optionflags=doctest.NORMALIZE_WHITESPACE)
    failed, attempted = runner.run(test, clear_globs=False)
    assert attempted and not failed
    return test.globs


@pytest.fixture(scope="module")
def names():
    return run_examples(quant.Model, {"jax": jax, "jnp": jnp, "np": np, "quant": quant})


@pytest.mark.parametrize("name", ["__call__", *MEMBERS])
def test_each_member_documents_its_arguments_and_has_an_example_that_runs(name, names):
    member = getattr(quant.Model, name)
    for argument in list(inspect.signature(member).parameters)[1:] if callable(member) else ():
        assert f"{argument}: " in member.__doc__.partition("Args:")[2]
    run_examples(member, names)
