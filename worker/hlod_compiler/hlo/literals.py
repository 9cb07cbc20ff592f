"""Converts a constant's elements between HLO's text and their bytes in row-major order."""

import math
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hlod_compiler.hlo.shapes import ELEMENT_TYPES, FRACTION_BITS, NARROW_FLOATS, REAL_PART, Shape
from hlod_ir.diagnostics import Fault, require
from hlod_runtime.dtypes import DTYPES

_NAN_PAYLOAD = re.compile(r"nan\(0x([0-9a-fA-F]{1,13})\)")
_PAIR = re.compile(r"\(([^(),{}]*),([^(),{}]*)\)")
_PIECE = re.compile(r"[{}]|\([^(){}]*+\)|[^\s,{}]++")
_ONLY_PUNCTUATION = {code: None for code in range(128) if chr(code) not in "{},"}
_MOST_EMPTY_ROWS = 1 << 16  # XLA wants each of them written out; we also read a lone {}
_STRETCH = 1 << 16  # characters
WHY_ELIDED = (
    "the values of this constant were left out when the module was printed. With the option "
    "elided_constants=parameters, each such constant becomes one more parameter. To keep the values, dump the module "
    'with XLA_FLAGS=--xla_dump_large_constants=true, use lowered.as_text("hlo") of a recent JAX, or print it with '
    "print_large_constants=True (xla_client HloPrintOptions)"
)
_NO_BRACKETS = str.maketrans("{}()", "    ")


def array_of(literal: bytes, shape: Shape) -> NDArray[Any]:
    return np.frombuffer(literal, DTYPES[shape.dtype]).reshape(shape.dims)


def literal_of(values: Any, dtype: str) -> bytes:
    with np.errstate(over="ignore", invalid="ignore"):
        return (
            np.asarray(values, None if ELEMENT_TYPES[dtype].kind == "float" else DTYPES[dtype])
            .astype(DTYPES[dtype])
            .tobytes()
        )


def parse_literal(text: str, shape: Shape) -> bytes:
    """Returns a constant's bytes. It converts long stretches of text at once, since there may be millions."""
    if "..." in text:
        raise Fault(WHY_ELIDED)
    text = _NAN_PAYLOAD.sub(r"nan:\1", text) if "nan(" in text else text
    is_complex = shape.kind == "complex"
    punctuation = (_PAIR.sub("", text) if is_complex else text).translate(_ONLY_PUNCTUATION)
    if not shape.size:
        require(not text.translate(_NO_BRACKETS).replace(",", "").strip(), f"{shape} has no elements")
        return b""
    if shape.size > len(text) or punctuation != _punctuation(shape.dims):
        if shape.size <= len(text) and (tidy := _with_commas(text)) != text:
            return parse_literal(tidy, shape)
        raise Fault(f"the constant's values do not have the shape {shape}")
    require(text.count(",") + 1 == shape.size * (1 + is_complex), "a complex number is written (real, imaginary)")
    dtype = REAL_PART.get(shape.dtype, shape.dtype)
    try:
        return b"".join(_parse_numbers(numbers, dtype).tobytes() for numbers in _stretches(text))
    except (ValueError, OverflowError) as error:
        raise Fault(f"the constant has a value that is no {shape.dtype}: {str(error)[:100]}") from None


def _with_commas(text: str) -> str:
    """Puts one comma between neighbours and none elsewhere, since XLA's parser pays no heed to commas."""
    return ",".join(_PIECE.findall(text)).replace("{,", "{").replace(",}", "}")


def _punctuation(dims: tuple[int, ...]) -> str:
    inner = ""
    for size in reversed(dims):
        inner = f"{{{(inner + ',') * (size - 1)}{inner}}}"
    return inner


def _stretches(text: str) -> Iterator[list[str]]:
    """Yields the numbers' texts in batches, since a string for each takes ten times the memory of the text."""
    start = 0
    while (end := text.find(",", start + _STRETCH)) >= 0:
        yield text[start:end].translate(_NO_BRACKETS).split(",")
        start = end + 1
    yield text[start:].translate(_NO_BRACKETS).split(",")


def _parse_numbers(numbers: list[str], dtype: str) -> NDArray[Any]:
    kind, target = ELEMENT_TYPES[dtype].kind, DTYPES[dtype]
    if kind == "pred":
        return np.array([("0", "1", "false", "true").index(number.strip()) % 2 for number in numbers], target)
    if kind != "float":
        integers = list(map(int, numbers))
        lowest, highest = ELEMENT_TYPES[dtype].integer_limits
        if dtype in ("s64", "u64") and -(1 << 63) <= min(integers) <= max(integers) < 1 << 64:
            return np.array([each % (1 << 64) for each in integers], np.uint64).view(target)  # XLA reads 64 bits
        if not lowest <= min(integers) <= max(integers) <= highest:
            raise ValueError(f"it lies outside {lowest} to {highest}")
        return np.array(integers, target)
    payloads = {at: number.split(":") for at, number in enumerate(numbers) if ":" in number}
    for at, (nan, _) in payloads.items():
        numbers[at] = nan
    with np.errstate(over="ignore", invalid="ignore"):
        values = np.array(numbers, np.float64).astype(target)
    bits, fraction = values.view(f"u{target.itemsize}"), (1 << FRACTION_BITS[dtype]) - 1
    for at, (_, payload) in payloads.items():
        bits[at] = int(bits[at]) & ~fraction | int(payload, 16) & fraction
    return values


def literal_text(literal: bytes, shape: Shape) -> str:
    if not shape.size:
        outer = shape.dims[: shape.dims.index(0)]
        return _nested(["{}"] * math.prod(outer), outer, ", ") if math.prod(outer) <= _MOST_EMPTY_ROWS else "{}"
    values = np.frombuffer(literal, DTYPES[REAL_PART.get(shape.dtype, shape.dtype)])
    if shape.kind == "pred":
        items = ["true" if value else "false" for value in values.tolist()]
    elif shape.kind in ("signed", "unsigned"):
        items = list(map(str, values.tolist()))
    else:
        items = _float_texts(values, REAL_PART.get(shape.dtype, shape.dtype))
    if shape.kind == "complex":
        items = list(map("({}, {})".format, items[::2], items[1::2]))
    return _nested(items, shape.dims, ", ")


def _float_texts(values: NDArray[Any], dtype: str) -> list[str]:
    with np.errstate(invalid="ignore"):
        wide = values.astype(np.float64)
    items = list(map("{:.17g}".format if values.itemsize == 8 else "{:.9g}".format, wide.tolist()))
    bits, fraction_bits = values.view(f"u{values.itemsize}"), FRACTION_BITS[dtype]
    has_one_nan = dtype in NARROW_FLOATS and not NARROW_FLOATS[dtype].has_negative_zero
    for at in () if has_one_nan else np.flatnonzero(np.isnan(wide)):
        payload = int(bits[at]) % (1 << fraction_bits)
        sign = "-" * (int(bits[at]) >> (8 * values.itemsize - 1))
        items[at] = f"{sign}nan" if payload == 1 << (fraction_bits - 1) else f"{sign}nan({payload:#x})"
    return items


def _nested(items: list[str], dims: tuple[int, ...], separator: str) -> str:
    for size in reversed(dims):
        items = [f"{{{separator.join(items[start : start + size])}}}" for start in range(0, len(items), size)]
    return items[0]
