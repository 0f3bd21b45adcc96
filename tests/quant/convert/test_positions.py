"""Reading and writing at positions that are inputs, as decoders and padded RNNs do."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, nn

import quant
from tests.quant.convert.checking import assert_faithful, batch, weights
from tests.quant.convert.test_integers import SEEN, UNSEEN, assert_right
from tests.quant.models import raw
from tests.quant.oracles import TFLITE_RUNTIMES, run_tflite

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error::quant.AccuracyWarning")]

CACHE, NEW = np.tanh(3 * batch(2, 6, 3)), np.tanh(3 * batch(2, 2, 3, seed=2))


def rows(x):
    return jnp.arange(len(x))


@pytest.mark.parametrize("runtime", TFLITE_RUNTIMES)
def test_reads(runtime, tmp_path):
    cases = [
        lambda x, n: x[rows(x), :, n - 1],
        lambda x, n: x[rows(x), n % 2, n],
        lambda x, n: x[rows(x)[:, None], 1, n[:, None] + jnp.arange(3)],
        lambda x, n: x.transpose(2, 0, 1, 3)[n, rows(x)],
        lambda x, n: jnp.take_along_axis(x, n[:, None, None, None], 2, mode="clip"),
        lambda x, n: jnp.take_along_axis(x, n[:, None, None, None] + np.arange(3), 2, fill_value=0),
        jax.vmap(lambda x, n: x[:, n]),
        jax.vmap(lambda x, n: lax.dynamic_index_in_dim(x, n, 1)),
        jax.vmap(lambda x, n: lax.dynamic_slice(x, (1, n, n), (1, 4, 2))),
    ]
    assert_right(cases, (CACHE, SEEN), (CACHE[1:], UNSEEN), tmp_path, runtime=runtime)


WRITES = [
    lambda c, k, n: c.at[rows(c), :, n].set(k[:, :, 0]),
    lambda c, k, n: c.at[rows(c), 1, n % 6].set(k[:, 0, 0]),
    lambda c, k, n: c.at[rows(c)[:, None], :, n[:, None] + jnp.arange(2)].set(k.swapaxes(1, 2)),
    lambda c, k, n: jnp.where((jnp.arange(6) == n[:, None])[:, None, :, None], k[:, :, :1], c),
    jax.vmap(lambda c, k, n: c.at[:, n].set(k[:, 0])),
    jax.vmap(lambda c, k, n: c.at[:, n].set(0.5, mode="clip")),
    jax.vmap(lambda c, k, n: lax.dynamic_update_slice(c, k[:, :1], (0, n, 0))),
    jax.vmap(lambda c, k, n: lax.dynamic_update_slice(c, k[:1, :, :2], (n, n, 1))),
    jax.vmap(jax.vmap(lambda c, k, n: lax.dynamic_update_slice(c, k, (n, 0)), (0, 0, None))),
]


@pytest.mark.parametrize("runtime", TFLITE_RUNTIMES)
def test_writes(runtime, tmp_path):
    seen, unseen = (CACHE, NEW, SEEN), (CACHE[1:], NEW[1:], UNSEEN)
    assert_right(WRITES, seen, unseen, tmp_path, runtime=runtime)


def test_additions_at_a_position(tmp_path):
    cases = [
        lambda c, k, n: c.at[rows(c), :, n].add(k[:, :, 0]),
        lambda c, k, n: jnp.zeros_like(c).at[rows(c), :, n].set(k[:, :, 0]),
    ]
    assert_right(cases, (CACHE, NEW, SEEN), (CACHE[1:], NEW[1:], UNSEEN), tmp_path)


@pytest.mark.parametrize(
    ("write", "precision"), [(WRITES[0], "int8"), (WRITES[3], "int16"), (WRITES[-1], "int8")]
)
def test_untouched_entries_keep_their_codes(write, precision, tmp_path):
    def fn(cache, x, n):
        return write(jnp.asarray(cache), jnp.tanh(x), n)

    seen = 2 * CACHE, NEW, SEEN
    model = quant.convert(fn, [seen], feedback={0: 0}, precision=precision)
    codes = assert_faithful(model, fn, seen, tmp_path / "model.tflite")
    untouched = np.asarray(fn(*seen) == seen[0])
    np.testing.assert_array_equal(raw(model(*seen))[untouched], codes[0][untouched])


REFUSED = [
    (lambda x, n: x.at[:, :, n[0]].set(1.0), "one example's integer for all.*vmap"),
    (lambda x, n: lax.dynamic_slice_in_dim(x, n[0], 2, 2), "one example's integer for all"),
    (lambda x, n: lax.dynamic_update_slice(x, x[:, :, :1], (0, 0, n[0], 0)), "own position"),
    (lambda x, n: x.at[:, :, n].set(1.0), "writes at the positions of other examples"),
    (lambda x, n: x[n], "reads at the positions of other examples"),
    (lambda x, n: x[rows(x), x[:, 0, 0, 0].astype(int)], "makes integers from floats"),
    (lambda x, n: x[rows(x), :, x[:, 0, :, 0].argmax(1)], "position that is computed from floats"),
    (lambda x, n: x.at[rows(x)[:, None], n[:, None] * np.arange(2)].add(1.0), "several positions"),
    (lambda x, n: n.astype(jnp.int8).astype(float), "makes int8 from int32"),
]


@pytest.mark.parametrize(("fn", "match"), REFUSED, ids=[match for _, match in REFUSED])
def test_a_line_is_refused_once(fn, match):
    with pytest.raises(ValueError, match=match) as caught:
        quant.convert(fn, [(CACHE, SEEN)])
    assert str(caught.value).count(__file__) == 1
    assert not any(f"`{name}`" in str(caught.value) for name in ("gather", "scatter", "select_n"))


def test_a_scalar_position_is_told_to_repeat():
    with pytest.raises(ValueError, match="Repeat a scalar, such as a position, for each example"):
        quant.convert(lambda x, n: x[:, :, n], [(CACHE, np.int32(2))])


@pytest.mark.frameworks
@pytest.mark.parametrize("api", ["linen", "nnx"])
def test_flax_rnns_with_lengths(api, tmp_path):
    linen, nnx = pytest.importorskip("flax.linen"), pytest.importorskip("flax.nnx")
    x, n = batch(4, 3), np.arange(16, dtype=np.int32) % 6
    if api == "linen":
        both = linen.Bidirectional(linen.RNN(linen.GRUCell(4)), linen.RNN(linen.LSTMCell(4)))
        back = linen.RNN(linen.SimpleCell(4), reverse=True)
        rnns = [rnn.bind(rnn.init(jax.random.key(0), x)) for rnn in (both, back)]
    else:
        cells = [cell(3, 4, rngs=nnx.Rngs(0)) for cell in (nnx.GRUCell, nnx.LSTMCell, nnx.GRUCell)]
        rnns = [nnx.Bidirectional(*map(nnx.RNN, cells[:2])), nnx.RNN(cells[2], reverse=True)]

    def fn(x, n):
        copies = rnns if api == "linen" else map(nnx.clone, rnns)
        return [rnn(x, seq_lengths=n, return_carry=True) for rnn in copies]

    model = quant.convert(fn, [(x, np.roll(SEEN, i)) for i in range(4)])
    assert_faithful(model, fn, (x, n), tmp_path / "model.tflite")


def decode(token, pos, keys, values):
    """One step of one example: attention with rotary positions, over a cache of 8 cells."""
    x = jnp.asarray(4 * weights(12, 16))[token] + jnp.asarray(weights(8, 16))[pos]
    q, k, v = (x @ weights(16, 16, seed=i) for i in range(3))
    angles = pos * 0.3 ** (np.arange(16) % 8)
    q, k = (y * jnp.cos(angles) + jnp.append(-y[8:], y[:8]) * jnp.sin(angles) for y in (q, k))
    keys, values = keys.at[pos].set(k), lax.dynamic_update_slice(values, v[None], (pos, 0))
    attention = nn.softmax(jnp.where(jnp.arange(8) <= pos, keys @ q / 4, -1e9))
    return (x + attention @ values) @ weights(16, 12), pos + 1, keys, values


def generate(step, tokens, cache):
    """The inputs of each call, and the logits of all."""
    inputs, calls, all_logits = [tokens, np.zeros_like(tokens), *cache], [], []
    for _ in range(8):
        calls.append(tuple(inputs))
        logits, *state = map(np.asarray, step(*inputs))
        inputs = [logits.argmax(1).astype(np.int32), *state]
        all_logits.append(logits)
    return calls, np.stack(all_logits, 1)


@pytest.mark.parametrize("runtime", TFLITE_RUNTIMES)
def test_a_decoder_generates_as_in_jax(runtime, tmp_path):
    fn, tokens = jax.jit(jax.vmap(decode)), np.arange(12, dtype=np.int32)
    calls, expected = generate(fn, tokens, np.zeros((2, 12, 8, 16), np.float32))
    model = quant.convert(fn, calls, feedback={1: 1, 2: 2, 3: 3}, runtime=runtime)
    quant.tflite.save(model, path := tmp_path / "decoder.tflite")

    # Where the two best tokens nearly tie, rounding may pick the other.
    best = np.sort(expected)
    clear = (best[..., -1] - best[..., -2]).min(1) > 0.1
    assert clear.sum() >= 3
    empty = [raw(quant.quantize(calls[0][2][clear], port.params)) for port in model.inputs[2:]]
    file = path.read_bytes()
    _, codes = generate(lambda *xs: run_tflite(file, xs, runtime), tokens[clear], empty)
    np.testing.assert_array_equal(codes.argmax(2), expected[clear].argmax(2))
    assert quant.compare(quant.QArray(codes, model.outputs[0].params), expected[clear]).sqnr_db > 25
