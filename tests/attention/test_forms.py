"""What is fused, into how many kernels, and that its answers are those of plain softmax."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from tests.attention.support import agrees, assert_close, attention, attention_kernels, causal, in_f32, positions
from tests.support import compile_bundle, hlo_of, launched, lower, normal, run

pytestmark = pytest.mark.usefixtures("attention_of_any_size")


def qkv(queries=70, keys=70, size=16, heads=2, dtype=jnp.bfloat16):
    return [normal(1, heads, tokens, size, dtype=dtype, seed=n) for n, tokens in enumerate((queries, keys, keys))]


def shapes(*dims):
    return [jax.ShapeDtypeStruct(each, jnp.bfloat16) for each in dims]


def gradients(function):
    return jax.grad(lambda q, k, v: (function(q, k, v).astype(jnp.float32) ** 2).sum(), (0, 1, 2))


def with_extra_logit(q, k, v):
    scores = causal(jnp.einsum("bhqd,bhkd->bhqk", q, k) / 4)
    weights = jax.nn.softmax(jnp.concatenate([scores, jnp.broadcast_to(q[..., :1, :1], (*q.shape[:3], 1))], -1))
    return weights[..., :-1] @ v


def jax_grouped(q, k, v):
    q, k, v = (x.swapaxes(1, 2) for x in (q, k[:, :1], v[:, :1]))
    return jax.nn.dot_product_attention(q, k, v, is_causal=True, local_window_size=(20, 0))


def first_rows_masked(q, k, v):
    return attention(q, k, v, lambda s: jnp.where(positions(s)[0] - 80 >= positions(s)[1], s, np.finfo(s.dtype).min))


FUSED = {
    "no mask": (attention, qkv(dtype=np.float16), 1),
    "jax's own, grouped and in a window": (jax_grouped, qkv(150, 150), 1),
    "odd sizes": (lambda *x: attention(*x, causal), qkv(17, 33, 7), 1),
    "the largest head": (attention, qkv(20, 40, 256, heads=1), 1),
    "an extra logit": (with_extra_logit, qkv(), 1),
    "rows masked whole": (first_rows_masked, qkv(130, 200), 1),
    "gradients": (gradients(lambda *x: attention(*x, causal)), qkv(130, 130), 3),
    "gradients of rows masked whole": (gradients(first_rows_masked), qkv(130, 200), 3),
    "gradients for one query": (gradients(attention), qkv(1, 128), 3),
    "pieces that are -inf whole": (lambda *x: attention(*x, lambda s: causal(s, -np.inf)), qkv(2, 512, heads=1), 1),
}


@pytest.mark.parametrize("name", FUSED)
def test_attention_is_fused_and_right(device, name):
    function, args, kernels = FUSED[name]
    assert attention_kernels(agrees(function, *args, device=device)) == kernels


def test_a_row_of_only_minus_infinity_is_nan_as_in_plain_softmax(device):
    def function(*args):
        return attention(*args, lambda s: jnp.where(positions(s)[0] > positions(s)[1], s, -np.inf))

    assert np.isnan(in_f32(function, qkv())[0][:, :, 0]).all()
    agrees(function, *qkv(), device=device)


def test_a_mask_whose_arithmetic_wraps_skips_nothing_that_counts(device):
    def function(q, k, v, step):
        return attention(q, k, v, lambda s: jnp.where(positions(s)[1] * step >= 0, s, -1e30))

    # Keys 64 and 127 give negative products, and those between them take both signs.
    step = np.int32((1 << 27) + (1 << 25) + 1)
    assert (np.array([64, 127], np.int32) * step < 0).all()
    agrees(function, *qkv(16, 128), step, device=device)


def softmax_where(q, k, v):
    scores = jnp.einsum("bhqd,bhkd->bhqk", q, k) / 4
    return jax.nn.softmax(scores, where=jnp.tri(*scores.shape[2:], dtype=bool)) @ v


def rounded_sum_of_other_weights(q, k, v):
    scores = jnp.einsum("bhqd,bhkd->bhqk", q, k) / 4
    weights = jnp.exp(scores / 2 - scores.max(-1, keepdims=True))
    return (weights / weights.sum(-1, keepdims=True)) @ v


def scaled_in_f32(q, k, v):
    """Hugging Face's Llama widens the queries before it scales them."""
    scores = jnp.einsum("bhqd,bhkd->bhqk", q.astype(np.float32) / 5, k.astype(np.float32))
    return jax.nn.softmax(scores).astype(v.dtype) @ v


def rotary_keys_shared(q, k, v):
    """In DeepSeek's attention, a part of each key is the same for all heads."""
    shared = jnp.einsum("bhqd,bkd->bhqk", q[..., 8:], k[:, 0, :, 8:])
    return jax.nn.softmax((shared + jnp.einsum("bhqd,bhkd->bhqk", q[..., :8], k[..., :8])) / 4) @ v


def queries_shared(q, k, v):
    return jax.nn.softmax(jnp.einsum("hqd,bhkd->bhqk", q[0], k) / 4) @ v


def learned_temperature(q, k, v):
    return jax.nn.softmax(jnp.einsum("bhqd,bhkd->bhqk", q, k) * v[0, :, :1, :1] / 4) @ v


OTHER_FORMS = {
    "queries scaled in f32": (gradients(scaled_in_f32), 3),
    "keys that heads share in part": (gradients(rotary_keys_shared), 4),
    "queries that sequences share": (gradients(queries_shared), 3),
    "a temperature's gradient": (gradients(learned_temperature), 4),
    "a softmax with `where`": (softmax_where, 1),
    "a later sum that is rounded": (rounded_sum_of_other_weights, 3),
}


@pytest.mark.parametrize("name", OTHER_FORMS)
def test_other_forms_are_fused_and_right(name):
    function, kernels = OTHER_FORMS[name]
    args = [normal(2, 2, 40, 16, dtype=jnp.bfloat16, seed=n) for n in range(3)]
    assert attention_kernels(agrees(function, *args, device="host")) == kernels


def weights_returned(q, k, v):
    weights = jax.nn.softmax(jnp.einsum("bhqd,bhkd->bhqk", q, k))
    return weights @ v, weights


def values_from_the_weights(q, k, v):
    weights = jax.nn.softmax(jnp.einsum("bhqd,bhkd->bhqk", q, k) / 4)
    return weights @ (weights @ v)


@pytest.mark.parametrize("function", [weights_returned, values_from_the_weights])
def test_what_needs_the_scores_whole_is_left_as_it_is(device, function):
    assert "attention" not in lower(agrees(function, *qkv(), device=device), "lmhlo")


def weights_in_f32(q, k, v, **precision):
    return jnp.matmul(jax.nn.softmax(jnp.einsum("bhqd,bhkd->bhqk", q, k).astype(jnp.float32)), v, **precision)


def test_f32_is_rounded_to_halves_only_where_the_result_is_too():
    def is_fused(function, dtype=jnp.bfloat16):
        return '"attention"' in lower(hlo_of(function, *qkv(dtype=dtype)), "lmhlo")

    assert not is_fused(attention, np.float32)
    assert not is_fused(weights_in_f32)
    assert not is_fused(lambda *x: weights_in_f32(*x, precision="highest").astype(jnp.bfloat16))
    assert is_fused(lambda *x: weights_in_f32(*x).astype(jnp.bfloat16))


@pytest.mark.parametrize("target", ["host", "sm_80"])
def test_memory_is_linear_in_the_tokens(target):
    dims = (1, 2, 4096, 16)
    text = hlo_of(gradients(lambda *x: attention(*x, causal)), *shapes(dims, dims, dims))
    assert compile_bundle(text, target).manifest.temp_bytes < 4 * np.prod(dims) * 4


def decode_step(x, keys, values, at):
    """One layer: it puts a token into the cache, and attends to those so far, four heads to a group."""
    new = x[:, None, :2]
    keys, values = (lax.dynamic_update_slice(cache, new, (0, at, 0, 0)) for cache in (keys, values))
    visible = (jnp.arange(keys.shape[1]) <= at)[None, None, None]
    return jax.nn.dot_product_attention(x[:, None], keys, values, mask=visible)[:, 0], keys, values


def scanned(x, keys, values, at):
    def layer(x, caches):
        x, *caches = decode_step(x, *caches, at)
        return x, caches

    x, caches = lax.scan(layer, x, (keys, values))
    return x, *caches


def unrolled(x, keys, values, at):
    for layer in range(len(keys)):
        x, new_keys, new_values = decode_step(x, keys[layer], values[layer], at)
        keys, values = keys.at[layer].set(new_keys), values.at[layer].set(new_values)
    return x, keys, values


@pytest.mark.parametrize("model", [scanned, unrolled])
def test_decoding_reads_a_stacked_cache_once_and_in_place(device, model):
    keys, values = (normal(2, 1, 1024, 2, 32, dtype=jnp.bfloat16, seed=n) for n in range(2))
    args = normal(1, 8, 32, dtype=jnp.bfloat16), keys, values, np.int32(300)
    text = hlo_of(model, *args, donate_argnums=(1, 2))
    manifest = compile_bundle(text, "sm_90").manifest
    assert manifest.temp_bytes < keys[0].nbytes / 4
    assert manifest.estimate["bytes_moved"] < 1.15 * (keys.nbytes + values.nbytes)
    assert_close(run(text, args, device), in_f32(model, args), keys.dtype)


def test_a_paged_cache_is_read_where_it_lies(device):
    def function(q, k, v, pages):
        return jax.nn.dot_product_attention(q, *(x[pages].reshape(1, -1, 1, 32) for x in (k, v)))

    q, k, v = (normal(*dims, 32, dtype=jnp.bfloat16, seed=n) for n, dims in enumerate([(1, 1, 2), *[(9, 64, 1)] * 2]))
    text = agrees(function, q, k, v, np.int32([[7, 0, 3, 8, 1, 2]]), device=device)
    assert compile_bundle(text, "sm_90").manifest.temp_bytes < k.size


def test_keys_are_split_among_blocks_when_the_statistics_are_returned_too():
    def function(*args):
        return jax.nn.dot_product_attention(*args, key_value_seq_lengths=np.int32([150]), return_residual=True)

    text = agrees(function, *(x.swapaxes(1, 2) for x in qkv(1, 512)), device="emulator")
    assert [schedule.blocks for schedule in launched(text) if schedule.name == "attention"] == [8]


def test_a_few_blocks_are_not_left_to_walk_along_a_prime_number_of_keys():
    text = hlo_of(attention, *shapes((1, 8, 1, 64), *[(1, 8, 8191, 64)] * 2))
    assert all(schedule.name != "attention" for schedule in launched(text))


def test_a_quantised_cache_is_widened_inside_the_kernel(device):
    def function(q, k, v, scales):
        return attention(q, *(x.astype(q.dtype) * scales for x in (k, v)))

    q, k, v = qkv(4, 256)
    args = q, *((x.astype(np.float32) * 20).astype(np.int8) for x in (k, v)), abs(k[..., :1]) / k.dtype.type(32)
    assert compile_bundle(agrees(function, *args, device=device), "sm_90").manifest.temp_bytes < k.size
