"""Describes the bits of each float type that is narrower than f32."""

import math
from typing import NamedTuple


class Format(NamedTuple):
    """A sign bit, an exponent and a fraction. Only `f8e8m0fnu` differs: it is an exponent alone, and has no zero."""

    dtype: str  # HLO's name
    bits: int
    fraction: int
    bias: int
    overflow: int  # the code after the largest finite one: infinity, or NaN where there is none
    nan: int | None  # a type without one has no infinity either, and saturates

    @property
    def storage(self) -> str:
        """Gives the integer type that holds a code. One narrower than a byte takes the low bits of a whole one."""
        return f"i{max(self.bits, 8)}"

    @property
    def sign(self) -> int:
        """Gives the mask of the sign bit, or 0 if there is none."""
        return 1 << self.bits - 1 if self.fraction else 0

    @property
    def has_infinity(self) -> bool:
        return self.nan not in (None, self.overflow)

    @property
    def has_negative_zero(self) -> bool:
        """Says whether there is a -0. The `fnuz` types use its code for their only NaN."""
        return self.sign not in (0, self.nan)

    def decode(self, code: int) -> float:
        magnitude = code & (1 << self.bits) - 1 & ~self.sign
        exponent, fraction = divmod(magnitude, 1 << self.fraction)
        if code == self.nan:
            return math.nan
        if magnitude >= self.overflow:
            size = math.inf if self.has_infinity and magnitude == self.overflow else math.nan
        elif exponent or not self.fraction:
            size = math.ldexp(fraction + (1 << self.fraction), exponent - self.bias - self.fraction)
        else:
            size = math.ldexp(fraction, 1 - self.bias - self.fraction)
        return -size if code & self.sign else size


# By MLIR's names.
FORMATS = {
    "f4E2M1FN": Format("f4e2m1fn", 4, 1, 1, 0x8, None),
    "f6E2M3FN": Format("f6e2m3fn", 6, 3, 1, 0x20, None),
    "f6E3M2FN": Format("f6e3m2fn", 6, 2, 3, 0x20, None),
    "f8E3M4": Format("f8e3m4", 8, 4, 3, 0x70, 0x78),
    "f8E4M3": Format("f8e4m3", 8, 3, 7, 0x78, 0x7C),
    "f8E4M3FN": Format("f8e4m3fn", 8, 3, 7, 0x7F, 0x7F),
    "f8E4M3FNUZ": Format("f8e4m3fnuz", 8, 3, 8, 0x80, 0x80),
    "f8E4M3B11FNUZ": Format("f8e4m3b11fnuz", 8, 3, 11, 0x80, 0x80),
    "f8E5M2": Format("f8e5m2", 8, 2, 15, 0x7C, 0x7E),
    "f8E5M2FNUZ": Format("f8e5m2fnuz", 8, 2, 16, 0x80, 0x80),
    "f8E8M0FNU": Format("f8e8m0fnu", 8, 0, 127, 0xFF, 0xFF),
    "bf16": Format("bf16", 16, 7, 127, 0x7F80, 0x7FC0),
    "f16": Format("f16", 16, 10, 15, 0x7C00, 0x7E00),
}
