"""Converts floats narrower than f32, which are held as integers, where a target has no instruction for that."""

from typing import NamedTuple

import numpy as np

from hlod_compiler.backends.writer import Operand, Writer
from hlod_runtime.dtypes import DTYPES

_FRACTION, _BIAS, _INFINITY, _NAN, _SIGN = 23, 127, 0x7F800000, 0x7FC00000, 0x80000000  # f32's


class Format(NamedTuple):
    dtype: str
    bits: int
    fraction: int
    bias: int
    overflow: int  # the code after the largest finite one: infinity, or NaN where there is none
    nan: int

    @property
    def storage(self) -> str:
        return f"i{self.bits}"

    def encode(self, value: float) -> int:
        with np.errstate(all="ignore"):
            return int.from_bytes(np.array(value, np.float64).astype(DTYPES[self.dtype]).tobytes(), "little")


F16 = Format("f16", 16, 10, 15, 0x7C00, 0x7E00)
BF16 = Format("bf16", 16, 7, 127, 0x7F80, 0x7FC0)
FORMATS = {
    "f16": F16,
    "bf16": BF16,
    "f8E5M2": Format("f8e5m2", 8, 2, 15, 0x7C, 0x7E),
    "f8E4M3FN": Format("f8e4m3fn", 8, 3, 7, 0x7F, 0x7F),
}


def widen(out: Writer, code: Operand, narrow: Format) -> Operand:
    """Converts a narrow float to f32, which is exact."""
    high = out.binary("shl", out.resize(code, "i32"), 32 - narrow.bits)
    if narrow.bias == _BIAS:
        return out.cast("bitcast", high, "float")
    magnitude = out.binary("lshr", out.binary("and", high, ~_SIGN), 32 - narrow.bits - (_FRACTION - narrow.fraction))
    # Scaling corrects the exponent's bias, and normalises subnormal numbers on the way.
    finite = out.binary("fmul", out.cast("bitcast", magnitude, "float"), 2.0 ** (_BIAS - narrow.bias))
    special = out.binary("or", magnitude, _NAN if narrow.overflow == narrow.nan else _INFINITY)
    is_special = out.compare("uge", magnitude, narrow.overflow << _FRACTION - narrow.fraction)
    unsigned = out.select(is_special, special, out.as_integer(finite))
    return out.cast("bitcast", out.binary("or", unsigned, out.binary("and", high, _SIGN)), "float")


def round_to(out: Writer, value: Operand, narrow: Format) -> Operand:
    """Rounds an f32 to a narrow float, to nearest even."""
    bits = out.as_integer(value)
    magnitude, dropped = out.binary("and", bits, ~_SIGN), _FRACTION - narrow.fraction
    odd = out.binary("and", out.binary("lshr", magnitude, dropped), 1)
    rebias_and_round = (narrow.bias - _BIAS << _FRACTION) + (1 << dropped - 1) - 1
    code = out.binary("lshr", out.binary("add", out.binary("add", magnitude, rebias_and_round), odd), dropped)
    if narrow.bias != _BIAS:
        is_subnormal = out.compare("ult", magnitude, _BIAS + 1 - narrow.bias << _FRACTION)
        code = out.select(is_subnormal, _subnormal(out, magnitude, narrow), code)
        code = out.intrinsic("umin", code, narrow.overflow)
    code = out.select(out.compare("ugt", magnitude, _INFINITY), narrow.nan, code)
    sign = out.binary("lshr", out.binary("and", bits, _SIGN), 32 - narrow.bits)
    return out.resize(out.binary("or", code, sign), narrow.storage)


def round_to_odd(out: Writer, value: Operand) -> Operand:
    """Rounds an f64 to f32, such that rounding the result again gives what one rounding of the value would."""
    nearest = out.cast("fptrunc", value, "float")
    size, rounded_size = (out.intrinsic("fabs", number) for number in (value, out.cast("fpext", nearest, "double")))
    went_up, inexact = (out.resize(out.compare(test, rounded_size, size), "i32") for test in ("ogt", "one"))
    return out.cast("bitcast", out.binary("or", out.binary("sub", out.as_integer(nearest), went_up), inexact), "float")


def _subnormal(out: Writer, magnitude: Operand, narrow: Format) -> Operand:
    """Rounds to a subnormal number of the format.

    Adding a float whose last place is the format's smallest number makes the adder do the rounding.
    """
    exponent = 1 - narrow.bias - narrow.fraction + _FRACTION
    total = out.binary("fadd", out.cast("bitcast", magnitude, "float"), 2.0**exponent)
    return out.binary("sub", out.as_integer(total), _BIAS + exponent << _FRACTION)
