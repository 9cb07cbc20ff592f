"""What shares a kernel, counted in launches and in temporary memory."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import hlod_compiler
from tests.support import agrees_with_jax, compile_bundle, hlo_of, normal


def manifest_of(function, *shapes, **jit_options):
    arguments = [jax.ShapeDtypeStruct(shape, np.float32) for shape in shapes]
    return compile_bundle(hlo_of(function, *arguments, **jit_options)).manifest


def adam(weights, gradient, mean, variance, step):
    mean, variance = 0.9 * mean + 0.1 * gradient, 0.99 * variance + 0.01 * gradient**2
    return weights - mean / (1 - 0.9**step) / (jnp.sqrt(variance / (1 - 0.99**step)) + 1e-8), mean, variance


LARGE = (2048, 1024)


@pytest.mark.parametrize(
    ("function", "shapes", "launches"),
    [
        (lambda x, y: jnp.tanh(x * y + 1)[::2].T, [LARGE, LARGE], 1),
        (jax.nn.log_softmax, [LARGE], 1),
        (lambda x: (x.sum(1), (x * x).max(1)), [LARGE], 1),
        (lambda x: (lambda y: (y + 1, y * 2))(jnp.exp(x)), [LARGE], 1),
        (lambda *xs: [jnp.sin(x) for x in xs], [(n, 3) for n in range(1, 11)], 1),
        (lambda x, y: (jnp.sin(x), jnp.sin(y)), [LARGE, LARGE], 2),
        (adam, [LARGE] * 4 + [()], 2),
        (lambda x: x.sum(), [LARGE], 2),
    ],
    ids=["producers", "consumers", "siblings", "outputs", "small", "large", "optimiser", "split"],
)
def test_launches_with_no_large_temporary(function, shapes, launches):
    manifest = manifest_of(function, *shapes)
    assert manifest.launches == launches
    assert manifest.temp_bytes < 16384


def test_a_slow_op_is_not_repeated_for_each_element_of_its_broadcast():
    assert manifest_of(lambda x, y: x * jnp.exp(jnp.sin(y)), LARGE, LARGE[1:]).launches == 2


def test_an_update_in_a_loop_is_made_in_place():
    def count_up(x):
        return lax.fori_loop(0, 100, lambda i, x: x.at[i].set(x[i - 1] + 1), x)

    assert manifest_of(count_up, LARGE, donate_argnums=0).temp_bytes < 16384
    agrees_with_jax(count_up, normal(100, 7))


def test_kernels_on_both_sides_of_a_library_call_stay_apart(device):
    def around(x, w):
        y = jnp.exp(x)
        return y + jnp.sin(y @ w), y.sum(1)

    agrees_with_jax(around, normal(24, 40), normal(40, 40) / 40, device=device)


def test_code_grows_in_step_with_values_that_are_read_in_two_ways():
    def smooth(steps):
        def function(x):
            for _ in range(steps):
                x = x + jnp.roll(x, 1)
            return x

        return hlod_compiler.lower(hlo_of(function, normal(64)), "lmhlo", hlod_compiler.Options("sm_90"))

    assert len(smooth(60)) < 2.2 * len(smooth(30))
