"""Recipes for `quant`. An op on codes races the same op on float32."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import quant
from benchmarks.sweep.elementwise import with_slope
from benchmarks.sweep.images import stock_pool
from benchmarks.sweep.recipes import Work, sweeps

PARAMS, WEIGHTS, OUT = quant.QParams(0.03, 3), quant.QParams(0.02, 0), quant.QParams(0.2, -5)
LAYOUT = "NHWC", "HWIO", "NHWC"


def on_codes(draw, shapes, ours, stock):
    """Each contender starts from arrays of its own dtype."""
    floats = [draw.normal(*shape) for shape in shapes]
    codes = [np.int8(np.clip(40 * x, -127, 127)) for x in floats]

    def in_integers(*args):
        pairs = zip(args[: len(codes)], [PARAMS, WEIGHTS], strict=False)
        result = ours(*[quant.QArray(*pair) for pair in pairs])
        return result.values if isinstance(result, quant.QArray) else result

    return Work(
        [*codes, *floats], in_integers, lambda *args: stock(*args[len(codes) :]), None, (), True
    )


ON_IMAGES = {
    "avg_pool": (
        partial(quant.avg_pool, window=(3, 3), strides=2),
        partial(stock_pool, kind="avg", window=(3, 3), stride=2, first=False),
    ),
    "max_pool": (
        partial(quant.max_pool, window=(3, 3), strides=2),
        partial(stock_pool, kind="max", window=(3, 3), stride=2, first=False),
    ),
    "mean": (partial(quant.mean, axis=(1, 2), out=OUT), partial(jnp.mean, axis=(1, 2))),
    "pad": (partial(quant.pad, pad_width=1), partial(jnp.pad, pad_width=1)),
    "softmax": (quant.softmax, jax.nn.softmax),
    "requantize": (partial(quant.requantize, out=OUT), lambda x: x * 0.15 - 5),
    "dequantize": (quant.dequantize, lambda x: (x - 3) * 0.03),
    "apply": (partial(quant.apply, jnp.tanh, out=PARAMS), jnp.tanh),
    "resize": (
        partial(quant.resize, scale=(2, 2)),
        lambda x: jax.image.resize(x, np.multiply(x.shape, [1, 2, 2, 1]), "linear"),
    ),
}
ON_PAIRS = {
    "add": (partial(quant.add, out=OUT), jnp.add),
    "sub": (partial(quant.sub, out=OUT), jnp.subtract),
    "mul": (partial(quant.mul, out=OUT), jnp.multiply),
    "concatenate": (lambda *xs: quant.concatenate(xs), lambda *xs: jnp.concatenate(xs)),
    "stack": (lambda *xs: quant.stack(xs), lambda *xs: jnp.stack(xs)),
}
PRODUCTS = {
    "matmul": partial(quant.matmul, out=OUT),
    "einsum": partial(quant.einsum, "ti,io->to"),
    "dot_general": partial(quant.dot_general, dimension_numbers=(((1,), (0,)), ((), ()))),
}


@sweeps(*[f"quant.{name}" for name in ON_IMAGES])
def on_images(name, draw, _):
    return on_codes(draw, [draw.image_shape(500_000)], *ON_IMAGES[name])


@sweeps(*[f"quant.{name}" for name in ON_PAIRS])
def on_pairs(name, draw, _):
    return on_codes(draw, [draw.rows()] * 2, *ON_PAIRS[name])


@sweeps(*[f"quant.{name}" for name in PRODUCTS], options=["few rows", "many rows"])
def product(name, draw, option):
    rows = draw.between(1, 8) if option == "few rows" else draw.between(64, 256)
    side = int(draw.size(2_000_000) ** 0.5)
    return on_codes(draw, [(rows, side), (side, side)], PRODUCTS[name], jnp.matmul)


@sweeps("quant.conv", "quant.depthwise_conv")
def convolution(name, draw, _):
    shape = draw.image_shape(300_000)
    is_dense = name == "conv"

    def stock(x, kernel):
        kernel, groups = (kernel, 1) if is_dense else (kernel.swapaxes(2, 3), shape[-1])
        return lax.conv_general_dilated(x, kernel, (1, 1), "SAME", None, None, LAYOUT, groups)

    ours = partial(getattr(quant, name), padding="same", out=OUT)
    return on_codes(draw, [shape, (3, 3, shape[-1], 32 if is_dense else 1)], ours, stock)


@sweeps("quant.quantize")
def quantize(draw, _):
    return Work(
        [draw.normal(draw.size())],
        lambda x: quant.quantize(x, PARAMS).values,
        lambda x: jnp.clip(jnp.round(x / 0.03) + 3, -128, 127).astype(jnp.int8),
        lambda torch, x: (torch.round(x / 0.03) + 3).clamp(-128, 127).to(torch.int8),
        (),
        unlike=True,
    )


@sweeps("quant.fake_quantize")
def fake_quantize(draw, _):
    def stock(x):
        inside = jnp.clip(x / 0.03, -131, 124)
        return with_slope(jnp.round(inside), inside) * 0.03

    return Work(
        [draw.normal(draw.size())],
        partial(quant.fake_quantize, params=PARAMS),
        stock,
        lambda torch, x: torch.fake_quantize_per_tensor_affine(x, 0.03, 3, -128, 127),
        unlike=True,
    )


@sweeps("quant.calibrate", options=["minmax", "percentile", "mse"])
def calibrate(draw, method):
    def stock(x):
        if method == "percentile":
            return jnp.diff(jnp.percentile(x, jnp.array([0.01, 99.99]))) / 255
        scale = (x.max() - x.min()) / 255
        if method == "minmax":
            return scale
        scales = scale * jnp.linspace(0.2, 1, 64)
        errors = lax.map(
            lambda s: ((x - s * jnp.clip(jnp.round(x / s), -128, 127)) ** 2).sum(), scales
        )
        return scales[errors.argmin()]

    ours = lambda x: quant.calibrate(x, method=method).scale  # noqa: E731
    return Work([draw.normal(draw.size())], ours, stock, None, (), unlike=True)


@sweeps("quant.compare")
def compare(draw, _):
    def stock(x, y):
        cosine = (x * y).sum() / jnp.sqrt((x * x).sum() * (y * y).sum())
        return abs(x - y).max(), 10 * jnp.log10((y * y).sum() / ((x - y) ** 2).sum()), cosine

    args = list(draw.normal(2, draw.size()))
    return Work(args, quant.compare, stock, None, (), unlike=True)
