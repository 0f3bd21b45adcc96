"""The checkers catch rules that are wrong on purpose."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.helpers import skipped_by_check_op
from xops import extend
from xops_grad import check_gradients, check_op

pytestmark = [pytest.mark.slow, pytest.mark.unoptimized]

X = np.linspace(0.1, 2, 6, dtype=np.float32).reshape(2, 3)


def sine(slope=jnp.cos):
    op = extend.Op("test_sine", jnp.sin)
    op.def_jvp(lambda operands, tangents: (op(*operands), slope(*operands) * tangents[0]))
    return op


def test_a_right_rule_passes_and_leaves_x64_off():
    check_gradients(lambda tree, n: sine()(tree["x"]) ** n, {"x": X, "name": "x"}, 3, order=3)
    assert not jax.config.jax_enable_x64


@pytest.mark.parametrize("shape", [(2, 3), (40, 50)])
def test_names_the_one_wrong_element(shape):
    wrong = sine(lambda x: jnp.cos(x).at[1, 2].multiply(1.01))
    with pytest.raises(AssertionError, match=r"order 1 .* args\[0\]: element \[1, 2\]"):
        check_gradients(wrong, np.resize(X, shape))


def test_catches_a_rule_that_is_wrong_only_at_second_order():
    wrong = sine(lambda x: jnp.cos(jax.lax.stop_gradient(x)))
    check_gradients(wrong, X, order=1)
    with pytest.raises(AssertionError, match="order 2"):
        check_gradients(wrong, X)


def test_catches_a_nan_gradient():
    with pytest.raises(AssertionError, match=r"element \[0\] is nan"):
        check_gradients(lambda x: jnp.where(x > 0, jnp.sqrt(x), 0), np.float32([-1, 1]))


def test_a_custom_vjp_is_checked_in_reverse_mode():
    def reversal(backward):
        f = jax.custom_vjp(lambda x: jnp.flip(x))
        f.defvjp(lambda x: (jnp.flip(x), None), lambda _, cotangent: (backward(cotangent),))
        return f

    check_gradients(reversal(jnp.flip), X)
    with pytest.raises(AssertionError, match="reverse-mode"):  # All-ones cotangents miss this.
        check_gradients(reversal(lambda cotangent: cotangent), X)


@pytest.mark.parametrize(
    "f",
    [
        pytest.param(lambda x: jnp.tanh(jax.lax.mul(x, X)), id="takes only float32"),
        pytest.param(lambda x: jnp.sin(x.astype("float32")).astype(x.dtype), id="rounds inside"),
        pytest.param(lambda x: jax.nn.softmax(x).sum(), id="has no gradient"),
        pytest.param(lambda x: jnp.where(X > 1, jnp.sin(x), -jnp.inf), id="gives infinities"),
    ],
)
def test_no_false_alarm_on_a_function_that(f):
    check_gradients(f, X)
    with pytest.raises(AssertionError, match="finite differences"):
        check_gradients(lambda x: f(x) + x - jax.lax.stop_gradient(x) * 0.9, X)


def test_a_small_part_of_a_gradient_may_be_noisy():
    check_gradients(lambda x, b: jax.nn.softmax(x + b) + 1e-7 * b**2, X, 0.3)


def test_steps_stay_short_of_zero():
    check_gradients(jnp.log, np.float32([1e-8, 1e-5, 0.3]))


def test_complex_results_are_checked():
    with pytest.raises(AssertionError, match="finite differences"):
        check_gradients(lambda x: 1j * jax.lax.stop_gradient(x), X)


def test_check_op_takes_keys_and_results_that_cancel():
    def f(key, x):
        return jax.random.split(key), jax.nn.standardize(x).mean()

    check_op(f, jax.random.key(0), X)


def test_check_op_exports_a_library_call_without_running_it():
    skipped = skipped_by_check_op(lambda n: jnp.linalg.cholesky(n * jnp.eye(2)), np.array(4))
    assert skipped == {"running the cuda export"}


def test_check_op_takes_a_convolution_with_its_kernel():
    def f(x, kernel):
        return jax.lax.conv(x, kernel, (1,), "SAME")

    skipped = skipped_by_check_op(f, X[None], np.stack([X, -X]))
    assert skipped == {"export with a symbolic batch", "meshes"}


def test_wide_integers_are_right_or_refused():
    def f(x, n):  # Its derivative is wrong unless `n` is zero, as it is once wrapped.
        return x + n * jax.lax.stop_gradient(x)

    with pytest.raises(AssertionError, match="finite differences"):
        check_gradients(f, X, np.array(2**32))
    with pytest.raises(ValueError, match=r"check_op: `args\[1\]` must fit in int32"):
        check_op(f, X, np.array(2**32))


def test_bad_arguments():
    with pytest.raises(TypeError, match="must hold a float"):
        check_gradients(jnp.sin, np.arange(3))
    with pytest.raises(ValueError, match="`order` must be a positive integer"):
        check_gradients(jnp.sin, X, order=0)


def broken(law):
    """An op that breaks this law, and no other that is checked without it."""
    op = sine(jnp.sin if law == "finite_differences" else jnp.cos)
    if law == "jit":
        return lambda x: x + isinstance(x, jax.core.Tracer)
    if law == "derivatives":
        return extend.Op("test_bare", jnp.sin)
    if law == "vmap":
        op.def_batch(lambda operands, _: -op(*operands))
    if law in ("meshes", "collectives"):
        op.def_batch(lambda operands, _: op(*operands) + (operands[0].min() > 100))
    if law == "export":
        op.def_lowering("tpu")(jnp.cos)
    return op


@pytest.mark.filterwarnings("ignore:(?s)check_op.*there is one device")
@pytest.mark.parametrize(
    "law", ["jit", "vmap", "derivatives", "finite_differences", "meshes", "collectives", "export"]
)
def test_check_op_leaves_out_the_named_law_and_no_other(law):
    f = broken(law)
    check_op(f, X[0], skip=law)
    if jax.device_count() > 1 or law not in ("meshes", "collectives"):
        with pytest.raises((AssertionError, NotImplementedError)):
            check_op(f, X[0], skip=["output_spec", "export" if law == "jit" else "jit"])


def test_check_op_lists_the_laws_for_an_unknown_name():
    for skip in "mesh", ["vmap", "mesh"], None:
        with pytest.raises(ValueError, match=r"check_op: `skip` must be one of 'jit', .*'meshes'"):
            check_op(jnp.sin, X, skip=skip)


def test_check_op_catches_a_wrong_jvp():
    with pytest.raises(AssertionError, match="finite differences"):
        check_op(sine(jnp.sin), X)


def test_check_op_catches_a_wrong_transpose():
    shift = extend.Op("test_shift", lambda x: jnp.roll(x, 1))
    shift.def_transpose(0)(lambda cotangent, x: shift(cotangent))
    with pytest.raises(AssertionError, match="adjoint"):
        check_op(shift, X)


def test_check_op_catches_a_wrong_batching_rule():
    flip = extend.Op("test_flip", lambda x: x[::-1])
    flip.def_batch(lambda operands, mapped: flip(*operands))
    with pytest.raises(AssertionError, match="vmap"):
        check_op(flip, X)


def test_check_op_catches_a_wrong_lowering():
    op = sine()
    op.def_lowering("tpu")(jnp.cos)
    with pytest.raises(AssertionError, match="tpu export"):
        check_op(op, X)


def test_check_op_catches_constants_that_change_the_result():
    with pytest.raises(AssertionError, match="equals eager"):
        check_op(lambda x: x + isinstance(x, jax.core.Tracer), X)


def test_check_op_catches_a_collective():
    op = extend.Op("test_gathers", lambda x: x + 1)
    op.def_batch(lambda operands, _: op(*operands) + (operands[0].min() > 100))
    with pytest.raises(AssertionError, match="holds an all-reduce"):
        check_op(op, np.arange(3))
