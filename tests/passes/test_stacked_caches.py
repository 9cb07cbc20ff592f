"""A layer of a stacked cache that is read, edited and put back is edited where it lies."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from tests.support import agrees_with_jax, compile_bundle, hlo_of, normal

EDITS = {
    "an update": lambda layer, new, at: lax.dynamic_update_slice(layer, new[:, None], (0, at[0], 0)),
    "one place": lambda layer, new, at: layer.at[:, at[0]].set(new),
    "a place for each sequence": lambda layer, new, at: layer.at[jnp.arange(2), at].add(new),
    "a mapped update": jax.vmap(lambda rows, new, at: lax.dynamic_update_slice(rows, new[None], (at, 0))),
}


def arguments():
    """The second sequence's place is beyond the last."""
    return normal(2, 8), normal(3, 2, 256, 8), np.int32([5, 300])


def decoder(edit, first=0, last=3, put=lambda stack, layer, number: stack.at[number].set(layer)):
    def decode(x, stack, at):
        def turn(number, state):
            layer = edit(state[1][number], state[0], at)
            return layer.max(1), put(state[1], layer, number)

        return lax.fori_loop(first, last, turn, (x, stack))

    return decode


@pytest.mark.parametrize("name", EDITS)
def test_a_counted_loop_copies_no_layer(name):
    decode, args = decoder(EDITS[name]), arguments()
    agrees_with_jax(decode, *args)
    assert compile_bundle(hlo_of(decode, *args, donate_argnums=1)).manifest.temp_bytes < args[1][0].nbytes / 4


def test_a_layer_beyond_the_last_is_read_as_the_last_and_not_set():
    agrees_with_jax(decoder(EDITS["one place"], 1, 5), *arguments())


def test_a_layer_beyond_the_last_is_updated_as_the_last():
    def put(stack, layer, number):
        return lax.dynamic_update_index_in_dim(stack, layer, number, 0)

    agrees_with_jax(decoder(EDITS["one place"], 1, 5, put), *arguments())
