"""Vectors of small integers and of f8 become bf16 or f16 two at a time, by bit operations and one exact sum or product.

A GPU's conversion instructions take one number each and run at an eighth of its usual rate, which is too slow to keep
up with weights that come from memory at a byte apiece.
"""

import math
from typing import NamedTuple

from hlod_compiler.backends.narrow_floats import BF16, F16, encode
from hlod_compiler.backends.writer import Operand, Writer, constant
from hlod_ir.core import Value
from hlod_ir.floats import FORMATS, Format

HALVES = {F16: "half", BF16: "bfloat"}
_EACH_BYTE = 0x01010101
E4M3, E5M2 = FORMATS["f8E4M3FN"], FORMATS["f8E5M2"]


class Field(NamedTuple):
    """An integer as `(source >> shift & mask ^ flip) + offset`, where the mask has `bits` ones."""

    source: Value
    shift: int
    bits: int
    flip: int = 0
    offset: int = 0

    @classmethod
    def of(cls, source: Value, shift: int, bits: int, signed: bool) -> "Field":
        top = 1 << bits - 1 if signed else 0
        return cls(source, shift, bits, top, -top)

    def fits(self, bits: int, signed: bool) -> bool:
        lowest = -(1 << bits - 1) if signed else 0
        return lowest <= self.offset and self.offset + (1 << self.bits) <= lowest + (1 << bits)


def field_of(value: Value, signed: bool) -> Field | None:
    """Sees through the shifts and masks that unpack an integer. Gives None if it may need more than eight bits."""
    width = value.type.element.bits
    field = _unpacked(value)
    if field and field.fits(min(width, 8), signed or width > 8) and (signed or field.offset >= 0):
        return field
    return Field.of(value, 0, 8, signed) if width == 8 else None


def _unpacked(value: Value, depth: int = 4) -> Field | None:
    """Reads a value as a field of bits.

    The field is exact in the value's low bits, and so in all of them if its range fits.
    """
    op, width = value.op, value.type.element.bits
    if not op or not op.operands or not depth or width < 8:
        return None
    x, name, number = op.operands[0], op.name.removeprefix("arith."), _constant(op.operands[-1])
    if name in ("trunci", "extsi", "extui"):
        inner = _unpacked(x, depth - 1)
        return inner if inner and inner.fits(8, signed=name != "extui") else None
    if number is None:
        return None
    if name in ("addi", "subi") and (inner := _unpacked(x, depth - 1)):
        return inner._replace(offset=inner.offset + (number if name == "addi" else -number))
    if name == "andi" and number > 0 and number & number + 1 == 0:
        return Field(x, 0, number.bit_length())
    if name in ("shrui", "shrsi") and width == 8 and 0 < number < 8:
        raised = _constant(x.op.operands[1]) if x.op and x.op.name == "arith.shli" else None
        if x.op and raised is not None and 0 <= raised <= number:
            return Field.of(x.op.operands[0], number - raised, 8 - number, name == "shrsi")
        return Field.of(x, number, 8 - number, name == "shrsi")
    return None


def _constant(value: Value) -> int | None:
    return int(value.op.attrs["value"]) if value.op and value.op.name == "arith.constant" else None


def from_integers(out: Writer, source: Operand, field: Field, half: Format) -> Operand:
    """Converts a field of bits to halves.

    In a float whose last place is worth one, the low byte counts as an integer that is added to the rest.
    """
    unit, words = 1 << half.fraction, out.binary("lshr", _as_words(out, out.resize(source, "i8")), field.shift)
    tops = constant(encode(unit, half) >> 8, "i8", source.lanes)

    def plus_unit(mask: int, flip: int = 0) -> Operand:
        low = out.binary("xor", out.binary("and", words, _EACH_BYTE * mask), _EACH_BYTE * flip)
        return out.cast("bitcast", _interleaved(out, out.cast("bitcast", low, "i8", source.lanes), tops), HALVES[half])

    if field.bits <= half.fraction:
        return out.as_integer(out.binary("fsub", plus_unit((1 << field.bits) - 1, field.flip), unit - field.offset))
    # bf16 has seven bits of fraction. A byte's eighth falls in the exponent, where it turns 128 into 256.
    low, high = plus_unit(0x7F), plus_unit(0x80)
    if field.flip:
        return out.as_integer(out.binary("fsub", low, high))
    return out.as_integer(out.binary("fadd", low, out.binary("fsub", high, 2 * unit)))


def from_f8(out: Writer, codes: Operand, narrow: Format, half: Format) -> Operand:
    """Converts f8 to halves.

    An e5m2 is the top byte of an f16, and can only become that. An e4m3 is moved into place and scaled.
    """
    zeros, lanes = constant(0, "i8", codes.lanes), codes.lanes
    if narrow is E5M2:
        return _interleaved(out, zeros, codes)
    bits, shift = _interleaved(out, codes, codes), half.fraction - E4M3.fraction
    moved = out.cast("bitcast", out.binary("shl", _as_words(out, bits), shift), "i16", lanes)
    unscaled = out.binary("or", out.binary("and", moved, 0x7F << shift), out.binary("and", bits, 0x8000))
    value = out.binary("fmul", out.cast("bitcast", unscaled, HALVES[half]), 2.0 ** (half.bias - E4M3.bias))
    # The code for NaN has become 480. Only that overflows here, and infinity times zero is NaN again.
    overflowed = out.binary("fmul", value, 1.125 * 2.0 ** (half.bias - 8))
    return out.as_integer(out.binary("fadd contract", out.binary("fmul contract", overflowed, 0), value))


def _interleaved(out: Writer, low: Operand, high: Operand) -> Operand:
    """Gives 16 bits for each lane of two vectors of bytes, which takes one instruction for two lanes."""
    order = [lane + offset for lane in range(low.lanes) for offset in (0, low.lanes)]
    return out.cast("bitcast", out.shuffle(low, high, order), "i16", low.lanes)


def _as_words(out: Writer, vector: Operand) -> Operand:
    """Views a vector as words, since a GPU shifts only those.

    Bits then stray into the next lane, so a mask must follow.
    """
    bits = vector.bits * vector.lanes
    word = math.gcd(bits, 32)
    return out.cast("bitcast", vector, f"i{word}", bits // word)
