"""Derivatives against finite differences."""

import contextlib
import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from xops_grad._probe import (
    Flat,
    flatten,
    float_part,
    inner,
    is_float,
    random_like,
    worst_element,
    zeroed,
)

_NARROWING = re.compile(r"convert .*f64>\) -> tensor<(?:\d+x)*(f32|f16|bf16)>")
_DTYPES = {"f32": jnp.float32, "f16": jnp.float16, "bf16": jnp.bfloat16}


def check_gradients(f: Callable[..., Any], *args: Any, order: int = 2) -> None:
    """Check the derivatives of `f` at `args` against central differences in float64.

    Reverse mode is checked with a random cotangent, and forward mode, where `f` has it, with a
    random tangent. Each further order checks the gradient of the one before. `args` should lie
    away from jumps and kinks, and straight-through gradients fail by design. If `f` rounds to a
    narrower dtype, or takes only that of `args`, the step and the tolerance follow that dtype.

    Args:
        f: A function that `jit` can trace, from pytrees to a pytree.
        *args: Where to differentiate. Leaves that are not floats are held fixed.
        order: The highest derivative to check.

    Raises:
        AssertionError: Naming the mode, the order and the worst element.

    Examples:
        >>> xops_grad.check_gradients(jnp.sin, jnp.array([0.3, 1.2]))
        >>> xops_grad.check_gradients(xops_grad.floor, jnp.array([0.3]))
        Traceback (most recent call last):
        AssertionError: check_gradients: ... args[0]: element [0] is ..., expected ...
    """
    if not isinstance(order, int | np.integer) or order < 1:
        raise ValueError(f"check_gradients: `order` must be a positive integer, got {order!r}.")
    compare_with_differences(f, args, order)


def compare_with_differences(
    f: Callable[..., Any], args: Sequence[Any], order: int, allow_kinks: bool = False
) -> None:
    """Do `check_gradients`. `allow_kinks` excuses the error that a jump or a kink explains."""
    with jax.enable_x64(True):
        flat, arrays, names = flatten("check_gradients", f, args)
        names = [name for name, x in zip(names, arrays, strict=True) if is_float(x)]
        if not names:
            raise TypeError(
                "check_gradients: `args` must hold a float to differentiate in, got none."
            )
        check = partial(_check_orders, names=names, order=order, allow_kinks=allow_kinks)
        function, floats = float_part(flat, arrays)
        point = [np.asarray(x, np.float64) for x in floats]
        try:
            program = jax.jit(function).lower(*point).as_text()
        except (TypeError, ValueError):  # `f` insists on its dtypes.
            pass
        else:
            narrow = [_DTYPES[name] for name in _NARROWING.findall(program)]
            # At the step of float64, a narrower dtype is all jumps, which would excuse anything.
            if narrow and not allow_kinks:
                with contextlib.suppress(AssertionError):
                    return check(function, point, [])
            return check(function, point, narrow)
    flat, arrays, _ = flatten("check_gradients", f, args)
    function, floats = float_part(flat, arrays)
    check(function, list(map(np.asarray, floats)), [x.dtype for x in floats])


def _check_orders(
    f: Flat,
    point: Sequence[np.ndarray],
    dtypes: Sequence[DTypeLike],
    *,
    names: Sequence[str],
    order: int,
    allow_kinks: bool,
) -> None:
    """Check each order, as finely as the results and the `dtypes` that `f` rounds to allow."""
    rng, results = np.random.default_rng(0), jax.jit(f)(*point)
    if not results:
        return
    f = zeroed(f, [np.isinf(np.asarray(y, np.float64)) for y in results])  # Masked logits, say.
    eps = max(float(jnp.finfo(dtype).eps) for dtype in [*dtypes, *(y.dtype for y in results)])
    for n in range(1, order + 1):
        f = _check_order(f, point, names, n, eps, rng, allow_kinks)


def _check_order(
    f: Flat,
    point: Sequence[np.ndarray],
    names: Sequence[str],
    order: int,
    eps: float,
    rng: np.random.Generator,
    allow_kinks: bool,
) -> Flat:
    """Check the first derivative of `f`, and return its gradient as a function."""
    compiled = jax.jit(f)
    values = [np.asarray(y, np.float64) for y in compiled(*point)]
    cotangent = random_like(rng, jax.eval_shape(compiled, *point))
    # In float64, a step this small seldom crosses a kink and still leaves eight digits.
    step, tolerance = (1e-7, 1e-5) if eps < 1e-10 else (eps ** (1 / 3), 4 * eps**0.5)

    def gradient(*xs: Array) -> list[Array]:
        return list(jax.vjp(f, *xs)[1](cotangent))

    def moved(direction: Sequence[np.ndarray], h: float) -> list[np.ndarray]:
        xs = [(x + h * t).astype(x.dtype) for x, t in zip(point, direction, strict=True)]
        return [np.asarray(y, np.float64) for y in compiled(*xs)]

    def difference(direction: Sequence[np.ndarray]) -> list[np.ndarray]:
        ahead, behind = moved(direction, step), moved(direction, -step)
        return [(a - b) / (2 * step) for a, b in zip(ahead, behind, strict=True)]

    def excused(direction: Sequence[np.ndarray]) -> list[np.ndarray]:
        """How far a jump or a kink within reach may have put `difference` off."""
        if not allow_kinks:
            return [np.zeros_like(y) for y in values]
        samples = [moved(direction, h) for h in np.linspace(-2 * step, 2 * step, 9)]
        return [_roughness(np.stack(ys)) / step for ys in zip(*samples, strict=True)]

    def fail(mode: str, where: str, what: str) -> AssertionError:
        return AssertionError(
            f"check_gradients: the {mode}-mode derivative of order {order} disagrees with finite "
            f"differences in {where}: {what}."
        )

    if not all(np.isfinite(y).all() for y in values):
        raise AssertionError(
            f"check_gradients: the derivative of order {order - 1} is not finite at `args`."
        )
    noise = [8 * eps / step * _magnitude(y, eps) for y in values]
    total_noise = sum(float(np.square(n).sum()) for n in noise) ** 0.5
    if order > 1:  # The parts of a gradient share their terms, so a small one is as noisy as any.
        noise = [n + total_noise for n in noise]
    tangent = [
        np.asarray(t * _reach(x), x.dtype)
        for x, t in zip(point, random_like(rng, point), strict=True)
    ]

    for i, pulled in enumerate(map(np.asarray, jax.jit(gradient)(*point))):

        def slopes(mask: np.ndarray, i: int = i, pulled: np.ndarray = pulled) -> tuple[float, ...]:
            """The slope along the masked tangent: as claimed, as measured, and the slack."""
            direction = [t * mask if j == i else 0 * t for j, t in enumerate(tangent)]
            claimed, size = inner([pulled[mask]], [direction[i][mask]])
            measured = inner(cotangent, difference(direction))[0]
            slack = tolerance * size / max(mask.sum(), 1) ** 0.5 + total_noise
            return claimed, measured, slack + inner(cotangent, excused(direction))[1]

        if (index := _worst_input(slopes, pulled.shape)) is not None:
            mask = np.zeros(pulled.shape, bool)
            mask[index] = True
            expected = slopes(mask)[1] / tangent[i][index]
            what = f"element {list(index)} is {pulled[index] + 0:.6g}, expected {expected:.6g}"
            raise fail("reverse", names[i], f"{what}, for a random cotangent")

    if (pushed := forward_mode(f, point, tangent)) is None:
        return gradient
    for i, (expected, excuse) in enumerate(zip(difference(tangent), excused(tangent), strict=True)):
        allowed = tolerance * (abs(expected) + abs(expected).sum() / max(expected.size, 1))
        if worst := worst_element(pushed[i], expected, allowed + noise[i] + excuse):
            raise fail("forward", f"result {i}", worst)
    return gradient


def _roughness(samples: np.ndarray) -> np.ndarray:
    """A measure of the jumps and kinks among even samples, which is near zero on a smooth curve."""
    return 2 * abs(np.diff(samples, 3, axis=0)).sum(0)


def _magnitude(y: np.ndarray, eps: float) -> np.ndarray:
    """The size of the terms that made `y`. A result that is all rounding error has cancelled."""
    if abs(y).max(initial=0) < 64 * min(eps, 1e-7):
        return np.ones_like(y)
    return abs(y) + abs(y).sum() / max(y.size, 1)


def _reach(x: np.ndarray) -> np.ndarray:
    """How far to step: past a large coordinate's last bit, and well short of a small one's zero."""
    size = abs(np.nan_to_num(np.asarray(x, np.float64), posinf=0, neginf=0))
    return np.where(size < 1e-12, 1, np.minimum(1, size * 1e4) * np.maximum(1, size / 100))


def forward_mode(f: Flat, point: Sequence[Any], tangent: Sequence[Any]) -> list[Array] | None:
    """The JVP of `f`, or `None` if a `custom_vjp` in it rules forward mode out."""
    try:
        return jax.jit(lambda xs, ts: jax.jvp(f, xs, ts)[1])(list(point), list(tangent))
    except (TypeError, NotImplementedError) as error:
        if "custom_vjp" not in str(error):
            raise
        return None


def _worst_input(
    slopes: Callable[[np.ndarray], tuple[float, ...]], shape: tuple[int, ...]
) -> tuple[int, ...] | None:
    """The input element with the worst gradient, or `None` if the whole gradient is right."""

    def excess(elements: np.ndarray) -> float:
        mask = np.zeros(shape, bool)
        mask.flat[elements] = True
        claimed, measured, slack = slopes(mask)
        return float(np.nan_to_num(abs(claimed - measured) - slack, nan=np.inf))

    suspects = np.arange(np.prod(shape, dtype=int))
    if suspects.size == 0 or excess(suspects) <= 0:
        return None
    while suspects.size > 1:  # Exhaustive for small inputs, and a few thousand calls for any.
        suspects = max(np.array_split(suspects, min(suspects.size, 512)), key=excess)
    return tuple(map(int, np.unravel_index(suspects[0], shape)))
