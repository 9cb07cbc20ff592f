"""Converts floats narrower than f32, which are held as integers, where a target has no instruction for that."""

import numpy as np

from hlod_compiler.backends.writer import Operand, Writer
from hlod_ir.floats import FORMATS, Format
from hlod_runtime.dtypes import DTYPES

_FRACTION, _BIAS, _INFINITY, _NAN, _SIGN = 23, 127, 0x7F800000, 0x7FC00000, 0x80000000  # f32's
F16, BF16 = FORMATS["f16"], FORMATS["bf16"]
_HALF = 1 << _FRACTION - 1  # the top bit of the fraction; alone, it is 2^-127


def encode(value: float, narrow: Format) -> int:
    with np.errstate(all="ignore"):
        return int.from_bytes(np.array(value, np.float64).astype(DTYPES[narrow.dtype]).tobytes(), "little")


def widen(out: Writer, code: Operand, narrow: Format) -> Operand:
    """Converts a narrow float to f32, which is exact."""
    if not narrow.fraction:
        return _from_exponent(out, out.resize(code, "i32"), narrow)
    high = out.binary("shl", out.resize(code, "i32"), 32 - narrow.bits)
    if narrow.bias == _BIAS:
        return out.cast("bitcast", high, "float")
    magnitude = out.binary("lshr", out.binary("and", high, ~_SIGN), 32 - narrow.bits - (_FRACTION - narrow.fraction))
    # Scaling corrects the exponent's bias, and normalises subnormal numbers on the way.
    finite = out.binary("fmul", out.cast("bitcast", magnitude, "float"), 2.0 ** (_BIAS - narrow.bias))
    unsigned = out.as_integer(finite)
    if narrow.overflow < narrow.sign:
        special = out.binary("or", magnitude, _INFINITY if narrow.has_infinity else _NAN)
        is_special = out.compare("uge", magnitude, narrow.overflow << _FRACTION - narrow.fraction)
        unsigned = out.select(is_special, special, unsigned)
    bits = out.binary("or", unsigned, out.binary("and", high, _SIGN))
    if not narrow.has_negative_zero:
        bits = out.select(out.compare("eq", high, _SIGN), _NAN, bits)
    return out.cast("bitcast", bits, "float")


def round_to(out: Writer, value: Operand, narrow: Format) -> Operand:
    """Rounds an f32 to a narrow float, to nearest even."""
    bits = out.as_integer(value)
    if not narrow.fraction:
        return out.resize(_to_exponent(out, bits, narrow), narrow.storage)
    magnitude, dropped = out.binary("and", bits, ~_SIGN), _FRACTION - narrow.fraction
    odd = out.binary("and", out.binary("lshr", magnitude, dropped), 1)
    rebias_and_round = (narrow.bias - _BIAS << _FRACTION) + (1 << dropped - 1) - 1
    code = out.binary("lshr", out.binary("add", out.binary("add", magnitude, rebias_and_round), odd), dropped)
    if narrow.bias != _BIAS:
        is_subnormal = out.compare("ult", magnitude, _BIAS + 1 - narrow.bias << _FRACTION)
        code = out.select(is_subnormal, _subnormal(out, magnitude, narrow), code)
        code = out.intrinsic("umin", code, narrow.overflow - (narrow.nan is None))
    # As in XLA, a NaN becomes -0 in a type that has none.
    code = out.select(out.compare("ugt", magnitude, _INFINITY), narrow.nan or narrow.sign, code)
    sign = out.binary("lshr", out.binary("and", bits, _SIGN), 32 - narrow.bits)
    if not narrow.has_negative_zero:
        sign = out.select(out.compare("eq", code, 0), 0, sign)
    return out.resize(out.binary("or", code, sign), narrow.storage)


def round_to_odd(out: Writer, value: Operand) -> Operand:
    """Rounds an f64 to f32, such that rounding the result again gives what one rounding of the value would."""
    nearest = out.cast("fptrunc", value, "float")
    size, rounded_size = (out.intrinsic("fabs", number) for number in (value, out.cast("fpext", nearest, "double")))
    went_up, inexact = (out.resize(out.compare(test, rounded_size, size), "i32") for test in ("ogt", "one"))
    return out.cast("bitcast", out.binary("or", out.binary("sub", out.as_integer(nearest), went_up), inexact), "float")


def _from_exponent(out: Writer, code: Operand, narrow: Format) -> Operand:
    bits = out.intrinsic("umax", out.binary("shl", code, _FRACTION), _HALF)
    return out.cast("bitcast", out.select(out.compare("eq", code, narrow.overflow), _NAN, bits), "float")


def _to_exponent(out: Writer, bits: Operand, narrow: Format) -> Operand:
    """Rounds to the nearest power of two, and a tie upwards. Zero and negative numbers give NaN."""
    code = out.binary("lshr", out.binary("add", bits, _HALF), _FRACTION)
    code = out.select(out.compare("ult", bits, _HALF + _HALF // 2), 0, code)  # the least power is subnormal in f32
    is_out_of_range = out.compare("uge", out.binary("sub", bits, 1), _INFINITY - 1)
    return out.select(is_out_of_range, narrow.overflow, code)


def _subnormal(out: Writer, magnitude: Operand, narrow: Format) -> Operand:
    """Rounds to a subnormal number of the format.

    Adding a float whose last place is the format's smallest number makes the adder do the rounding.
    """
    exponent = 1 - narrow.bias - narrow.fraction + _FRACTION
    total = out.binary("fadd", out.cast("bitcast", magnitude, "float"), 2.0**exponent)
    return out.binary("sub", out.as_integer(total), _BIAS + exponent << _FRACTION)
