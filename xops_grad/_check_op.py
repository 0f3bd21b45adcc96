"""The laws of an op, checked for any function."""

import contextlib
import functools
import itertools
import re
import warnings
from collections.abc import Callable, Collection, Sequence
from typing import Any, Literal, TypeAlias, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, export
from jax.extend.core import ClosedJaxpr
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

import xops
from xops_grad._check_gradients import compare_with_differences, forward_mode
from xops_grad._chosen import chosen_gradients, custom_rule_hides_one, equations, smoothed
from xops_grad._probe import (
    Flat,
    flatten,
    float_part,
    inner,
    is_float,
    random_like,
    rounding_error,
    worst_element,
    zeroed,
)

_COLLECTIVE = re.compile(
    r"(all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter)\S*\("
)
_LIBRARY_CALL = re.compile(r"custom_call @(cu|tpu_|Lu|Qr|Eigh|ProductOf|__gpu|mosaic)")
_LOCATION = re.compile(r"^#loc.*\n| ?loc\([^ ]*\)", re.MULTILINE)

Law: TypeAlias = Literal[
    "jit", "output_spec", "vmap", "derivatives", "finite_differences", "meshes", "collectives",
    "export",
]  # fmt: skip

Skipped = dict[str, str]  # The reason for each check that was left out.


def check_op(f: Callable[..., Any], *args: Any, skip: Law | Collection[Law] = ()) -> None:
    """Check that `f` obeys the laws of an op at `args`.

    - Eager, `jit` with traced arguments and `jit` with constants agree.
    - `output_spec` gives the shapes and dtypes of the result.
    - `vmap` over the first or last axis of any subset of the arrays equals a loop.
    - Forward and reverse mode are adjoint and commute with `vmap`. They match finite
      differences to second order. A chosen gradient, such as that of a `surrogate`, is taken as
      stated, and the derivatives before, after and beside it are checked.
    - A batch of calls runs on Auto and Explicit meshes and inside `shard_map`, with no
      collective. Seeing one takes two devices; see `jax_num_cpu_devices`.
    - A batch of symbolic size exports for cpu, cuda and tpu, and the cuda and tpu lowerings,
      run on the CPU, give the same answer, unless they call a vendor's library.

    Batches are made by shrinking `args`, which keeps signs, order and indices valid. If `f`
    holds a `lax` convolution, the exported batch has a fixed size and meshes are left out.

    Args:
        f: A function from pytrees to a pytree.
        *args: Its arguments. Arrays and Python floats are traced; other leaves stay static.
        skip: The laws to leave out, with no warning: `"jit"`, `"output_spec"`, `"vmap"`,
            `"derivatives"`, `"finite_differences"`, `"meshes"`, `"collectives"` or `"export"`.
            Meshes and export take a batch through `vmap`, so `"vmap"` leaves them out too.

    Raises:
        AssertionError: Naming the law and the worst element.

    Warns:
        UserWarning: If any check was skipped, with a line for each that says why.

    Examples:
        >>> xops_grad.check_op(xops.deg2rad, jnp.array([30.0, 45.0]))
        >>> xops_grad.check_op(jnp.fft.fft, jnp.array([1.0, 2.0]), skip=["collectives", "export"])
    """
    laws = _laws_without(skip)
    flat, arrays, _ = flatten("check_op", f, args)
    if not arrays:
        raise TypeError("check_op: `args` must hold an array, got none.")
    compiled = jax.jit(flat)
    expected = flat(*arrays)
    if "jit" in laws:
        _agree("jit equals eager", lambda: compiled(*arrays), expected, arrays)
        _agree("jit with constants equals eager", jax.jit(lambda: flat(*arrays)), expected, arrays)
    if "output_spec" in laws:
        _check_output_spec(flat, arrays, expected)

    batch = [np.stack([np.asarray(x), _shrink(np.asarray(x))]) for x in arrays]
    skipped = _check_vmap(compiled, batch) if "vmap" in laws else {}

    with_gradient, results = compiled, []
    if "derivatives" in laws:
        if any(jnp.iscomplexobj(x) for x in arrays):
            skipped["derivatives in complex arguments"] = "only real floats are varied"
        part, floats = float_part(compiled, arrays)
        results = part(*floats) if floats else []
    if results:
        infinite = [np.isinf(np.asarray(y, np.float64)) for y in results]
        if any(mask.any() for mask in infinite):
            skipped["derivatives of infinite results"] = "they have no slope"
        cotangent = random_like(np.random.default_rng(0), results)
        with_gradient = jax.jit(_with_gradient(compiled, infinite, cotangent))
        gradient = with_gradient(*arrays)[len(expected) :]
        skipped |= _check_adjoint(zeroed(part, infinite), floats, cotangent, gradient)

    if "vmap" in laws:
        skipped |= _check_batches(compiled, with_gradient, batch, len(expected), laws)
    if results and "finite_differences" in laws:
        skipped |= _check_differences(f, args, jax.make_jaxpr(compiled)(*arrays), results)

    if skipped:
        lines = [f"- {check}: {reason}." for check, reason in skipped.items()]
        warnings.warn("\n".join(["check_op: passed, but skipped", *lines]), stacklevel=2)


def _laws_without(skip: Law | Collection[Law]) -> set[str]:
    names = list(skip) if np.iterable(skip) and not isinstance(skip, str) else [skip]
    for name in names:
        xops.extend.check_choice("check_op", "skip", name, get_args(Law))
    return {law for law in get_args(Law) if law not in names}


def _check_output_spec(f: Flat, arrays: Sequence[Array], expected: Sequence[Array]) -> None:
    predicted = [(spec.shape, spec.dtype) for spec in xops.output_spec(f, *arrays)]
    if predicted != (returned := [(y.shape, y.dtype) for y in expected]):
        raise AssertionError(f"check_op: output_spec gives {predicted}, but f gives {returned}.")


def _check_batches(
    f: Flat, with_gradient: Flat, batch: Sequence[np.ndarray], count: int, laws: Collection[str]
) -> Skipped:
    """Map all the arrays at once, on meshes and in an export. `f` has `count` results."""
    looped, skipped = _loop(with_gradient, batch), {}
    jaxpr = jax.make_jaxpr(f)(*[x[0] for x in batch])
    convolves = any(eqn.primitive.name == "conv_general_dilated" for eqn in equations(jaxpr))
    if convolves:
        reason = "`f` holds a lax convolution, for which JAX cannot take such a batch of kernels"
        checks = {"export": "export with a symbolic batch", "meshes": "meshes"}
        skipped = {check: reason for law, check in checks.items() if law in laws}
    if "meshes" in laws and not convolves:
        skipped |= _check_meshes(with_gradient, batch, looped, "collectives" not in laws)
    else:
        _check_whole_batch(with_gradient, batch, looped)
    if "export" in laws:
        skipped |= _check_export(f, batch, looped[:count], symbolic=not convolves)
    return skipped


def _agree(
    law: str, compute: Callable[[], Sequence[Any]], expected: Sequence[Any], inputs: Sequence[Any]
) -> None:
    try:
        actual = [np.asarray(y) for y in compute()]
    except Exception as error:
        raise AssertionError(f"check_op: '{law}' fails with {error!r}") from error
    for i, (got, want) in enumerate(zip(actual, map(np.asarray, expected), strict=True)):
        what: str | None = f"it is {got.dtype}{got.shape}, expected {want.dtype}{want.shape}"
        if (got.shape, got.dtype) == (want.shape, want.dtype):
            size = _size(want)
            rounding = rounding_error(want.real, *inputs) if is_float(want.real) else 0
            allowed = rounding * (size + size.sum() / max(size.size, 1) + _unit(inputs))
            what = worst_element(got, want, allowed)
        if what:
            raise AssertionError(f"check_op: '{law}' fails in result {i}: {what}.")


def _size(x: Any) -> np.ndarray:
    return abs(np.nan_to_num(np.asarray(x).astype(np.complex128), posinf=0, neginf=0))


def _unit(inputs: Sequence[Any]) -> float:
    """The size of terms that may have cancelled, leaving a result that is all rounding error."""
    return min(1, max((_size(x).max(initial=0) for x in inputs if is_float(x)), default=0))


def _shrink(x: np.ndarray) -> np.ndarray:
    if x.dtype == bool:
        return np.roll(x, 1)
    return np.asarray(x // 2 if jnp.issubdtype(x.dtype, jnp.integer) else x * 0.75).astype(x.dtype)


def _loop(f: Flat, batch: Sequence[np.ndarray], mapped: Sequence[bool] | None = None) -> list[Any]:
    mapped = mapped or [True] * len(batch)
    rows = [f(*[x[i * m] for x, m in zip(batch, mapped, strict=True)]) for i in range(2)]
    return [np.stack(column) for column in zip(*rows, strict=True)]


def _check_vmap(f: Flat, batch: Sequence[np.ndarray]) -> Skipped:
    """Map the last axis of subsets of the arrays. All at once is `_check_whole_batch`."""
    count = len(batch)
    sizes = [1, 2] if count == 3 else [1]
    for subset in (s for size in sizes for s in itertools.combinations(range(count), size)):
        mapped = [i in subset for i in range(count)]
        axes = tuple(-1 if m else None for m in mapped)
        inputs = [np.moveaxis(x, 0, -1) if m else x[0] for x, m in zip(batch, mapped, strict=True)]
        _agree(
            f"vmap with in_axes={axes} equals a loop",
            lambda axes=axes, inputs=inputs: jax.jit(jax.vmap(f, axes))(*inputs),  # type: ignore[misc]
            _loop(f, batch, mapped),
            batch,
        )
    if count > 3:
        return {"vmap over some subsets": f"the {count} arrays are mapped singly and all together"}
    return {}


def _check_whole_batch(
    f: Flat, batch: Sequence[np.ndarray], expected: Sequence[np.ndarray]
) -> None:
    law = "vmap equals a loop, gradient included"
    _agree(law, lambda: jax.jit(jax.vmap(f))(*batch), expected, batch)


def _check_export(
    f: Flat, batch: Sequence[np.ndarray], expected: Sequence[np.ndarray], symbolic: bool
) -> Skipped:
    (size,) = export.symbolic_shape("batch" if symbolic else "2")
    specs = [jax.ShapeDtypeStruct((size, *x.shape[1:]), x.dtype) for x in batch]
    mapped, anywhere = jax.jit(jax.vmap(f)), [export.DisabledSafetyCheck.platform()]
    results: dict[str, Sequence[Array]] = {}  # By module, since platforms often share one.
    skipped: Skipped = {}

    def run(platform: str) -> Sequence[Array | np.ndarray]:
        with jax.default_device(jax.devices("cpu")[0]):
            exported = export.export(mapped, platforms=[platform], disabled_checks=anywhere)(*specs)
            module = _LOCATION.sub("", exported.mlir_module())
            if platform != "cpu" and _LIBRARY_CALL.search(module):
                skipped[f"running the {platform} export"] = "it calls a vendor's library"
                return expected
            if module not in results:
                results[module] = exported.call(*batch)
            return results[module]

    for platform in ("cpu", "cuda", "tpu"):
        law = f"the {platform} export with a symbolic batch equals a loop"
        _agree(law, functools.partial(run, platform), expected, batch)
    return skipped


def _check_differences(
    f: Callable[..., Any], args: Sequence[Any], jaxpr: ClosedJaxpr, results: Sequence[Array]
) -> Skipped:
    if not (chosen := chosen_gradients(jaxpr)):
        compare_with_differences(f, args, order=2)
        return {}
    reason = f"taken as stated for {', '.join(chosen)}, and checked all around"
    skipped = {"finite differences of chosen gradients": reason}
    # Rounded values tie with each other and with zero, which puts a `relu` or a `max` that follows
    # right on its kink. A little way along the tangent lines, they no longer do.
    order, shift = 2, 1e-3
    if custom_rule_hides_one(jaxpr):  # Its rule agrees with the tangent line only at `args`.
        order, shift = 1, 0
        skipped["finite differences of order 2"] = "a custom rule holds a chosen gradient"
    nans = [np.isnan(np.asarray(y, np.float64)) for y in results]
    if any(mask.any() for mask in nans):
        skipped["finite differences of NaN results"] = "they have no slope"

    def compare(allow_kinks: bool = False, trust_stops: bool = False) -> None:
        smooth = zeroed(smoothed(f, args, shift, trust_stops), nans)
        compare_with_differences(smooth, args, order, allow_kinks)

    with contextlib.suppress(AssertionError):
        compare()
        return skipped
    # Rounding puts values on jumps and kinks, wherever the caller has put `args`.
    skipped["finite differences across jumps and kinks"] = "some may lie within a step of `args`"
    with contextlib.suppress(AssertionError):
        compare(allow_kinks=True)
        return skipped
    # A quantizer's scale is often computed from the data, and then stopped on purpose.
    skipped["finite differences of stop_gradient"] = "one leads into a chosen gradient"
    compare(allow_kinks=True, trust_stops=True)
    return skipped


def _check_adjoint(
    f: Flat, point: Sequence[Array], cotangent: Sequence[np.ndarray], pulled: Sequence[Array]
) -> Skipped:
    """Check forward mode against `pulled`, which reverse mode gave for `cotangent`."""
    tangent = random_like(np.random.default_rng(1), point)
    if (pushed := forward_mode(f, point, tangent)) is None:
        return {"forward mode": "`f` holds a custom_vjp, which has only reverse mode"}
    (forward, size), (reverse, other_size) = inner(pushed, cotangent), inner(tangent, pulled)
    if not abs(forward - reverse) <= rounding_error(*point, *pushed) * max(
        size, other_size, _unit(point)
    ):
        raise AssertionError(
            "check_op: 'forward and reverse mode are adjoint' fails: a random tangent and "
            f"cotangent give {forward:.8g} forward and {reverse:.8g} in reverse."
        )
    return {}


def _with_gradient(f: Flat, ignored: Sequence[np.ndarray], cotangent: Sequence[np.ndarray]) -> Flat:
    """`f`, also returning the gradient against `cotangent` of the results not `ignored`."""

    def both(*args: Array) -> list[Array]:
        part, floats = float_part(f, args)

        def loss(xs: list[Array]) -> Any:
            results = zeroed(part, ignored)(*xs)
            terms = [(y * ct).sum() for y, ct in zip(results, cotangent, strict=True)]
            return sum(term.astype(float) for term in terms)

        return [*f(*args), *jax.grad(loss)(floats)]

    return both


def _check_meshes(
    f: Flat, batch: Sequence[np.ndarray], expected: Sequence[np.ndarray], may_communicate: bool
) -> Skipped:
    split, mapped = PartitionSpec("batch"), jax.vmap(f)

    def run(kind: AxisType, manual: bool) -> Any:
        mesh = Mesh(np.array(jax.devices()[:2]), ("batch",), axis_types=(kind,))
        inputs = jax.device_put(list(batch), NamedSharding(mesh, split))
        g = jax.shard_map(mapped, mesh=mesh, in_specs=split, out_specs=split) if manual else mapped
        with jax.set_mesh(mesh):
            executable = jax.jit(g).lower(*inputs).compile()
            if not may_communicate and (found := _COLLECTIVE.search(executable.as_text() or "")):
                raise ValueError(f"the compiled program holds an {found[1]}")
            return executable(*inputs)

    for law, kind, manual in [
        ("a split batch on an Auto mesh", AxisType.Auto, False),
        ("a split batch on an Explicit mesh", AxisType.Explicit, False),
        ("a split batch inside shard_map", AxisType.Explicit, True),
    ]:
        try:
            _agree(f"{law} equals a loop", functools.partial(run, kind, manual), expected, batch)
        except AssertionError:
            _check_whole_batch(f, batch, expected)  # The fault may need no mesh.
            raise
    if len(jax.devices()) < 2 and not may_communicate:
        return {"collectives": "there is one device. Set JAX_NUM_CPU_DEVICES=2 for another"}
    return {}
