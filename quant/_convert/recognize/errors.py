"""Saying what cannot be converted, where, and what to write instead.

One call such as `jnp.median` is many primitives, most of which only work out indices. A refusal
names the call, and gives the reason of the primitive that says most about it.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping

from quant._convert.trace.complex_numbers import LONGEST_PRIME_TRANSFORM
from quant._convert.trace.traced import Traced
from quant._convert.trace.tracing import LONGEST_SCAN
from quant._jaxpr import lines

_OUTSIDE = "Return the values from `fn`, and do this step on the model's output"
_LINEAR_ALGEBRA = (
    "no layer solves or factors a matrix. If the matrix is constant, invert it first and multiply"
)

# Why a primitive has no layer, and what to do about it.
_REASONS = {
    primitive: reason
    for primitives, reason in {
        "cond": "it chooses one branch for the whole batch, and a model runs each example alone. "
        "Write the function for one example and `jax.vmap` it, or choose with `jnp.where` by a "
        "flag for each example",
        "while": "the number of its steps depends on the input. Give the loop a fixed number of "
        "steps, with `lax.scan` or `lax.fori_loop`, and keep finished values with `jnp.where`",
        "scan": f"a loop converts if it has from 1 to {LONGEST_SCAN} steps. Convert one step, and "
        "pass its state on with `feedback`",
        "sort xops_quantile xops_select": "no layer sorts. `max`, `min`, `argmax` and `argmin` "
        f"convert. {_OUTSIDE}",
        "top_k approx_top_k": f"no layer sorts. `max` and `argmax` convert. {_OUTSIDE}",
        "cholesky eig eigh geqrf householder_product lu lu_pivots_to_permutation qr svd "
        "triangular_solve custom_linear_solve": _LINEAR_ALGEBRA,
        "cumprod reduce_prod": "no layer multiplies along an axis. For positive values, write "
        "`exp` of a sum of `log`",
        "cummax cummin cumlogsumexp": "no layer keeps a running extreme. Write it as a `lax.scan` "
        "of `jnp.maximum`, `jnp.minimum` or `jnp.logaddexp`",
        "rem xops_fmod xops_remainder": "no layer takes a remainder. For floats, write "
        "`x - y * jnp.floor(x / y)`",
        "xops_round": "a layer rounds floats to whole numbers, with ties to even. Write other "
        "roundings with a scale and `floor`",
        "xops_gather_nd xops_embedding_bag": "a lookup converts if it is written `table[ids]`",
        "fft": "the length of a Fourier transform must have no prime factor above "
        f"{LONGEST_PRIME_TRANSFORM}. Pad it to a power of two with `n=`",
        "random_bits random_fold_in random_seed random_split random_wrap threefry2x32": "a model "
        "cannot draw random numbers. Pass the noise as an input",
        "debug_callback io_callback pure_callback": "a model cannot call Python. Write the "
        "function in `jax.numpy`, or call it outside `fn`",
        "bitcast_convert_type": "a model does not keep the bits of floats",
        "bessel_i0e bessel_i1e digamma erf_inv igamma igammac lgamma polygamma zeta "
        "regularized_incomplete_beta": "no layer computes this special function. Approximate it "
        "with a polynomial, or with `exp`, `log` and `tanh`",
        "xops_calibration_range": "a model's scales cannot depend on the input. Calibrate them "
        "outside `fn`",
        "xops_surrogate_product": "it multiplies codes. Write the product of floats, with "
        "`q.dequantize()` for a weight",
    }.items()
    for primitive in primitives.split()
}
_BINS = "it sorts floats into bins, which rounding would change. Do it outside `fn`"

# For the functions of JAX whose primitives say nothing of what they do.
_BY_CALLEE = {
    **dict.fromkeys(["digitize", "histogram", "searchsorted"], _BINS),
    "interp": "no layer searches a table. Write the curve as a sum of scaled and shifted relus",
    "map": "it loops over an axis. Use `jax.vmap` in its place",
}
_INDEXING = {
    "gather": "no layer reads at such indices. Slices convert, and so do constant indices along "
    "one axis and positions that are inputs",
    **dict.fromkeys(
        ["scatter", "scatter-add", "scatter-max", "scatter-min", "scatter-mul", "scatter-sub"],
        "no layer writes at such indices. An update by `.at` converts at positions that are "
        "inputs, and at constant ones that pick one block without gaps",
    ),
}


class Unsupported(Exception):
    """Says why the operation at hand has no layer."""


def no_layer(array: Traced) -> str:
    """The reason to give for an array that no rule takes."""
    if reason := (_REASONS | _INDEXING).get(array.primitive):
        return reason
    if array.primitive == "complex":
        return ""  # The fault is that of what reads it.
    if any(x.dtype.kind == "c" for x in (array, *array.operands)):
        return (
            "of complex numbers, arithmetic, `exp`, `abs`, `conj` and Fourier transforms convert. "
            "Write this with the `real` and `imag` parts"
        )
    if array.dtype.kind in "iu":
        return "no layer computes these integers. Compute them outside `fn`, and pass them as input"
    name = array.primitive.removeprefix("xops_")
    return f"no layer computes `{name}`. Write it in other operations, or do it outside `fn`"


def refusal(operation: str, line: str, reason: str) -> ValueError:
    """The error that users see, which quotes their line."""
    return refusals([(operation, line, reason)])


def refusal_of(missing: Mapping[Traced, str]) -> ValueError:
    """One error for some arrays and their reasons, with an entry for each call that makes them."""
    calls: dict[tuple[str, str], list[tuple[Traced, str]]] = defaultdict(list)
    # A `cond` says how to write the flag that it reads, so that flag needs no entry.
    flags = {x for array in missing if array.primitive == "cond" for x in _not_real(array)}
    missing = {
        x: reason for x, reason in missing.items() if reason and (x.part_of or x) not in flags
    }
    for array, reason in sorted(missing.items(), key=lambda x: (x[0].part_of or x[0]).order):
        # An operand that another call fails to give is that call's fault.
        if not any(x in missing and _call(x) != _call(array) for x in _not_real(array)):
            whole = array.part_of or array
            calls[_call(whole)].append((whole, reason))
    entries = []
    for (name, line), refused in calls.items():
        array, reason = min(refused, key=lambda entry: _rank(entry[0]))
        reason = _BY_CALLEE.get(getattr(line, "callee", ""), reason)
        entries.append((name or array.primitive, line, reason))
    return refusals(entries)


def refusals(missing: Iterable[tuple[str, str, str]]) -> ValueError:
    """One error for several operations, each with its line and its reason. A line shows once."""
    by_line: dict[str, dict[str, str]] = defaultdict(dict)
    for operation, line, reason in missing:
        by_line[line].setdefault(operation, reason)
    entries = [_entry(line, reasons) for line, reasons in by_line.items()]
    if (count := sum(map(len, by_line.values()))) == 1:
        return ValueError(f"convert: cannot convert {entries[0]}")
    listed = "".join(f"\n  {entry}" for entry in entries)
    return ValueError(f"convert: cannot convert {count} operations:{listed}")


def _entry(line: str, reasons: Mapping[str, str]) -> str:
    (operation, reason), *others = reasons.items()
    rows = [f"`{operation}` at {line}: {reason}." if line else f"`{operation}`: {reason}."]
    rows += [f"Also `{operation}`: {reason}." for operation, reason in others]
    return "\n    ".join([*rows, lines.source(line)]).rstrip()


def _rank(array: Traced) -> tuple[bool, bool]:
    """Low for a primitive that tells what its call does, and high for index arithmetic."""
    return array.primitive not in _REASONS, array.dtype.kind in "iub"


def _call(array: Traced) -> tuple[str, str]:
    return lines.called(array.line), array.line


def _not_real(array: Traced) -> set[Traced]:
    """The integers, truth values and complex numbers that an array reads, and theirs in turn."""
    found: set[Traced] = set()
    stack = [array]
    while stack:
        unseen = {x for x in stack.pop().operands if x.dtype.kind in "iubc"} - found
        found |= unseen
        stack += unseen
    return found
