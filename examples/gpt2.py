"""Run distilgpt2 in int8 and int4 without editing it, and generate text with an int8 cache.

    python examples/gpt2.py [--prompt TEXT] [--text FILE]

It downloads the weights from Hugging Face. Perplexity is measured on the start of a text file.
"""

import argparse
from pathlib import Path

import jax
import jax.numpy as jnp
from huggingface_hub import hf_hub_download
from safetensors.flax import load_file
from tokenizers import Tokenizer

import quant

MODEL, LAYERS, HEADS, HEAD_SIZE = "distilbert/distilgpt2", 6, 12, 64
LICENSE = Path(__file__).parents[1] / "LICENSE"


def load():
    stored = load_file(hf_hub_download(MODEL, "model.safetensors"))
    params = {
        name.removeprefix("transformer."): value
        for name, value in stored.items()
        if not name.endswith(".attn.bias")  # A causal mask, which is no parameter.
    }
    return params, Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json")).compile()


def gpt2(params, ids, cache=None, start=0):
    """The logits after each of `ids`, which follow `start` tokens in `cache`, and the new cache."""

    def dense(name, x):
        return x @ params[f"{name}.weight"] + params[f"{name}.bias"]

    def norm(name, x):
        return jax.nn.standardize(x) * params[f"{name}.weight"] + params[f"{name}.bias"]

    places = start + jnp.arange(len(ids))
    x, new_cache = params["wte.weight"][ids] + params["wpe.weight"][places], []
    for i in range(LAYERS):
        joined = dense(f"h.{i}.attn.c_attn", norm(f"h.{i}.ln_1", x))
        queries, keys, values = jnp.unstack(joined.reshape(-1, 3, HEADS, HEAD_SIZE), axis=1)
        if cache is not None:
            keys, values = cache[i][0].at[places].set(keys), cache[i][1].at[places].set(values)
            new_cache.append((keys, values))
        # `quant.einsum` takes floats as well as the cache's codes.
        scores = quant.einsum("qhd,khd->hqk", queries, keys) / HEAD_SIZE**0.5
        attention = jax.nn.softmax(scores, where=jnp.arange(len(keys)) <= places[:, None])
        mixed = quant.einsum("hqk,khd->qhd", attention, values).reshape(x.shape)
        x += dense(f"h.{i}.attn.c_proj", mixed)
        hidden = jax.nn.gelu(dense(f"h.{i}.mlp.c_fc", norm(f"h.{i}.ln_2", x)))
        x += dense(f"h.{i}.mlp.c_proj", hidden)
    return norm("ln_f", x) @ params["wte.weight"].T, new_cache


def int8_cache(length):
    """Keys and values for each layer, with a scale for each token and head."""
    empty = quant.quantize(jnp.zeros((length, HEADS, HEAD_SIZE)), axis=(0, 1), symmetric=True)
    return [(empty.detach(), empty.detach())] * LAYERS


def generate(model, params, prompt, key, count=40):
    """Sample `count` tokens after `prompt`, each from the 20 likeliest."""

    def step(state, key):
        logits, cache, start = state
        best, tokens = jax.lax.top_k(logits[-1], 20)
        token = tokens[jax.random.categorical(key, best)]
        return (*model(params, token[None], cache, start), start + 1), token

    logits, cache = model(params, prompt, int8_cache(len(prompt) + count))
    state = logits[-1:], cache, len(prompt)
    return jax.lax.scan(step, state, jax.random.split(key, count))[1]


def perplexity(model, params, ids):
    likelihoods = jax.nn.log_softmax(jax.jit(model)(params, ids[:-1])[0])
    return float(jnp.exp(-jnp.take_along_axis(likelihoods, ids[1:, None], 1).mean()))


def sparing_the_head(scheme):
    """`scheme` for the layers. The head shares the embedding, and keeps its input in float."""
    return lambda path: quant.Scheme() if "wte" in path or "wpe" in path else scheme


SCHEMES = {
    "int8 weights": quant.Scheme(),
    "int8 weights and activations": quant.Scheme(jnp.int8, jnp.int8),
    "the same, but for the head's input": sparing_the_head(quant.Scheme(jnp.int8, jnp.int8)),
    "int4 layers in blocks of 32": sparing_the_head(quant.Scheme(jnp.int4, block=32)),
}


def megabytes(params):
    leaves = jax.tree.leaves(params, is_leaf=lambda x: isinstance(x, quant.QArray))
    return sum(leaf.nbytes for leaf in leaves) / 1e6


def read_ids(tokenizer, path, count=513):
    text = " ".join(Path(path).read_text(encoding="utf-8").split())
    return jnp.array(tokenizer.encode(text).ids[:count])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompt", default="The best way to learn a language is")
    parser.add_argument("--text", default=LICENSE)
    arguments = parser.parse_args()
    params, tokenizer = load()
    ids = read_ids(tokenizer, arguments.text)

    print(f"float32: perplexity {perplexity(gpt2, params, ids):.1f}, {megabytes(params):.0f} MB")
    for name, scheme in SCHEMES.items():
        small = quant.quantize_weights(gpt2, scheme, params, ids)
        score = perplexity(quant.autoquant(gpt2, scheme), small, ids)
        print(f"{name}: perplexity {score:.1f}, {megabytes(small):.0f} MB")

    scheme = SCHEMES["the same, but for the head's input"]
    model, small = quant.autoquant(gpt2, scheme), quant.quantize_weights(gpt2, scheme, params, ids)
    prompt = jnp.array(tokenizer.encode(arguments.prompt).ids)
    tokens = jax.jit(generate, static_argnums=0)(model, small, prompt, jax.random.key(0))
    print(arguments.prompt + tokenizer.decode(tokens.tolist()))


if __name__ == "__main__":
    main()
