"""Every elementwise op on every kind of type, at the values where implementations differ."""

import itertools

import jax
import numpy as np
import pytest
from jax import lax

from hlod_compiler.hlo.ops import ELEMENTWISE, OPS
from hlod_compiler.hlo.shapes import ELEMENT_TYPES, FRACTION_BITS, STORAGE_FLOATS, Shape
from hlod_runtime.dtypes import DTYPES
from tests.ops.xla import agrees_with_xla, assert_equal
from tests.support import run

FLOATS = [0.0, -0.0, 0.5, -0.5, 1, -1, 1.5, 2.5, -2.5, 0.03, -0.7, 3, 9, -10, np.inf, -np.inf, np.nan]
COMPLEX = [0.5 + 0.25j, -1.5 + 2j, 3 - 0.125j, -0.25 - 4j, 0.75j, 0.5, 1e-3 + 1e-3j]
DIRECTIONS = ("EQ", "NE", "LT", "LE", "GT", "GE")
REFERENCES = {
    **{"add": lax.add, "subtract": lax.sub, "multiply": lax.mul, "divide": lax.div, "remainder": lax.rem},
    **{"maximum": lax.max, "minimum": lax.min, "power": lax.pow, "negate": lax.neg, "is-finite": lax.is_finite},
    **{"exponential": lax.exp, "exponential-minus-one": lax.expm1, "log-plus-one": lax.log1p, "log2": jax.numpy.log2},
    **{"sine": lax.sin, "cosine": lax.cos, "real": jax.numpy.real, "imag": jax.numpy.imag},
    "round-nearest-afz": lax.round,
    "round-nearest-even": jax.numpy.round,
    "fma": lambda x, y, z: x * y + z,
}
TESTED_APART = {"compare", "select", "clamp", "convert", "reduce-precision", "complex", "mulhi"}


def opcodes(dtype):
    return sorted(name for name in ELEMENTWISE - TESTED_APART if Shape(dtype).kind in OPS[name].kinds)


def edge_values(dtype):
    kind, bits, _ = ELEMENT_TYPES[dtype]
    if kind in ("float", "complex"):
        return np.array(FLOATS if kind == "float" else COMPLEX).astype(DTYPES[dtype])
    lowest, highest = ELEMENT_TYPES[dtype].integer_limits
    wanted = {lowest, lowest + 1, -7, -1, 0, 1, 2, 3, 7, bits - 1, bits, bits + 1, highest - 1, highest}
    return np.array(sorted(value for value in wanted if lowest <= value <= highest), DTYPES[dtype])


def all_pairs(dtype):
    return [grid.ravel() for grid in np.meshgrid(edge_values(dtype), edge_values(dtype))]


def module(dtype, size, expressions):
    lines = [f"{name} = {dtype}[{size}] parameter({number})" for number, name in enumerate("xy")]
    lines += [f"r{number} = {expression}" for number, expression in enumerate(expressions)]
    results = ", ".join(f"r{number}" for number in range(len(expressions)))
    return "\n".join(["HloModule m", "ENTRY main {", *lines, f"ROOT r = tuple({results})", "}"])


def applied(opcode):
    return f"{opcode}({', '.join('xyx'[: OPS[opcode].operands.start])})"


@pytest.mark.parametrize("dtype", ["f64", "f32", "f16", "bf16", "c64", "c128"])
def test_inexact_ops_agree_with_jax_in_double_precision(device, dtype):
    x, y = all_pairs(dtype)
    names = [name for name in opcodes(dtype) if dtype[0] != "c" or name not in ("maximum", "minimum")]
    outputs = run(module(dtype, x.size, [*map(applied, names)]), [x, y], device=device)
    wide = [value.astype(complex if dtype[0] == "c" else float) for value in (x, y, x)]
    ulp = 2.0 ** -FRACTION_BITS[{"c64": "f32", "c128": "f64"}.get(dtype, dtype)]
    rtol = ulp * (1 if dtype in ("f16", "bf16") else 32 if dtype[0] == "c" else 8)
    for name, output in zip(names, outputs, strict=True):
        with jax.enable_x64(), np.errstate(over="ignore"):
            reference = REFERENCES.get(name) or getattr(lax, name)
            expected = np.asarray(reference(*wide[: OPS[name].operands.start])).astype(output.dtype)
        kind = wide[0].dtype
        atol = ulp if (name, dtype[0]) == ("atan2", "c") else 0  # XLA defines it by a logarithm, which cancels near 1
        np.testing.assert_allclose(output.astype(kind), expected.astype(kind), rtol, atol, err_msg=name)


@pytest.mark.parametrize("dtype", ["pred", "s4", "s8", "u8", "s16", "s32", "u32", "s64", "u64"])
def test_integer_ops_agree_with_xla(device, dtype):
    x, y = all_pairs(dtype)
    # XLA has no abs or sign of unsigned types, and counts the bits of an s4 after widening it.
    lacking = {"fma", "power", *{"u": ("abs", "sign")}.get(dtype[0], ()), *("popcnt",) * (dtype == "s4")}
    names = [name for name in opcodes(dtype) if name not in lacking]
    expressions = [*map(applied, names), *(f"compare(x, y), direction={direction}" for direction in DIRECTIONS)]
    agrees_with_xla(module(dtype, x.size, expressions), x, y, device=device)


@pytest.mark.parametrize("dtype", ["s8", "u32", "s64", "u64"])
def test_wide_products_agree_with_python(device, dtype):
    x, y = all_pairs(dtype)
    bits, exact = ELEMENT_TYPES[dtype].bits, x.astype(object) * y.astype(object)
    high, fused = run(module(dtype, x.size, ["mulhi(x, y)", "fma(x, y, x)"]), [x, y], device=device)
    assert high.tolist() == (exact >> bits).tolist()
    assert not any((fused.astype(object) - exact - x.astype(object)) % (1 << bits))


def test_integer_powers_wrap_and_negative_ones_truncate(device):
    x, y = np.array([[3, -2, 0, 7, 1, -1, -1, 2], [4, 5, 0, 30, -3, -3, -4, -1]], np.int32)
    (powers,) = run(module("s32", 8, ["power(x, y)"]), [x, y], device=device)
    assert powers.tolist() == [81, -32, 1, (7**30 + 2**31) % 2**32 - 2**31, 1, -1, 1, 0]


@pytest.mark.parametrize("dtype", ["f32", "bf16", "f64"])
def test_floats_compare_in_both_orders(device, dtype):
    x, y = all_pairs(dtype)
    orders = itertools.product(DIRECTIONS, ("", ", type=TOTALORDER"))
    expressions = [f"compare(x, y), direction={direction}{order}" for direction, order in orders]
    agrees_with_xla(module(dtype, x.size, [*expressions, "select(r2, x, y)"]), x, y, device=device)


def test_the_sign_of_zero_survives(device):
    x, y = np.array([[0.0, -0.0, -0.0, -0.25], [-0.0, 0.0, -0.0, 0.0]], np.float32)
    expressions = ["maximum(x, y)", "minimum(x, y)", "add(x, y)", "sign(x)", "round-nearest-afz(x)", "negate(y)"]
    signs = np.signbit(run(module("f32", 4, expressions), [x, y], device=device)).astype(int)
    assert signs.tolist() == [[0, 0, 1, 0], [1, 1, 1, 1], [0, 0, 1, 1], [0, 1, 1, 1], [0, 1, 1, 1], [0, 1, 0, 1]]


@pytest.mark.parametrize("dtype", ["pred", "s4", "u8", "s32", "u64", "f8e4m3fn", "f8e5m2", "bf16", "f16", "f32", "f64"])
def test_conversions_to_every_type(device, dtype):
    x = edge_values(dtype)
    if dtype in ("f32", "f64"):
        x = np.append(x, np.array([464, 465, 65519, 65520, 1.00390625, 1.01171875, 3e9, -3e9, 2e19, 255.9], x.dtype))
    targets = [
        target for target in ELEMENT_TYPES if target not in ("s2", "u2", *STORAGE_FLOATS)
    ]  # see test_small_floats.py
    agrees_with_xla(module(dtype, x.size, [f"{t}[{x.size}] convert(x)" for t in targets]), x, x, device=device)


def test_two_bit_integers_wrap(device):
    x, y = all_pairs("s2")
    total, wide = run(module("s2", x.size, ["add(x, y)", f"s32[{x.size}] convert(x)"]), [x, y], device=device)
    assert_equal([total, wide], [(x.astype(int) + y.astype(int)).astype(x.dtype), x.astype(np.int32)])


def test_bits_and_precision(device):
    x = np.array([*FLOATS, 1e-6, 65520, 1.00390625, 3e38, 6e-5], np.float32)
    expressions = [
        f"f32[22] reduce-precision(x), exponent_bits={e}, mantissa_bits={m}" for e, m in ((5, 10), (8, 7), (2, 1))
    ]
    expressions += [f"{shape} bitcast-convert(x)" for shape in ("s32[22]", "u8[22,4]", "u16[22,2]")]
    expressions += ["u32[22] bitcast-convert(r4)", "complex(x, y)", "clamp(r2, x, r1)"]
    agrees_with_xla(module("f32", x.size, expressions), x, x[::-1].copy(), device=device)


NEAR_OVERFLOW = {
    **{"sine": np.sin, "cosine": np.cos, "exponential": np.exp, "exponential-minus-one": np.expm1},
    **{name: getattr(np, name) for name in ("sign", "sqrt", "log", "log2", "tan", "sinh", "cosh", "tanh")},
    **{f"a{name}": getattr(np, f"arc{name}") for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    "rsqrt": lambda z: 1 / np.sqrt(z),
}


def test_a_complex_result_that_fits_its_type_is_right_however_large_or_small_the_operand():
    parts = np.float32([1e-44, 1e-20, 0.8, 44.5, 88.9, 89.6, 2e19, 2e38, 3.3e38])
    parts = np.concatenate([parts, -parts])
    z = (parts[:, None] + 1j * parts).ravel()
    exact, others = z.astype(np.complex128), "divide(z, reverse), power(z, half)"
    text = f"""
        z = c64[{z.size}] parameter(0)
        reverse = reverse(z), dimensions={{0}}
        half = c64[{z.size}] broadcast(c64[] constant((0.5, 0)))
        ROOT out = tuple({", ".join(f"{opcode}(z)" for opcode in NEAR_OVERFLOW)}, {others})"""
    with np.errstate(all="ignore"):
        expected = [*(function(exact) for function in NEAR_OVERFLOW.values()), exact / exact[::-1], exact**0.5]
        for name, found, wanted in zip([*NEAR_OVERFLOW, "divide", "power"], run(text, [z]), expected, strict=True):
            fits = np.isfinite(wanted.astype(np.complex64)) & (abs(exact) > 1e-40 if name == "divide" else True)
            np.testing.assert_allclose(found[fits], wanted[fits], rtol=2e-5, atol=1e-22, err_msg=name)
