"""Fine-tunes SmolLM2's last layers with Adam. The parameters and the optimiser's state stay on the device.

pip install jax huggingface_hub 'tokenizers>=1'
python examples/smollm/train.py --server http://localhost:8470 --check
"""

import argparse
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from model import NAME, Llama, download, read_tokenizer, read_weights

import hlod

TEXT = Path(__file__).resolve().parents[2] / "README.md"
RATE, BETAS, EPSILON = 1e-4, (0.9, 0.999), 1e-6


def loss_of(trained, model, frozen, tokens):
    weights = frozen | trained
    hidden, _ = model.hidden(weights, model.empty_cache(len(tokens) - 1, jnp.float32), tokens[:-1], 0)
    chances = jax.nn.log_softmax(model.logits(weights, hidden))
    return -jnp.take_along_axis(chances, tokens[1:, None], -1).mean()


def first_state(trained):
    zeros = jax.tree.map(jnp.zeros_like, trained)
    return trained, zeros, zeros, jnp.float32(0)


def train_step(model, frozen, state, tokens):
    trained, means, squares, count = state
    loss, gradients = jax.value_and_grad(loss_of)(trained, model, frozen, tokens)
    means = jax.tree.map(lambda mean, g: BETAS[0] * mean + (1 - BETAS[0]) * g, means, gradients)
    squares = jax.tree.map(lambda square, g: BETAS[1] * square + (1 - BETAS[1]) * g * g, squares, gradients)
    rate = RATE * jnp.sqrt(1 - BETAS[1] ** (count + 1)) / (1 - BETAS[0] ** (count + 1))
    trained = jax.tree.map(lambda w, m, s: w - rate * m / (jnp.sqrt(s) + EPSILON), trained, means, squares)
    return (trained, means, squares, count + 1), loss


def train(jit, model, frozen, trained, batches):
    """Yields the state and the loss after each step. `jit` is JAX's or hlod's."""
    step, state = jit(train_step, static_argnums=0, donate_argnames="state"), jit(first_state)(trained)
    for tokens in batches:
        state, loss = step(model, frozen, state, tokens)
        yield state, float(loss)


def split(model, weights, layers):
    """Returns the weights that stay as they are, and those of the last layers."""
    last = tuple(f"model.layers.{number}." for number in range(model.layers - layers, model.layers))
    trained = {name: weight for name, weight in weights.items() if name.startswith(last)}
    return {name: weight for name, weight in weights.items() if name not in trained}, trained


def main():
    from safetensors.numpy import save_file

    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--server", help="HLOD_SERVER by default. With neither, it all runs in this process")
    parser.add_argument("--model", default=NAME, help="a name on Hugging Face, or a folder")
    parser.add_argument("--text", type=Path, default=TEXT, help="the file to learn")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--length", type=int, default=64, help="the tokens in a step")
    parser.add_argument("--layers", type=int, default=2, help="how many are trained")
    parser.add_argument("--save", type=Path, help="a safetensors file for the trained layers")
    parser.add_argument("--emulate", action="store_true", help="run an H100's kernels on the CPU, slowly")
    parser.add_argument("--check", action="store_true", help="compare the losses with jax.jit's")
    arguments = parser.parse_args()

    folder = download(arguments.model)
    model, tokenizer = Llama.read(folder), read_tokenizer(folder)
    frozen, trained = split(model, read_weights(folder), arguments.layers)
    tokens = np.int32(tokenizer.encode(arguments.text.read_text()).ids)
    batches, losses = np.resize(tokens, (arguments.steps, arguments.length + 1)), []
    with hlod.Client(arguments.server) as client, client.context(emulate=arguments.emulate) as context:

        def jit(function, **options):
            return hlod.jit(function, context, precision="highest", **options)

        for state, loss in train(jit, model, *jax.tree.map(client.upload, (frozen, trained)), batches):
            losses.append(loss)
            print(f"step {len(losses)}: loss {loss:.4f}")
            if arguments.save and len(losses) == len(batches):
                save_file(jax.tree.map(np.asarray, state[0]), arguments.save)
    if arguments.check:
        expected = [loss for _, loss in train(jax.jit, model, jax.device_put(frozen), trained, batches)]
        np.testing.assert_allclose(losses, expected, rtol=1e-3)
        print(f"jax.jit gives the same losses, to within {np.abs(np.subtract(losses, expected)).max():.1e}")


if __name__ == "__main__":
    main()
