"""`map` and `vectorized_map`, against loops and `jax.vmap`."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import xops
import xops_grad
from tests import helpers, test_laws
from tests.table.mapping import LOOPS

MAPS = {
    "map": xops.map,
    "whole": xops.vectorized_map,
    "chunks": partial(xops.vectorized_map, chunk_size=4),
}
each_map = pytest.mark.parametrize("mapper", MAPS.values(), ids=MAPS)
each_loop = pytest.mark.parametrize("mapper", [MAPS["map"], MAPS["chunks"]], ids=["map", "chunks"])
each_kind = pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)


@pytest.mark.parametrize("entry", LOOPS, ids=lambda entry: entry.name)
def test_loops_match_the_table(entry):
    test_laws.test_matches_the_reference_and_output_spec(entry, x64=False)
    test_laws.test_takes_lists_and_numpy_integers(entry)
    test_laws.test_bad_arguments_raise_at_call_time(entry)


@each_loop
@pytest.mark.slow
def test_loops_obey_the_laws_of_transformations(mapper, rng):
    x = rng.normal(size=5).astype("float32")
    xops_grad.check_op(jax.jit(lambda x: mapper(lambda row: jnp.sin(row) * x[0], x)), x)


def nested(row):
    a, (b, c) = row["a"], row["rest"]
    return {"sum": a.sum() + b, "parts": (c["d"] * 2, None, [a, 1.5])}


@each_map
def test_nested_dicts_and_tuples(mapper, rng):
    a, b, d = (rng.integers(9, size=(7, *shape), dtype="int32") for shape in [(3,), (), (2, 2)])
    xs = {"a": a, "rest": (b, {"d": d, "e": None})}
    rows = [nested(jax.tree.map(lambda x, i=i: x[i], xs)) for i in range(7)]
    results = jax.jit(partial(mapper, nested))(xs)
    expected = jax.tree.map(lambda *ys: np.stack(ys), *rows)
    assert jax.tree.map(lambda y: y.tolist(), results) == jax.tree.map(
        lambda y: y.tolist(), expected
    )
    specs = jax.tree.map(lambda x: xops.Spec((None, *x.shape[1:]), x.dtype), xs)
    assert xops.output_spec(mapper, nested, specs) == jax.tree.map(
        lambda y: xops.Spec((None, *y.shape[1:]), jnp.result_type(y)), expected
    )


@pytest.mark.parametrize("chunk_size", [None, 2])
def test_axes_are_prefixes_of_the_pytrees(chunk_size, rng):
    def f(xs):
        (a, b), w, name = xs
        return {name: (a * w + b, b), "shared": w * 2}

    a, b, w = (rng.normal(size=shape).astype("float32") for shape in [(3, 5), (1, 5), (3,)])
    out_axes = {"y": (1, 0), "shared": None}
    result = xops.vectorized_map(
        f, ((a, b), w, "y"), in_axes=[-1, None, None], out_axes=out_axes, chunk_size=chunk_size
    )
    helpers.assert_near(result, {"y": (a * w[:, None] + b, b.T), "shared": w * 2})


def test_map_takes_one_branch_for_each_row():
    taken = []

    def f(x):
        jax.lax.cond(x > 0, lambda: jax.debug.callback(taken.append, x), lambda: None)
        return x

    xops.map(f, [1, -2, 3])
    jax.effects_barrier()
    assert sorted(taken) == [1, 3]


def test_random_keys_are_rows_too():
    keys = jax.random.split(jax.random.key(0), 7)
    folded = MAPS["chunks"](lambda key: jax.random.fold_in(key, 1), keys)
    assert (folded == jax.vmap(jax.random.fold_in, (0, None))(keys, 1)).all()


def test_padding_stays_out_of_gradients(rng):
    def loss(w, x):
        return (MAPS["chunks"](lambda x: jnp.log(w * x), x) * cotangent).sum()

    x, cotangent = rng.uniform(1, 2, (2, 7)).astype("float32")
    gradient = jax.jit(jax.grad(loss, (0, 1)))(np.float32(2), x)
    helpers.assert_near(gradient, (cotangent.sum() / 2, cotangent / x))


@each_loop
def test_half_precision_gradients_accumulate_in_float32(mapper):
    def loss(w):
        return mapper(lambda x: w * x, jnp.ones(2000, w.dtype)).sum()

    assert jax.jit(jax.grad(loss))(jnp.bfloat16(1)) == 2000


@each_loop
def test_one_export_serves_every_batch_size(mapper):
    def f(x):
        return jax.grad(lambda x: (mapper(jnp.log, x) * x).sum())(x)

    spec = jax.ShapeDtypeStruct(export.symbolic_shape("n, 2"), "float32")
    exported = export.export(jax.jit(f), platforms=["cpu", "cuda", "tpu"])(spec)
    for n in [1, 8, 9]:
        x = np.arange(1, 2 * n + 1, dtype="float32").reshape(n, 2)
        helpers.assert_near(exported.call(x), np.log(x) + 1)


@each_kind
@each_loop
@pytest.mark.parametrize(("names", "n"), [("x", 14), (("x", "y"), 20)], ids=["x", "xy"])
def test_rows_stay_on_their_devices(kind, mapper, names, n, rng):
    def f(x, scale):
        y, pull = jax.vjp(lambda x: mapper(lambda a: jnp.sin(a[0]) * a[1], (x, scale)), x)
        return y, *pull(y)

    mesh = helpers.mesh(kind, x=2, y=2)
    x, scale = rng.normal(size=(n, 3)).astype("float32"), rng.normal(size=(n, 1)).astype("float32")
    split = NamedSharding(mesh, PartitionSpec(names))
    inputs = jax.device_put([x, scale], [split, NamedSharding(mesh, PartitionSpec())])
    with jax.set_mesh(mesh):
        compiled = jax.jit(f).lower(*inputs).compile()
    assert helpers.collectives(compiled) == []
    results = compiled(*inputs)
    assert all(y.sharding.is_equivalent_to(split, 2) for y in results)
    helpers.assert_near(results, (np.sin(x) * scale, np.sin(x) * np.cos(x) * scale**2))


@each_kind
@each_loop
def test_the_mesh_of_the_arrays_is_enough(kind, mapper):
    split = NamedSharding(helpers.mesh(kind, x=2), PartitionSpec("x"))
    y = mapper(jnp.negative, jax.device_put(np.arange(10), split))
    assert y.tolist() == list(range(0, -10, -1)) and y.sharding.is_equivalent_to(split, 1)


@pytest.mark.parametrize("kind", [None, AxisType.Auto, AxisType.Explicit], ids=str)
@pytest.mark.slow
def test_memory_follows_the_chunk_and_not_the_batch(kind):
    mesh = helpers.mesh(kind or AxisType.Auto, batch=4 if kind else 1)

    def peak(n, chunk_size):
        def loss(w, x):
            def f(row):
                return jnp.tanh(jnp.tanh(row[:, None] * w) @ w.T).sum()

            return xops.vectorized_map(f, x, chunk_size=chunk_size).sum()

        w = jax.ShapeDtypeStruct(
            (8, 1024), "float32", sharding=NamedSharding(mesh, PartitionSpec())
        )
        x = jax.ShapeDtypeStruct(
            (n, 8), "float32", sharding=NamedSharding(mesh, PartitionSpec("batch"))
        )
        with jax.set_mesh(mesh):
            compiled = jax.jit(jax.value_and_grad(loss, (0, 1))).lower(w, x).compile()
        # The loss and the gradient of the shared weights are sums over devices. No row moves.
        assert all("all-reduce" in line for line in helpers.collectives(compiled))
        return compiled.memory_analysis().temp_size_in_bytes

    base = peak(252, 64)
    assert peak(2520, 64) < 1.1 * base
    if kind is None:
        assert peak(2520, 640) > 5 * base


@each_loop
def test_gradient_of_what_very_many_rows_share_does_not_drift(mapper):
    x = np.arange(2**19 + 13, dtype=np.float32)

    @jax.jit
    def f(w, x):
        y, pull = jax.vjp(lambda w: mapper(lambda row: row + w, x), w)
        return y, *pull(jnp.full_like(x, 0.1))

    y, gradient = f(1.0, x)
    helpers.assert_same(y, x + 1)
    np.testing.assert_allclose(gradient, 0.1 * len(x), rtol=1e-4)


@each_kind
def test_a_long_loop_leaves_rows_on_their_devices(kind):
    mesh = helpers.mesh(kind, x=2)
    x = jax.device_put(np.arange(8200.0), NamedSharding(mesh, PartitionSpec("x")))
    with jax.set_mesh(mesh):
        compiled = jax.jit(lambda w, x: xops.map(lambda row: row * w, x)).lower(2.0, x).compile()
    assert helpers.collectives(compiled) == []
    np.testing.assert_array_equal(compiled(2.0, x), 2 * np.arange(8200.0))


@each_loop
def test_a_loop_refuses_what_int32_cannot_hold(mapper):
    with pytest.raises(ValueError, match=r"map: a loop must have fewer than 2\*\*31 rows"):
        jax.eval_shape(partial(mapper, jnp.sin), jax.ShapeDtypeStruct((2**31,), "float32"))
    with pytest.raises(ValueError, match=r"map: `f\(row\)` must fit in int32"):
        mapper(lambda _: np.int64(2**40), np.zeros(5))
