"""distilgpt2 under `autoquant`, against the same function in float32, PyTorch and Qwix.

It needs the `language` group, and downloads the weights from Hugging Face.
"""

import importlib.util
import sys
import warnings

import jax
import jax.numpy as jnp
import numpy as np

import quant
from benchmarks.harness import Race, jitted, peer

SCHEMES = [
    ("int8 weights and activations", quant.Scheme(jnp.int8, jnp.int8), (1, 8, 128)),
    ("int8 weights", quant.Scheme(), (1, 2, 8, 32, 128)),
    ("int4 weights in blocks of 32", quant.Scheme(jnp.int4, block=32), (1, 2, 8, 32, 128)),
]
SCANNED = [("int8 weights and activations", quant.Scheme(jnp.int8, jnp.int8), (1, 8, 96))]


def stacked(params):
    """The parameters for `scanned`, with those of the layers in one array for each name."""
    names = [name.removeprefix("h.0.") for name in params if name.startswith("h.0.")]
    layers = {name: jnp.stack([params[f"h.{i}.{name}"] for i in range(6)]) for name in names}
    return {name: x for name, x in params.items() if not name.startswith("h.")} | {"h": layers}


def scanned(params, ids):
    """The logits of the same network, with its layers under `scan`."""

    def norm(params, name, x):
        return jax.nn.standardize(x) * params[f"{name}.weight"] + params[f"{name}.bias"]

    def layer(x, params):
        def dense(name, x):
            return x @ params[f"{name}.weight"] + params[f"{name}.bias"]

        heads = dense("attn.c_attn", norm(params, "ln_1", x)).reshape(-1, 3, 12, 64)
        mixed = jax.nn.dot_product_attention(*jnp.unstack(heads, axis=1), is_causal=True)
        x += dense("attn.c_proj", mixed.reshape(x.shape))
        hidden = jax.nn.gelu(dense("mlp.c_fc", norm(params, "ln_2", x)))
        return x + dense("mlp.c_proj", hidden), None

    x = params["wte.weight"][ids] + params["wpe.weight"][: len(ids)]
    return norm(params, "ln_f", jax.lax.scan(layer, x, params["h"])[0]) @ params["wte.weight"].T


def in_dynamic_int8(torch, params):
    """The same network, with every dense layer and the head in PyTorch's dynamic int8."""
    tensors = {name: torch.from_numpy(np.array(value)) for name, value in params.items()}
    functional = torch.nn.functional

    def linear(weights, bias=None):
        layer = torch.nn.Linear(*weights.shape, bias is not None)
        layer.weight.data = weights.T.contiguous()
        if bias is not None:
            layer.bias.data = bias
        with warnings.catch_warnings(action="ignore"):
            return torch.ao.quantization.quantize_dynamic(torch.nn.Sequential(layer))

    names = [name.removesuffix(".weight") for name in tensors if name.endswith(".weight")]
    dense = {n: linear(tensors[f"{n}.weight"], tensors[f"{n}.bias"]) for n in names if ".c_" in n}
    head = linear(tensors["wte.weight"].T)

    def norm(name, x):
        return functional.layer_norm(x, (768,), tensors[f"{name}.weight"], tensors[f"{name}.bias"])

    @torch.inference_mode()
    def run(ids):
        x = tensors["wte.weight"][ids] + tensors["wpe.weight"][: len(ids)]
        for i in range(6):
            joined = dense[f"h.{i}.attn.c_attn"](norm(f"h.{i}.ln_1", x))
            heads = joined.reshape(-1, 3, 12, 64).permute(1, 2, 0, 3)
            mixed = functional.scaled_dot_product_attention(*heads, is_causal=True)
            x = x + dense[f"h.{i}.attn.c_proj"](mixed.transpose(0, 1).reshape(x.shape))
            hidden = dense[f"h.{i}.mlp.c_fc"](norm(f"h.{i}.ln_2", x))
            x = x + dense[f"h.{i}.mlp.c_proj"](functional.gelu(hidden, approximate="tanh"))
        return head(norm("ln_f", x))

    return run


def in_qwix(qwix, scheme, ids):
    """The same network with random weights, in Flax modules, which are what Qwix takes."""
    from flax import linen as nn

    class Network(nn.Module):
        @nn.compact
        def __call__(self, ids):
            x = nn.Embed(50257, 768)(ids) + nn.Embed(1024, 768)(jnp.arange(len(ids)))
            for _ in range(6):
                heads = nn.Dense(3 * 768)(nn.LayerNorm()(x)).reshape(-1, 3, 12, 64)
                mixed = jax.nn.dot_product_attention(*jnp.unstack(heads, axis=1), is_causal=True)
                x += nn.Dense(768)(mixed.reshape(x.shape))
                x += nn.Dense(768)(nn.gelu(nn.Dense(4 * 768)(nn.LayerNorm()(x))))
            return nn.Dense(50257, use_bias=False)(nn.LayerNorm()(x))

    dtypes = {"weight_qtype": scheme.weights, "act_qtype": scheme.activations}
    rule = qwix.QuantizationRule(module_path="Dense_.*", tile_size=scheme.block, **dtypes)
    model, key = qwix.quantize_model(Network(), qwix.PtqProvider([rule])), jax.random.key(0)
    floats, shapes = Network().init(key, ids), jax.eval_shape(model.init, key, ids)
    params = qwix.quantize_params(floats["params"], shapes["params"])
    return jitted(model.apply, {"params": params}, ids)


def races():
    if importlib.util.find_spec("tokenizers") is None:
        print("Skipped distilgpt2: the `language` group is not installed.", file=sys.stderr)
        return
    from examples import gpt2

    def logits(params, ids):
        return gpt2.gpt2(params, ids)[0]

    params, tokenizer = gpt2.load()
    text, torch, qwix = gpt2.read_ids(tokenizer, gpt2.LICENSE), peer("torch"), peer("qwix")
    theirs = torch and jax.default_backend() == "cpu" and in_dynamic_int8(torch, params)
    for label, f, floats, schemes in [
        ("distilgpt2", logits, params, SCHEMES),
        ("distilgpt2 under scan", scanned, stacked(params), SCANNED),
    ]:
        for name, scheme, counts in schemes:
            small = quant.quantize_weights(f, scheme, floats, text)
            for count in counts:
                ids = text[:count]
                contenders = {
                    "xops": jitted(quant.autoquant(f, scheme), small, ids),
                    "JAX": jitted(f, floats, ids),
                }
                if theirs and scheme.activations is not None:
                    contenders["PyTorch"] = lambda ids=ids: theirs(torch.from_numpy(np.array(ids)))
                if qwix and f is logits:
                    contenders["Qwix"] = in_qwix(qwix, scheme, ids)
                work = f"{label}, {name}, {count} token{'s' * (count > 1)}"
                yield Race(work, contenders, unlike=set(contenders))
