"""The scan schedule against NumPy, and how often it reads its input."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from hlod_runtime import Executable
from tests.support import agrees_with_jax, compile_bundle, device_named, hlo_of, launched, normal, run, spec


def whole(*shape, dtype=np.float32):
    """Sums of these are exact in any order."""
    return np.random.default_rng(shape).integers(-9, 10, shape).astype(dtype)


@pytest.mark.parametrize(
    ("shape", "axis"),
    [((70, 17), 1), ((3, 4500), 1), ((2100, 36), 1), ((2, 300, 12), 1), ((2100, 3), 0), ((40960,), 0), ((2, 40009), 1)],
)
def test_sums_and_maxima_in_both_directions(device, shape, axis):
    x = whole(*shape)
    text = hlo_of(lambda x: (jnp.cumsum(x, axis), lax.cummax(jnp.cumsum(x, axis), axis, reverse=True)), x)
    sums, maxima = run(text, [x], device)
    np.testing.assert_array_equal(sums, x.cumsum(axis))
    np.testing.assert_array_equal(maxima, np.flip(np.maximum.accumulate(np.flip(sums, axis), axis), axis))


def test_producers_consumers_and_a_second_scan_share_the_kernel(device):
    def function(x, mask):
        return lax.cummin(jnp.cumsum(x * mask, 1) - x, 1).astype(jnp.int16)

    x = whole(5, 1000)
    assert [schedule.name for schedule in launched(hlo_of(function, x, x > 0))] == ["row scan"]
    agrees_with_jax(function, x, x > 0, device=device, rtol=0, atol=0)


def test_a_long_combiner(device):
    agrees_with_jax(lambda x: lax.cumlogsumexp(x, 1), normal(3, 700), device=device)


@pytest.mark.parametrize("length", [5000, 65536])
def test_halves_are_summed_in_f32(device, length):
    ones = np.ones(length, jnp.bfloat16)
    (sums,) = run(
        hlo_of(lambda x: lax.reduce_window(x, jnp.bfloat16(0), lax.add, [length], [1], [(length - 1, 0)]), ones),
        [ones],
        device,
    )
    np.testing.assert_array_equal(sums, np.arange(1, length + 1).astype(jnp.bfloat16))


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("shape", [(1500, 1), (2100, 2)])
def test_a_combiner_need_not_commute(device, shape, reverse):
    """It keeps the last element that is not zero."""
    (length, width), x = shape, whole(*shape, dtype=np.int32) // 9 * np.arange(shape[0], dtype=np.int32)[:, None]
    text = f"""HloModule m
    last {{
        a = s32[] parameter(0)
        b = s32[] parameter(1)
        zero = s32[] constant(0)
        is_zero = pred[] compare(b, zero), direction=EQ
        ROOT kept = s32[] select(is_zero, a, b)
    }}
    ENTRY main {{
        x = s32[{length},{width}] parameter(0)
        zero = s32[] constant(0)
        ROOT y = s32[{length},{width}] reduce-window(x, zero), to_apply=last,
            window={{size={length}x1 pad={(length - 1) * (not reverse)}_{(length - 1) * reverse}x0_0}}
    }}"""
    latest = np.maximum.accumulate(abs(x))
    expected = np.take_along_axis(x, latest, 0)
    expected = np.where(np.arange(length)[:, None] <= latest[-1], expected[-1], 0) if reverse else expected
    np.testing.assert_array_equal(run(text, [x], device)[0], expected)


@pytest.mark.parametrize(("shape", "axis", "reads"), [((130, 1024), 1, 1), ((1 << 17,), 0, 2), ((4096, 32), 0, 2)])
def test_a_scan_reads_its_input_at_most_twice(shape, axis, reads):
    x, device = whole(*shape), device_named("emulator")
    bundle = compile_bundle(hlo_of(lambda x: jnp.cumsum(x, axis), x), device.target)
    with device.counting_traffic() as launches:
        Executable(bundle, device).run([x])
    assert sum(launch.moved for launch in launches) <= (reads + 1.2) * x.nbytes


def test_a_long_scan_takes_three_launches():
    names = [schedule.name for schedule in launched(hlo_of(jnp.cumsum, spec(1 << 25, dtype=np.int32)))]
    assert names == ["row reduction", "row scan", "row scan"]


@pytest.mark.parametrize(("dims", "axis"), [((1, 32_000), 1), ((2000, 8), 0)])
def test_roundings_do_not_pile_up_along_a_long_sum(dims, axis):
    """The host's teams have one member, so it takes the most steps. Equal terms all round the same way."""
    x = np.full(dims, 0.1, np.float32)
    (sums,) = run(hlo_of(lambda x: jnp.cumsum(x, axis), x), [x])
    np.testing.assert_allclose(sums, np.cumsum(x, axis, np.float64), rtol=1e-6)
