"""Ops that a user defines with `xops.extend`."""

import gc
import inspect
import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export, lax
from jax.experimental import checkify
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import xops
from tests import helpers
from xops import extend
from xops.extend._exact import divide_wide
from xops_grad import check_gradients, check_op


@extend.op("test_outer")
def outer(x, y):
    return x[:, None] * y[None, :]


outer.def_transpose(0)(lambda cotangent, x, y: (cotangent * y).sum(1))
outer.def_transpose(1)(lambda cotangent, x, y: (cotangent * x[:, None]).sum(0))


@extend.op("test_softplus")
def softplus(x, *, beta):
    return jnp.logaddexp(beta * x, 0) / beta


softplus.def_vjp(lambda cotangent, x, *, beta: cotangent * jax.nn.sigmoid(beta * x))


@extend.op("test_largest", multiple_results=True)
def largest(x):
    return x.max(), x.argmax().astype(jnp.int32)


@largest.def_jvp
def _(operands, tangents):
    value, index = largest(*operands)
    return (value, index), (tangents[0][index], None)


@pytest.fixture
def x(rng):
    return rng.normal(size=4).astype(np.float32)


def test_transposes_alone_define_a_bilinear_op(x):
    check_op(outer, x, x[:3])


def test_a_vjp_gives_forward_mode_and_higher_orders(x):
    check_op(lambda x: softplus(x, beta=2.0), x)


def test_a_vjp_may_call_the_op_itself(x):
    flip = extend.Op("test_own_vjp", jnp.flip)
    flip.def_vjp(lambda cotangent, x: flip(cotangent))
    check_gradients(lambda x: jnp.sin(flip(x)), x)


def test_a_vjp_with_several_operands_and_an_integer_result(x):
    calls = []
    peak = extend.Op("test_peak", lambda x, y: (x * y, x.argmax()), multiple_results=True)

    @peak.def_vjp
    def _(cotangents, x, y):
        calls.append(cotangents[1])
        return cotangents[0] * y, (cotangents[0] * x).sum()

    jax.make_jaxpr(jax.grad(lambda x, y: peak(x, y)[0].sum(), (0, 1)))(x, 0.7)
    assert calls == [None]
    check_op(peak, x, np.float32(0.7))


def test_reverse_mode_runs_a_vjp_that_cannot_be_transposed():
    clipped = extend.Op("test_clipped", lambda x: x)
    clipped.def_vjp(lambda cotangent, x: jnp.clip(cotangent, -1, 1))
    assert jax.grad(lambda x: 5 * clipped(x))(2.0) == 1


def test_a_vjp_must_undo_broadcasting(x):
    add = extend.Op("test_add", jnp.add)
    add.def_vjp(lambda cotangent, x, y: (cotangent, cotangent))
    with pytest.raises(ValueError, match="test_add: the VJP rule must return"):
        jax.grad(lambda y: add(x, y).sum())(1.0)


def test_a_bilinear_op_with_several_results():
    both = extend.Op("test_both", lambda x, y: (x * y, 2 * x * y), multiple_results=True)
    both.def_transpose(0)(lambda cts, x, y: (cts[0] + 2 * cts[1]) * y)
    both.def_transpose(1)(lambda cts, x, y: (cts[0] + 2 * cts[1]) * x)
    assert jax.grad(lambda x: both(x, x)[1])(3.0) == 12


MASK = np.array([True, False])
SUMS = {
    "add": lambda x, y: x + y,
    "subtract": lambda x, y: 2 * x - y,
    "constant": lambda x, y: x * y + 1,
    "product and term": lambda x, y: x * y + y,
    "concatenate": lambda x, y: jnp.concatenate([x, y]),
    "where": lambda x, y: jnp.where(MASK, x, y),
    "scatter": lambda x, y: x.at[np.array([1, 1])].add(y),
    "update": lambda x, y: lax.dynamic_update_slice(x, y[:1], [1]),
    "pad": lambda x, y: lax.pad(x, y[0], [(1, 0, 0)]),
    "cond": lambda x, y: lax.cond(MASK[0], jnp.add, jnp.multiply, x, y),
    "scan": lambda x, y: lax.scan(lambda total, v: (total + v,) * 2, x, y)[0],
    "while": lambda x, y: lax.while_loop(
        lambda s: s[0] < 2, lambda s: (s[0] + 1, s[2], s[1] + y), (0, x, x)
    )[1],
    "op": lambda x, y: extend.materialize(x + y),
}


def with_transposes(body):
    """`body` as an op of two vectors of 2, with transposes from its matrix in each operand."""
    op = extend.Op("test_sum", body)
    op.def_transpose(0)(lambda ct, _, y: ct @ jax.jacfwd(body, 0)(jnp.zeros(2), y))
    op.def_transpose(1)(lambda ct, x, _: ct @ jax.jacfwd(body, 1)(x, jnp.zeros(2)))
    return op


@pytest.mark.unoptimized
@pytest.mark.parametrize("body", SUMS.values(), ids=SUMS)
def test_transposes_define_an_op_that_adds_its_operands(body):
    x, y, t = np.float32([[1, 2], [10, 30], [1, 4]])
    op = with_transposes(body)

    @jax.jit
    def both(x, y):
        in_x, in_y = jax.jvp(lambda x: op(x, y), [x], [t]), jax.jvp(lambda y: op(x, y), [y], [t])
        return [in_x[1], in_y[1]], [body(x + t, y) - body(x, y), body(x, y + t) - body(x, y)]

    np.testing.assert_array_equal(*both(x, y))


def test_a_sum_has_an_exact_derivative_beside_a_huge_term():
    add = extend.Op("test_plus", jnp.add)
    add.def_transpose(0)(lambda cotangent, x, y: cotangent)
    add.def_transpose(1)(lambda cotangent, x, y: cotangent)
    for y in 10.0, 1e30, np.inf:
        assert jax.jvp(add, (1.0, y), (1.0, 0.0))[1] == 1
    assert jax.hessian(lambda x: add(x, 10 * x) ** 2)(1.0) == 242


@pytest.mark.slow
def test_a_product_and_a_term_obey_the_laws(x):
    check_op(with_transposes(SUMS["product and term"]), x[:2], x[2:])


@pytest.mark.parametrize(
    "f",
    [
        with_transposes(lambda x, y: jnp.where(MASK, jnp.pad(x, (0, 1))[1:] * y / 3, 0)),
        with_transposes(lambda x, y: outer(x, y).ravel()),
        lambda x, y: xops.depthwise_conv(x[:, None], y[:, None, None], 2, "same"),
        lambda x, y: xops.avg_pool((x * y)[:, None], (3,), 1, "same"),
        lambda x, y: xops.resize((x * y)[:, None], (5,)),
        lambda x, y: xops.grid_sample(x[:, None, None], y),
    ],
)
def test_the_derivative_of_a_product_is_the_op_itself(f, x):
    jaxpr = jax.make_jaxpr(lambda *xs: jax.jvp(f, xs, xs))(x[:2], x[2:])
    assert not re.search(r"xops_\w+_jvp", str(jaxpr))


def test_a_rule_that_comes_after_a_call_holds_for_the_same_shapes(monkeypatch):
    late = extend.Op("test_late", lambda x: x + 1)
    late.def_jvp(lambda xs, ts: (late(*xs), ts[0]))
    f = extend.public("x")(lambda x: late(x))
    slope, mapped = jax.jit(jax.grad(f)), jax.jit(jax.vmap(f))
    assert (late(1.0), f(1.0), slope(1.0), mapped(np.ones(1))) == (2, 2, 1, 2)
    late.def_lowering("cpu", "cuda", "tpu")(lambda x: x + 2)
    assert (late(1.0), f(1.0), slope(1.0)) == (3, 3, 1)
    late.def_vjp(lambda cotangent, x: 5 * cotangent)
    assert slope(1.0) == 5

    cleared = []  # From here on, the other tests may keep their programs.
    monkeypatch.setattr(jax, "clear_caches", lambda: cleared.append(True))
    rules = [late.def_jvp, late.def_transpose(0), late.def_batch, late.def_shape, late.def_sharding]
    for define in [*rules, extend.Op("test_unused", jnp.sin).def_jvp]:
        define(jnp.sin)
    assert len(cleared) == len(rules)


def names_beside_keywords():
    """The arguments of every function in JAX that also takes `**keywords`."""
    codes = [f.__code__ for f in gc.get_objects() if type(f) is type(lambda: 0)]
    codes = [c for c in codes if c.co_flags & inspect.CO_VARKEYWORDS and "/jax/" in c.co_filename]
    return {name for c in codes for name in c.co_varnames[: c.co_argcount + c.co_kwonlyargcount]}


@pytest.mark.unoptimized
@pytest.mark.parametrize("rule", ["transpose", "vjp"])
def test_a_parameter_may_have_any_name(x, rule):
    ours = {"context", "self", "vmaps", "body", "operands", "tangents", "mapped", "params", "live"}
    params = dict.fromkeys(sorted(ours | names_beside_keywords() | {"call_jaxpr", "subfuns"}), 1)

    def triple(x, /, *_, **given):
        assert given == params
        return 3 * x

    op = extend.Op("test_names", triple)
    (op.def_vjp if rule == "vjp" else op.def_transpose(0))(triple)
    f = partial(op, **params)
    gradient = jax.grad(lambda x: jax.vmap(f)(x).sum())
    results = [f(x), jax.jvp(f, [x], [x])[1], gradient(x) * x, checkify.checkify(f)(x)[1]]
    helpers.assert_same(results, [3 * x] * 4)
    jaxpr = jax.make_jaxpr(jax.vmap(f))(x)
    assert extend.Call.of(jaxpr.eqns[0]) == extend.Call("test_names", params, ((True,),))
    assert "context=1" in str(jaxpr)


def test_public_refuses_a_name_that_is_no_parameter():
    with pytest.raises(ValueError, match=r"public: .* of `<lambda>`, got \['X'\].* \['x'\]"):
        extend.public("X")(lambda x: x)
    for wrong in jnp.sin, ["x"]:
        with pytest.raises(TypeError, match="public: each argument must be the name"):
            extend.public(wrong)


def test_a_tuple_needs_multiple_results(x):
    with pytest.raises(TypeError, match="test_pair: the body must return one array, got 2"):
        extend.Op("test_pair", lambda x: (x, x))(x)


def test_a_body_may_loop_from_a_constant_inside_shard_map(x):
    total = extend.Op("test_total", lambda x: jax.lax.scan(lambda c, v: (c + v,) * 2, 0.0, x)[1])
    f = jax.shard_map(total, mesh=helpers.mesh(rows=2), in_specs=P("rows"), out_specs=P("rows"))
    with jax.set_mesh(helpers.mesh(rows=2)):
        actual = jax.jit(f)(jax.device_put(x, P("rows")))
    helpers.assert_near(actual, x.reshape(2, 2).cumsum(1).ravel())


def test_several_results(x):
    check_op(largest, x)


def test_gradient_of_an_operand_shared_by_nested_vmaps(rng):
    x, y = (rng.normal(size=shape).astype(np.float32) for shape in [(4, 2), (5, 3)])

    def gradient(f):
        nested = jax.vmap(jax.vmap(f, (1, None)), (None, 0))
        return jax.jit(jax.grad(lambda x, y: jnp.sin(nested(x, y)).sum(), (0, 1)))(x, y)

    helpers.assert_near(gradient(outer), gradient(jnp.outer))


def test_vmap_keeps_the_primitive_and_does_not_broadcast(x):
    jaxpr = jax.make_jaxpr(jax.vmap(outer, (0, None)))(np.stack([x] * 9), x)
    (equation,) = jaxpr.eqns
    assert equation.primitive.name == "xops_test_outer"
    assert [v.aval.shape for v in equation.invars] == [(9, 4), (4,)]


def test_each_platform_gets_its_lowering(x):
    tagged = extend.Op("test_tagged", lambda x: x + 1)
    tagged.def_lowering("tpu")(lambda x: x + 2)
    helpers.assert_same(helpers.run_lowering(tagged, "cuda", x), x + 1)
    helpers.assert_same(helpers.run_lowering(tagged, "tpu", x), x + 2)


def test_a_missing_derivative_is_an_error_and_not_a_zero():
    with pytest.raises(NotImplementedError, match="test_bare: there is no derivative in operand 0"):
        jax.grad(extend.Op("test_bare", jnp.sin))(1.0)


def test_replicated_operand_inside_shard_map(x):
    def loss(f):
        return lambda x, y: (f(x, y) ** 2).sum()

    mesh = helpers.mesh(rows=2)
    sharded = jax.shard_map(outer, mesh=mesh, in_specs=(P("rows"), P()), out_specs=P("rows"))
    expected = jax.grad(loss(jnp.outer), (0, 1))(x, x)
    with jax.set_mesh(mesh):
        actual = jax.jit(jax.grad(loss(sharded), (0, 1)))(jax.device_put(x, P("rows")), x)
    helpers.assert_near(actual, expected)


def test_explicit_sharding_without_a_mesh_context(x):
    split = jax.device_put(x, NamedSharding(helpers.mesh(rows=2), P("rows")))
    result, tangent = jax.jvp(lambda y: xops.remainder(split, y), (x,), (x,))
    assert jax.typeof(result).sharding.spec == jax.typeof(tangent).sharding.spec == P("rows")
    helpers.assert_same(result, np.remainder(x, x))


@pytest.mark.parametrize("platform", ["cpu", "cuda"])
def test_exact_divide_is_correctly_rounded(rng, platform):
    x, y = np.frombuffer(rng.bytes(8 * 200_000), np.float32).reshape(2, -1)
    with np.errstate(all="ignore"):
        expected = x / y
    normal = ~(np.min(np.abs([x, y, expected]), axis=0) < np.finfo(np.float32).tiny)
    actual = helpers.run_lowering(extend.exact_divide, platform, x[normal], y[normal])
    helpers.assert_same(actual, expected[normal])


@pytest.mark.parametrize("platform", helpers.ACCELERATORS)
def test_exact_divide_on_accelerators_is_ieee_at_the_ends_of_the_range(rng, platform):
    ends = [0, 1e-45, 3e-45, 4e-45, 1e-40, 2.0**-126, 2.0**-126 - 2.0**-149, 1, 2, 3, 4, 3e38]
    ends = np.array([*ends, np.finfo(np.float32).max, np.inf, np.nan], np.float32)
    subnormal = rng.integers(0, 2**23, 300, np.int32).view(np.float32)
    others = np.ldexp(rng.uniform(1, 2, 300), rng.integers(-126, 128, 300)).astype(np.float32)
    x = np.concatenate([ends, -ends, subnormal, others])
    with np.errstate(all="ignore"):
        expected = x[:, None] / x
    actual = helpers.run_lowering(extend.exact_divide, platform, x[:, None], x)
    helpers.assert_same(actual, expected)


@pytest.mark.parametrize("ulps", [-16, 0, 16])
def test_long_division_corrects_an_estimate_as_rough_as_an_accelerators(rng, ulps):
    divisor = rng.integers(1, 2**24, 100_000)
    dividend = rng.integers(-(2**25) * divisor, 2**25 * divisor)
    estimate = (dividend * (1 + ulps * 2.0**-23)).astype(np.float32)
    results = jax.jit(divide_wide)(dividend.astype(np.int32), estimate, divisor.astype(np.int32))
    quotient, rest = np.asarray(results, np.int64)
    np.testing.assert_array_equal(quotient * divisor + rest, dividend)
    assert (abs(rest) <= 0.501 * divisor).all()


@pytest.mark.parametrize("dtype", [np.float16, jnp.bfloat16])
@pytest.mark.parametrize("f", [extend.exact_divide, extend.exact_multiply])
def test_a_tpu_stores_each_half_precision_result(f, dtype):
    x = np.ones(4, dtype)
    module = helpers.exported(f, "tpu", x, x).mlir_module()
    assert re.search(r"optimization_barrier %\w+ : tensor<4xb?f16>", module)


@pytest.mark.parametrize("known", [(), (0,), (1,), (0, 1)], ids=str)
@pytest.mark.parametrize("shapes", [[(), ()], [(64, 1), ()], [(64, 1), (64, 1)], [(), (64, 50)]])
def test_exact_divide_of_broadcasts_and_constants(rng, shapes, known):
    given = [np.asarray(rng.uniform(1, 9, shape), np.float32) for shape in shapes]
    if shapes[0] == shapes[1] == ():
        given = [np.float32(45.5), np.float32(7)]  # The reciprocal is a bit off for these.

    def f(*traced):
        x, y = (given[i] if i in known else traced[i] for i in range(2))
        wide = jnp.broadcast_to(x, (64, 50))
        by_rows = jax.vmap(extend.exact_divide, (0, 0 if np.ndim(y) else None))
        looped = lax.map(lambda _: extend.exact_divide(wide, y), jnp.arange(2))[1]
        return [extend.exact_divide(wide, y), by_rows(wide, y), looped]

    helpers.assert_same(jax.jit(f)(*given), [np.broadcast_to(given[0] / given[1], (64, 50))] * 3)


def test_xla_does_not_rewrite_exact_arithmetic(rng):
    x = rng.normal(size=(8, 100)).astype(np.float32)
    seven, three = np.float32(7), np.float32(0.3)
    divide, multiply = extend.exact_divide, extend.exact_multiply

    def f(x):
        return [
            divide(x, seven),
            jax.vmap(lambda row: divide(row, seven))(x),
            jax.vmap(divide)(x, x[:, 0]),
            divide(divide(x, seven), three),
            multiply(divide(x, seven), three),
            multiply(multiply(x, seven), three),
            multiply(x, x) + three,
            multiply((x * 32).astype(jnp.int8), three) + three,
        ]

    expected = [x / seven, x / seven, x / x[:, :1], x / seven / three, x / seven * three]
    expected += [x * seven * three, x * x + three, (x * 32).astype(np.int8) * three + three]
    helpers.assert_same(jax.jit(f)(x), expected)
    helpers.assert_same(jax.jit(lambda: f(x))(), expected)


@pytest.mark.parametrize("f", [extend.exact_divide, extend.exact_multiply])
def test_exact_arithmetic_obeys_the_laws(f, x):
    check_op(f, x, np.float32(0.7))


@pytest.mark.parametrize("shape", [(4, 3), (4, 1, 5000)], ids=["small", "large"])
def test_materialize_is_the_identity(rng, shape):
    x = rng.normal(size=shape).astype(np.float32)
    helpers.assert_same(extend.materialize(x), x)
    check_op(extend.materialize, x)
    any_batch = jax.ShapeDtypeStruct((*export.symbolic_shape("b"), *shape[1:]), x.dtype)
    helpers.assert_same(helpers.exported(extend.materialize, "cpu", any_batch).call(x), x)


@pytest.mark.parametrize("shape", [(4, 3), (33_005,), (1, 11_015, 3)], ids=str)
def test_evenly_is_the_identity(rng, shape):
    x = rng.normal(size=shape).astype(np.float32)
    helpers.assert_same(extend.evenly(x), x)
    helpers.assert_same(helpers.run_lowering(extend.evenly, "cuda", x), x)
    helpers.assert_same(jax.vjp(extend.evenly, x)[1](2 * x), (2 * x,))
    check_op(extend.evenly, x)


def test_even_length_takes_any_integer():
    (symbolic,) = jax.export.symbolic_shape("n")
    assert [extend.even_length(n) for n in (257, np.int64(257), symbolic)] == [264, 264, symbolic]


@pytest.mark.parametrize("platform", ["cpu", "cuda"])
def test_in_turn_gives_the_values_and_the_gradient_of_its_function(platform):
    def total(w, x):
        return extend.in_turn(lambda w, x: (w * w) @ x, w, x)

    f = jax.vmap(jax.value_and_grad(total), (None, 0))
    w, x = np.float32([1, 2]), np.float32([[3, 4], [5, 6]])
    helpers.assert_same(helpers.run_lowering(f, platform, w, x), (x @ w**2, 2 * w * x))


def test_public_functions_name_a_bad_argument():
    with pytest.raises(TypeError, match="floor: `x` must be a numeric array"):
        xops.floor("three")
    with pytest.raises(TypeError, match="round: `decimals` must be known"):
        jax.jit(xops.round)(1.0, 2)
    with pytest.raises(TypeError, match="unexpected keyword argument 'places'"):
        xops.round(1.0, places=2)


def test_a_batch_rule_may_leave_a_vmap_to_the_default(x):
    scale = extend.Op("test_scale", lambda x, factor: x * factor)
    scale.def_batch(lambda operands, mapped: NotImplemented if mapped[1] else scale(*operands))
    by_rows, by_factors = (partial(jax.vmap, in_axes=axes) for axes in [(0, None), (None, 0)])
    for f, vmaps, expected in [
        (by_factors(by_rows(scale)), ((False, True),), np.outer(x[:3], x)),
        (by_rows(by_factors(scale)), ((True, False), (False, True)), np.outer(x, x[:3])),
    ]:
        (equation,) = jax.make_jaxpr(f)(x, x[:3]).eqns
        assert extend.Call.of(equation).vmaps == vmaps
        helpers.assert_same(f(x, x[:3]), expected)


@pytest.mark.parametrize(
    "f",
    [xops.floor, extend.promote, extend.materialize, largest, partial(xops.map, jnp.negative)],
    ids=["public", "promote", "materialize", "Op", "map"],
)
def test_integers_that_would_wrap_are_refused(f):
    for x in [np.array([2**32]), np.uint64([2**32]), [1, -(2**31) - 1], [np.int64(2**40)], [2**70]]:
        with pytest.raises(ValueError, match=r"must fit in u?int32"):
            f(x)
    with jax.enable_x64(True), pytest.raises(ValueError, match="must fit in int64"):
        f([2**63])


def test_a_list_is_checked_beside_a_tracer_but_not_if_it_holds_floats():
    with pytest.raises(ValueError, match="floor: `x` must fit in int32"):
        jax.jit(lambda x: xops.floor([x, np.int64(2**40)]))(1)
    for wide in 2**40, np.int64(2**40):
        for half in 0.5, np.array(0.5), jnp.float32(0.5):
            assert xops.floor([half, wide]).tolist() == [0, 2**40]
        assert jax.jit(lambda x, wide=wide: xops.floor([x, wide]))(0.5).tolist() == [0, 2**40]
        assert jax.jit(lambda x, wide=wide: xops.floor([x, wide, 0.5]))(1).tolist() == [1, 2**40, 0]


def test_promotion_does_not_wrap():
    unsigned = np.uint32([2**31])
    for operands in [(np.int8(1), 300), (unsigned, np.int32(1)), (jnp.array(unsigned), [1])]:
        with pytest.raises(ValueError, match=r"promote: .* the operands' common dtype"):
            extend.promote(*operands)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float8_e4m3fn])
def test_narrow_gradients_of_a_shared_operand_are_added_in_float32(dtype):
    x, cotangent = np.full(4096, 1.5, dtype), np.full(4096, 2.0**-5, dtype)
    one = np.ones((), dtype)

    @jax.jit
    def gradients(one):
        functions = [
            lambda y: xops.remainder(x, y),
            lambda y: xops.remainder(y, x),
            lambda y: jax.vmap(xops.fmod, (None, 0))(y, x),
            lambda y: extend.exact_multiply(x, y),
            lambda y: extend.exact_divide(x, y),
            lambda y: jax.vmap(outer, (0, None))(x[:, None], y[None])[:, 0, 0],
        ]
        return [jax.vjp(f, one)[1](cotangent)[0] for f in functions]

    assert list(map(float, gradients(one))) == [-128, 128, 128, 192, -192, 192]
