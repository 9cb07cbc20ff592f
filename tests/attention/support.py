"""Runs attention on halves, and compares it with the same function in f32."""

import jax
import jax.numpy as jnp
import numpy as np

from tests.support import hlo_of, lower, run

TOLERANCES = {"bfloat16": 0.03, "float16": 0.004}  # of a result's largest element


def in_f32(function, args):
    widened = [x.astype(np.float32) if x.dtype.name in TOLERANCES else x for x in map(np.asarray, args)]
    return [np.asarray(x, np.float32) for x in jax.tree.leaves(jax.jit(function)(*widened))]


def assert_close(outputs, expected, dtype):
    for got, wanted in zip(outputs, expected, strict=True):
        largest = np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
        np.testing.assert_allclose(got.astype(np.float32), wanted, rtol=0, atol=TOLERANCES[dtype.name] * largest + 1e-4)


def agrees(function, *args, device):
    """Returns the module's text."""
    text = hlo_of(function, *args)
    assert_close(run(text, args, device), in_f32(function, args), args[0].dtype)
    return text


def attention_kernels(text, target="sm_90"):
    """Counts them, and checks that no product is left to a library."""
    lowered = lower(text, "lmhlo", target)
    assert "lmhlo_gpu." not in lowered
    return lowered.count('schedule = "attention"')


def attention(q, k, v, change=lambda scores: scores):
    """On [batch, heads, tokens, features]. `change` masks or biases the scores."""
    scores = jnp.einsum("bhqd,bhkd->bhqk", q, k, preferred_element_type=jnp.float32) * q.shape[-1] ** -0.5
    return jnp.einsum("bhqk,bhkd->bhqd", jax.nn.softmax(change(scores)).astype(v.dtype), v)


def positions(scores):
    """The number of each query, and that of each key."""
    return jnp.arange(scores.shape[-2])[:, None], jnp.arange(scores.shape[-1])


def causal(scores, low=-1e30):
    query, key = positions(scores)
    return jnp.where(query >= key, scores, low)
