"""Following the rows, channels and blocks of quantized operands through a float function.

Shapes cannot tell where they go, as a square transpose shows. So this reads the function's jaxpr.
Past a primitive that it cannot follow, no two elements share their parameters.
"""

from collections.abc import Sequence

from jax.extend.core import JaxprEqn, Literal, Var

from quant._jaxpr.walker import AnyJaxpr, Walker
from quant._tensor.blocks import ALL, EACH, Run, Runs, common_run, common_runs
from quant._tensor.layout import unchanged_ends
from xops.extend import Nested

_SHIFTING = {"rev", "sort", "pad"}  # They move elements out of their blocks, whatever the shape.


def track(jaxpr: AnyJaxpr, operands: Sequence[Runs | None]) -> list[Runs | None]:
    """The runs of a jaxpr's results. `None` is for an array that comes from no quantized one."""
    return _Tracker().walk(jaxpr, operands)


class _Tracker(Walker[Runs | None]):
    def constant(self, value: object) -> None:
        return None

    def visit(self, equation: JaxprEqn, operands: list[Runs | None]) -> Sequence[Runs | None]:
        if all(runs is None for runs in operands):
            return [None] * len(equation.outvars)
        nested = Nested.of(equation)
        if nested and nested.kind in ("call", "checkpoint", "custom_derivative"):
            return super().visit(equation, operands)
        return self.apply(equation, operands)

    def apply(self, equation: JaxprEqn, operands: list[Runs | None]) -> Sequence[Runs | None]:
        nested, results = Nested.of(equation), []
        for shape in map(_shape, equation.outvars):
            runs = None if nested and nested.bodies else _moved(equation, operands, shape)
            pairs = zip(runs or (EACH,) * len(shape), shape, strict=True)
            results.append(tuple(None if size == 1 else run for run, size in pairs))
        return results


def _moved(equation: JaxprEqn, given: Sequence[Runs | None], shape: Sequence[int]) -> Runs | None:
    """The runs of a result of this shape, or `None` if the primitive is not understood."""
    name, options, first = equation.primitive.name, equation.params, given[0] or ()
    if name == "dot_general":
        return _of_product(equation, given)
    if name == "transpose":
        return tuple(first[axis] for axis in options["permutation"])
    if name == "broadcast_in_dim":
        kept = dict(zip(options["broadcast_dimensions"], first, strict=True))
        return tuple(map(kept.get, range(len(shape))))
    if name == "squeeze" or (name.startswith(("reduce_", "arg")) and "axes" in options):
        gone = options["dimensions" if name == "squeeze" else "axes"]
        return tuple(run for axis, run in enumerate(first) if axis not in gone)
    if name == "reshape":
        old = _shape(equation.invars[0])
        return _of_reshape(first, old, shape) if options["dimensions"] is None else None
    return None if "dimension_numbers" in options else _of_aligned(equation, given, shape)


def _of_aligned(
    equation: JaxprEqn, given: Sequence[Runs | None], shape: Sequence[int]
) -> Runs | None:
    """For a primitive that leaves each axis in its place, as the elementwise ones do."""
    name, each = equation.primitive.name, []
    for runs, old in zip(given, map(_shape, equation.invars), strict=True):
        if not runs:
            continue
        if len(old) != len(shape):
            return None
        stays = [m == n and name not in _SHIFTING for m, n in zip(old, shape, strict=True)]
        pairs = zip(runs, stays, strict=True)
        each.append(tuple(run if kept or not run else EACH for run, kept in pairs))
    common = list(common_runs(each) or (ALL,) * len(shape))
    if name == "concatenate":
        common[equation.params["dimension"]] = EACH
    return tuple(common)


def _of_product(equation: JaxprEqn, given: Sequence[Runs | None]) -> Runs:
    """The batch axes, and then the axes that each side keeps."""
    summed, batch = equation.params["dimension_numbers"]
    batches, kept = [], []
    for side, (runs, atom) in enumerate(zip(given, equation.invars, strict=True)):
        runs = runs or (ALL,) * len(_shape(atom))
        batches.append(tuple(runs[axis] for axis in batch[side]))
        kept += [run for axis, run in enumerate(runs) if axis not in (*summed[side], *batch[side])]
    return (*common_runs(batches), *kept)


def _of_reshape(runs: Runs, old: Sequence[int], new: Sequence[int]) -> Runs:
    """The axes that stay at either end keep their runs."""
    before, after = unchanged_ends(old, new)
    between = common_run(runs[before : len(old) - after])
    middle: list[Run] = [EACH if between else ALL] * (len(new) - before - after)
    return (*runs[:before], *middle, *runs[len(old) - after :])


def _shape(atom: Var | Literal) -> tuple[int, ...]:
    return getattr(atom.aval, "shape", ())
