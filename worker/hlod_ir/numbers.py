"""Converts one number of any scalar type between MLIR's text and its bytes."""

import math
import struct
from functools import lru_cache

from hlod_ir.diagnostics import Fault
from hlod_ir.floats import FORMATS, Format
from hlod_ir.types import F64, I8, SCALARS, Type

_STRUCT_CODES = {"f16": "<e", "f32": "<f", "f64": "<d"}


def part_of(complex_type: Type) -> Type:
    return SCALARS[f"f{complex_type.bits // 2}"]


def decode(data: bytes, element: Type) -> int | float:
    if element.kind != "float":
        value = int.from_bytes(data, "little") % (1 << element.bits)
        signed = element.bits > 1 and not element.text.startswith("u")
        return value - (value >> (element.bits - 1) << element.bits) if signed else value
    if element.text in _STRUCT_CODES:
        return float(struct.unpack(_STRUCT_CODES[element.text], data)[0])
    return FORMATS[element.text].decode(int.from_bytes(data, "little"))


def encode(value: int | float, element: Type) -> bytes:
    if element.kind != "float":
        if not isinstance(value, int) or not -(1 << element.bits - 1) <= value < 1 << element.bits:
            raise Fault(f"{value} is not a value of type {element}")
        return (value % (1 << element.bits)).to_bytes(element.nbytes, "little")
    try:
        if element.text in _STRUCT_CODES:
            return struct.pack(_STRUCT_CODES[element.text], value)
        if element.text == "bf16":
            bits = int.from_bytes(struct.pack("<f", value), "little")
            return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).to_bytes(2, "little")
        return bytes([_code_of(value, FORMATS[element.text])])
    except (OverflowError, struct.error):
        raise Fault(f"{value} is too large for {element}") from None


def _code_of(value: float, narrow: Format) -> int:
    if math.isnan(value) or (value <= 0 and not narrow.sign):
        code = narrow.sign if narrow.nan is None else narrow.nan
    else:
        code = narrow.overflow if math.isinf(value) and narrow.has_infinity else _nearest(abs(value), narrow)
    return code | narrow.sign if math.copysign(1, value) < 0 and (code or narrow.has_negative_zero) else code


def _nearest(size: float, narrow: Format) -> int:
    finite = [narrow.decode(code) for code in range(narrow.overflow)]
    finite.append(2 * finite[-1] - finite[-2])  # where the next one would be
    nearest = min(range(len(finite)), key=lambda code: (abs(finite[code] - min(size, finite[-1])), code & 1))
    if nearest == len(finite) - 1:
        raise OverflowError
    return nearest


@lru_cache(1024)
def element_text(data: bytes, element: Type) -> str:
    """Returns the shortest of MLIR's spellings that gives these very bytes back."""
    if element.kind == "complex":
        half = len(data) // 2
        return f"({element_text(data[:half], part_of(element))},{element_text(data[half:], part_of(element))})"
    value = decode(data, element)
    if element.kind != "float":
        return str(bool(value)).lower() if element.bits == 1 else str(value)
    if not math.isfinite(value):
        return f"0x{data[::-1].hex().upper()}"
    short = f"{value:e}"
    if element.bits < 32 or encode(float(short), element) == data:
        return short
    return f"{value:.{8 if element.bits == 32 else 16}e}"


@lru_cache(1024)
def element_bytes(text: str, element: Type) -> bytes:
    """Returns a number's bytes. Hexadecimal text gives a float's bits, which is how MLIR spells NaN and infinity."""
    if text in ("true", "false"):
        return encode(int(text == "true"), element)
    if "x" in text:
        return encode(int(text, 16), SCALARS.get(f"i{element.bits}", I8))
    return encode(float(text) if element.kind == "float" or not text.lstrip("+-").isdigit() else int(text), element)


def number_text(value: int | float, element: Type = F64) -> str:
    return element_text(encode(value, element), element)
