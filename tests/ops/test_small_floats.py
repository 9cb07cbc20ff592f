"""Every float type of eight bits or fewer, against ml_dtypes."""

import jax
import numpy as np
import pytest

from hlod_compiler.hlo.shapes import ELEMENT_TYPES, SMALL_FLOATS
from hlod_ir import numbers
from hlod_runtime.dtypes import DTYPES
from hlod_schemas.tensor_files import dump_tensors, load_tensors
from tests.ops.xla import assert_equal
from tests.support import hlo_of, lower, normal, run

every_type = pytest.mark.parametrize("dtype", SMALL_FLOATS)
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def every_value(dtype):
    return np.arange(1 << ELEMENT_TYPES[dtype].bits, dtype=np.uint8).view(DTYPES[dtype])


def hard_to_round(dtype):
    """Gives each value, each tie, their neighbours in f32, and numbers out of range."""
    values = np.unique(every_value(dtype).astype(np.float64))
    values = values[np.isfinite(values)]
    values = np.concatenate([values, [2 * values[-1] - values[-2], 0, 1e-40, 3e38, np.inf]])
    points = np.concatenate([values, (values[1:] + values[:-1]) / 2]).astype(np.float32)
    points = np.concatenate([points, np.nextafter(points, np.float32(np.inf)), np.nextafter(points, np.float32(0))])
    return np.concatenate([points, -points, np.float32([np.nan])])


@every_type
@pytest.mark.parametrize("device", ["host", "emulator"])
def test_conversions_and_arithmetic_round_as_numpy_does(dtype, device):
    x, wide = every_value(dtype), hard_to_round(dtype)
    small, n, m = f"{dtype}[{x.size}]", x.size, wide.size
    text = f"""
        x = {small} parameter(0)
        wide = f32[{m}] parameter(1)
        y = {small} reverse(x), dimensions={{0}}
        ROOT out = tuple(f32[{n}] convert(x), f16[{n}] convert(x), {dtype}[{m}] convert(wide),
            {dtype}[{m}] convert(f64[{m}] convert(wide)), add(x, x), multiply(x, y), negate(x), is-finite(x))"""
    found = run(text, [x, wide], device)
    exact = x.astype(np.float32)
    rounded = [each.astype(x.dtype) for each in (wide, wide, exact + exact, exact * exact[::-1], -exact)]
    assert_equal(found, [exact, exact.astype(np.float16), *rounded, np.isfinite(exact)])
    assert found[2].tobytes() == rounded[0].tobytes()  # the signs of zeros too


@every_type
def test_sorts_reductions_and_products(dtype):
    x = np.random.default_rng(0).permutation(every_value(dtype))
    exact = x.astype(np.float32)
    a = np.float32([[1, 2, 0.5], [4, 1, 2]]).astype(x.dtype)
    scalars = f"p = {dtype}[] parameter(0) q = {dtype}[] parameter(1)"
    text = f"""
        x = {dtype}[{x.size}] parameter(0)
        a = {dtype}[2,3] parameter(1)
        one = {dtype}[] constant(1)
        sorted = sort(x), dimensions={{0}}, to_apply={{{scalars} r = compare(p, q), direction=LT, type=TOTALORDER}}
        most = reduce(a, one), dimensions={{1}}, to_apply={{{scalars} r = maximum(p, q)}}
        product = f32[2,2] dot(a, a), lhs_contracting_dims={{1}}, rhs_contracting_dims={{1}}
        ROOT out = tuple(sorted, most, product)"""
    ordered, most, product = run(text, [x, a])
    ordered = ordered.astype(np.float32)
    np.testing.assert_array_equal(ordered[~np.isnan(ordered)], np.sort(exact[~np.isnan(exact)]))
    if np.isnan(exact).sum() == 1:
        assert np.isnan(ordered[-1])
    assert_equal([most, product], [np.float32([2, 4]).astype(x.dtype), np.float32([[5.25, 7], [7, 21]])])


@every_type
def test_values_survive_hlo_text_mlir_text_and_files(dtype):
    x, element = every_value(dtype), ELEMENT_TYPES[dtype].mlir
    values = ", ".join(map(str, x.astype(np.float64)))
    text = f"ROOT x = {dtype}[{x.size}] constant({{{values}}})"
    assert_equal(run(lower(text, "hlo")), [x])
    for code, value in enumerate(x.astype(np.float64)):
        np.testing.assert_equal(numbers.decode(bytes([code]), element), value)
        assert numbers.element_bytes(numbers.element_text(bytes([code]), element), element) == bytes([code])
    loaded = load_tensors(dump_tensors({"x": x})).arrays["x"]
    assert (loaded.dtype, loaded.tobytes()) == (x.dtype, x.tobytes())


@pytest.mark.parametrize("device", ["host", "emulator"])
def test_two_f4_make_a_byte(device):
    packed = np.arange(256, dtype=np.uint8)
    text = """
        pairs = f4e2m1fn[256,2] bitcast-convert(u8[256] parameter(0))
        ROOT out = tuple(pairs, u8[256] bitcast-convert(negate(pairs)), s4[256,2] bitcast-convert(pairs))"""
    pairs, negated, integers = run(text, [packed], device)
    assert pairs.tobytes() == integers.tobytes() == np.stack([packed & 15, packed >> 4], 1).tobytes()
    np.testing.assert_array_equal(negated, packed ^ 0x88)


@pytest.mark.parametrize(("values", "scales"), [("f8e4m3fn", "f8e8m0fnu"), ("f4e2m1fn", "f8e4m3fn"), ("f32", "f32")])
def test_a_product_with_a_scale_for_each_block(values, scales):
    a, b = (normal(2, rows, 64).astype(DTYPES[values]) for rows in (4, 8))
    s, t = (abs(normal(2, rows, 2)).astype(DTYPES[scales]) for rows in (4, 8))
    left, right = (x.astype(float) * each.astype(float).repeat(32, -1) for x, each in ((a, s), (b, t)))
    (found,) = run(hlo_of(jax.nn.scaled_matmul, a, b, s, t), [a, b, s, t])
    np.testing.assert_allclose(found, left @ right.mT, 1e-5, 1e-5)


def test_a_type_without_zero_has_no_identity_for_a_sum():
    text = "ROOT y = add(f8e8m0fnu[] parameter(0), f8e8m0fnu[] constant(nan))"
    assert np.isnan(run(text, [every_value("f8e8m0fnu")[127]])[0].astype(np.float32))
