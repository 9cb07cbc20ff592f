"""Kernels that are written once for all of a model's layers, held to the same module with each written out."""

import jax
import jax.numpy as jnp
import pytest

import hlod_compiler
from hlod_compiler import Options
from hlod_compiler.lowering.repeats import REPEAT
from hlod_compiler.stages import STAGES
from hlod_ir.printer import print_module
from tests.support import agrees_with_jax, hlo_of, normal, spec

barrier = jax.lax.optimization_barrier


def lowered(text, with_repeats):
    compilation = hlod_compiler.prepare(text, Options("sm_90")).compilation
    compilation.prints_lmhlo = not with_repeats
    for stage in ("hlo", "lmhlo"):
        STAGES[stage].run(compilation)
    repeats = sum(op.name == REPEAT for op in compilation.mlir.walk())
    STAGES["gpu"].run(compilation)
    return repeats, print_module(compilation.mlir), [kernel.digest for kernel in compilation.kernels]


def test_repeats_become_the_launches_that_their_own_text_would():
    def layers(x, weights):
        for w in weights:
            x = jax.lax.fori_loop(0, 5, lambda i, x: x.at[i].set(x[i + 1] * 2), jax.nn.softmax(jnp.tanh(x @ w)))
        return x

    text = hlo_of(layers, spec(64, 64), [spec(64, 64)] * 4)
    (repeats, *shared), (none, *written_out) = lowered(text, True), lowered(text, False)
    assert repeats >= 6 and not none
    assert shared == written_out


@pytest.mark.parametrize(
    "layers",
    [
        [lambda x: 1 / (x * 0 * 0.0 + 0.0), lambda x: 1 / (x * 0 * 0.0 + -0.0), lambda x: x],
        [lambda x: x - jnp.exp(x), lambda x: jnp.exp(x) - x],
        [lambda x: jnp.cumsum(x, 0), lambda x: jnp.cumsum(x, 1)],
        [lambda x: x - x.max(0), lambda x: x - x.min(0)],
        [lambda x: jnp.where(x < 0.5, x, 2), lambda x: jnp.where(x > 0.5, x, 2)],
        [lambda x: jnp.sort(x, 1), lambda x: jnp.sort(x, 1, descending=True)],
    ],
)
def test_kernels_that_differ_in_one_detail_are_not_repeats(layers):
    def function(x):
        results = []
        for layer in layers:
            results, x = barrier(([*results, layer(x)], x))
        return results

    agrees_with_jax(function, normal(8, 8))
