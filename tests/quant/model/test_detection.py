"""SSD post-processing against the live runtimes, its gradients, and damage to its options."""

import jax
import numpy as np
import pytest

import quant
from tests.quant.oracles import Op, Tensor, build_tflite, constant, run_tflite
from tests.quant.recurrent.checks import assert_shards_by_example, slow

flexbuffers = pytest.importorskip("flatbuffers.flexbuffers")

ANCHORS, CLASSES = 61, 6
OPTIONS = {
    "num_classes": CLASSES,
    "max_detections": 12,
    "max_classes_per_detection": 1,
    "nms_score_threshold": 0.5,
    "nms_iou_threshold": 0.25,
    "y_scale": 10.0,
    "x_scale": 7.0,
    "h_scale": 5.0,
    "w_scale": 3.0,
}
REGULAR = {"use_regular_nms": True}


def detector(dtypes=("float32", "float32"), background=1, width=4, custom=None, **options):
    """The op, with `dtypes` for its boxes and its scores. An option of `None` is left out."""
    rng = np.random.default_rng(1)
    real = np.hstack([rng.integers(1, 8, (ANCHORS, 2)), rng.integers(2, 5, (ANCHORS, 2))]) / 8
    boxes, anchors = Tensor((1, ANCHORS, width), dtypes[0]), constant(real.astype(np.float32))
    scores = Tensor((1, ANCHORS, CLASSES + background), dtypes[1])
    if dtypes[0] != "float32":
        boxes.scale, boxes.zero_point = 0.013, 120
        anchors = constant(np.rint(real / 0.007 + 3).astype(dtypes[0]), 0.007, 3)
    if dtypes[1] != "float32":
        scores.scale, scores.zero_point = 0.0043, 13
    options = {name: value for name, value in (OPTIONS | options).items() if value is not None}
    custom = bytes(flexbuffers.Dumps(options)) if custom is None else custom
    results = [Tensor((), np.float32) for _ in range(4)]
    return Op("TFLite_Detection_PostProcess", [boxes, scores, anchors], results, custom=custom)


def examples(rng, op, count=48):
    """Boxes and scores with many ties, from no detection in the first example to many in the last.

    A third of the examples have the anchors as their boxes, whose overlaps tie with the threshold.
    """
    boxes, scores = ((count, *x.shape[1:]) for x in op.inputs[:2])
    boxes = rng.normal(size=boxes) * (np.arange(count) % 3)[:, None, None]
    scores = rng.integers(0, 9, scores) / 8 * (rng.random(scores) < 0.9)
    scores *= rng.random((*scores.shape[:2], 1)) < np.linspace(0, 1, count)[:, None, None] ** 3
    return [
        (real if x.scale is None else (real / x.scale + x.zero_point).clip(0, 255)).astype(x.dtype)
        for real, x in zip((boxes, scores), op.inputs, strict=False)
    ]


def load(op, runtime="litert_reference"):
    return quant.tflite.load(build_tflite([op]), runtime)


@pytest.mark.parametrize(
    ("runtime", "options"),
    [
        ("litert_reference", {"dtypes": ("uint8", "uint8"), "width": 6}),
        slow("litert_xnnpack", {"max_classes_per_detection": 4, "max_detections": 70}),
        slow("tflite_micro", {**REGULAR, "detections_per_class": 3, "background": 0}),
    ],
)
def test_detections_have_the_runtimes_bits_and_unused_rows_are_zeros(rng, runtime, options):
    op, given = detector(**options), OPTIONS | options
    inputs, per_box = examples(rng, op), given["max_classes_per_detection"]
    *actual, counts = load(op, runtime)(*inputs)
    for result, found in zip(op.outputs, [*actual, counts], strict=True):
        result.shape = (1, *found.shape[1:])  # TFLite Micro cannot resize them.
    *expected, wanted = run_tflite(build_tflite([op]), inputs, runtime, one_by_one=True)

    np.testing.assert_array_equal(counts, wanted, strict=True)
    assert len(np.unique(wanted)) > 4
    box, column = np.divmod(
        np.arange(expected[1].shape[1]), 1 if "use_regular_nms" in given else per_box
    )
    used = (box < wanted[:, None]) & (column < CLASSES)
    for found, rows in zip(actual, expected, strict=True):
        np.testing.assert_array_equal(np.asarray(found)[used], rows[used], strict=True)
        assert not np.asarray(found)[~used].any()


@pytest.mark.slow
def test_examples_may_lie_on_several_devices(rng):
    op = detector(max_classes_per_detection=2)
    assert_shards_by_example(load(op), *examples(rng, op, 4))


@pytest.mark.slow
@pytest.mark.unoptimized
def test_gradients_reach_just_the_chosen_boxes_and_scores(rng):
    op = detector(("uint8", "uint8"), **REGULAR, nms_score_threshold=0.97)
    model, anchors = load(op), op.inputs[2]
    assert not model.weights()
    encodings = (rng.integers(-90, 90, (1, ANCHORS, 4)) * 0.013).astype(np.float32)
    scores = (rng.integers(0, 200, (1, ANCHORS, CLASSES + 1)) * 0.0043).astype(np.float32)
    picks = {(7, 2): 240, (30, 5): 235}
    for (anchor, label), steps in picks.items():
        scores[0, anchor, 1 + label] = steps * 0.0043

    results, pull_back = jax.vjp(model, encodings, scores)
    assert results[3] == 2
    cotangents = tuple(rng.normal(size=y.shape).astype(np.float32) for y in results)
    by_encodings, by_scores = np.zeros_like(encodings), np.zeros_like(scores)
    scales = np.array([OPTIONS[f"{axis}_scale"] for axis in "yxhw"])
    for row, (anchor, label) in enumerate(picks):
        size = (anchors.data[anchor, 2:] - anchors.zero_point) * anchors.scale
        low, high = np.split(cotangents[0][0, row], 2)
        half = np.exp(encodings[0, anchor, 2:] / scales[2:]) * size / 2
        by_encodings[0, anchor] = np.hstack([(low + high) * size, (high - low) * half]) / scales
        by_scores[0, anchor, 1 + label] = cotangents[2][0, row]
    for actual, expected in zip(pull_back(cotangents), (by_encodings, by_scores), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_classes": None}, "num_classes must be positive"),
        ({"num_classes": 3}, "the scores must have shape"),
        ({"num_classes": "six"}, "num_classes must be a number"),
        ({"max_detections": -1}, "max_detections must be positive"),
        ({"max_detections": 2**30}, "at most 1048576 rows"),
        ({"max_detections": 2**40}, "max_detections must fit int32"),
        ({"max_detections": np.nan}, "max_detections must fit int32"),
        ({**REGULAR, "detections_per_class": 0}, "detections_per_class must be positive"),
        ({"nms_iou_threshold": 1.5}, "IoU threshold must be in"),
        ({"nms_score_threshold": np.nan}, "score threshold must be a number"),
        ({"h_scale": None}, "scales must be neither zero nor huge"),
        ({"h_scale": 1e38}, "scales must be neither zero nor huge"),
        ({"width": 3}, "the boxes must have shape"),
        ({"dtypes": ("int8", "int8")}, "not supported: TFLite_Detection_PostProcess from int8"),
        ({"custom": b""}, "must be a FlexBuffers map"),
        ({"custom": bytes(flexbuffers.Dumps([1, 2]))}, "must be a FlexBuffers map"),
        ({f"extra{i}": 0 for i in range(300)}, "at most 256 keys"),
        ({"notes": "?" * 70_000}, "at most 65536 bytes"),
    ],
)
def test_load_names_an_absurd_option(options, message):
    with pytest.raises(ValueError, match=f"^load: .*{message}"):
        load(detector(**options))


def test_tflite_micro_takes_floats_and_one_class_for_each_box():
    with pytest.raises(ValueError, match=r"would ignore or refuse: .* with quantized inputs"):
        load(detector(("float32", "uint8")), "tflite_micro")
    with pytest.raises(ValueError, match=r"would ignore or refuse: .* several classes for each"):
        load(detector(max_classes_per_detection=2), "tflite_micro")


def test_damaged_options_load_or_get_a_value_error(rng):
    op = detector(**REGULAR, detections_per_class=3)
    data, size, refused = build_tflite([op]), len(op.custom), 0
    start = data.index(op.custom)
    for position in [*range(size), *rng.integers(size - 90, size, 300)]:
        damaged = bytearray(data)
        damaged[start + position] = rng.choice([0, 255, *rng.integers(256, size=2)])
        try:
            model = quant.tflite.load(damaged)
        except ValueError as error:
            assert "is corrupt: in layer 0, TFLite_Detection_PostProcess: " in str(error)
            refused += 1
        else:
            assert 0 < model.outputs[1].shape[1] <= 2**20
    assert refused > size / 2
