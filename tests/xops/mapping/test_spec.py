"""`Spec` and `output_spec`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import quant
import xops
from tests.table import ENTRIES
from xops import Spec, output_spec


def test_specs_are_values():
    spec = Spec([np.int64(2), None, "n"], jnp.float32)
    assert spec == Spec((2, None, "n"), "float32") != Spec((2, None, "m"), "float32")
    assert len({spec, Spec((2, None, "n"), np.float32)}) == 1
    assert jax.tree.leaves(spec) == [spec]


@pytest.mark.parametrize(
    ("error", "match", "call"),
    [
        (TypeError, "Spec: `shape` must be a tuple", lambda: Spec(3, "int8")),
        (TypeError, "Spec: `shape` must be a tuple", lambda: Spec("batch", "int8")),
        (TypeError, "Spec: a dimension must be an int", lambda: Spec((1.5,), "int8")),
        (ValueError, "Write None", lambda: Spec((-1,), "int8")),
        (TypeError, "Spec: `dtype`", lambda: Spec((), "real")),
        (TypeError, "Spec: `dtype`", lambda: Spec((), None)),
        (TypeError, "output_spec: `f`", lambda: output_spec(3)),
        *[
            (ValueError, "output_spec: a named", lambda n=n: output_spec(abs, Spec((n,), "int8")))
            for n in ["a b", "a, b", "", "..."]
        ],
    ],
)
def test_bad_arguments_raise(error, match, call):
    with pytest.raises(error, match=match):
        call()


@pytest.mark.parametrize("x64", [False, True])
def test_dtypes_are_those_of_the_call(x64):
    with jax.enable_x64(x64):
        for dtype in ["int32", "int64", "float64"]:
            expected = xops.deg2rad(np.zeros(2, dtype)).dtype
            assert jnp.issubdtype(expected, jnp.floating)
            assert output_spec(xops.deg2rad, Spec((None,), dtype)) == Spec((None,), expected)


def test_weak_types_and_keys():
    assert output_spec(jnp.add, jnp.asarray(1.0), Spec((), "float16")) == Spec((), "float16")
    keys = output_spec(jax.random.split, jax.random.key(0), 3)
    assert output_spec(jax.vmap(jax.random.normal), keys) == Spec((3,), "float32")


def test_static_leaves_arrive_untouched_and_nothing_runs():
    def f(tree, *, f, window):
        assert (tree["mode"], window, f) == ("same", (2, np.int64(3)), 0.5)
        jax.debug.callback(pytest.fail, tree["x"])
        return {"y": [tree["x"] @ tree["w"]], "none": None}

    tree = {"x": Spec((10**6, 10**6), "int8"), "w": np.ones(10**6, "int8"), "mode": "same"}
    specs = output_spec(f, tree, f=0.5, window=(2, np.int64(3)))
    assert specs == {"y": [Spec((10**6,), "int8")], "none": None}


def test_unknown_sizes():
    unknown, n, m = (Spec((size, 3), "int8") for size in [None, "n", "m"])
    assert output_spec(jnp.add, unknown, unknown) == unknown
    assert output_spec(jnp.ravel, unknown) == Spec((None,), "int8")
    flat = output_spec(jnp.ravel, n)
    assert flat == Spec(("3*n",), "int8")
    assert output_spec(lambda x, y: x.reshape(-1, 3) + y, flat, n) == n
    with pytest.raises(TypeError, match="incompatible shapes"):
        output_spec(jnp.add, n, m)


def test_unknown_sizes_are_large_enough_for_a_window():
    images = Spec((None, None, "w", 3), "float32")
    assert output_spec(xops.avg_pool, images, (3, 3), 1) == Spec(
        (None, None, "w - 2", 3), "float32"
    )
    assert output_spec(lambda x: jax.lax.top_k(x, 4)[0], Spec(("n",), "int8")) == Spec((4,), "int8")


def test_pytree_results_keep_their_class():
    q = output_spec(quant.quantize, Spec((None, 3), "float32"), quant.QParams(0.5, 0))
    assert isinstance(q, quant.QArray) and q.values == Spec((None, 3), "int8")
    assert output_spec(quant.dequantize, q) == Spec((None, 3), "float32")


@pytest.mark.parametrize("entry", [e for e in ENTRIES if e.batch], ids=lambda entry: entry.name)
def test_every_op_takes_a_named_batch(entry):
    f, arrays = entry.bind(entry.cases[0]), entry.cases[0].arrays(entry.dtypes[0])
    specs = [
        Spec(("n", *x.shape[1:]), x.dtype) if i in entry.batch else x for i, x in enumerate(arrays)
    ]
    size = len(arrays[entry.batch[0]])
    named, expected = jax.tree.leaves(output_spec(f, *specs)), jax.eval_shape(f, *arrays)
    for spec, y in zip(named, jax.tree.leaves(expected), strict=True):
        assert (tuple(size if d == "n" else d for d in spec.shape), spec.dtype) == (
            y.shape,
            y.dtype,
        )


@pytest.mark.parametrize(
    ("f", "spatial"),
    [
        (lambda x: xops.max_pool(x, (2, 2), 1), ("h - 1", "w - 1")),
        (lambda x: xops.adaptive_max_pool(x, (2, 2)), (2, 2)),
        (lambda x: xops.adaptive_avg_pool(x, (1, 2)), (1, 2)),
        (lambda x: xops.max_unpool(x, x, x.shape[1:3]), ("h", "w")),
        (lambda x: xops.resize(x, scale=(2, 0.5), method="nearest"), ("2*h", "floordiv(w, 2)")),
        (lambda x: xops.resize(x[:, ::2, ::2], x.shape[1:3], method="nearest"), ("h", "w")),
    ],
)
def test_images_of_unknown_size(f, spatial):
    image = xops.Spec((None, "h", "w", 3), "int8")
    assert xops.output_spec(f, image) == xops.Spec((None, *spatial, 3), "int8")


def test_a_scale_that_floats_round_needs_a_known_size():
    with pytest.raises(ValueError, match="resize: `scale` must be a multiple of 1/1024"):
        xops.output_spec(xops.resize, xops.Spec(("t", 3), "float32"), scale=(0.7,))
