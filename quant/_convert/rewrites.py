"""Folding and fusing: every layer saved is one rounding less.

Each rule takes a step and returns an equal one to replace it, or `None`.
"""

from dataclasses import replace
from math import prod
from typing import Any

import numpy as np

from quant._convert import draft, lowering
from quant._convert.draft import WEIGHTED, Sole, Step, affine, compact

_LAYOUT = ("RESHAPE", "TRANSPOSE")
_POOLS = ("AVERAGE_POOL_2D", "MAX_POOL_2D")


def simplify(outputs: list[Step]) -> list[Step]:
    """The same function in few layers, all of them a model's."""
    folds = _merge, _absorb_pad, _fold_back, _skip_padding, _sink_affine, _fold_forward
    limits = lowering.transpose, lowering.concatenation
    outputs = draft.rewrite(outputs, _drop_identity, *folds, _absorb_layout, *limits)
    outputs = draft.rewrite(outputs, lowering.affine, _fuse_activation, _hoist_activation)
    return draft.rewrite(outputs, lowering.resize, lowering.padding, _drop_identity, _pin)


def _drop_identity(step: Step, _: Sole) -> Step | None:
    if step.kind == "affine":
        same = _is_one(step.weights) and not step.bias.any()
    elif step.kind in _POOLS:
        same = step.options["window"] == step.options["strides"] == (1, 1)
    else:
        same = step.kind == "RESHAPE"
    return step.inputs[0] if same and step.shape == step.inputs[0].shape else None


def _is_one(scale: np.ndarray) -> bool:
    return np.allclose(scale, 1, rtol=0, atol=2e-7)


def _merge(step: Step, sole: Sole) -> Step | None:
    """Two steps of one kind in a row."""
    if not step.inputs or (x := step.inputs[0]).kind != step.kind:
        return None
    if step.kind == "affine":
        return affine(x.inputs[0], x.weights * step.weights, x.bias * step.weights + step.bias)
    if step.kind == "RESHAPE":
        return draft.reshape(x.inputs[0], step.shape)
    if not sole(x):
        return None
    first, second = x.options, step.options
    options: dict[str, Any]
    if step.kind == "PAD":
        return draft.pad(x.inputs[0], np.add(first["widths"], second["widths"]).tolist())
    if step.kind == "MEAN":
        options = {"axes": tuple(sorted({*first["axes"], *second["axes"]}))}
    elif step.kind in _POOLS and not np.any([first["pads"], second["pads"]]):
        if first["window"] != first["strides"] or second["window"] != second["strides"]:
            return None
        window = tuple(np.multiply(first["window"], second["window"]).tolist())
        options = {"window": window, "strides": window}
    elif step.kind == "resize":
        options = {"matches": [match for match in first["matches"] if match in second["matches"]]}
        twice = np.not_equal(x.inputs[0].shape, x.shape) & np.not_equal(x.shape, step.shape)
        if twice.any() or not options["matches"]:
            return None
    else:
        return None
    return replace(step, inputs=list(x.inputs), options=second | options)


def _absorb_pad(step: Step, _: Sole) -> Step | None:
    if step.kind not in (*WEIGHTED[:2], "AVERAGE_POOL_2D") or step.inputs[0].kind != "PAD":
        return None
    _, *spatial, channels = step.inputs[0].options["widths"]
    if any(channels) or step.options.get("skip_pads"):
        return None
    pads = tuple(map(tuple, np.add(step.options["pads"], spatial).tolist()))
    return replace(step, inputs=list(step.inputs[0].inputs), options=step.options | {"pads": pads})


def _per_channel(step: Step) -> tuple[np.ndarray, np.ndarray] | None:
    """The scale and offset of an affine step as vectors, if they vary only by channel."""
    if step.kind != "affine" or step.shape != step.inputs[0].shape:
        return None
    if any(prod(v.shape[:-1]) > 1 for v in (step.weights, step.bias)):
        return None
    scale, offset = (np.broadcast_to(v.ravel(), step.shape[-1:]) for v in (step.weights, step.bias))
    return scale, offset


def _fold_back(step: Step, sole: Sole) -> Step | None:
    """Biases and batch norm, into the layer before."""
    if (terms := _per_channel(step)) is None:
        return None
    (scale, offset), (x,) = terms, step.inputs
    if x.kind not in WEIGHTED or not sole(x):
        return None
    weights = x.weights * scale.reshape(-1, *[1] * (x.weights.ndim - 1))
    steps = None if x.steps is None else x.steps * abs(scale)
    return replace(x, weights=weights, bias=x.bias * scale + offset, steps=steps)


def _skip_padding(step: Step, sole: Sole) -> Step | None:
    """An average whose divisor is the count of cells inside the image."""
    if step.kind != "affine" or (x := step.inputs[0]).kind != "AVERAGE_POOL_2D" or not sole(x):
        return None
    if x.options.get("skip_pads") or prod(step.weights.shape[1:3]) == 1:
        return None
    scale = compact(step.weights * lowering.share_inside(x), rtol=1e-6)
    if prod(scale.shape[1:3]) > 1 or not lowering.can_skip_pads(x):
        return None
    return affine(replace(x, options=x.options | {"skip_pads": True}), scale, step.bias)


def _sink_affine(step: Step, sole: Sole) -> Step | None:
    """Move an affine step toward the layer that can fold it."""
    if step.kind not in (*_LAYOUT, "MEAN", *_POOLS) or (x := step.inputs[0]).kind != "affine":
        return None
    if x.shape != x.inputs[0].shape or not sole(x):
        return None
    terms = [x.weights, x.bias]
    if step.kind == "RESHAPE":
        terms = [
            v if v.size == 1 else np.broadcast_to(v, x.shape).reshape(step.shape) for v in terms
        ]
        terms = [v.item() if v.size == 1 else compact(v) for v in terms]
        if any(np.ndim(v) and len(v) > 1 for v in terms):
            return None  # It would vary along an axis that grows with the batch.
    elif step.kind == "TRANSPOSE":
        terms = [v.transpose(step.options["permutation"]) for v in terms]
    else:
        varies = any(v.shape[i] > 1 for v in terms for i in step.options.get("axes", (1, 2)))
        flips = step.kind == "MAX_POOL_2D" and (x.weights < 0).any()
        if varies or flips or (np.any(step.options.get("pads", 0)) and x.bias.any()):
            return None
    return affine(replace(step, inputs=list(x.inputs)), *terms)


def _fold_forward(step: Step, sole: Sole) -> Step | None:
    """Input normalization, into the layer after."""
    if step.kind not in WEIGHTED or (x := step.inputs[0]).kind != "affine":
        return None
    width = step.weights.shape[-1]
    if step.kind == "FULLY_CONNECTED" and not step.options["keep_num_dims"]:
        if x.shape != x.inputs[0].shape:
            return None
        scale, offset = (np.broadcast_to(v, x.shape).ravel() for v in (x.weights, x.bias))
    elif (terms := _per_channel(x)) is not None:
        scale, offset = terms
    else:
        return None

    if width > 1 and draft.has_outliers(scale):
        return None  # As batch norm gives a dead channel, whose weights would swamp the rest.

    source = x.inputs[0]
    if np.any(step.options.get("pads", 0)) and offset.any():
        # Padding is zero after the offset, so that one addition has to stay.
        if _is_one(scale) or not scale.all() or draft.has_outliers(1 / scale) or not sole(x):
            return None
        source, offset = affine(source, 1, offset / scale), 0 * offset

    def by_output(v: np.ndarray) -> np.ndarray:
        """The entries of `v` that each output channel reads, shaped like the weights."""
        groups = v.reshape(-1, width).repeat(len(step.weights) * width // v.size, 0)
        return groups.reshape(len(groups), *[1] * (step.weights.ndim - 2), width)

    steps = step.steps
    if steps is not None:
        factors = compact(abs(by_output(scale)).reshape(len(steps), width))
        if factors.shape[1] > 1:
            return None  # The learned grid would not survive.
        steps = steps * factors[:, 0]
    bias = step.bias + (step.weights * by_output(offset)).reshape(len(step.weights), -1).sum(1)
    weights = step.weights * by_output(scale)
    return replace(step, inputs=[source], weights=weights, bias=bias, steps=steps)


def _absorb_layout(step: Step, _: Sole) -> Step | None:
    """A dense layer flattens its input itself, and can take it in any order."""
    if step.kind != "FULLY_CONNECTED" or step.options["keep_num_dims"]:
        return None
    x, weights = step.inputs[0], step.weights
    if x.kind not in _LAYOUT or x.inputs[0].shape[0] != 1:
        return None
    if x.kind == "TRANSPOSE":
        inverse = np.argsort(x.options["permutation"])
        weights = weights.reshape(-1, *x.shape[1:]).transpose(inverse).reshape(weights.shape)
    return replace(step, inputs=list(x.inputs), weights=weights)


def _fuse_activation(step: Step, sole: Sole) -> Step | None:
    if step.kind not in ("RELU", "RELU6") or not sole(x := step.inputs[0]):
        return None
    if x.kind not in (*WEIGHTED, "ADD", "SUB", "MUL") or x.options["activation"]:
        return None
    return replace(x, options=x.options | {"activation": step.kind.lower()})


def _hoist_activation(step: Step, sole: Sole) -> Step | None:
    """Move a relu toward the layer that can fuse it, past steps that it commutes with."""
    commuting = (*_LAYOUT, "MAX_POOL_2D", *["QUANTIZE"] * (step.kind == "RELU"))
    if step.kind not in ("RELU", "RELU6") or (x := step.inputs[0]).kind not in commuting:
        return None
    if not sole(x):
        return None
    return replace(x, inputs=[replace(step, inputs=list(x.inputs), shape=x.inputs[0].shape)])


def _pin(step: Step, sole: Sole) -> Step | None:
    """Give learned parameters to the layer that makes the values, sparing a requantization."""
    if step.kind != "QUANTIZE":
        return None
    maker = step.inputs[0]
    while sole(maker) and maker.kind in (*_LAYOUT, "MAX_POOL_2D", "PAD"):
        maker = maker.inputs[0]
    if not sole(maker) or maker.pinned is not None or not lowering.has_free_output(maker):
        return None
    maker.pinned = step.pinned
    return step.inputs[0]
