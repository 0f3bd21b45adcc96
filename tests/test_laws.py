"""Every entry of the op table, through every law."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import xops
from tests import helpers
from tests.table import ENTRIES
from tests.table.spec import CHOSEN


def each(entries):
    return pytest.mark.parametrize("entry", entries, ids=lambda entry: entry.name)


def first_call(entry):
    return entry.bind(entry.cases[0]), entry.cases[0].arrays(entry.dtypes[0])


def law_cases(entry):
    return [case for i, case in enumerate(entry.cases) if i == 0 or case.laws]


def assert_matches(entry, actual, case, arrays):
    with np.errstate(all="ignore"):
        expected = entry.reference(*arrays, **case.kwargs)
    (helpers.assert_same if entry.exact else helpers.assert_near)(actual, expected)


def calls(entry, x64):
    """With x64 on, only the calls that it makes possible, and the first."""
    wide = [dtype for dtype in entry.dtypes if np.dtype(dtype).itemsize == 8]
    if x64:
        return [(entry.cases[0], dtype) for dtype in [entry.dtypes[0], *wide]]
    return [(case, entry.dtypes[0]) for case in entry.cases] + [
        (entry.cases[0], dtype) for dtype in entry.dtypes[1:] if dtype not in wide
    ]


def all_at_once(entry, x64):
    """The calls as one function, which compiles faster than each alone."""
    cases = [case for case, _ in calls(entry, x64)]

    def f(inputs):
        return [entry.bind(case)(*arrays) for case, arrays in zip(cases, inputs, strict=True)]

    return f, cases, [case.arrays(dtype) for case, dtype in calls(entry, x64)]


@each(ENTRIES)
@pytest.mark.parametrize(
    "x64", [False, pytest.param(True, marks=pytest.mark.slow)], ids=["x32", "x64"]
)
def test_matches_the_reference_and_output_spec(entry, x64):
    f, cases, inputs = all_at_once(entry, x64)
    f = jax.jit(f)  # One trace serves both.
    with jax.enable_x64(x64):
        results, specs = f(inputs), xops.output_spec(f, inputs)
    for result, case, arrays in zip(results, cases, inputs, strict=True):
        assert_matches(entry, result, case, arrays)
    assert specs == jax.tree.map(lambda y: xops.Spec(y.shape, y.dtype), results)


@each(ENTRIES)
@pytest.mark.slow
def test_accelerator_lowerings_suit_them_and_match_the_reference(entry):
    f, cases, inputs = all_at_once(entry, x64=False)
    g, first = first_call(entry)
    f, gradient, distinct = jax.jit(f), jax.jit(lambda *xs: pull_back(g, xs)), {}
    allowed = {"loops": entry.loops, "draws": entry.draws}
    for platform in helpers.ACCELERATORS:
        helpers.assert_fits_accelerators(helpers.exported(gradient, platform, *first), **allowed)
        lowering = helpers.exported(f, platform, inputs)
        helpers.assert_fits_accelerators(lowering, **allowed)
        module = re.sub(r"^#loc.*\n| ?loc\([^ ]*\)", "", lowering.mlir_module(), flags=re.MULTILINE)
        distinct[module, helpers.device_for(platform)] = lowering
    for (_, device), lowering in distinct.items():
        with jax.default_device(device):
            results = lowering.call(inputs)
        for result, case, arrays in zip(results, cases, inputs, strict=True):
            assert_matches(entry, result, case, arrays)


@each(ENTRIES)
@pytest.mark.slow
@pytest.mark.unoptimized
def test_obeys_the_laws_of_transformations(entry):
    chosen = entry.twin or entry.name.startswith("quant.")
    skips = {*entry.skips, CHOSEN} if chosen else {*entry.skips}
    for case in law_cases(entry):
        assert helpers.skipped_by_check_op(entry.bind(case), *case.arrays(entry.dtypes[0])) == skips


def pull_back(f, arrays):
    """The gradient in each float argument, against a random cotangent."""
    floats = [i for i, x in enumerate(arrays) if jnp.issubdtype(x.dtype, jnp.floating)]

    def loss(*xs):
        rng = np.random.default_rng(1)
        results = [y for y in jax.tree.leaves(f(*xs)) if jnp.issubdtype(y.dtype, jnp.floating)]
        return sum(((y * rng.normal(size=y.shape)).sum() for y in results), 0.0)

    return jax.grad(loss, floats)(*arrays) if floats else ()


@each([entry for entry in ENTRIES if entry.twin])
@pytest.mark.unoptimized
def test_chosen_gradient_is_the_stated_one(entry):
    for case in law_cases(entry):
        arrays = case.arrays(entry.dtypes[0])
        gradient = jax.jit(pull_back, static_argnums=0)
        expected = gradient(lambda *xs, case=case: entry.twin(*xs, **case.kwargs), arrays)
        helpers.assert_near(gradient(entry.bind(case), arrays), expected)


# `check_op` splits and exports the axis that `vmap` adds. These two take the op's own batch axis.
@pytest.mark.slow
@each([entry for entry in ENTRIES if entry.batch])
@pytest.mark.unoptimized
def test_split_batch_axis_needs_no_collective(entry):
    f, arrays = first_call(entry)
    gradient = jax.jit(lambda *xs: pull_back(f, xs))
    expected = gradient(*arrays)
    specs = [PartitionSpec(*["batch"] * (i in entry.batch)) for i in range(len(arrays))]
    for kind in (AxisType.Auto, AxisType.Explicit):
        mesh = helpers.mesh(kind, batch=2)
        inputs = jax.device_put(arrays, [NamedSharding(mesh, spec) for spec in specs])
        with jax.set_mesh(mesh):
            compiled = jax.jit(f).lower(*inputs).compile()
            assert helpers.collectives(compiled) == [], kind
            assert_matches(entry, compiled(*inputs), entry.cases[0], arrays)
            actual = gradient(*inputs)
        helpers.assert_near(actual, expected)


@pytest.mark.parametrize(
    "f", [lambda x: xops.remainder(x, 2.0), lambda x: xops.digitize(x, [0.0, 1.0])]
)
def test_an_odd_batch_that_only_jit_splits_needs_no_collective(f):
    rows = NamedSharding(helpers.mesh(AxisType.Auto, batch=3), PartitionSpec("batch"))
    f = jax.jit(f, in_shardings=rows, out_shardings=rows)
    assert helpers.collectives(f.lower(np.ones((11_007, 3), np.float32)).compile()) == []


@pytest.mark.slow
@each([entry for entry in ENTRIES if entry.batch])
@pytest.mark.unoptimized
def test_exports_with_a_symbolic_batch_axis(entry):
    f, arrays = first_call(entry)
    shapes = ["batch, ..." if i in entry.batch else None for i in range(len(arrays))]
    specs = export.symbolic_args_specs(arrays, shapes)
    exported = export.export(jax.jit(f), platforms=["cpu", "cuda", "tpu"])(*specs)
    assert_matches(entry, exported.call(*arrays), entry.cases[0], arrays)


@each(ENTRIES)
def test_is_made_of_xops_primitives(entry):
    f, arrays = first_call(entry)
    assert "xops_" in str(jax.make_jaxpr(f)(*arrays))


def compilations(f):
    """How many programs a call of `f` compiles, or reads from the cache on disk."""
    events = []

    def note(event, _, **__):
        events.append(event)

    jax.monitoring.register_event_duration_secs_listener(note)
    try:
        f()
    finally:
        jax.monitoring.unregister_event_duration_listener(note)
    return events.count("/jax/core/compile/backend_compile_duration")


@each([entry for entry in ENTRIES if entry.name in ("xops.lp_pool", "xops.linear_filter")])
def test_an_eager_gradient_is_one_program_that_is_compiled_once(entry):
    f, (x, *others) = first_call(entry)
    jax.clear_caches()
    y, pull = jax.vjp(lambda x: f(x, *others), x)
    assert compilations(lambda: pull(y)) == 1
    assert compilations(lambda: jax.vjp(lambda x: f(x, *others), x)[1](y)) == 0


@each(ENTRIES)
@pytest.mark.slow
def test_takes_lists_and_numpy_integers(entry):
    def loosen(value):
        if isinstance(value, tuple):
            return [loosen(item) for item in value]
        return np.int64(value) if type(value) is int else value

    case = entry.cases[0]
    f, arrays = first_call(entry)
    inputs = [x.tolist() if x.dtype in (np.float32, np.int32, bool) else x for x in arrays]
    result = f(*inputs, **{name: loosen(value) for name, value in case.kwargs.items()})
    assert_matches(entry, result, case, arrays)


@each(ENTRIES)
def test_bad_arguments_raise_at_call_time(entry):
    assert entry.errors
    for bad in entry.errors:
        f, arrays = entry.bind(bad.case), bad.case.arrays(entry.dtypes[0])
        for call in [f, jax.make_jaxpr(f)] if bad.traced else [f]:
            with pytest.raises(bad.error, match=bad.match) as caught:
                call(*arrays)
            assert str(caught.value).startswith(entry.name.rpartition(".")[2] + ":")
