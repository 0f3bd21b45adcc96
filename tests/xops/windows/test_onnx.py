"""ONNX's node cases, through thin adapters."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import xops
from tests.onnx_cases import node_cases

CROPS = "resize has no region of interest"
EDGES = "ONNX's antialiasing repeats the edge, where PyTorch's cuts the filter off"
CORNERS = "ONNX aligns the corners of the unrounded size, and PyTorch those of the result"
ROUNDS = "resize has one rounding for each kind of coordinates, and not this one"
COORDINATES = "resize lacks this kind of coordinates"
LEFT_OUT = {
    "test_maxunpool_export_4d": "windows have at most three spatial axes",
    "test_lppool_2d_dilations": "lp_pool has no dilation",
    "test_resize_tf_crop_and_resize": CROPS,
    "test_resize_tf_crop_and_resize_extrapolation_value": CROPS,
    "test_resize_tf_crop_and_resize_axes_2_3": CROPS,
    "test_resize_tf_crop_and_resize_axes_3_2": CROPS,
    "test_resize_downsample_scales_linear_antialias": EDGES,
    "test_resize_downsample_sizes_linear_antialias": EDGES,
    "test_resize_downsample_scales_cubic_antialias": EDGES,
    "test_resize_downsample_sizes_cubic_antialias": EDGES,
    "test_resize_downsample_scales_linear_align_corners": CORNERS,
    "test_resize_downsample_scales_cubic_align_corners": CORNERS,
    "test_resize_upsample_sizes_nearest_floor_align_corners": ROUNDS,
    "test_resize_upsample_sizes_nearest_round_prefer_ceil_asymmetric": ROUNDS,
    "test_resize_upsample_sizes_nearest_ceil_half_pixel": ROUNDS,
    "test_resize_downsample_sizes_linear_pytorch_half_pixel": COORDINATES,
    "test_resize_downsample_scales_linear_half_pixel_symmetric": COORDINATES,
    "test_resize_upsample_scales_linear_half_pixel_symmetric": COORDINATES,
    "test_resize_downsample_scales_cubic_A_n0p5_exclude_outside": (
        "resize has this filter only as the antialiased one, which widens when shrinking"
    ),
}


def window(x, kernel_shape, strides=1, dilations=1, pads=None, auto_pad=None, ceil_mode=0):
    rank = len(kernel_shape)
    padding = list(zip(pads[:rank], pads[rank:], strict=True)) if pads else "valid"
    if auto_pad in ("SAME_UPPER", "SAME_LOWER"):
        shape = (*x.shape[2:], 1)
        same = xops.extend.Window.over("onnx", shape, kernel_shape, strides, "same", dilations)
        padding = "same" if auto_pad == "SAME_UPPER" else [pair[::-1] for pair in same.padding]
    options = {"dilation": dilations, "ceil_mode": bool(ceil_mode), "channels_first": True}
    return {"window": kernel_shape, "strides": strides, "padding": padding, **options}


def average_pool(x, *, count_include_pad=0, **attributes):
    options = window(x, **attributes)
    if count_include_pad and options["ceil_mode"]:  # These cases count the overhang as padding.
        w = xops.extend.Window.over("onnx", x.shape, **options)
        ends = (np.array(w.output) - 1) * w.strides + (np.array(w.shape) - 1) * w.dilation + 1
        options["padding"] = [
            (before, max(after, end - before - n))
            for (before, after), end, n in zip(w.padding, ends, w.size, strict=True)
        ]
    return [xops.avg_pool(x, count_include_pad=bool(count_include_pad), **options)]


def max_pool(x, *, storage_order=0, **attributes):
    y, indices = xops.max_pool(x, return_indices=True, **window(x, **attributes))
    if storage_order:
        coordinates = jnp.unravel_index(indices, x.shape[2:])
        indices = jnp.ravel_multi_index(coordinates, x.shape[2:], mode="clip", order="F")
    return [y, indices]


def max_unpool(x, indices, output_shape=None, *, kernel_shape, strides):
    size = (np.array(x.shape[2:]) - 1) * strides + kernel_shape
    size = size if output_shape is None else output_shape[2:]
    return [xops.max_unpool(x, indices, size, channels_first=True)]


def lp_pool(x, *, p, **attributes):
    options = window(x, **attributes)
    assert options.pop("dilation") == 1
    return [xops.lp_pool(x, p, **options)]


def col2im(columns, size, block, **attributes):
    options = window(columns, block.tolist(), **attributes)
    del options["ceil_mode"], options["channels_first"]
    counts = xops.extend.Window.over("onnx", (*size.tolist(), 1), **options).output
    patches = columns.reshape(len(columns), -1, math.prod(block), math.prod(counts)).mT
    patches = patches.reshape(*patches.shape[:2], *counts, *options.pop("window"))
    return [xops.fold(patches, size, channels_first=True, **options)]


def global_pool(pool):
    return lambda x: [pool(x, (1,) * (x.ndim - 2), channels_first=True)]


def resize(
    x,
    roi=None,
    scales=None,
    sizes=None,
    *,
    mode,
    axes=(0, 1, 2, 3),
    coordinate_transformation_mode="half_pixel",
    keep_aspect_ratio_policy=None,
    cubic_coeff_a=-0.75,
    exclude_outside=0,
):
    assert roi is None
    given = dict(zip(axes, sizes if scales is None else scales, strict=True))
    target = [given[2], given[3]]
    if keep_aspect_ratio_policy:
        choose = {"not_larger": min, "not_smaller": max}[keep_aspect_ratio_policy]
        ratio = choose(np.divide(target, x.shape[2:]))
        target = [math.floor(n * ratio + 0.5) for n in x.shape[2:]]
    # ONNX's nearest breaks ties downward, which is upward in a mirror.
    mirror = (2, 3) if mode == "nearest" and scales is None else ()
    y = xops.resize(
        jnp.flip(x, mirror),
        **{"size" if scales is None else "scale": target},
        method=mode,
        coordinates=coordinate_transformation_mode,
        antialias=(cubic_coeff_a, exclude_outside) == (-0.5, 1),
        channels_first=True,
    )
    return [jnp.flip(y, mirror)]


# Each operator's adapter, and how many cases ONNX has for it.
ADAPTERS = {
    "AveragePool": (average_pool, 24),
    "MaxPool": (max_pool, 19),
    "MaxUnpool": (max_unpool, 4),
    "GlobalAveragePool": (global_pool(xops.adaptive_avg_pool), 2),
    "GlobalMaxPool": (global_pool(xops.adaptive_max_pool), 3),
    "LpPool": (lp_pool, 8),
    "Col2Im": (col2im, 5),
    "Resize": (resize, 39),
}


@pytest.mark.parametrize("op_type", ADAPTERS)
def test_node_cases(op_type):
    adapter, count = ADAPTERS[op_type]
    assert len(node_cases(op_type)) == count
    cases = [case for case in node_cases(op_type) if case.name not in LEFT_OUT]

    def run(xs):
        return [
            adapter(x, *case.inputs[1:], **case.attributes)[: len(case.outputs)]
            for x, case in zip(xs, cases, strict=True)
        ]

    for case, results in zip(cases, jax.jit(run)([c.inputs[0] for c in cases]), strict=True):
        for actual, expected in zip(results, case.outputs, strict=True):
            assert actual.shape == expected.shape, case.name
            assert actual.dtype == jax.dtypes.canonicalize_dtype(expected.dtype), case.name
            np.testing.assert_allclose(actual, expected, case.rtol, case.atol, err_msg=case.name)


def test_every_case_left_out_exists():
    assert LEFT_OUT.keys() <= {case.name for case in node_cases(*ADAPTERS)}
