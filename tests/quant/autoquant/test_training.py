"""What a backward pass keeps, products that dequantize in parts, and 8-bit gradients."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import quant
from quant import Scheme
from quant._compiler import thresholds
from tests import helpers
from tests.quant.autoquant.reference import draw, rounded

E4M3, E5M2 = jnp.float8_e4m3fn, jnp.float8_e5m2
INT4, INT8 = Scheme(jnp.int4, block=32), Scheme(jnp.int8, jnp.int8)
NVFP4 = Scheme(jnp.float4_e2m1fn, block=16, scale_dtype=E4M3)
UNEVEN = Scheme(jnp.int4, block=4, symmetric=False, scale_dtype=jnp.bfloat16)
SIZES = np.int32([3, 0, 9, 1])


def spec(*shape):
    return jax.ShapeDtypeStruct(shape, np.float32)


def temporaries(f, *args):
    return jax.jit(f).lower(*args).compile().memory_analysis().temp_size_in_bytes


def stored_spec(f, scheme, *args):
    return jax.eval_shape(partial(quant.quantize_weights, f, scheme), *args)


def error(actual, expected):
    actual, expected = np.float64(actual), np.float64(expected)
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def conv(kernel, x, groups=1):
    numbers = "NHWC", "HWIO", "NCHW"
    return lax.conv_general_dilated(x, kernel, (1, 1), "SAME", None, None, numbers, groups)


def ragged(stack, x, sizes=SIZES):
    return lax.ragged_dot(x, stack, sizes)


# A layer of a weight, an adapter and rows of 1024, and the shape of that weight.
LAYERS = {
    "beside": (lambda w, a, b, x: x @ w + x @ a @ b, (1024, 1024)),
    "merged": (lambda w, a, b, x: x @ (w / 8 + 2 * (a @ b)), (1024, 1024)),
    "tied": (lambda w, a, b, x: x @ w @ w.T + x @ a @ b, (1024, 1024)),
    "ragged": (lambda w, a, b, x: jnp.tile(ragged(w, x + x @ a @ b), 4), (4, 1024, 256)),
    "conv": (lambda w, a, b, x: conv(w, (x @ a @ b)[:, None, None])[..., 0, 0], (1, 1, 1024, 1024)),
}


@pytest.mark.parametrize(
    ("name", "scheme"),
    [
        ("beside", INT4),
        ("beside", INT8),
        ("beside", Scheme("nf4", block=64)),
        ("beside", Scheme(E4M3)),
        ("merged", INT4),
        ("tied", INT4),
        ("ragged", INT4),
        ("conv", INT8),
    ],
)
@pytest.mark.slow
def test_adapters_train_with_no_float_copy_of_the_frozen_weights(name, scheme):
    layer, shape = LAYERS[name]

    def loss(weights, adapters, x):
        x, _ = lax.scan(lambda x, p: (jnp.tanh(layer(*p, x)), None), x, (weights, *adapters))
        return x.sum()

    inputs = (spec(16, 1024, 8), spec(16, 8, 1024)), spec(8, 1024)
    stored = stored_spec(loss, scheme, spec(16, *shape), *inputs)
    used = temporaries(jax.grad(quant.autoquant(loss, scheme), 1), stored, *inputs)
    # Each of the 16 layers has 4 MB of floats. A merged one makes several such matrices at a time.
    assert used < (24 if name == "merged" else 6) * 2**20


@pytest.mark.parametrize("scheme", [INT4, NVFP4, Scheme(jnp.int4, block=32, gradients=jnp.int8)])
@pytest.mark.slow
def test_layers_without_a_loop_unpack_their_codes_in_turn(scheme):
    def loss(weights, x):
        for w in weights:
            x = jnp.tanh(x @ w)
        return x.sum()

    def used(depth):
        stored = stored_spec(loss, scheme, [spec(512, 512)] * depth, spec(8, 512))
        return temporaries(jax.grad(quant.autoquant(loss, scheme), 1), stored, spec(8, 512))

    assert used(6) - used(2) < 512 * 512  # A byte for each code of one layer.


def test_a_matrix_that_is_merged_before_a_loop_is_not_merged_again_in_it():
    def f(params, a, x):
        merged = params["w"] + a @ a.T
        return lax.scan(lambda x, _: (x @ merged @ params["v"], None), x, length=3)[0]

    params = {"w": spec(16, 16), "v": spec(16, 16)}
    jaxpr = jax.make_jaxpr(quant.autoquant(f))(params, spec(16, 2), spec(4, 16))
    (loop,) = (x for x in jaxpr.eqns if x.primitive.name == "scan")
    assert str(loop).count("dot_general") == 1


@pytest.mark.parametrize(
    ("f", "shape", "x"),
    [
        (lambda w, x: x @ w.T, (64, 64), (2, 64)),
        (lambda w, x: x @ jax.jit(jnp.transpose)(w / 8), (64, 64), (2, 64)),
        (conv, (1, 1, 64, 64), (1, 1, 2, 64)),
    ],
)
def test_a_backward_pass_keeps_no_floats_of_a_weight(f, shape, x):
    stored = stored_spec(f, INT4, spec(*shape), spec(*x))
    kept = jax.eval_shape(
        lambda w, x: jax.vjp(partial(quant.autoquant(f, INT4), w), x)[1], stored, spec(*x)
    )
    assert {x.dtype for x in jax.tree.leaves(kept) if x.size >= 64 * 64} == {np.dtype(jnp.int4)}


def dilated_conv(kernel, x):
    return lax.conv_general_dilated(x, kernel, (3, 1), [(2, -1), (0, 3)], (1, 2), (2, 1))


def ragged_transposed(stack, x):
    numbers = lax.RaggedDotDimensionNumbers((((1,), (2,)), ((), ())), [0], [1])
    return lax.ragged_dot_general(x, stack, SIZES, numbers)


def ragged_mapped(stack, x):
    return jax.vmap(ragged)(stack, x, np.int32([[0, 2, 1], [4, 0, 0]]))


@pytest.mark.parametrize(
    ("f", "shape", "x", "scheme", "platform"),
    [
        (lambda w, x: x @ w, (42, 12), (3, 42), UNEVEN, "cpu"),
        (lambda w, x: jnp.einsum("hoi,thi->hot", w, x), (2, 6, 40), (3, 2, 40), NVFP4, "cuda"),
        (dilated_conv, (19, 10, 3, 2), (1, 10, 8, 3), UNEVEN, "cpu"),
        (partial(conv, groups=9), (2, 2, 6, 18), (1, 2, 2, 54), Scheme("nf4"), "cpu"),
        (ragged, (4, 10, 6), (15, 10), UNEVEN, "cpu"),
        (ragged, (4, 10, 6), (13, 10), Scheme(E4M3, block=(4, 2)), "cuda"),
        (ragged_transposed, (6, 4, 32), (13, 32), NVFP4, "cpu"),
        (ragged_mapped, (2, 3, 8, 5), (2, 4, 8), Scheme(), "cpu"),
    ],
)
@pytest.mark.unoptimized
@pytest.mark.slow
def test_parts_give_the_values_and_gradients_of_the_whole(
    monkeypatch, f, shape, x, scheme, platform
):
    monkeypatch.setattr(thresholds, "SMALL_WEIGHT", 0)
    monkeypatch.setattr(thresholds, "SMALL_MATRIX", 100)
    w, x = draw(w=shape, x=x).values()
    real = quant.quantize_weights(f, scheme, w, x).dequantize()

    def with_gradients(f):  # A CPU cannot run a GPU's ragged product for the weights' gradient.
        moving = (1,) if platform == "cuda" else (0, 1)
        return jax.value_and_grad(lambda *xs: jnp.sin(f(*xs)).sum(), moving)

    actual = helpers.run_lowering(with_gradients(quant.autoquant(f, scheme)), platform, w, x)
    expected = jax.jit(with_gradients(f))(real, x)
    assert max(jax.tree.leaves(jax.tree.map(error, actual, expected))) < 1e-4


@pytest.mark.parametrize(
    ("f", "shape", "x", "scheme"),
    [(conv, (3, 3, 256, 256), (1, 7, 7, 256), INT4), (ragged, (4, 512, 512), (13, 512), Scheme())],
)
@pytest.mark.slow
def test_a_large_kernel_or_stack_is_never_whole_in_float(f, shape, x, scheme):
    stored = stored_spec(f, scheme, spec(*shape), spec(*x))
    assert temporaries(quant.autoquant(f, scheme), stored, spec(*x)) < 4 * stored.size / 3


def penalty(f):
    """The gradient of a gradient's norm."""
    return jax.grad(lambda *xs: sum((y**2).sum() for y in jax.grad(f, (0, 1))(*xs)), (0, 1))


def curvature(f):
    return lambda w, x: jax.jvp(jax.grad(f, (0, 1)), (w, x), (jnp.ones_like(w), x))[1]


def per_example(f):
    return jax.vmap(jax.grad(jax.checkpoint(f), (0, 1)), (None, 0))


def by_shards(f):
    def mapped(w, x):
        return lax.psum(f(w, x), "data")

    mesh = helpers.mesh(AxisType.Auto, data=2)
    return jax.grad(jax.shard_map(mapped, mesh=mesh, in_specs=(P(), P("data")), out_specs=P()), 1)


@pytest.mark.parametrize(
    ("transform", "gradients", "tolerance"),
    [
        (curvature, None, 1e-4),
        (per_example, None, 1e-4),
        (by_shards, None, 1e-4),
        (penalty, jnp.int8, 0.04),
    ],
)
@pytest.mark.unoptimized
@pytest.mark.slow
def test_a_large_tied_weight_under_further_transformations(
    monkeypatch, transform, gradients, tolerance
):
    def f(w, x):
        return jnp.sin(jnp.tanh(x @ w) @ w.T).sum()

    monkeypatch.setattr(thresholds, "SMALL_WEIGHT", 0)
    monkeypatch.setattr(thresholds, "SMALL_MATRIX", 100)
    w, x = (x / 4 for x in draw(w=(24, 16), x=(2, 3, 24)).values())
    scheme = Scheme(jnp.int4, block=8, gradients=gradients)
    real = quant.quantize_weights(f, scheme, w, x).dequantize()
    actual = jax.jit(transform(quant.autoquant(f, scheme)))(w, x)
    expected = jax.jit(transform(f))(real, x)
    assert max(jax.tree.leaves(jax.tree.map(error, actual, expected))) < tolerance


def dense(w, x):
    return x @ w


def pulled_back(scheme, f=dense):
    return jax.jit(lambda w, x, cotangent: jax.vjp(quant.autoquant(f, scheme), w, x)[1](cotangent))


@pytest.mark.parametrize(
    ("scheme", "tolerance"),
    [
        (Scheme(jnp.int8, jnp.int8, gradients=jnp.int8), 0.02),
        (Scheme(jnp.int4, block=8, symmetric=False, gradients=jnp.int8), 0.02),
        (Scheme(E4M3, E4M3, gradients=E4M3), 0.05),
        (Scheme(gradients=E5M2), 0.11),
    ],
)
@pytest.mark.unoptimized
@pytest.mark.slow
def test_eight_bit_gradients_are_near_the_float_ones(scheme, tolerance):
    w, x, cotangent = map(np.array, draw(w=(32, 24), x=(48, 32), cotangent=(48, 24)).values())
    ours = pulled_back(scheme)
    exact = pulled_back(Scheme(**vars(scheme) | {"gradients": None}))

    def check(*args):
        errors = list(map(error, ours(*args), exact(*args)))
        assert min(errors) > 1e-4 and max(errors) < tolerance

    for size in (1e-25, 1, 1e25):
        check(w, x, cotangent * np.float32(size))

    # A row or a channel of zeros has the scale 1, which is far above the others here.
    check(
        w * 1e-6 * np.float32(np.arange(24) > 0),
        x * 1e-6 * np.float32(np.arange(48) > 0)[:, None],
        cotangent,
    )

    cotangent[40:] = 0
    padded = np.concatenate([x[:40], x[40:] * 1e20])
    helpers.assert_same(ours(w, padded, cotangent), ours(w, x, cotangent))
    assert not ours(w, x, cotangent)[1][40:].any()
    assert not any(y.any() for y in ours(w, x, 0 * cotangent))

    cotangent[3, 5], cotangent[4, 6] = np.nan, np.inf
    dw, dx = map(np.isnan, ours(w, x, cotangent))
    assert dw.sum() == dw[:, 5:7].size == dw[:, 5:7].sum() and dx.sum() == dx[3:5].sum() == 64


@pytest.mark.unoptimized
@pytest.mark.slow
def test_each_expert_has_its_own_scales_for_eight_bit_gradients():
    stack, x, cotangent = map(np.array, draw(w=(4, 16, 8), x=(15, 16), cotangent=(15, 8)).values())
    stack[0] *= 1e-4
    cotangent[:3] *= 1e-4  # The rows of the first expert. The second has none.
    real = rounded(stack, 1)
    expected = jax.vjp(ragged, real, x)[1](cotangent)
    x[13:] = cotangent[13:] = np.nan  # These rows are in no group.
    dstack, dx = pulled_back(Scheme(gradients=jnp.int8), ragged)(stack, x, cotangent)
    assert not dstack[1].any() and not dx[13:].any()
    assert all(1e-4 < error(dstack[i], expected[0][i]) < 0.02 for i in (0, 2, 3))
    assert all(1e-4 < error(dx[i], expected[1][i]) < 0.03 for i in range(13))


@pytest.mark.unoptimized
@pytest.mark.slow
def test_mapped_examples_share_no_scale_of_a_cotangent():
    w, x, cotangent = map(np.array, draw(w=(8, 6), x=(3, 16, 8), cotangent=(16, 6)).values())
    x[0] *= 1e-6
    x[2, 0, 0] = np.nan
    pull = jax.vmap(pulled_back(Scheme(gradients=jnp.int8)), (None, 0, None))
    dw, _ = pull(w, x, cotangent)
    assert all(error(dw[i], x[i].T @ cotangent) < 0.02 for i in range(2))


@pytest.mark.slow
def test_the_many_small_cotangents_of_a_softmax_are_not_rounded_away():
    cotangent = np.full((64, 1000), 1e-3, np.float32) - np.eye(64, 1000, dtype=np.float32)
    scheme = Scheme(jnp.int8, jnp.int8, gradients=jnp.int8)
    _, dx = pulled_back(scheme)(
        np.ones((2, 1000), np.float32), np.ones((64, 2), np.float32), cotangent
    )
    assert abs(dx.mean()) < 0.04  # Each row adds up to 0, and to -1 if rounded to the nearest.


def test_all_three_products_are_of_bytes_and_forward_mode_is_refused():
    w, x = draw(w=(8, 6), x=(4, 8)).values()
    scheme = Scheme(jnp.int8, jnp.int8, gradients=jnp.int8)
    f = quant.autoquant(lambda w, x: jnp.sin(x @ w).sum(), scheme)
    lines = jax.jit(jax.grad(f, (0, 1))).lower(w, x).compile().as_text().splitlines()
    dots = [line for line in lines if " dot(" in line]
    assert len(dots) == 3 and all("= s32[" in line for line in dots)
    with pytest.raises(TypeError, match="reverse mode only"):
        jax.jit(lambda x: jax.jvp(partial(f, w), [x], [x]))(x)
    with pytest.raises(TypeError, match="`gradients` must be int8"):
        Scheme(gradients=jnp.int4)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
@pytest.mark.unoptimized
@pytest.mark.slow
def test_eight_bit_gradients_under_scan_and_vmap_on_a_mesh_in_bfloat16(kind):
    def f(stack, x):
        return lax.scan(lambda x, w: (jnp.tanh(x @ w / 4), None), x, stack)[0]

    def gradient(f):
        return jax.jit(jax.grad(lambda w, x: jax.vmap(f, (None, 0))(w, x).sum(dtype=np.float32)))

    stack, x = (x.astype(jnp.bfloat16) for x in draw(stack=(2, 16, 16), x=(4, 6, 16)).values())
    expected = gradient(f)(rounded(stack.astype(np.float32), 1), x.astype(np.float32))
    ours = gradient(quant.autoquant(f, Scheme(gradients=jnp.int8)))
    with jax.set_mesh(helpers.mesh(kind, data=2)):
        actual = ours(jax.device_put(stack, P()), jax.device_put(x, P("data")))
    assert actual.dtype == jnp.bfloat16 and error(actual, expected) < 0.03


def transformer_loss(params, ids):
    def norm(x):
        return x * lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-6)

    def layer(x, p):
        q, k, v = jnp.split(norm(x) @ p["qkv"], 3, -1)
        scores = jnp.where(np.tri(x.shape[1]), q @ k.mT / x.shape[-1] ** 0.5, -np.inf)
        x += jax.nn.softmax(scores) @ v @ p["out"]
        return x + jax.nn.relu(norm(x) @ p["up"]) @ p["down"], None

    x = lax.scan(layer, params["table"][ids[:, :-1]] + params["place"], params["layers"])[0]
    logs = jax.nn.log_softmax(norm(x) @ params["head"])
    return -jnp.take_along_axis(logs, ids[:, 1:, None], -1).mean()


def trained_loss(loss, batches, width=32, words=16):
    """The mean of the last tenth of the losses, under Adam with a falling rate."""

    def step(state, item):
        (params, mean, square), (ids, rate) = state, item
        value, gradient = jax.value_and_grad(loss)(params, ids)
        mean = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, mean, gradient)
        square = jax.tree.map(lambda s, g: 0.95 * s + 0.05 * g * g, square, gradient)
        params = jax.tree.map(lambda p, m, s: p - rate * m / (s**0.5 + 1e-8), params, mean, square)
        return (params, mean, square), value

    n, places = width, batches.shape[-1] - 1
    layers = draw(qkv=(2, n, 3 * n), out=(2, n, n), up=(2, n, 2 * n), down=(2, 2 * n, n))
    params = draw(table=(words, n), place=(places, n), head=(n, words)) | {"layers": layers}
    params = jax.tree.map(lambda x: np.array(x) / np.float32(16), params)
    zeros, rates = (
        jax.tree.map(np.zeros_like, params),
        np.linspace(0.01, 0, len(batches), dtype="f4"),
    )
    losses = jax.jit(partial(lax.scan, step))((params, zeros, zeros), (batches, rates))[1]
    return float(losses[-len(batches) // 10 :].mean())


@pytest.mark.slow
def test_a_small_transformer_ends_within_a_hundredth_of_the_float_loss(rng):
    followers, batches = (
        rng.permuted(np.tile(np.arange(16), (16, 1)), axis=1),
        rng.integers(0, 16, (150, 8, 17), np.int32),
    )
    for i in range(1, 17):  # Each word is one of four that may follow the last.
        batches[..., i] = followers[batches[..., i - 1], batches[..., i] % 4]
    expected = trained_loss(transformer_loss, batches)
    assert expected < 1.1 * np.log(4)
    for codes, gradients in (jnp.int8, jnp.int8), (E4M3, E5M2):
        ours = quant.autoquant(transformer_loss, Scheme(codes, codes, gradients=gradients))
        assert trained_loss(ours, batches) == pytest.approx(expected, rel=0.01)


def test_a_scan_over_int4_layers_exports_for_any_length(rng):
    def f(stack, x):
        return lax.scan(lambda x, w: (jnp.cumsum(x @ w, 0) / 16, None), x, stack)[0]

    stack, x = (
        rng.standard_normal((3, 32, 32), np.float32),
        rng.standard_normal((5, 32), np.float32),
    )
    scheme = quant.Scheme(jnp.int4)
    stored = quant.quantize_weights(f, scheme, stack, x)
    model = jax.jit(lambda x: quant.autoquant(f, scheme)(stored, x))
    exported = jax.export.export(model)(*jax.export.symbolic_args_specs([x], "n, 32"))
    np.testing.assert_allclose(exported.call(x), f(stored.dequantize(), x), atol=1e-5)
