"""The values and derivatives of every case in the table of layers, against its float reference.

The cases run side by side in one model, which is compiled once. Each has its own inputs and
constants, so a failure names the cases at fault. Expected derivatives are finite differences of the
reference in float64, along random directions.
"""

import zlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import quant
from quant.tflite import _operators
from tests.quant.model.layer_cases import DTYPES, add_layer, real
from tests.quant.model.layer_table import ELSEWHERE, OPERATORS, cases
from tests.quant.models import Builder
from tests.quant.oracles import Op, Tensor, build_tflite

ACTIVATIONS = {
    None: (-np.inf, np.inf),
    "RELU": (0, np.inf),
    "RELU6": (0, 6),
    "RELU_N1_TO_1": (-1, 1),
}
NUDGE = 1e-6
"""The step of the finite differences."""

pytestmark = pytest.mark.slow


class Expected:
    """What one result of a layer should be.

    Attributes:
        value: The reference's result, clipped to the activation's bounds and the tensor's range.
        tolerance: How far from it the actual result may lie.
        held: Where the fused activation clipped it.
        saturated: Where the tensor's range did.
        clipped: Where either did, so that its derivative is zero.
        unsure: Where rounding decides whether it is clipped, or the reference has a kink.
    """

    def __init__(self, tensor, unclipped, kinked, activation, steps):
        step = 0 if tensor.scale is None else float(tensor.scale)
        self.tolerance = steps * step + 1e-5 * (1 + abs(unclipped))
        low, high = ACTIVATIONS[activation]
        self.value = np.clip(unclipped, low, high)
        self.held = self.value != unclipped
        self.saturated = np.zeros_like(self.held)
        edges = [low, high]
        if tensor.scale is not None:
            codes = np.iinfo(tensor.dtype)
            least, most = real(tensor, np.array([codes.min, codes.max]))
            edges += [least - step / 2, most + step / 2]
            self.saturated = (self.value < least - step / 2) | (self.value > most + step / 2)
            self.value = np.clip(self.value, least, most)
        self.clipped = self.held | self.saturated
        self.unsure = kinked | np.any([abs(unclipped - e) <= self.tolerance for e in edges], 0)


class Trial:
    """One case with random operands and cotangents, and what the reference makes of them."""

    def __init__(self, kind, operator, case, dtype, batch):
        self.operator, self.case, self.batch = operator, case, batch
        self.name = f"{kind}, {case.name}"
        self.rng = np.random.default_rng(zlib.crc32(self.name.encode()))
        inputs = {}
        self.op = add_layer(Builder(dtype, self.rng), kind, operator, case, inputs)
        self.inputs = list(inputs.values())

        self.operands = {}
        for i, tensor in enumerate(self.op.inputs):
            if tensor is not None:
                tensor.name = f"{self.name}: operand {i}"
        for spec, tensor in inputs.items():
            examples = [spec.draw(self.rng, tensor) for _ in range(batch)]
            self.operands[tensor.name] = np.concatenate(examples)
        for tensor in self.op.inputs:
            if tensor is not None and tensor.data is not None:
                self.operands[tensor.name] = real(tensor, tensor.data)
        # A single number is no weight, and so has no derivative.
        self.floats = [name for name, x in self.operands.items() if x.dtype.kind == "f" and x.ndim]

        self.tangents = self.direction(self.floats)
        activation = case.options.get("fusedActivationFunction")
        self.expected, self.cotangents = {}, {}
        here, ahead, behind = (self.reference(self.tangents, by) for by in (0, NUDGE, -NUDGE))
        for tensor in self.op.outputs:
            name = tensor.name
            kinked = abs(ahead[name] - 2 * here[name] + behind[name]) > 1e-4 * NUDGE
            self.expected[name] = Expected(tensor, here[name], kinked, activation, operator.steps)
            cotangent = self.rng.normal(size=kinked.shape).astype(np.float32)
            self.cotangents[name] = np.where(self.expected[name].unsure, np.float32(0), cotangent)
        self.differentiable = any(y.dtype.kind == "f" for y in here.values())

    def direction(self, names):
        shapes = {name: self.operands[name].shape for name in names}
        return {name: np.float32(self.rng.normal(size=shape)) for name, shape in shapes.items()}

    def reference(self, direction, by):
        """The unclipped results of each example alone, with the operands moved `by * direction`."""
        moved = self.operands | {
            name: np.float64(self.operands[name]) + by * np.float64(tangent)
            for name, tangent in direction.items()
        }
        runs = []
        for example in range(self.batch):
            operands = [self._operand(tensor, moved, example) for tensor in self.op.inputs]
            runs.append(self.operator.evaluate(self.case, operands))
        results = zip(self.op.outputs, zip(*runs, strict=True), strict=True)
        return {tensor.name: np.concatenate(parts) for tensor, parts in results}

    def _operand(self, tensor, values, example):
        if tensor is None:
            return None
        x = values[tensor.name]
        if tensor in self.inputs:
            x = np.split(x, self.batch)[example]
        if x.dtype.kind == "f":
            x = np.asarray(x, np.float64)
        if self.operator.moves_codes and tensor.scale is not None:
            return real(self.op.outputs[0], x / float(tensor.scale) + tensor.zero_point)
        return x

    def derivative(self, direction):
        """The derivative of each result along `direction`, which is zero where it is clipped."""
        ahead, behind = self.reference(direction, NUDGE), self.reference(direction, -NUDGE)
        return {
            name: np.where(expected.clipped, 0, (ahead[name] - behind[name]) / (2 * NUDGE))
            for name, expected in self.expected.items()
        }

    def value_faults(self, results):
        for name, expected in self.expected.items():
            if results[name].shape != expected.value.shape:
                yield f"{name} has shape {results[name].shape}, not {expected.value.shape}"
            else:
                yield from mismatches(name, results[name], expected.value, expected.tolerance)

    def tangent_faults(self, tangents):
        for name, want in self.derivative(self.tangents).items():
            got = np.where(self.expected[name].unsure, want, tangents[name])
            yield from mismatches(f"the tangent of {name}", got, want, 1e-4 * (1 + abs(want)))

    def gradient_faults(self, gradients, names):
        """`gradient . direction` must be `cotangent . derivative(direction)`, for each operand."""
        for name in names:
            if not self.differentiable:
                if np.any(gradients[name]):
                    yield f"{name} gets a gradient through an integer result"
                continue
            for _ in range(2):
                direction = self.direction([name])
                slopes = self.derivative(direction)
                terms = np.concatenate([(self.cotangents[y] * slopes[y]).ravel() for y in slopes])
                got, want = np.sum(np.float64(gradients[name]) * direction[name]), terms.sum()
                if not terms.any():
                    yield f"{name} has no gradient in the reference, so the case shows nothing"
                elif not abs(got - want) <= 1e-4 * np.linalg.norm(terms):
                    yield f"the gradient in {name} is {got:.6g} along a direction, not {want:.6g}"
                    break


def mismatches(what, got, want, tolerance):
    wrong = ~(abs(got - want) <= tolerance)
    if wrong.any():
        first = tuple(map(int, np.argwhere(wrong)[0]))
        yield (
            f"{what} is wrong in {wrong.sum()} of {wrong.size} elements: "
            f"{got[first]:.6g} at {first}, not {want[first]:.6g}"
        )


def assert_no_faults(faults):
    if faults:
        pytest.fail("\n".join(faults), pytrace=False)


def make_trials(dtype, batch):
    return [Trial(*entry, dtype, batch) for entry in cases(dtype)]


def load(ops):
    return quant.tflite.load(build_tflite(ops))


def merged(dicts):
    return {name: value for some in dicts for name, value in some.items()}


def float_operands(trials):
    return {name: np.float32(t.operands[name]) for t in trials for name in t.floats}


def real_results(model, operands):
    """The model's results as floats, from its inputs and any new weights. All go by name."""
    weights = dict(operands)
    inputs = [weights.pop(port.name) for port in model.inputs]
    results = model.with_weights(weights)(*inputs)
    return {
        port.name: y.dequantize() if isinstance(y, quant.QArray) else y.astype(jnp.float32)
        for port, y in zip(model.outputs, results, strict=True)
    }


def run_once(f, *args):
    """`f(*args)` in NumPy arrays, compiled in haste."""
    compiled = jax.jit(f, compiler_options={"xla_backend_optimization_level": 0})
    return jax.device_get(compiled(*args))


def check_reverse_mode(trials, function, varied):
    """Check the results of `function(operands)`, and its gradient in the operands named."""
    operands = merged(trial.operands for trial in trials)
    fixed = {t.name: operands[t.name] for trial in trials for t in trial.inputs}

    def results_and_gradients(fixed, varied, cotangents):
        results, pull_back = jax.vjp(lambda varied: function(fixed | varied), varied)
        return results, pull_back(cotangents)[0]

    cotangents = merged(trial.cotangents for trial in trials)
    results, gradients = run_once(results_and_gradients, fixed, varied, cotangents)
    faults = []
    for trial in trials:
        faults += trial.value_faults(results)
        faults += trial.gradient_faults(gradients, [n for n in trial.floats if n in varied])
    assert_no_faults(faults)


def check_inputs_and_constants(trials):
    model, operands = load([trial.op for trial in trials]), float_operands(trials)
    weights = model.weights()
    assert weights.keys() == operands.keys() - {port.name for port in model.inputs}
    for name, weight in weights.items():
        np.testing.assert_allclose(weight, operands[name], rtol=1e-6, err_msg=name)
    check_reverse_mode(trials, lambda operands: real_results(model, operands), operands)


def test_every_supported_operator_has_an_entry():
    assert sorted([*OPERATORS, *ELSEWHERE]) == sorted(_operators.OPERATORS)
    assert {kind for dtype in DTYPES for kind, _, _ in cases(dtype)} == OPERATORS.keys()


def test_the_cases_clip_some_results_and_leave_most():
    faults, saturating = [], set()
    for dtype in DTYPES:
        for trial in make_trials(dtype, batch=3):
            for name, expected in trial.expected.items():
                sure = ~expected.unsure
                if np.any(expected.saturated & sure):
                    saturating.add(trial.op.name)
                if expected.saturated.mean() > 0.5 or sure.mean() < 0.25:
                    faults.append(f"{name} is mostly out of range or unsure in {dtype.__name__}")
                fused = "fusedActivationFunction" in trial.case.options
                if fused and not np.any(expected.held & sure):
                    faults.append(f"{name} never meets its activation in {dtype.__name__}")
    assert_no_faults(faults)
    assert saturating >= {kind for kind, operator in OPERATORS.items() if operator.clips}


@pytest.mark.parametrize("dtype", [np.float32, np.int8, np.uint8])
def test_values_and_gradients_of_a_batch(dtype):
    check_inputs_and_constants(make_trials(dtype, batch=3))


def test_values_and_gradients_of_one_example():
    check_inputs_and_constants(make_trials(np.int8, batch=1))


def test_forward_mode():
    trials = make_trials(np.int8, batch=2)
    model = load([trial.op for trial in trials])

    def push_forward(operands, tangents):
        return jax.jvp(lambda operands: real_results(model, operands), [operands], [tangents])[1]

    tangents = run_once(push_forward, float_operands(trials), merged(t.tangents for t in trials))
    assert_no_faults([fault for trial in trials for fault in trial.tangent_faults(tangents)])


def test_values_and_gradients_of_a_batch_that_runs_in_chunks():
    batch, width = 7, 2**20
    trials = make_trials(np.int8, batch)
    # One wide layer leaves room in a chunk for only a few examples of all the others.
    wide = Tensor((1, width), scale=1.0, name="wide input")
    widened = Tensor((1, width), scale=1.0, name="wide result")
    model = load([*(trial.op for trial in trials), Op("RELU", [wide], [widened])])

    def function(inputs):
        results = real_results(model, inputs | {wide.name: jnp.zeros((batch, width), np.int8)})
        del results[widened.name]
        return results

    names = {port.name for port in model.inputs}
    inputs = {name: x for name, x in float_operands(trials).items() if name in names}
    assert "scan[" in str(jax.make_jaxpr(function)(inputs))
    check_reverse_mode(trials, function, inputs)
