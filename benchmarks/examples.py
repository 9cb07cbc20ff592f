"""Imports the scripts of examples/smollm, and makes weights for them that need no download."""

import sys
from importlib import import_module
from pathlib import Path

import numpy as np

FOLDER = str(Path(__file__).resolve().parents[1] / "examples" / "smollm")

sys.path.insert(0, FOLDER)
model, chat, train = map(import_module, ("model", "chat", "train"))
sys.path.remove(FOLDER)

SMOLLM = model.Llama(layers=30, heads=9, key_heads=3, head_size=64, epsilon=1e-5, theta=100_000)


def random_weights(llama, width: int = 1536, vocabulary: int = 49152) -> dict[str, np.ndarray]:
    """Returns weights with the names of Hugging Face's. The default sizes are those of SmolLM2-135M."""
    size, keys = llama.heads * llama.head_size, llama.key_heads * llama.head_size
    layer = {"input_layernorm": (size,), "post_attention_layernorm": (size,), "mlp.down_proj": (size, width)}
    layer |= {f"self_attn.{name}_proj": (size if name in "qo" else keys, size) for name in "qkvo"}
    layer |= {f"mlp.{name}_proj": (width, size) for name in ("gate", "up")}
    shapes = {"embed_tokens": (vocabulary, size), "norm": (size,)}
    shapes |= {f"layers.{number}.{name}": shape for number in range(llama.layers) for name, shape in layer.items()}
    draw = np.random.default_rng(0).standard_normal
    return {
        f"model.{name}.weight": draw(shape, np.float32) / np.float32(shape[-1] ** 0.5 if len(shape) > 1 else 1)
        for name, shape in shapes.items()
    }
