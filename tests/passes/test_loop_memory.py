"""A loop over stacked layers takes memory for one layer, and gives JAX's answers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from tests.support import assert_same, compile_bundle, hlo_of, lower, normal, run

LAYERS, WIDTH = 16, 64
LAYER_BYTES = 4 * WIDTH * WIDTH
X = normal(2, WIDTH)


def weights(*shape, seed=0):
    return normal(*shape, seed=seed) / 8


def check(function, *args, layers=3, donate=()):
    text = hlo_of(function, *args, donate_argnums=donate)
    expected = [np.asarray(x) for x in jax.tree.leaves(jax.jit(function)(*args))]
    for device in ("host", "emulator"):
        assert_same(run(text, args, device), expected, rtol=2e-4, atol=2e-4)
    assert compile_bundle(text, "sm_90").manifest.temp_bytes <= layers * LAYER_BYTES
    return text


def scanned(x, stack, **options):
    return lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, stack, **options)[0]


STACKS = {
    "dimension 1": (lambda w: w.swapaxes(0, 1), (WIDTH, LAYERS, WIDTH)),
    "the minor dimension": (lambda w: w.transpose(2, 0, 1), (WIDTH, WIDTH, LAYERS)),
    "each transposed": (lambda w: w.mT, (LAYERS, WIDTH, WIDTH)),
    "rounded": (lambda w: w.astype(jnp.bfloat16).astype(jnp.float32), (LAYERS, WIDTH, WIDTH)),
    "reshaped and transposed": (lambda w: w.reshape(WIDTH, LAYERS, WIDTH).swapaxes(0, 1), (WIDTH, LAYERS * WIDTH)),
    "transposed and reshaped": (lambda w: w.T.reshape(LAYERS, WIDTH, WIDTH), (WIDTH, LAYERS * WIDTH)),
    "shared by all layers": (lambda w: jnp.broadcast_to(w, (LAYERS, WIDTH, WIDTH)), (WIDTH, WIDTH)),
    "scaled": (lambda w: (w * w[:, :, :1]).swapaxes(0, 1), (WIDTH, LAYERS, WIDTH)),
    "reversed": (lambda w: w[::-1], (LAYERS, WIDTH, WIDTH)),
    "all but the first": (lambda w: w[1:], (LAYERS, WIDTH, WIDTH)),
    "joined": (lambda w: jnp.concatenate([w, w.mT]), (LAYERS, WIDTH, WIDTH)),
}


@pytest.mark.parametrize("name", STACKS)
def test_nothing_is_made_of_all_the_layers_ahead_of_the_loop(name):
    prepare, shape = STACKS[name]
    check(lambda x, w: scanned(x, prepare(w)), X, weights(*shape))


def test_quantised_layers_are_widened_one_at_a_time():
    codes = (normal(WIDTH, LAYERS, WIDTH) * 20).astype(np.int8)
    check(lambda x, q, s: scanned(x, (q * s[..., None]).swapaxes(0, 1)), X, codes, weights(WIDTH, LAYERS) / 20)


def test_an_inner_loop_reads_its_layer_from_the_parameter():
    check(lambda x, w: lax.scan(lambda x, block: (scanned(x, block), None), x, w)[0], X, weights(2, 8, WIDTH, WIDTH))


def test_a_transpose_ahead_of_two_nested_loops_goes_into_the_inner_one():
    def generate(x, w):
        stack = w.swapaxes(0, 1)
        return lax.fori_loop(0, 3, lambda _, x: scanned(x, stack), x)

    check(generate, X, weights(WIDTH, LAYERS, WIDTH))


def test_gradients_are_stacked_in_the_order_of_their_weights():
    check(jax.grad(lambda w, x: scanned(x, w.swapaxes(0, 1)).sum()), weights(WIDTH, LAYERS, WIDTH), X, layers=4)


def test_a_mask_is_broadcast_inside_the_loop():
    def function(x, row):
        mask = jnp.broadcast_to(row, x.shape)
        return lax.fori_loop(0, 3, lambda _, x: jnp.sin(x) + mask, x)

    check(function, normal(LAYERS * WIDTH, WIDTH), normal(WIDTH), layers=1)


def decode(x, keys, values, at, **options):
    def layer(x, cache):
        k, v = (lax.dynamic_update_slice(each, x[:1] * n, (at, 0)) for n, each in enumerate(cache, 1))
        return jax.nn.softmax(x @ k.T) @ v, (k, v)

    x, (keys, values) = lax.scan(layer, x, (keys, values), **options)
    return x, keys, values


CACHES = weights(LAYERS, WIDTH, WIDTH), weights(LAYERS, WIDTH, WIDTH, seed=1)


@pytest.mark.parametrize("at", [5, 1000])
@pytest.mark.parametrize("reverse", [False, True])
def test_a_donated_cache_that_is_scanned_is_updated_in_place(reverse, at):
    text = check(lambda *args: decode(*args, reverse=reverse), X, *CACHES, np.int32(at), donate=(1, 2))
    updates = [line for line in lower(text, "lmhlo").splitlines() if "dynamic_update_slice" in line]
    assert sum(f"tensor<{LAYERS}x{WIDTH}x{WIDTH}xf32>, tensor<1x1x{WIDTH}xf32>" in line for line in updates) == 2


def test_a_cache_that_is_not_donated_is_left_as_it_is():
    check(decode, X, *CACHES, np.int32(5))


def test_a_cache_whose_layers_lie_along_dimension_1_is_updated_in_place():
    def function(x, keys, values, at):
        x, keys, values = decode(x, keys.swapaxes(0, 1), values.swapaxes(0, 1), at)
        return x, keys.swapaxes(0, 1), values.swapaxes(0, 1)

    check(function, X, *(cache.swapaxes(0, 1) for cache in CACHES), np.int32(5), donate=(1, 2), layers=4)


def test_a_cache_is_updated_in_place_over_many_tokens():
    def generate(x, keys, values):
        return lax.fori_loop(0, 3, lambda at, state: decode(*state, at), (x, keys, values))

    check(generate, X, *CACHES, donate=(1, 2))


def test_a_carried_cache_is_not_transposed_for_the_loop():
    def function(x, cache):
        def layer(i, state):
            x, cache = state
            return jnp.tanh(x @ cache[i]), lax.dynamic_update_slice(cache, x[None, :1], (i, 3, 0))

        x, cache = lax.fori_loop(0, LAYERS, layer, (x, cache.transpose(1, 2, 0)))
        return x, cache.transpose(2, 0, 1)

    check(function, X, weights(WIDTH, LAYERS, WIDTH), donate=(1,))


def test_a_cache_is_not_transposed_for_one_update():
    def function(cache, row, at):
        return lax.dynamic_update_slice(cache.swapaxes(0, 1), row, (at, 0, 0)).swapaxes(0, 1)

    check(function, weights(WIDTH, LAYERS, WIDTH), weights(1, WIDTH, WIDTH), np.int32(2), donate=(0,), layers=1)


@pytest.mark.parametrize(
    ("turns", "read", "write"),
    [
        (8, lambda i: i, lambda i: 7 - i),
        (8, lambda i: i - 1, lambda i: i),
        (6, lambda i: i, lambda i: i),
        (8, lambda i: i // 2, lambda i: i // 2),
        (10, lambda i: i, lambda i: i),
        (4, lambda i: 2 * i, lambda i: 2 * i),
    ],
)
def test_outputs_stay_apart_from_inputs_unless_each_turn_has_one_row_of_both(turns, read, write):
    def function(xs):
        def turn(i, ys):
            return lax.dynamic_update_index_in_dim(ys, lax.dynamic_index_in_dim(xs, read(i)) + 1, write(i), 0)

        return lax.fori_loop(0, turns, turn, jnp.zeros_like(xs))

    check(function, normal(8, 4), donate=(0,))


def test_a_large_matrix_is_not_converted_to_be_multiplied_by_a_vector():
    for spec, x, w in (
        ("k,kn->n", normal(512), weights(512, 1024)),
        ("nk,k->n", weights(1024, 512), normal(512)),
        ("bk,kbn->bn", normal(4, 256), weights(256, 4, 512)),
        ("nakb,bka->abn", weights(32, 4, 512, 8), normal(8, 512, 4)),
    ):
        check(lambda x, w, spec=spec: jnp.einsum(spec, *(a.astype("f2").astype("f4") for a in (x, w))), x, w)


def test_the_backward_pass_computes_an_activation_again():
    def loss(ws, x):
        for w in ws:
            x = jax.nn.gelu(x @ w)
        return x.sum()

    x, ws = jax.ShapeDtypeStruct((1 << 16, 64), "f4"), [jax.ShapeDtypeStruct((64, 64), "f4")] * 8
    # A layer keeps its product and its activation, and not the tanh between them.
    assert compile_bundle(hlo_of(jax.grad(loss), ws, x), "sm_90").manifest.temp_bytes <= 17 * (1 << 24)
