"""Tells a source's language from its bytes, with no help from jaxlib."""

import re
import struct

MLIR_MAGIC = b"ML\xefR"

_SPACE = rb"(?:\xef\xbb\xbf)?(?:\s|//[^\n]*+)*+"
_HLO = re.compile(_SPACE + rb"HloModule\s")
_MLIR = re.compile(
    _SPACE + rb'([#!][\w$.]+\s*=|module\s*(@|\{|attributes\b)|func\.func\s|"(builtin|func|vhlo)\.|vhlo\.)'
)
_CONTROL_CHARACTER = re.compile(rb"[\x00-\x08\x0e-\x1f]")
_ON_TENSORS = re.compile(rb"\b(stablehlo|chlo|vhlo)\.")

_MODULE, _COMPUTATIONS = 1, 3  # field numbers in HloProto and in HloModuleProto
_VARINT, _BYTES = 0, 2
_FIXED_WIDTHS = {1: 8, 5: 4}  # by wire type
_MOST_FIELDS = 500_000  # so that a large file of zeros is turned down quickly


def language_of(data: bytes) -> str:
    """Names the language. What is in none is called `hlo`, whose reader then says what is wrong with it."""
    if data.startswith(MLIR_MAGIC):
        return "stablehlo"
    if _HLO.match(data):
        return "hlo"
    if _CONTROL_CHARACTER.search(data):
        if is_export(data):
            return "jax_export"
        if proto_in(data) is not None:
            return "proto"
    if _MLIR.match(data) and (_ON_TENSORS.search(data) or not (b"lmhlo" in data or b"memref<" in data)):
        return "stablehlo"
    return "hlo"


def is_export(data: bytes) -> bool:
    """Says whether this is a FlatBuffer that holds MLIR bytecode. An export has no magic number of its own."""
    try:
        (table,) = struct.unpack_from("<I", data)
        (back_to_fields,) = struct.unpack_from("<i", data, table)
    except struct.error:
        return False
    return table % 4 == 0 and 4 <= table - back_to_fields < len(data) and MLIR_MAGIC in data


def proto_in(data: bytes) -> memoryview | None:
    """Returns the HloModuleProto that the data is or holds, if there is one.

    Both messages start with a field of bytes. In a module that is a name, and in an HloProto it is the module.
    """
    outer = _fields(memoryview(data))
    if _MODULE in outer and _COMPUTATIONS in _fields(outer[_MODULE]):
        return outer[_MODULE]
    return memoryview(data) if _COMPUTATIONS in outer else None


def _fields(message: memoryview) -> dict[int, memoryview]:
    """Returns a message's fields of bytes by their numbers, or nothing if it is not in the wire format."""
    fields, position = {}, 0
    try:
        for _ in range(_MOST_FIELDS):
            if position >= len(message):
                break
            tag, position = _varint(message, position)
            if tag & 7 == _VARINT:
                _, position = _varint(message, position)
            elif tag & 7 == _BYTES:
                size, start = _varint(message, position)
                fields[tag >> 3] = message[start : (position := start + size)]
            else:
                position += _FIXED_WIDTHS[tag & 7]
    except LookupError:
        return {}
    return fields if position == len(message) else {}


def _varint(message: memoryview, start: int) -> tuple[int, int]:
    value = 0
    for count, byte in enumerate(message[start : start + 10]):
        value |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return value, start + count + 1
    raise IndexError(start)
