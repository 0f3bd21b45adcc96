"""The layers that only move values, against the live runtimes.

Each is linear in the values that it moves, so LiteRT's float kernel gives its derivative too.
"""

import pickle

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import quant
from tests import helpers
from tests.quant.model.layer_table import MOVING
from tests.quant.models import raw
from tests.quant.oracles import Op, Tensor, build_tflite, constant, run_tflite

PARAMS = {"int8": (0.05, -7), "uint8": (0.05, 121), "int16": (0.001, 0)}
"""The scale and zero point that all tensors of a dtype share."""

NOT_IN_LITERT = {"int16": {"ONE_HOT", "SCATTER_ND", "DEPTH_TO_SPACE", "SPACE_TO_DEPTH"}}

IN_MICRO = """
    STRIDED_SLICE SLICE SPLIT SPLIT_V UNPACK PACK PADV2 MIRROR_PAD BROADCAST_TO DEPTH_TO_SPACE
    SPACE_TO_DEPTH FILL GATHER GATHER_ND EMBEDDING_LOOKUP SELECT_V2 REVERSE_V2 DYNAMIC_UPDATE_SLICE
"""


def draw(rng, shape, dtype):
    if dtype == np.float32:
        return rng.uniform(-3, 3, shape).astype(dtype)
    return rng.integers(-60, 60, shape).astype(dtype) + dtype.type(121 * (dtype == np.uint8))


def layers(dtype, kinds):
    """Layers that move the inputs `x` and `y` and some constants, with no result's shape given."""
    dtype, rng, ops = np.dtype(dtype), np.random.default_rng(0), []
    params = PARAMS.get(dtype.name, ())
    x, y = (Tensor((1, 4, 6, 8), dtype, *params, name=name) for name in "xy")

    def stored(*shape):
        return constant(draw(rng, shape, dtype), *params)

    def add(kind, *operands, results=1, **options):
        tensors = [t if isinstance(t, Tensor) else constant(t) for t in operands]
        names = [f"{kind} {len(ops)}:{i}" for i in range(results)]
        outputs = [Tensor((), dtype, *params, name=name) for name in names]
        if kind in kinds:
            ops.append(Op(kind, tensors, outputs, 1 + (kind == "BROADCAST_TO"), **options))
        return outputs[0]

    add("STRIDED_SLICE", x, [0, -1, 1, 2], [1, 0, 5, 3], [1, -2, 2, 1], endMask=2, shrinkAxisMask=8)
    add("SLICE", x, [0, 1, 2, 0], [1, -1, 3, 5])
    add("SPLIT", -2, x, results=3, numSplits=3)
    add("SPLIT_V", x, [3, 4, 1], 3, results=3, numSplits=3)
    add("UNPACK", x, results=4, num=4, axis=-3)
    add("PACK", x, stored(*x.shape), y, valuesCount=3, axis=-2)
    add("REVERSE_V2", x, [2])
    add("PADV2", x, [[0, 0], [1, 0], [2, 1], [0, 0]], stored())
    add("MIRROR_PAD", x, [[0, 0], [3, 1], [0, 2], [1, 0]], mode=0)
    add("MIRROR_PAD", x, [[0, 0], [4, 1], [0, 2], [0, 0]], mode=1)
    add("FILL", [1, 3], stored())
    add("BROADCAST_TO", stored(3, 1), [1, 3, 2])
    add("TILE", x, [1, 2, 1, 3])
    add("DEPTH_TO_SPACE", x, blockSize=2)
    add("SPACE_TO_DEPTH", x, blockSize=2)
    places = add("SPACE_TO_BATCH_ND", x, [3, 2], [[1, 1], [0, 2]])
    add("BATCH_TO_SPACE_ND", places, [2, 3], [[0, 1], [2, 1]])
    add("GATHER", x, [[5, 0], [2, 2]], axis=-2)
    add("GATHER", x, [[[1], [7], [0], [7]]], axis=3, batchDims=2)
    add("GATHER_ND", x, [[[0, 3, 1], [0, 0, 5], [0, 3, 1]]])
    add("EMBEDDING_LOOKUP", [2, 0, 2], stored(3, 4))
    add("SCATTER_ND", [[2, 0], [1, 1], [2, 0]], stored(3, 2), [3, 2, 2])
    add("ONE_HOT", [[2, -1, 0, 3]], 3, stored(), stored(), axis=1)
    add("SELECT", np.arange(192).reshape(x.shape) % 5 < 2, x, y)
    add("SELECT", np.array([True, False, True]), stored(3, 3), stored(3, 3))
    add("SELECT_V2", np.arange(6)[:, None] % 3 < 1, x, stored(8))
    add("DYNAMIC_UPDATE_SLICE", x, stored(1, 2, 3, 4), [5, -1, 2, 7])
    add("DYNAMIC_UPDATE_SLICE", stored(1, 5, 6, 9), y, np.int64([0, 1, 0, 0]))
    return ops, [x, y]


def build(dtype, kinds=None):
    """The file of the layers that LiteRT has for a dtype, with the shapes that it works out."""
    kinds = set((kinds or MOVING).split()) - NOT_IN_LITERT.get(np.dtype(dtype).name, set())
    ops, inputs = layers(dtype, kinds)
    outputs = [y for op in ops for y in op.outputs]
    zeros = [np.zeros(x.shape, dtype) for x in inputs]
    for y, value in zip(
        outputs, run_tflite(build_tflite(ops, inputs, outputs), zeros), strict=True
    ):
        y.shape = value.shape
    return build_tflite(ops, inputs, outputs)


def check_bits(model, data, inputs, results):
    """Compare each example of a batch with what the runtime gives for it alone."""
    for i in range(len(inputs[0])):
        expected = run_tflite(data, [x[i : i + 1] for x in inputs], model.runtime)
        for port, got, want in zip(model.outputs, map(raw, results), expected, strict=True):
            rows = got.reshape(-1, *want.shape)  # A result of constants alone is there once.
            np.testing.assert_array_equal(rows[i % len(rows)], want, err_msg=port.name)


def test_every_moving_layer_has_a_case():
    assert {op.name for op in layers(np.float32, MOVING.split())[0]} == set(MOVING.split())


@pytest.mark.parametrize(
    ("dtype", "runtime"),
    [
        (np.int8, "litert_reference"),
        (np.float32, "litert_reference"),
        pytest.param(np.uint8, "litert_reference", marks=pytest.mark.slow),
        pytest.param(np.int16, "litert_reference", marks=pytest.mark.slow),
        pytest.param(np.int32, "litert_reference", marks=pytest.mark.slow),
        pytest.param(np.int8, "litert_xnnpack", marks=pytest.mark.slow),
        pytest.param(np.int8, "tflite_micro", marks=pytest.mark.slow),
    ],
)
def test_a_batch_has_the_runtime_s_bits(dtype, runtime, rng):
    data = build(dtype, IN_MICRO if runtime == "tflite_micro" else None)
    inputs = [draw(rng, (2, 4, 6, 8), np.dtype(dtype)) for _ in "xy"]
    model = quant.tflite.load(data, runtime)
    check_bits(model, data, inputs, model(*inputs))


@pytest.mark.parametrize("dtype", [np.int8, pytest.param(np.float32, marks=pytest.mark.slow)])
def test_gradients_are_the_transposes_of_litert_s_float_kernels(dtype, rng, tmp_path):
    model = quant.tflite.load(build(dtype))
    inputs = [draw(rng, port.shape, np.dtype(np.float32)) for port in model.inputs]
    cotangents = [np.float32(rng.normal(size=port.shape)) for port in model.outputs]

    def loss(weights, inputs):
        results = model.with_weights(weights)(*inputs)
        reals = [y.dequantize() if isinstance(y, quant.QArray) else y for y in results]
        return sum((y * cotangent).sum() for y, cotangent in zip(reals, cotangents, strict=True))

    gradients = jax.jit(jax.grad(loss, (0, 1)))(model.weights(), inputs)
    twin = quant.tflite.load(build(np.float32))
    for _ in range(2):
        direction = jax.tree.map(lambda g: np.float32(rng.normal(size=g.shape)), gradients)
        quant.tflite.save(twin.with_weights(direction[0]), tmp_path / "direction.tflite")
        slopes = run_tflite((tmp_path / "direction.tflite").read_bytes(), direction[1])
        want = sum(map(np.vdot, slopes, cotangents))
        got = sum(map(np.vdot, *map(jax.tree.leaves, (gradients, direction))))
        np.testing.assert_allclose(got, want, atol=1e-3)


@pytest.mark.slow
def test_a_batch_may_be_split_over_an_explicit_mesh(rng):
    data, mesh = build(np.int8), helpers.mesh(AxisType.Explicit, data=4)
    inputs = [draw(rng, (4, 4, 6, 8), np.dtype(np.int8)) for _ in "xy"]
    split = jax.device_put(inputs, NamedSharding(mesh, PartitionSpec("data")))
    model = quant.tflite.load(data)
    check_bits(model, data, inputs, model(*split))
    assert model(*split)[0].values.sharding.spec[0] == "data"


def test_a_padding_value_trains_alone():
    model, x = quant.tflite.load(build(np.float32, "PADV2")), np.ones((1, 4, 6, 8), np.float32)
    gradient = jax.grad(lambda weights: model.with_weights(weights)(x, x).sum())(model.weights())
    assert list(gradient.values()) == [(5 * 9 - 4 * 6) * 8]


def test_tflite_micro_pads_a_batch_of_places_only_with_code_zero():
    data = build(np.int8, "SPACE_TO_BATCH_ND")
    padded = run_tflite(data, [np.ones((1, 4, 6, 8), np.int8)] * 2, "tflite_micro")[0]
    assert set(np.unique(padded)) == {0, 1}
    with pytest.raises(ValueError, match="SPACE_TO_BATCH_ND with padding at a zero point of -7"):
        quant.tflite.load(data, "tflite_micro")


def random_slice(rng, x):
    """A STRIDED_SLICE with any masks, and whose bounds may lie outside `x`."""
    count = rng.integers(1, 4)
    sorts = rng.choice(["slice", "shrinkAxis", "newAxis"], count, p=[0.6, 0.2, 0.2]).astype(object)
    if rng.random() < 0.3:
        sorts[rng.integers(count)] = "ellipsis"
    begin, end = rng.integers(-6, 7, (2, count))
    steps = np.where(sorts == "slice", rng.choice([1, 1, 2, 3, -1, -2], count), 1)
    begin = np.where(sorts == "shrinkAxis", begin % 6 - 3, begin)
    end = np.where(sorts == "shrinkAxis", begin + 1, end)
    flags = {sort: sorts == sort for sort in ("shrinkAxis", "newAxis", "ellipsis")}
    flags |= {side: (rng.random(count) < 0.3) & (sorts == "slice") for side in ("begin", "end")}
    masks = {f"{sort}Mask": int(on @ 2 ** np.arange(count)) for sort, on in flags.items()}
    bounds = [constant(np.int32(bound)) for bound in (begin, end, steps)]
    return Op("STRIDED_SLICE", [x, *bounds], [Tensor((), x.dtype)], **masks)


def test_random_strided_slices(rng):
    x = Tensor((3, 4, 5), np.int32)
    data = build_tflite([random_slice(rng, x) for _ in range(80)])
    cells = np.arange(60, dtype=np.int32).reshape(x.shape)
    for got, want in zip(quant.tflite.load(data)(cells), run_tflite(data, [cells]), strict=True):
        np.testing.assert_array_equal(got, want, strict=True)


def cache_writer(dtype, starts_dtype, update_shape=(1, 2, 3)):
    """A file that writes an update into a cache, at a row that is an input."""
    params = PARAMS.get(np.dtype(dtype).name, ())
    cache, update, result = (
        Tensor(shape, dtype, *params) for shape in [(1, 5, 3), update_shape, (1, 5, 3)]
    )
    row, starts = Tensor((1,), starts_dtype), Tensor((3,), starts_dtype)
    zero = constant(np.zeros(1, starts_dtype))
    ops = [
        Op("CONCATENATION", [zero, row, zero], [starts]),
        Op("DYNAMIC_UPDATE_SLICE", [cache, update, starts], [result]),
    ]
    return build_tflite(ops, [cache, update, row])


@pytest.mark.parametrize(
    ("dtype", "starts_dtype", "runtime"),
    [
        (np.float32, np.int32, "litert_xnnpack"),
        (np.int8, np.int64, "litert_reference"),
        (np.int16, np.int32, "tflite_micro"),
        (np.int64, np.int64, "litert_reference"),
        (np.bool_, np.int32, "litert_reference"),
    ],
)
def test_each_example_writes_at_its_own_clamped_start(dtype, starts_dtype, runtime, rng):
    data = cache_writer(dtype, starts_dtype)
    rows = np.array([-(2**31), -1, 0, 2, 3, 4, 2**31 - 1], starts_dtype)
    cache, update = (rng.integers(-3, 3, (7, n, 3)).astype(dtype) for n in (5, 2))
    model = pickle.loads(pickle.dumps(quant.tflite.load(data, runtime)))
    check_bits(model, data, [cache, update, rows], [model(cache, update, rows)])


@pytest.mark.parametrize("update_shape", [(1, 6, 3), (2, 3)])
def test_an_update_must_fit(update_shape):
    with pytest.raises(ValueError, match="DYNAMIC_UPDATE_SLICE: the update must fit in the input"):
        quant.tflite.load(cache_writer(np.float32, np.int32, update_shape))


def lookup(dtype=np.int32):
    table = constant(np.arange(12, dtype=np.float32).reshape(4, 3), name="table")
    ids = Tensor((1, 2), dtype, name="ids")
    return quant.tflite.load(build_tflite([Op("GATHER", [table, ids], [Tensor((), np.float32)])]))


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_ids_may_be_any_integers_and_their_rows_train(dtype):
    model = lookup(dtype)
    for ids in ([[3, 0], [3, 1]], np.array([[3, 0], [3, 1]], np.uint8)):
        np.testing.assert_array_equal(model(ids)[..., 0], [[9, 0], [9, 3]])
    gradient = jax.grad(lambda weights: model.with_weights(weights)(ids).sum())(model.weights())
    np.testing.assert_array_equal(gradient["table"][:, 0], [1, 1, 0, 2])


@pytest.mark.parametrize(
    ("ids", "error", "message"),
    [
        ([[0, 4]], ValueError, "'ids' must hold indices from 0 to below 4, got 4"),
        ([[-1, 0]], ValueError, "below 4, got -1"),
        (np.array([[0, 2**32]]), ValueError, "'ids' must fit int32, got 4294967296"),
        ([[0.0, 1.0]], TypeError, "'ids' must hold int32, got dtype float64"),
    ],
)
def test_bad_ids_are_refused(ids, error, message):
    with pytest.raises(error, match=message):
        lookup()(ids)


def test_a_traced_id_that_is_out_of_range_gives_nan():
    rows = jax.jit(lookup())(np.array([[-1, 4], [1, 2]], np.int32))
    np.testing.assert_array_equal(rows[..., 0], [[np.nan, np.nan], [3, 6]])
