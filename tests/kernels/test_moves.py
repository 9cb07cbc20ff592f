"""Histograms, transposes with a short or an odd side, and a pool's gradient, at the sizes that take their own paths."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from hlod_runtime import Executable
from tests.support import agrees_with_jax, compile_bundle, device_named, hlo_of, launched, lower, run

bf16 = jnp.bfloat16


def whole(*shape, dtype=np.float32, high=9):
    return np.random.default_rng(shape).integers(-high, high, shape).astype(dtype)


def takes(schedule, function, *args):
    """Checks that the function takes this schedule on a GPU, and that it gives JAX's answer there."""
    assert launched(hlo_of(function, *args))[-1].name == schedule
    agrees_with_jax(function, *args, device="emulator", rtol=0, atol=0)


@pytest.mark.parametrize(
    ("how", "dtype", "width"), [("add", np.int32, ()), ("add", np.float16, (3,)), ("max", np.float32, (4,))]
)
def test_a_histogram_combines_in_shared_memory_and_drops_what_is_out_of_range(how, dtype, width):
    def histogram(x, at, updates):
        return getattr(x.at[at], how)(updates, mode="drop")

    takes(
        "histogram",
        histogram,
        whole(11, *width, dtype=dtype),
        whole(5002, dtype=np.int32, high=14),
        whole(5002, *width, dtype=dtype, high=3),
    )


def test_a_scatter_into_many_bins_stays_plain():
    takes("scatter", lambda at: jnp.zeros(3000, jnp.int32).at[at].add(1), whole(5000, dtype=np.int32, high=3000))


@pytest.mark.parametrize(
    ("shape", "dtype"), [((3, 3, 7304), np.uint8), ((2, 4100, 8), np.float32), ((14, 4708), bf16), ((33004, 2), bool)]
)
def test_a_transpose_with_a_short_side(shape, dtype):
    x = whole(*shape, dtype=dtype)
    takes("short transpose", lambda x, y: x.mT.astype(bf16) + y, x, x.mT.astype(bf16))


@pytest.mark.parametrize(
    ("shape", "order", "dtype"),
    [((257, 259), (1, 0), bf16), ((256, 2, 263), (2, 1, 0), np.float32), ((3, 381, 258), (0, 2, 1), np.int8)],
)
def test_a_transpose_of_rows_that_are_not_aligned(shape, order, dtype):
    x = whole(*shape, dtype=dtype, high=50)
    takes("unaligned transpose", lambda x, row: (x + 1).transpose(order) - row, x, whole(shape[order[-1]], dtype=dtype))


@pytest.mark.parametrize("shape", [(3, 32768), (1023, 767)])
def test_such_transposes_use_the_sectors_that_they_move(shape):
    x, device = whole(*shape, dtype=bf16), device_named("emulator")
    bundle = compile_bundle(hlo_of(jnp.transpose, x), device.target)
    with device.counting_traffic() as launches:
        Executable(bundle, device).run([x])
    assert launches[0].used > 0.85 * launches[0].moved


@pytest.mark.parametrize(
    ("window", "strides", "padding"),
    [((1, 3, 3, 1), (1, 2, 2, 1), "SAME"), ((1, 2, 1, 2), (1, 3, 1, 2), "VALID"), ((1, 3, 2, 1), (1, 1, 1, 1), "SAME")],
)
def test_a_pool_searches_each_window_once_for_its_gradient(device, window, strides, padding):
    def pool(x):
        return lax.reduce_window(x, -np.inf, lax.max, window, strides, padding)

    def gradient(x, cotangent):
        return jax.vjp(pool, x)[1](cotangent)

    x = whole(2, 47, 45, 16, high=3)
    cotangent = whole(*jax.eval_shape(pool, x).shape)
    assert "select-and-scatter" not in lower(hlo_of(gradient, x, cotangent), "hlo")
    agrees_with_jax(gradient, x, cotangent, device=device, rtol=0, atol=0)


def test_a_pool_gradient_with_padding_agrees_with_the_plain_kernel(device):
    text = """HloModule m
    ge { a = s32[] parameter(0)  b = s32[] parameter(1)  ROOT c = pred[] compare(a, b), direction=GE }
    add { a = s32[] parameter(0)  b = s32[] parameter(1)  ROOT c = s32[] add(a, b) }
    ENTRY main {
        x = s32[260,256] parameter(0)
        source = s32[132,85] parameter(1)
        five = s32[] constant(5)
        ROOT y = s32[260,256] select-and-scatter(x, source, five), select=ge, scatter=add,
            window={size=3x4 stride=2x3 pad=4_1x-2_2}
    }"""
    inputs = whole(260, 256, dtype=np.int32, high=2), whole(132, 85, dtype=np.int32)
    np.testing.assert_array_equal(run(text, inputs, device), run(text, inputs, "host", optimize=False))
