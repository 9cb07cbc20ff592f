"""Random loops over stacked arrays and caches, on whole numbers, so that every result must equal JAX's."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, note
from hypothesis import strategies as st
from jax import lax

from tests.fuzz.settings import examples
from tests.ops.xla import assert_equal, whole_numbers
from tests.support import hlo_of, run

pytestmark = pytest.mark.slow

SIDE = 4  # of every dimension, so that any transpose fits anywhere
ARRAYS = 3


def rearranged(random):
    order, axis = random.sample(range(3), 3), random.randrange(3)
    return random.choice(
        [
            lambda x, other: x,
            lambda x, other: x,
            lambda x, other: x.transpose(order),
            lambda x, other: x.transpose(order),
            lambda x, other: x.transpose(order) - other,
            lambda x, other: x.astype(jnp.int32).astype(x.dtype).transpose(order),
            lambda x, other: jnp.flip(x, axis),
            lambda x, other: x.reshape(SIDE, -1).T.reshape(x.shape),
            lambda x, other: jnp.broadcast_to(x.max(axis, keepdims=True), x.shape),
            lambda x, other: jnp.concatenate([x[:1], other[1:]]),
            lambda x, other: jnp.zeros_like(x),
        ]
    )


def layer(random):
    at, kind = (random.randrange(-1, SIDE + 1), random.randrange(SIDE)), random.randrange(5)

    def step(x, pair):
        first, second = pair
        edited = lax.dynamic_update_slice(first, x[:1], at) if kind < 3 else first if kind == 3 else first.T + x
        return (x @ (edited if kind else first) + second) % 7, (edited, second)[:: 1 if kind != 1 else -1]

    return step


def scan(random):
    step, reverse, a, b = layer(random), random.random() < 0.3, *random.sample(range(ARRAYS), 2)

    def loop(x, arrays):
        arrays = list(arrays)
        x, (arrays[a], arrays[b]) = lax.scan(step, x, (arrays[a], arrays[b]), reverse=reverse)
        return x, arrays

    return loop


def indexed(random):
    rows = [lambda i: i, lambda i: i, lambda i: SIDE - 1 - i, lambda i: i - 1, lambda i: i // 2]
    read, write, turns = random.choice(rows), random.choice(rows), random.choice([SIDE, SIDE, SIDE - 1, SIDE + 1])
    source, target, axis = random.randrange(ARRAYS), random.randrange(ARRAYS), random.choice([0, 0, 1, 2])

    def turn(i, state):
        x, arrays = state[0], list(state[1])
        x = (x + lax.dynamic_index_in_dim(arrays[source], read(i), axis, keepdims=False)) % 7
        arrays[target] = lax.dynamic_update_index_in_dim(arrays[target], x, write(i), axis)
        return x, arrays

    return lambda x, arrays: lax.fori_loop(0, turns, turn, (x, arrays))


def block(random, depth):
    before, after = ([rearranged(random) for _ in range(ARRAYS)] for _ in range(2))
    kind = random.choice(["scan", "indexed", "nested"][: 2 + (depth < 2)])
    inner = block(random, depth + 1) if kind == "nested" else scan(random) if kind == "scan" else indexed(random)

    def function(x, arrays):
        arrays = [change(arrays[n], arrays[n - 1]) for n, change in enumerate(before)]
        x, arrays = lax.fori_loop(0, 2, lambda _, s: inner(*s), (x, arrays)) if kind == "nested" else inner(x, arrays)
        return x, [change(arrays[n], arrays[n - 1]) if n == depth else arrays[n] for n, change in enumerate(after)]

    return function


@examples(quick=25)
@given(random=st.randoms(use_true_random=True))
def test_a_random_loop_agrees_with_jax(random):
    blocks = [block(random, 0) for _ in range(random.randint(1, 2))]
    returned = sorted(random.sample(range(ARRAYS), random.randint(0, ARRAYS)))

    def function(x, *arrays):
        for each in blocks:
            x, arrays = each(x, list(arrays))
        return x, *(arrays[n] for n in returned)

    args = whole_numbers("f32", SIDE, SIDE), *(whole_numbers("f32", SIDE, SIDE, SIDE, seed=n) for n in range(ARRAYS))
    text = hlo_of(function, *args, donate_argnums=[n + 1 for n in returned if random.random() < 0.8])
    note(text)
    assert_equal(run(text, args), [np.asarray(x) for x in jax.jit(function)(*args)])
