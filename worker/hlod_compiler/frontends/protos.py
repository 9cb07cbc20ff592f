"""Reads a serialised HloModuleProto, or an HloProto around one."""

from typing import Any

from hlod_compiler.frontends.translation import Request, Translation, check_sizes, refusal

_MODULE, _COMPUTATIONS = 1, 3  # field numbers in HloProto and in HloModuleProto
_VARINT, _BYTES = 0, 2
_FIXED_WIDTHS = {1: 8, 5: 4}  # by wire type
_MOST_FIELDS = 500_000  # so that a large file of zeros is turned down quickly


def convert(request: Request) -> Translation:
    from jaxlib import _hlo

    check_sizes(request.sizes, ())
    if (proto := module_in(request.data)) is None:
        raise refusal("this is not a whole HloModuleProto or HloProto in binary form")
    try:
        return Translation(text_of(_hlo.HloModule.from_serialized_hlo_module_proto(bytes(proto))))
    except (RuntimeError, ValueError) as error:
        raise refusal(f"XLA cannot read this HloModuleProto: {error}") from None


def text_of(module: Any) -> str:
    """Prints one of jaxlib's HloModules with all its constants' values."""
    from jaxlib import _hlo

    options = _hlo.HloPrintOptions.short_parsable()
    options.print_large_constants = options.print_metadata = options.print_backend_config = True
    return str(module.to_string(options))


def module_in(data: bytes) -> memoryview | None:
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
