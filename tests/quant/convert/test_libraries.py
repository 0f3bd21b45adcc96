"""Models as Flax, Equinox and `quant.tflite.load` give them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import quant
from tests.quant.convert.checking import assert_faithful, batch, layers
from tests.quant.models import cifar10, every_layer, public_file

pytestmark = pytest.mark.slow


def shaken(tree):
    """Without the zeros and ones that biases and batch norms start from."""
    rng = np.random.default_rng(0)

    def shake(leaf):
        floats = isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jnp.floating)
        return leaf + rng.uniform(0, 0.3, leaf.shape) if floats and leaf.ndim == 1 else leaf

    return jax.tree.map(shake, tree)


def convert(fn, x, tmp_path, **options):
    model = quant.convert(fn, [x[:8], x[8:]], **options)
    assert_faithful(model, fn, [x], tmp_path / "model.tflite")
    return layers(model)


@pytest.mark.frameworks
def test_flax_nnx(tmp_path):
    nnx = pytest.importorskip("flax.nnx")
    rngs = nnx.Rngs(0)
    net = nnx.Sequential(
        nnx.Conv(3, 8, (3, 3), rngs=rngs),
        nnx.BatchNorm(8, rngs=rngs),
        nnx.relu,
        lambda x: nnx.avg_pool(x, (2, 2), (2, 2)),
        nnx.Conv(8, 8, (3, 3), feature_group_count=8, rngs=rngs),
        nnx.Dropout(0.5, rngs=rngs),
        lambda x: nnx.max_pool(x, (2, 2), (2, 2)).reshape(len(x), -1),
        nnx.Linear(32, 4, rngs=rngs),
        nnx.softmax,
    )
    nnx.update(net, shaken(nnx.state(net)))
    net.eval()
    expected = "CONV_2D+relu AVERAGE_POOL_2D DEPTHWISE_CONV_2D MAX_POOL_2D FULLY_CONNECTED SOFTMAX"
    assert convert(net, batch(8, 8, 3), tmp_path, runtime="litert_xnnpack") == expected


@pytest.mark.frameworks
def test_flax_linen_in_one_dimension(tmp_path):
    nn = pytest.importorskip("flax.linen")

    class Net(nn.Module):
        @nn.compact
        def __call__(self, x):
            x = nn.BatchNorm(use_running_average=True)(nn.Conv(6, (3,), padding="CAUSAL")(x))
            x = nn.avg_pool(nn.relu6(x), (3,), (2,), "SAME", count_include_pad=False)
            x = nn.hard_swish(nn.remat(nn.Conv)(6, (3,), kernel_dilation=2)(x))
            return nn.Dense(3)(x.mean(1))

    x = batch(12, 2)
    variables = shaken(jax.jit(Net().init)(jax.random.key(0), x))
    expected = "PAD RESHAPE CONV_2D+relu6 AVERAGE_POOL_2D CONV_2D HARD_SWISH MEAN FULLY_CONNECTED"
    assert (
        convert(lambda x: Net().apply(variables, x), x, tmp_path, runtime="tflite_micro")
        == expected
    )


@pytest.mark.frameworks
def test_equinox_channels_first_under_vmap(tmp_path):
    eqx = pytest.importorskip("equinox")
    keys = iter(jax.random.split(jax.random.key(0), 4))
    net, state = eqx.nn.make_with_state(eqx.nn.Sequential)(
        [
            eqx.nn.Conv2d(3, 8, 3, padding=1, key=next(keys)),
            eqx.nn.BatchNorm(8, "batch", mode="ema"),
            eqx.nn.Lambda(jax.nn.relu),
            eqx.nn.MaxPool2d(3, 2, 1),
            eqx.nn.Conv2d(8, 6, 1, key=next(keys)),
            eqx.nn.Lambda(jnp.tanh),
            eqx.nn.AvgPool2d(2, 1),
            eqx.nn.AdaptiveAvgPool2d(2),
            eqx.nn.Lambda(jnp.ravel),
            eqx.nn.MLP(24, 3, 8, 1, key=next(keys)),
        ]
    )
    x = batch(3, 10, 10)
    _, state = jax.jit(lambda x: jax.vmap(net, (0, None), (0, None), "batch")(x, state))(x)
    net = eqx.nn.inference_mode(net)
    assert convert(jax.vmap(lambda x: net(x, state)[0]), x, tmp_path) == (
        "TRANSPOSE CONV_2D+relu PAD MAX_POOL_2D CONV_2D TANH AVERAGE_POOL_2D AVERAGE_POOL_2D "
        "FULLY_CONNECTED+relu FULLY_CONNECTED"
    )


@pytest.mark.frameworks
def test_an_nnx_rnn_which_changes_its_own_state(tmp_path):
    nnx, x = pytest.importorskip("flax.nnx"), batch(2, 4)
    rnn = nnx.RNN(nnx.GRUCell(4, 4, rngs=nnx.Rngs(0)))

    def advised(x):
        return nnx.clone(rnn)(x)

    assert_faithful(quant.convert(rnn, [x]), advised, [x], tmp_path / "model.tflite")
    with pytest.raises(Exception, match=r"call `nnx.clone\(module\)`"):
        quant.convert(lambda x: rnn(x), [x])


@pytest.mark.frameworks
def test_a_u_net_a_yolo_head_a_convnext_block_and_a_vit_in_linen(tmp_path):
    nn = pytest.importorskip("flax.linen")

    class Net(nn.Module):
        @nn.compact
        def __call__(self, x):
            skip = nn.silu(nn.GroupNorm(2)(nn.Conv(8, (3, 3))(x)))
            up = nn.ConvTranspose(8, (2, 2), (2, 2))(nn.max_pool(skip, (2, 2), (2, 2)))
            u_net = nn.Conv(2, (1, 1))(jnp.concatenate([skip, up], -1))

            head = nn.Conv(12, (1, 1))(x).reshape(len(x), 4, 4, 2, 6)
            cells = np.moveaxis(np.mgrid[:4, :4], 0, -1)[:, :, None]
            head = head.at[..., :2].set((nn.sigmoid(head[..., :2]) + cells) / 4)
            head = head.at[..., 2:4].set(jnp.exp(head[..., 2:4] / 4))

            y = nn.LayerNorm()(nn.Conv(8, (7, 7), feature_group_count=8)(x))
            convnext = x + nn.Dense(8)(nn.gelu(nn.Dense(16)(y))) / 2

            patches = nn.Conv(8, (2, 2), (2, 2))(x).reshape(len(x), 4, 8)
            token = jnp.tile(self.param("token", nn.initializers.normal(1), (1, 8)), (len(x), 1, 1))
            y = jnp.concatenate([token, patches], 1)
            y += nn.MultiHeadDotProductAttention(2)(nn.LayerNorm()(y))
            return u_net, head, convnext, nn.Dense(3)(y[:, 0])

    x = batch(4, 4, 8)
    variables = shaken(jax.jit(Net().init)(jax.random.key(0), x))
    fn = jax.jit(lambda x: Net().apply(variables, x))
    assert_faithful(quant.convert(fn, [x]), fn, [x], tmp_path / "model.tflite", 26)


def test_a_loaded_float_model_of_convolutional_layers(tmp_path):
    kinds = """
        CONV_2D DEPTHWISE_CONV_2D FULLY_CONNECTED ADD SUB MUL AVERAGE_POOL_2D MAX_POOL_2D MEAN
        ARG_MAX SOFTMAX LOGISTIC TANH HARD_SWISH RELU RELU6 LEAKY_RELU RESHAPE SQUEEZE EXPAND_DIMS
        TRANSPOSE PAD RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR
    """
    b = every_layer(np.float32)
    b.ops = [op for op in b.ops if op.name in kinds.split()]
    floats, inputs = quant.tflite.load(b.build()), (batch(7, 6, 4), batch(1, 6, 1, seed=2))
    assert_faithful(quant.convert(floats, [inputs]), floats, inputs, tmp_path / "model.tflite", 18)


def test_resnet_8_converts_as_well_as_its_published_file(tmp_path):
    floats = quant.tflite.load(public_file("pretrainedResnet.tflite"))
    published = quant.tflite.load(public_file("pretrainedResnet_quant.tflite"))
    seen, unseen = np.split(cifar10()[0], 2)
    model = quant.convert(floats, np.split(seen, 5))
    bar = quant.compare(published(unseen), floats(unseen)).sqnr_db - 1
    assert_faithful(model, floats, [unseen], tmp_path / "model.tflite", sqnr_db=bar)
    assert sorted(layers(model).split()) == sorted(layers(published).replace("RESHAPE", "").split())
