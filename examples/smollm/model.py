"""SmolLM2, or any other Llama with tied embeddings, in plain JAX."""

import json
from dataclasses import dataclass
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"


def download(name):
    """Returns the folder of a model, given its name on Hugging Face or the folder itself."""
    if Path(name).is_dir():
        return Path(name)
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(name, allow_patterns=["config.json", "tokenizer.json", "model*.safetensors"]))


def read_tokenizer(folder):
    from tokenizers import Tokenizer

    return Tokenizer.from_file(str(folder / "tokenizer.json")).compile()


def read_weights(folder, dtype=np.float32):
    from safetensors.numpy import load_file

    files = sorted(folder.glob("*.safetensors"))
    return {name: array.astype(dtype) for file in files for name, array in load_file(file).items()}


@dataclass(frozen=True)
class Llama:
    layers: int
    heads: int
    key_heads: int
    head_size: int
    epsilon: float
    theta: float

    @classmethod
    def read(cls, folder):
        config = json.loads((folder / "config.json").read_text())
        heads = config["num_attention_heads"]
        sizes = config["num_hidden_layers"], heads, config["num_key_value_heads"], config["hidden_size"] // heads
        return cls(*sizes, config["rms_norm_eps"], config["rope_theta"])

    def empty_cache(self, length, dtype):
        """Returns the keys and the values of each layer, with room for `length` tokens."""
        return [jnp.zeros((2, self.key_heads, length, self.head_size), dtype) for _ in range(self.layers)]

    def hidden(self, weights, cache, tokens, start):
        """Reads tokens whose first is at position `start`. Returns each one's last hidden state, and the new cache."""
        x, positions, new_cache = weights["model.embed_tokens.weight"][tokens], start + jnp.arange(len(tokens)), []
        for number, stored in enumerate(cache):

            def weight(name, number=number):
                return weights[f"model.layers.{number}.{name}.weight"]

            normed = self._norm(x, weight("input_layernorm"))
            q, k, v = (self._heads(normed @ weight(f"self_attn.{name}_proj").T) for name in "qkv")
            stored = jax.lax.dynamic_update_slice(stored, jnp.stack([self._rotate(k, positions), v]), (0, 0, start, 0))
            x += self._attend(self._rotate(q, positions), *stored, positions) @ weight("self_attn.o_proj").T
            normed = self._norm(x, weight("post_attention_layernorm"))
            gate, up = (normed @ weight(f"mlp.{name}_proj").T for name in ("gate", "up"))
            x += (jax.nn.silu(gate) * up) @ weight("mlp.down_proj").T
            new_cache.append(stored)
        return self._norm(x, weights["model.norm.weight"]), new_cache

    def logits(self, weights, hidden):
        return (hidden @ weights["model.embed_tokens.weight"].T).astype(jnp.float32)

    def _norm(self, x, scale):
        wide = x.astype(jnp.float32)
        return (wide * jax.lax.rsqrt((wide**2).mean(-1, keepdims=True) + self.epsilon)).astype(x.dtype) * scale

    def _heads(self, x):
        return x.reshape(len(x), -1, self.head_size).swapaxes(0, 1)

    def _rotate(self, x, positions):
        angles = positions[:, None] * self.theta ** (-np.arange(0, self.head_size, 2) / self.head_size)
        (first, second), cos, sin = jnp.split(x, 2, -1), jnp.cos(angles), jnp.sin(angles)
        return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1).astype(x.dtype)

    def _attend(self, q, k, v, positions):
        grouped = q.reshape(self.key_heads, -1, *q.shape[1:])
        scores = jnp.einsum("hgqd,hkd->hgqk", grouped, k).astype(jnp.float32) / self.head_size**0.5
        scores = jnp.where(jnp.arange(k.shape[1]) <= positions[:, None], scores, -jnp.inf)
        mixed = jnp.einsum("hgqk,hkd->qhgd", jax.nn.softmax(scores).astype(v.dtype), v)
        return mixed.reshape(len(positions), -1)
