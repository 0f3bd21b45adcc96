"""Rewrites that turn a draft's own kinds and options into a model's."""

from dataclasses import replace
from itertools import pairwise
from math import prod
from typing import Any

import numpy as np

from quant._convert import draft
from quant._convert.draft import Sole, Step
from quant._convert.recognition import refusal
from quant._model.layers import LAYER_TYPES
from xops import extend


def affine(step: Step, _: Sole) -> Step | None:
    if step.kind != "affine":
        return None
    (x,), scale, offset = step.inputs, step.weights, step.bias
    scales, shifts = not np.allclose(scale, 1, rtol=0, atol=2e-7), offset.any()
    by_channel = all(prod(v.shape[:-1]) == 1 for v in (scale, offset))
    if x.shape == step.shape and scales:
        if by_channel and len(x.shape) == 4 and (shifts or scale.size > 1):
            return _depthwise(x, scale, offset)
        if draft.has_outliers(scale):
            channels = x.shape[-1:] if by_channel else x.shape[1:]
            terms = (v * np.ones(channels) for v in (scale, offset))
            images = (x.shape[0], 1, prod(x.shape[1:]) // prod(channels), prod(channels))
            return draft.reshape(_depthwise(draft.reshape(x, images), *terms), x.shape)

    def apply(kind: str, x: Step, value: np.ndarray) -> Step:
        constant = Step("constant", [], value.shape, weights=value)
        return Step(
            kind, [x, constant], np.broadcast_shapes(x.shape, value.shape), {"activation": None}
        )

    x = apply("MUL", x, scale) if scales else x
    return apply("ADD", x, offset) if shifts else x


def _depthwise(x: Step, scale: np.ndarray, offset: np.ndarray) -> Step:
    """One layer for two, whose constants are not rounded to a shared 8-bit scale."""
    options: dict[str, Any] = {"strides": (1, 1), "dilation": (1, 1), "padding": "valid"}
    options |= {"activation": None, "depth_multiplier": 1}
    weights, bias = (np.broadcast_to(v.ravel(), x.shape[3:]) for v in (scale, offset))
    return Step("DEPTHWISE_CONV_2D", [x], x.shape, options, weights[:, None, None, None], bias)


def resize(step: Step, _: Sole) -> Step | None:
    if step.kind != "resize":
        return None
    kind, (aligned, centered) = min(step.options["matches"], key=lambda m: "NEAREST" not in m[0])
    options = {"size": step.shape[1:3], "align_corners": aligned, "half_pixel_centers": centered}
    return replace(step, kind=kind, options=options)


def transpose(step: Step, _: Sole) -> Step | None:
    """TFLite Micro transposes at most five axes, so join two that move together."""
    if step.kind != "TRANSPOSE" or len(step.shape) <= 5:
        return None
    (x,), permutation = step.inputs, step.options["permutation"]
    axis = next((a for a, b in pairwise(permutation[1:]) if b == a + 1), None)
    if axis is None:
        return None
    x = draft.reshape(x, (*x.shape[:axis], prod(x.shape[axis : axis + 2]), *x.shape[axis + 2 :]))
    permutation = tuple(a - (a > axis) for a in permutation if a != axis + 1)
    shape = tuple(x.shape[a] for a in permutation)
    return draft.reshape(Step("TRANSPOSE", [x], shape, {"permutation": permutation}), step.shape)


def concatenation(step: Step, _: Sole) -> Step | None:
    """TFLite Micro joins at most ten tensors."""
    if step.kind != "CONCATENATION" or len(step.inputs) <= 10:
        return None
    parts, rest = step.inputs[:10], step.inputs[10:]
    shape = LAYER_TYPES[step.kind].shape(*(x.shape for x in parts), **step.options)
    return replace(step, inputs=[replace(step, inputs=parts, shape=shape), *rest])


def padding(step: Step, _: Sole) -> Step | None:
    """Explicit padding as "same" or "valid", after a PAD layer if neither fits."""
    if "pads" not in step.options:
        return None
    (x,), options = step.inputs, dict(step.options)
    pads, skips = options.pop("pads"), options.pop("skip_pads", step.kind == "MAX_POOL_2D")

    def with_padding(source: Step, name: str, shape: Any = step.shape, **changes: Any) -> Step:
        changes["padding"] = name
        return replace(step, inputs=[source], shape=shape, options=options | changes)

    if _is_padded_as(step, "valid"):
        return with_padding(x, "valid")
    if _is_padded_as(step, "same") and (skips or step.kind != "AVERAGE_POOL_2D"):
        return with_padding(x, "same")
    if not skips or (step.kind == "MAX_POOL_2D" and _is_non_negative(x)):
        return with_padding(draft.pad(x, [(0, 0), *pads, (0, 0)]), "valid")
    if not can_skip_pads(step):
        reason = f"LiteRT cannot pad this pool by {pads} unless its input is a relu's"
        raise refusal("max pool", step.where, reason)
    everywhere = with_padding(x, "same", x.shape, strides=(1, 1))
    return with_padding(everywhere, "valid", window=(1, 1))


def _layout(step: Step, padding: Any, strides: Any = None) -> extend.Window:
    options = step.options
    window = options.get("window") or step.weights.shape[1:3]
    strides, dilation = strides or options["strides"], options.get("dilation", 1)
    return extend.Window.over("convert", step.inputs[0].shape, window, strides, padding, dilation)


def _is_padded_as(step: Step, name: str, strides: Any = None) -> bool:
    """Whether the step's windows are among those that this padding gives, and start with them."""
    try:
        starts = [before for before, _ in _layout(step, name, strides).padding]
        fits = _layout(step, name).output == step.shape[1:3]
    except ValueError:  # Without padding the window does not fit.
        return False
    return fits and starts == [before for before, _ in step.options["pads"]]


def can_skip_pads(pool: Step) -> bool:
    """Whether "same" padding gives this pool, perhaps as a dense pool that is then subsampled."""
    return _is_padded_as(pool, "same") or _is_padded_as(pool, "same", (1, 1))


def share_inside(pool: Step) -> np.ndarray:
    """The share of each window that lies inside the image, in the shape of the pool's output."""
    window, shares = _layout(pool, pool.options["pads"]), []
    for i, (before, _) in enumerate(window.padding):
        starts = np.arange(window.output[i]) * window.strides[i] - before
        ends = np.minimum(starts + window.shape[i], window.size[i])
        shares.append((ends - np.maximum(starts, 0)) / window.shape[i])
    return np.outer(*shares)[None, :, :, None]


def _is_non_negative(step: Step) -> bool:
    while step.kind == "QUANTIZE" or not (has_free_output(step) or step.kind in _POSITIVE):
        if len(step.inputs) > 1:
            return all(map(_is_non_negative, step.inputs))
        if step.kind == "TANH":
            return False
        step = step.inputs[0]
    return step.kind in _POSITIVE or step.options.get("activation") in ("relu", "relu6")


_POSITIVE = ("RELU", "RELU6", "LOGISTIC", "SOFTMAX")


def has_free_output(step: Step) -> bool:
    """Whether the output may have any parameters."""
    return step.kind not in LAYER_TYPES or LAYER_TYPES[step.kind].output == "own"
