"""Inputs whose products are exact, and a look at what a module launches."""

import re

import jax
import jax.numpy as jnp
import numpy as np

from tests.support import lower

BF16, F16, F32 = jnp.bfloat16, jnp.float16, jnp.float32


def whole(*shape, dtype=BF16, low=-3, high=4, seed=0):
    """Sums of products of these are exact in f32, in any order."""
    return np.random.default_rng([seed, *shape]).integers(low, high, shape).astype(dtype)


def packed(*shape, dtype=np.uint8):
    return whole(*shape, dtype=dtype, low=0, high=np.iinfo(dtype).max + 1)


def expected_of(function, *args):
    """Each op runs by itself, so that XLA keeps every rounding."""
    return [np.asarray(x) for x in jax.tree.leaves(function(*map(jnp.asarray, args)))]


def launches(text):
    program = lower(text, "gpu").partition("gpu.module")[0]
    return [name or "gemm" for name in re.findall(r"launch_func @(\w+)_\w{12} |lmhlo_gpu\.gemm", program)]
