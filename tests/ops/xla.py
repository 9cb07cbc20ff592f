"""XLA:CPU as the oracle for HLO text, which reaches attributes that no JAX function does."""

from functools import lru_cache

import jax
import numpy as np
from jax._src.lib import _jax, xla_client

from hlod_runtime.dtypes import DTYPES
from tests.support import assert_same, run


@lru_cache(maxsize=256)
def _compiled(text, cpu):
    module = xla_client.hlo.hlo_module_from_text(text)
    return cpu.client.compile_and_load(_jax.mlir.hlo_to_stablehlo(module.as_serialized_hlo_module_proto()), [cpu])


def run_on_xla(text, inputs):
    cpu = jax.devices("cpu")[0]
    with jax.enable_x64():
        return [np.asarray(output) for output in _compiled(text, cpu).execute([jax.device_put(x, cpu) for x in inputs])]


def assert_equal(outputs, expected):
    assert_same(outputs, expected, rtol=0, atol=0)


def agrees_with_xla(text, *inputs, rtol=0.0, atol=0.0, **options):
    assert_same(run(text, inputs, **options), run_on_xla(text, inputs), rtol, atol)


def whole_numbers(dtype, *dims, seed=0, largest=4):
    """Small enough for every sum and product of a few to be exact, in any order and under TF32."""
    stream = np.random.default_rng([seed, *dims])
    low, high = {"p": (0, 1), "u": (0, largest)}.get(dtype[0], (-largest, largest))
    real, imaginary = stream.integers(low, high + 1, (2, *dims))
    return np.asarray(real + 1j * imaginary if dtype[0] == "c" else real).astype(DTYPES[dtype])
