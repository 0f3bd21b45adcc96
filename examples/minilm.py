"""A sentence encoder from Hugging Face to a quantized .tflite file, compared with float in LiteRT.

    pip install . --group embeddings
    python examples/minilm.py [text.txt ...]

Calibrate on your own texts for a model to deploy. Without any, this uses the paragraphs of this
project's licence and of scikit-learn's descriptions of its data sets.
"""

from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import sklearn
from embeddings import convert_and_compare, parse_arguments
from huggingface_hub import hf_hub_download
from safetensors.flax import load_file
from tokenizers import Tokenizer

MODEL, LAYERS, HEADS = "sentence-transformers/all-MiniLM-L6-v2", 6, 12
LICENSE = Path(__file__).parents[1] / "LICENSE"
DESCRIPTIONS = sorted(Path(sklearn.__file__).parent.glob("datasets/descr/*.rst"))


def minilm(p, ids, mask):
    """Unit embeddings for (batch, length) ids, whose padding is where `mask` is zero."""

    def dense(name, x):
        return x @ p[f"{name}.weight"].T + p[f"{name}.bias"]

    def norm(name, x):
        return jax.nn.standardize(x, epsilon=1e-12) * p[f"{name}.weight"] + p[f"{name}.bias"]

    x = p["embeddings.word_embeddings.weight"][ids]
    x += p["embeddings.position_embeddings.weight"][: ids.shape[1]]
    x = norm("embeddings.LayerNorm", x + p["embeddings.token_type_embeddings.weight"][0])
    for layer in (f"encoder.layer.{i}" for i in range(LAYERS)):
        queries, keys, values = (
            dense(f"{layer}.attention.self.{name}", x).reshape(*ids.shape, HEADS, -1)
            for name in ("query", "key", "value")
        )
        mixed = jax.nn.dot_product_attention(queries, keys, values, mask=mask[:, None, None] != 0)
        x += dense(f"{layer}.attention.output.dense", mixed.reshape(x.shape))
        x = norm(f"{layer}.attention.output.LayerNorm", x)
        hidden = jax.nn.gelu(dense(f"{layer}.intermediate.dense", x), approximate=False)
        x = norm(f"{layer}.output.LayerNorm", x + dense(f"{layer}.output.dense", hidden))
    mean = (x * mask[..., None]).sum(1) / jnp.maximum(mask.sum(1, keepdims=True), 1)
    return mean / jnp.linalg.norm(mean, axis=-1, keepdims=True)


def paragraphs(paths):
    """Ids and masks of 128 tokens, for each distinct paragraph that starts with a letter."""
    texts = [text for path in paths for text in Path(path).read_text("utf-8").split("\n\n")]
    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json")).compile()
    prose = dict.fromkeys(text.strip() for text in texts if text.lstrip()[:1].isalpha())
    encoded = tokenizer.encode_batch(list(prose))
    return np.int32([x.ids for x in encoded]), np.int32([x.attention_mask for x in encoded])


def load(paths):
    """The function, up to 64 paragraphs to calibrate on, and as many others."""
    ids, mask = paragraphs(paths or [LICENSE, *DESCRIPTIONS])
    if len(ids) < 2:
        raise SystemExit("Give two paragraphs or more: half of them are kept from calibration.")
    order = np.random.default_rng(0).permutation(len(ids))
    seen, unseen = np.array_split(order[:128], 2)
    fn = partial(minilm, load_file(hf_hub_download(MODEL, "model.safetensors")))
    return fn, (ids[seen], mask[seen]), (ids[unseen], mask[unseen])


if __name__ == "__main__":
    arguments = parse_arguments(__doc__, "minilm.tflite")
    convert_and_compare(*load(arguments.files), arguments)
