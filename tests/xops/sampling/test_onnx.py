"""ONNX's node cases, and the two box ops against ONNX Runtime."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import xops
from tests import helpers
from tests.onnx_cases import node_cases
from tests.quant.oracles import run_onnx

LEFT_OUT = {"test_roialign_mode_max": "roi_align takes the mean of a bin's samples"}


def grid_sample(x, grid, *, mode="linear", padding_mode="zeros", align_corners=0):
    options = {"method": mode, "padding": padding_mode, "align_corners": bool(align_corners)}
    return xops.grid_sample(x, grid, channels_first=True, **options)


def affine_grid(theta, size, *, align_corners=0):
    return xops.affine_grid(theta, size[2:], align_corners=bool(align_corners))


def roi_align(x, boxes, ids, **attributes):
    return xops.roi_align(
        x,
        boxes,
        ids,
        (attributes["output_height"], attributes["output_width"]),
        scale=attributes["spatial_scale"],
        samples=attributes["sampling_ratio"],
        aligned=attributes["coordinate_transformation_mode"] == "half_pixel",
        channels_first=True,
    )


@pytest.mark.unoptimized
@pytest.mark.parametrize(
    ("op_type", "adapter", "count"),
    [("GridSample", grid_sample, 18), ("AffineGrid", affine_grid, 4), ("RoiAlign", roi_align, 3)],
)
def test_node_cases(op_type, adapter, count):
    assert len(node_cases(op_type)) == count
    cases = [case for case in node_cases(op_type) if case.name not in LEFT_OUT]

    def run(xs):
        return [adapter(x, *c.inputs[1:], **c.attributes) for x, c in zip(xs, cases, strict=True)]

    for case, result in zip(cases, jax.jit(run)([c.inputs[0] for c in cases]), strict=True):
        np.testing.assert_allclose(
            result, case.outputs[0], case.rtol, case.atol, err_msg=case.name, strict=True
        )


def suppress(boxes, scores, max_count, iou_threshold, score_threshold, center_point_box=0):
    """Rows of an image, a class and a box."""
    if center_point_box:
        center, side = np.split(boxes, 2, -1)
        boxes = np.concatenate([center - side / 2, center + side / 2], -1)
    limits = {"iou_threshold": iou_threshold.item(), "score_threshold": score_threshold.item()}
    return [
        [*place, index]
        for place in np.ndindex(scores.shape[:2])
        for indices, count in [
            xops.non_max_suppression(boxes[place[0]], scores[place], max_count.item(), **limits)
        ]
        for index in indices.tolist()[: int(count)]
    ]


@pytest.mark.unoptimized
def test_node_cases_of_suppression():
    cases = node_cases("NonMaxSuppression")
    assert len(cases) == 11
    for case in cases:
        assert suppress(*case.inputs, **case.attributes) == case.outputs[0].tolist(), case.name


@pytest.mark.parametrize(
    ("size", "scale", "samples", "mode"),
    [((7, 5), 0.25, 2, "half_pixel"), ((1, 6), 1.0, 3, "output_half_pixel")],
)
def test_roi_align_matches_onnxruntime(size, scale, samples, mode, rng):
    x, ids = rng.normal(size=(3, 2, *size)).astype(np.float32), rng.integers(3, size=200)
    boxes = np.float32(rng.uniform(-3, 9, (200, 4)) / scale)  # Most are inverted along some axis.
    boxes[:20, 2:] = boxes[:20, :2]
    attributes = {"output_height": 3, "output_width": 2, "coordinate_transformation_mode": mode}
    attributes |= {"spatial_scale": scale, "sampling_ratio": samples}
    expected = run_onnx("RoiAlign", [x, boxes, ids], **attributes)
    helpers.assert_near(roi_align(x, boxes, ids, **attributes), expected)


def crowd(rng, count):
    """Boxes on a coarse lattice, so that some are empty and many overlaps equal the threshold."""
    corners = rng.integers(0, 40, (count, 2))
    boxes = np.concatenate([corners, corners + rng.integers(-8, 9, (count, 2))], -1)
    return np.float32(boxes), np.float32(rng.integers(0, 50, count) / 50)


@pytest.mark.parametrize("max_count", [300, 1500])
def test_suppression_matches_onnxruntime_with_ties_and_empty_boxes(max_count, rng):
    f = jax.jit(partial(xops.non_max_suppression, max_count=max_count))
    for iou, lowest in [(0.5, -1), (0.25, 0.3), (1 / 3, 0), (0, -1), (1, 0.1), (0.1, 2)]:
        boxes, scores = crowd(rng, 1500)
        options = np.int64([max_count]), np.float32([iou]), np.float32([lowest])
        rows = run_onnx("NonMaxSuppression", [boxes[None], scores[None, None], *options])
        limits = {"iou_threshold": jnp.float32(iou), "score_threshold": jnp.float32(lowest)}
        indices, count = f(boxes, scores, **limits)
        assert count == len(rows)
        assert indices.tolist() == rows[:, 2].tolist() + [-1] * (max_count - len(rows))
