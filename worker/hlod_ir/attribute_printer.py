"""Prints MLIR's attributes."""

import re
from collections.abc import Iterable
from typing import Any

from hlod_ir.attributes import ConvDimensions, Dense, Enum, Struct, Symbol, Typed
from hlod_ir.forms import WINDOW_FIELDS
from hlod_ir.numbers import element_text, number_text

_BARE_NAME = re.compile(r"[A-Za-z_][\w$.]*", re.ASCII)
_PLAIN_TEXT = re.compile(r"[ !#-\[\]-~]*")  # printable ASCII, but for the quote and the backslash
_MAX_DECIMAL_ELEMENTS = 100  # as in MLIR, a longer constant is a string of hexadecimal digits


def quoted(text: str) -> str:
    if _PLAIN_TEXT.fullmatch(text):
        return f'"{text}"'
    return '"' + "".join(chr(c) if 32 <= c < 127 and c not in b'"\\' else f"\\{c:02X}" for c in text.encode()) + '"'


def identifier(name: str) -> str:
    return name if _BARE_NAME.fullmatch(name) else quoted(name)


def dictionary(entries: Iterable[tuple[str, Any]]) -> str:
    return "{" + ", ".join(f"{identifier(name)} = {attribute(value)}" for name, value in entries) + "}"


def attribute(value: Any) -> str:
    match value:
        case bool() | Symbol():
            return bare(value)
        case int():
            return f"{value} : i64"
        case float():
            return f"{number_text(value)} : f64"
        case str():
            return quoted(value)
        case list() | tuple():
            return f"[{', '.join(map(attribute, value))}]"
        case dict():
            return dictionary(sorted(value.items()))
        case Typed():
            return f"{number_text(value.value, value.type)} : {value.type}"
        case Dense():
            return f"{dense(value)} : {value.type}"
        case Enum():
            return f'#{value.dialect}<"{value.kind} {value.value}">'
        case Struct():
            return f"#{value.name}<{', '.join(f'{name} = {bare(field)}' for name, field in value.fields.items())}>"
        case ConvDimensions():
            return f"#mhlo.conv<{bare(value)}>"
    return str(value)


def bare(value: Any) -> str:
    """Prints an attribute without its type, for places where the syntax around it already says what it is."""
    match value:
        case bool():
            return str(value).lower()
        case list() | tuple():
            return f"[{', '.join(map(bare, value))}]"
        case Symbol():
            return f"@{identifier(value.name)}"
        case ConvDimensions():
            return "[{}]x[{}]->[{}]".format(*map(", ".join, (value.input, value.kernel, value.output)))
    return str(value)


def dense(value: Dense) -> str:
    element, step = value.type.element, value.type.element.nbytes
    if not value.type.size:
        return "dense<>"
    if value.data == value.data[:step] * (len(value.data) // step):
        return f"dense<{element_text(value.data[:step], element)}>"
    if value.type.size > _MAX_DECIMAL_ELEMENTS and element.bits >= 8:
        return f'dense<"0x{value.data.hex().upper()}">'
    items = [element_text(value.data[start : start + step], element) for start in range(0, len(value.data), step)]
    for size in reversed(value.type.shape):
        items = [f"[{', '.join(items[start : start + size])}]" for start in range(0, len(items), size)]
    return f"dense<{items[0]}>"


def window(attrs: dict[str, Any]) -> str:
    fields = []
    for keyword, name in WINDOW_FIELDS.items():
        if name in attrs:
            values = attrs[name].rows if keyword == "pad" else attrs[name].integers
            if keyword == "pad" and all(low == high for low, high in values):
                values = [low for low, _ in values]
            fields.append(f"{keyword} = {bare(values)}")
    return f"dim_numbers = {bare(attrs['dimension_numbers'])}, window = {{{', '.join(fields)}}}"
