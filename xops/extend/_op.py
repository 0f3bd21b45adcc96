"""`Op`: a JAX primitive defined by an ordinary function."""

from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache, partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.interpreters import ad, batching, mlir, xla
from jax.sharding import NamedSharding, PartitionSpec

from xops.extend._call import OpPrimitive, Vmaps, decode_params, encode_params
from xops.extend._host import check_fits, unwrap
from xops.extend._linearity import vanishes_with
from xops.extend._nested import classic_scan
from xops.extend._precision import widen
from xops.extend._sharding import (
    follow_operands,
    mesh_of,
    unvarying,
    vary_like,
    vary_together,
)
from xops.extend._vjp import Pushforward

Rule = TypeVar("Rule", bound=Callable[..., Any])


class Op:
    """A primitive named `xops_<name>` that computes `body(*operands, **params)`.

    Operands are positional arrays, and parameters are hashable keywords. The body alone gives
    the shape rule, the lowering for every platform, batching and sharding; the `def_*`
    decorators add derivatives and replace those defaults. No rule has to handle `vmap` or a
    mesh: each sees unbatched operands and leaves their placement to the compiler. A rule that is
    added after the op's first use clears JAX's caches, so that it holds for every later call.

    Args:
        name: The op's name.
        body: A function of JAX operations that every platform can run.
        multiple_results: Whether `body` returns a tuple of arrays.

    Examples:
        >>> @xops.extend.op("block_sum")
        ... def block_sum(x, *, size):
        ...     return x.reshape(-1, size).sum(1)
        >>> @block_sum.def_transpose(0)
        ... def _(cotangent, x, *, size):
        ...     return jnp.repeat(cotangent, size)
        >>> jax.grad(lambda x: block_sum(x, size=2)[0])(jnp.ones(4))
        Array([1., 1., 0., 0.], dtype=float32)
    """

    def __init__(self, name: str, body: Callable[..., Any], *, multiple_results: bool = False):
        self._name = name
        self._multiple = multiple_results
        self._body = self._shape_rule = body
        self._sharding_rule: Callable[..., Any] | None = None
        self._batch_rule: Callable[..., Any] | None = None
        self._jvp_rule: Callable[..., Any] = self._jvp_from_transposes
        self._transpose_rules: dict[int, Callable[..., Array]] = {}
        self._joint_transpose: Callable[..., Any] | None = None  # Linear in several at once.
        self._was_bound = False

        self._primitive = primitive = OpPrimitive(name, partial(_mapped, body))
        primitive.multiple_results = multiple_results
        primitive.def_impl(partial(xla.apply_primitive, primitive))
        primitive.def_abstract_eval(self._abstract_eval)
        mlir.register_lowering(primitive, self._lowering(body))
        ad.primitive_jvps[primitive] = self._jvp
        ad.primitive_transposes[primitive] = self._transpose
        batching.fancy_primitive_batchers[primitive] = self._batch

    def __repr__(self) -> str:
        return f"Op({self._name!r})"

    def __call__(self, /, *operands: Any, **params: Any) -> Any:
        """Apply the op."""
        operands = unwrap(operands)
        for i, x in enumerate(operands):
            check_fits(self._name, f"operands[{i}]", x)
        operands = tuple(jnp.asarray(x) for x in operands)
        mesh = mesh_of(*operands)
        if not mesh.explicit_axes:
            return self._bind(operands, params)

        # Fix the result's type here, so that the primitive and its rules run on Auto axes.
        def bind(*operands: Array) -> Any:
            return self._bind(operands, params)

        def split_as(specs: Any) -> Callable[..., Any]:
            shardings = jax.tree.map(partial(NamedSharding, mesh), specs)
            return jax.sharding.auto_axes(bind, axes=mesh.explicit_axes, out_sharding=shardings)

        if self._sharding_rule is not None:
            return split_as(self._sharding_rule(*map(jax.typeof, operands), **params))(*operands)
        results = jax.eval_shape(split_as(PartitionSpec()), *operands)
        return split_as(jax.tree.map(partial(follow_operands, operands), results))(*operands)

    def def_lowering(self, *platforms: str) -> Callable[[Rule], Rule]:
        """Use `rule(*operands, **params)` in place of the body on `"cpu"`, `"cuda"` or `"tpu"`."""

        def register(rule: Rule) -> Rule:
            for platform in platforms:
                mlir.register_lowering(self._primitive, self._lowering(rule), platform=platform)
            self._forget_programs()
            return rule

        return register

    def def_shape(self, rule: Rule) -> Rule:
        """Take the result's type from `rule(*operands, **params)`, which is traced but not run."""
        self._shape_rule = rule
        self._forget_programs()
        return rule

    def def_jvp(self, rule: Rule) -> Rule:
        """Differentiate by `rule(operands, tangents, **params) -> (result, tangent)`.

        `None` stands for a zero tangent, both in the arguments and in what the rule returns.
        """
        self._jvp_rule = rule
        self._forget_programs()
        return rule

    def def_transpose(self, position: int) -> Callable[[Rule], Rule]:
        """Declare the op linear in one operand, whose cotangent is `rule(cotangent, *operands)`.

        The rule also takes the parameters, and may read only the shape and dtype of that
        operand. An op that is linear in each of its float operands needs no JVP rule, whether it
        multiplies them, as `x * y` does, or adds them, as `x @ w + b` does.
        """

        def register(rule: Rule) -> Rule:
            self._transpose_rules[position] = rule
            self._forget_programs()
            return rule

        return register

    def def_vjp(self, rule: Rule) -> Rule:
        """Differentiate by `rule(cotangent, *operands, **params)`, a cotangent for each operand.

        `None` stands for zero, and for the cotangent of an integer result. Forward mode works
        too, if the rule is linear in `cotangent` and JAX can differentiate it.
        """
        self._jvp_rule = self._jvp_from_vjp(rule)
        self._forget_programs()
        return rule

    def def_batch(self, rule: Rule) -> Rule:
        """Batch by `rule(operands, mapped, **params)` in place of mapping the body.

        `mapped` holds a bool for each operand. Mapped operands and all results have the batch
        on axis 0. A rule may return `NotImplemented`, which leaves that `vmap`, and those around
        it, to the default.
        """
        self._batch_rule = rule
        self._forget_programs()
        return rule

    def def_sharding(self, rule: Rule) -> Rule:
        """On Explicit meshes, split the result by `rule(*operand_types, **params)`.

        The rule returns a `PartitionSpec` for each result. Without one, an axis of a result is
        split like that axis of the first operand of the same rank that splits it.
        """
        self._sharding_rule = rule
        self._forget_programs()
        return rule

    def _forget_programs(self) -> None:
        """Make a new rule hold for what JAX has traced or compiled already."""
        if self._was_bound:
            jax.clear_caches()

    def _bind(self, operands: Sequence[Array], params: dict[str, Any], vmaps: Vmaps = ()) -> Any:
        self._was_bound = True
        result = self._primitive.bind(*vary_together(operands), **encode_params(params, vmaps))
        return tuple(result) if self._multiple else result

    def _lowering(self, body: Callable[..., Any]) -> Any:
        def lower(context: Any, /, *operands: Any, **encoded: Any) -> Any:
            context = context.replace(avals_in=unvarying(context.avals_in))
            return mlir.lower_fun(_mapped(body, **encoded), self._multiple)(context, *operands)

        return lower

    def _abstract_eval(self, /, *types: Any, **encoded: Any) -> Any:
        results = jax.make_jaxpr(_mapped(self._shape_rule, **encoded))(*unvarying(types)).out_avals
        if not self._multiple and len(results) != 1:
            raise TypeError(
                f"{self._name}: the body must return one array, got {len(results)}. For a tuple, "
                "pass `multiple_results=True`."
            )
        results = [vary_like(result, types) for result in results]
        return results if self._multiple else results[0]

    def _jvp_from_transposes(
        self, operands: Sequence[Array], tangents: Any, /, **params: Any
    ) -> Any:
        result = self(*operands, **params)
        moving = [i for i, tangent in enumerate(tangents) if tangent is not None]
        if not moving or not any(_is_inexact(leaf) for leaf in jax.tree.leaves(result)):
            return result, None
        for i in moving:
            if i not in self._transpose_rules:
                raise NotImplementedError(
                    f"{self._name}: there is no derivative in operand {i}. Give the op one with "
                    "def_jvp, def_vjp or def_transpose, or use lax.stop_gradient."
                )
        if not self._is_product_of(moving, operands, params):
            return self._jvp_of_a_sum(operands, tangents, **params)
        terms = [self(*operands[:i], tangents[i], *operands[i + 1 :], **params) for i in moving]
        return result, jax.tree.map(lambda t, *ts: sum(ts, t), *terms)

    def _is_product_of(
        self, positions: Sequence[int], operands: Sequence[Array], params: dict[str, Any]
    ) -> bool:
        """Whether every term of the op has these operands as factors."""
        is_alone = len(self._transpose_rules) == sum(map(_is_inexact, operands)) == 1
        if is_alone and self._shape_rule is not self._body:
            return True  # No other operand can be added, and the body may be slow to trace.
        types = tuple(unvarying([jax.typeof(x) for x in operands]))
        return _factors(self._body, types, tuple(params.items())).issuperset(positions)

    @cached_property
    def _jvp_of_a_sum(self) -> Callable[..., Any]:
        """A JVP rule that transposes the transposes, so a term without the operand drops out."""

        def vjp(cotangent: Any, /, *operands: Array, **params: Any) -> list[Array | None]:
            rules = [self._transpose_rules.get(i) for i in range(len(operands))]
            return [
                rule(cotangent, *operands, **params) if rule and _is_inexact(x) else None
                for rule, x in zip(rules, operands, strict=True)
            ]

        return self._jvp_from_vjp(vjp)

    def _jvp_from_vjp(self, vjp: Callable[..., Any]) -> Callable[..., Any]:
        """A JVP rule that applies a second op to the tangents, whose transpose is `vjp`."""
        rules = Pushforward(self._name, self, vjp, self._multiple)
        push = Op(f"{self._name}_jvp", rules.body, multiple_results=True)
        push.def_shape(rules.zeros)
        push.def_jvp(rules.jvp)
        push._joint_transpose = rules.transpose
        return partial(rules.jvp_of_f, push)

    def _jvp(self, operands: Any, tangents: Any, /, **encoded: Any) -> Any:
        params, vmaps = decode_params(encoded)
        fit = partial(_fit_tangent, mapped=bool(vmaps))

        def jvp(*pairs: tuple[Array, Array | None]) -> Any:
            result, tangent = self._jvp_rule(*zip(*pairs, strict=True), **params)
            if not self._multiple:
                return result, fit(tangent, result)
            tangent = tangent or [None] * len(result)
            return result, [fit(t, r) for t, r in zip(tangent, result, strict=True)]

        tangents = [
            None if type(t) is ad.Zero or not _is_inexact(x) else t
            for x, t in zip(operands, tangents, strict=True)
        ]
        result, tangent = _vmap(jvp, vmaps)(*zip(operands, tangents, strict=True))
        if not self._multiple:
            return result, _final_tangent(tangent, result)
        return list(result), [_final_tangent(t, r) for t, r in zip(tangent, result, strict=True)]

    def _transpose(self, cotangent: Any, /, *operands: Any, **encoded: Any) -> Any:
        params, vmaps = decode_params(encoded)
        linear = [i for i, x in enumerate(operands) if ad.is_undefined_primal(x)]
        rule = self._joint_transpose
        if rule is None and (len(linear) != 1 or linear[0] not in self._transpose_rules):
            raise NotImplementedError(f"{self._name}: the op is not linear in operands {linear}.")
        cotangents: list[Array | None] = [None] * len(operands)
        if type(cotangent) is ad.Zero:
            return cotangents
        if self._multiple:
            cotangent = tuple(map(ad.instantiate_zeros, cotangent))

        def unbatched(i: int) -> jax.ShapeDtypeStruct:
            aval = operands[i].aval
            return jax.ShapeDtypeStruct(aval.shape[sum(m[i] for m in vmaps) :], aval.dtype)

        def transpose(cotangent: Any, *others: Array | None) -> list[Array]:
            args = [unbatched(i) if x is None else x for i, x in enumerate(others)]
            if rule is None:
                return [self._transpose_rules[linear[0]](cotangent, *args, **params)]
            pulled = rule(cotangent, *args, **params)
            return [pulled[i] for i in linear]

        others = [None if i in linear else x for i, x in enumerate(operands)]
        pulled = _vmap(transpose, tuple((True, *mapped) for mapped in vmaps))(cotangent, *others)
        for i, ct in zip(linear, pulled, strict=True):
            shared = [axis for axis, mapped in enumerate(vmaps) if not mapped[i]]
            cotangents[i] = (widen(ct).sum(shared) if shared else ct).astype(operands[i].aval.dtype)
        return cotangents

    def _batch(self, _: Any, operands: Any, axes: Any, /, **encoded: Any) -> Any:
        params, vmaps = decode_params(encoded)
        mapped = tuple(axis is not None for axis in axes)
        operands = [
            x if axis is None else jnp.moveaxis(x, axis, 0)
            for x, axis in zip(operands, axes, strict=True)
        ]
        if any(mapped):
            result, axis = self._bind_mapped(operands, mapped, params, vmaps), 0
        else:
            result, axis = self._bind(operands, params, vmaps), None
        return (list(result), [axis] * len(result)) if self._multiple else (result, axis)

    def _bind_mapped(
        self, operands: list[Array], mapped: tuple[bool, ...], params: dict[str, Any], vmaps: Vmaps
    ) -> Any:
        if self._batch_rule is not None and not vmaps:
            result = self._batch_rule(operands, mapped, **params)
            if result is not NotImplemented:
                return result
        return self._bind(operands, params, (mapped, *vmaps))


def op(name: str, *, multiple_results: bool = False) -> Callable[[Callable[..., Any]], Op]:
    """Decorate a function to make it the body of an `Op`.

    Args:
        name: The op's name. Its primitive is `xops_<name>`.
        multiple_results: Whether the function returns a tuple of arrays.

    Examples:
        >>> @xops.extend.op("power")
        ... def power(x, *, n):
        ...     return x**n
        >>> power(jnp.arange(3), n=2)
        Array([0, 1, 4], dtype=int32)
    """
    return partial(Op, name, multiple_results=multiple_results)


def _mapped(body: Callable[..., Any], /, **encoded: Any) -> Callable[..., Any]:
    """`body` as a function of the operands of an equation that has these parameters."""
    params, vmaps = decode_params(encoded)
    return _vmap(lambda *operands: body(*operands, **params), vmaps)


@lru_cache(maxsize=4096)
def _factors(
    body: Callable[..., Any], types: tuple[Any, ...], params: tuple[tuple[str, Any], ...]
) -> frozenset[int]:
    """The operands that are a factor in every term of `body`."""
    jaxpr = jax.make_jaxpr(lambda *operands: body(*operands, **dict(params)))(*types)
    return frozenset(i for i in range(len(types)) if vanishes_with(jaxpr, i))


def _vmap(f: Callable[..., Any], vmaps: Vmaps) -> Callable[..., Any]:
    """A body or a rule as it is traced: under the `vmap`s around its equation."""
    for mapped in reversed(vmaps):
        f = jax.vmap(f, tuple(0 if is_mapped else None for is_mapped in mapped))
    return classic_scan()(f)


def _is_inexact(x: Array) -> bool:
    return jnp.issubdtype(jax.typeof(x).dtype, jnp.inexact)


def _fit_tangent(tangent: Array | None, result: Array, mapped: bool) -> Array | None:
    """Give a tangent the shape of its result, which a rule that passes one through may not."""
    if tangent is None or not _is_inexact(result):
        return None
    if mapped or tangent.shape != result.shape:
        tangent = widen(tangent)  # The transpose of a broadcast is a sum.
    return vary_together([jnp.broadcast_to(tangent, result.shape), result])[0]


def _final_tangent(tangent: Array | None, result: Array) -> Array | ad.Zero:
    """A tangent in the dtype of its result, or JAX's symbolic zero."""
    if tangent is None:
        return ad.Zero(jax.typeof(result).to_tangent_aval())
    if tangent.dtype == result.dtype:
        return tangent
    return lax.convert_element_type(tangent, result.dtype)
