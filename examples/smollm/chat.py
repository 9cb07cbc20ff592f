"""Chats with SmolLM2. The weights and the cache stay on the device, and the tokens stream back.

pip install jax huggingface_hub 'tokenizers>=1'
python examples/smollm/chat.py --server http://localhost:8470 "Why is the sky blue?"
"""

import argparse
import itertools
import sys
import time
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from model import NAME, Llama, download, read_tokenizer, read_weights

import hlod

PROMPT_LENGTHS = (16, 64, 256)  # a prompt is padded to one of these, so that few programs are compiled
SYSTEM = "<|im_start|>system\nYou are a helpful AI assistant named SmolLM, trained by Hugging Face"
TURN = "<|im_end|>\n<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"


class State(NamedTuple):
    cache: Any
    token: Any  # the next to be read
    position: Any  # where it goes


def prefill(model, weights, cache, tokens, start, count):
    """Reads the first `count` of the tokens. What the padding leaves in the cache is overwritten before it is seen."""
    hidden, cache = model.hidden(weights, cache, tokens, start)
    return State(cache, model.logits(weights, hidden[count - 1]).argmax(), start + count)


def decode(model, weights, state):
    hidden, cache = model.hidden(weights, state.cache, state.token[None], state.position)
    token = model.logits(weights, hidden[0]).argmax()
    return State(cache, token, state.position + 1), token


class Chat:
    def __init__(self, context, model, weights, length, **options):
        self.model, self.weights, self.length, self.position = model, weights, length, 0
        self._prefill = hlod.jit(prefill, context, static_argnums=0, donate_argnames="cache", **options)
        self.decode = hlod.jit(decode, context, static_argnums=0, donate_argnames="state", **options)
        make_cache = hlod.jit(model.empty_cache, context, static_argnums=(0, 1))
        self.state = State(make_cache(length, weights["model.norm.weight"].dtype), None, None)
        self.execute_ms = None

    def read(self, prompt):
        for chunk in _chunks(prompt, PROMPT_LENGTHS[-1]):
            size = next(size for size in PROMPT_LENGTHS if size >= len(chunk))
            if self.position + size >= self.length:
                raise SystemExit(f"the conversation has filled the cache of {self.length} tokens; see --length")
            padded = np.pad(np.int32(chunk), (0, size - len(chunk)))
            self.state = self._prefill(self.model, self.weights, self.state.cache, padded, self.position, len(chunk))
            self.position += len(chunk)

    def write(self, most):
        """Yields up to `most` tokens. If the reader stops early, the last one that it took is not part of the chat."""
        yield int(self.state.token)
        steps = min(most, self.length - self.position)
        with self.decode.stream(self.model, self.weights, self.state, steps=steps, carry=2) as stream:
            self.state = stream.kept
            for token in stream:
                self.position += 1
                most -= 1
                if most:
                    yield int(token)
        self.execute_ms = stream.execute_ms


def reference(model, weights, history, count, length):
    """Returns the tokens that `jax.jit` writes after the history."""
    cache = model.empty_cache(length, weights["model.norm.weight"].dtype)
    state = jax.jit(prefill, static_argnums=0)(model, weights, cache, jnp.array(history), 0, len(history))
    step, tokens = jax.jit(decode, static_argnums=0, donate_argnums=2), [int(state.token)]
    while len(tokens) < count:
        state, token = step(model, weights, state)
        tokens.append(int(token))
    return tokens


def _chunks(items, size):
    return [items[start : start + size] for start in range(0, len(items), size)]


def _typed():
    while True:
        try:
            yield input("> ")
        except EOFError:
            return


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("questions", nargs="*", help="with none, they are read from the keyboard")
    parser.add_argument("--server", help="HLOD_SERVER by default. With neither, it all runs in this process")
    parser.add_argument("--model", default=NAME, help="a name on Hugging Face, or a folder")
    parser.add_argument("--tokens", type=int, default=200, help="the most in one answer")
    parser.add_argument("--length", type=int, default=1024, help="the most tokens in the conversation")
    parser.add_argument("--bf16", action="store_true", help="use the weights as they are stored: faster on a GPU")
    parser.add_argument("--emulate", action="store_true", help="run an H100's kernels on the CPU, slowly")
    parser.add_argument("--check", action="store_true", help="compare each answer with jax.jit's")
    arguments = parser.parse_args()

    folder = download(arguments.model)
    model, tokenizer = Llama.read(folder), read_tokenizer(folder)
    end, history = tokenizer.token_to_id("<|im_end|>"), []
    with (
        hlod.Client(arguments.server) as client,
        client.context(emulate=arguments.emulate, idle_seconds=3600) as context,
    ):
        weights = client.upload_model(folder) if arguments.bf16 else jax.tree.map(client.upload, read_weights(folder))
        chat = Chat(context, model, weights, arguments.length, precision="highest")
        for question in arguments.questions or _typed():
            prompt = tokenizer.encode(("" if history else SYSTEM) + TURN.format(question)).ids
            chat.read(prompt)
            answer, text, times = [], tokenizer.decode_stream(), []
            for token in itertools.takewhile(lambda token: token != end, chat.write(arguments.tokens)):
                print(text.step(token) or "", end="", flush=True)
                answer.append(token)
                times.append(time.perf_counter())
            print()
            if len(times) > 2:  # the first step waits for the compiler
                print(
                    f"[{(len(times) - 2) / (times[-1] - times[1]):.1f} tokens a second on {context.device}]",
                    file=sys.stderr,
                )
            if arguments.check and answer:
                in_jax = jax.tree.map(lambda weight: jnp.asarray(weight.array), weights)
                if reference(model, in_jax, history + prompt, len(answer), arguments.length) != answer:
                    raise SystemExit("jax.jit gives other tokens")
                print("[jax.jit gives the same tokens]", file=sys.stderr)
            history += prompt + answer


if __name__ == "__main__":
    main()
