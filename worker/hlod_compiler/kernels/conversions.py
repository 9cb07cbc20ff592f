"""Converts one element to another type, by its value or by its bits."""

import ml_dtypes

from hlod_compiler.hlo.shapes import ELEMENT_TYPES, NARROW_FLOATS, REAL_PART, SMALL_FLOATS, STORAGE_FLOATS
from hlod_compiler.kernels.numbers import Complex, Element, Number, where
from hlod_runtime.dtypes import DTYPES


def convert(x: Element, dtype: str) -> Element:
    if part := REAL_PART.get(dtype):
        re = convert_number(x.re if isinstance(x, Complex) else x, part)
        return Complex(re, convert_number(x.im, part) if isinstance(x, Complex) else re.like(0))
    if isinstance(x, Complex):
        return x.re.ne(0) | x.im.ne(0) if dtype == "pred" else convert_number(x.re, dtype)
    return convert_number(x, dtype)


def convert_number(x: Number, dtype: str) -> Number:
    kind, bits, _ = ELEMENT_TYPES[dtype]
    if x.dtype == dtype:
        return x
    if x.dtype in NARROW_FLOATS:
        is_to_half = kind == "float" and x.bits < bits == 16 and x.dtype not in STORAGE_FLOATS
        return convert_number(x.apply("arith.extf", dtype=dtype if is_to_half else "f32"), dtype)
    if kind == "pred":
        return x.ne(0)
    if x.kind == kind == "float":
        return x.apply("arith.extf" if bits > x.bits else "arith.truncf", dtype=dtype)
    if kind == "float":
        cast = "arith.sitofp" if x.kind == "signed" else "arith.uitofp"
        return convert_number(x.apply(cast, dtype="f32" if bits <= 8 else dtype), dtype)
    if x.kind != "float":
        return wrapped(x.resized(dtype), dtype)
    saturated = x.apply("arith.fptosi_sat" if kind == "signed" else "arith.fptoui_sat", dtype=dtype)
    if bits >= 8:
        return saturated
    lowest, highest = ELEMENT_TYPES[dtype].integer_limits
    return saturated.max(lowest).min(highest)


def wrapped(x: Number, dtype: str) -> Number:
    """Makes an integer narrower than a byte from the low bits of a byte. Any other number is left as it is."""
    spare = 8 - ELEMENT_TYPES[dtype].bits
    return x.reinterpreted(dtype) << spare >> spare if 0 < spare < 7 and dtype not in SMALL_FLOATS else x


def to_bits(x: Element) -> Number:
    """Returns an element's bits, as an unsigned integer of its width."""
    if isinstance(x, Complex):
        whole = f"u{2 * x.re.bits}"
        return to_bits(x.re).resized(whole) | to_bits(x.im).resized(whole) << x.re.bits
    if x.dtype in SMALL_FLOATS:
        return x.reinterpreted("u8")  # any bits that it does not use are clear
    return x if x.kind == "pred" else wrapped(x.reinterpreted(f"u{x.bits}"), f"u{x.bits}")


def from_bits(bits: Number, dtype: str) -> Element:
    """Makes an element from the low bits of an unsigned integer."""
    if part := REAL_PART.get(dtype):
        return Complex(_from_bits(bits, part), _from_bits(bits >> ELEMENT_TYPES[part].bits, part))
    return bits if dtype == "pred" else _from_bits(bits, dtype)


def _from_bits(bits: Number, dtype: str) -> Number:
    width = ELEMENT_TYPES[dtype].bits
    if width < 8 and dtype in SMALL_FLOATS:
        return (bits.resized("u8") & (1 << width) - 1).reinterpreted(dtype)
    return wrapped(bits.resized(f"u{width}").reinterpreted(dtype), dtype)


def in_total_order(x: Number) -> Number:
    """Maps a float to an integer that sorts as IEEE 754's totalOrder does: -NaN, -inf, ..., -0, +0, ..., +inf, +NaN."""
    x = convert_number(x, "f32") if x.dtype in STORAGE_FLOATS else x
    signed = x.reinterpreted(f"s{x.bits}")
    return where(signed < 0, signed ^ (1 << x.bits - 1) - 1, signed)


def reduce_precision(x: Number, exponent_bits: int, mantissa_bits: int) -> Number:
    """Rounds to the nearest even. What the narrower exponent cannot hold becomes infinite, or zero."""
    if x.dtype in STORAGE_FLOATS:
        return convert_number(reduce_precision(convert_number(x, "f32"), exponent_bits, mantissa_bits), x.dtype)
    own = ml_dtypes.finfo(DTYPES[x.dtype])  # type: ignore[no-untyped-call]
    bits, sign = to_bits(x), 1 << x.bits - 1
    if (dropped := own.nmant - mantissa_bits) > 0:
        bits = bits + (bits >> dropped & 1) + ((1 << dropped - 1) - 1) & -(1 << dropped)
    if exponent_bits < own.nexp:
        exponent_mask = (1 << own.nexp) - 1 << own.nmant
        bias, reach = (1 << own.nexp - 1) - 1, (1 << exponent_bits - 1) - 1
        exponent, zero = bits & exponent_mask, bits & sign
        infinity = zero | (sign - 1 if x.dtype == "f8e4m3fn" else exponent_mask)  # that type has only a NaN for it
        bits = where(exponent > bias + reach << own.nmant, infinity, bits)
        bits = where(exponent <= bias - reach << own.nmant, zero, bits)
    wide = convert_number(x, "f32") if x.dtype in NARROW_FLOATS else x
    return where(wide.ne(wide), x, bits.reinterpreted(x.dtype))
