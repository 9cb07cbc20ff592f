"""Parses MLIR's types and attributes."""

import math
import re
from typing import Any

from hlod_ir import numbers
from hlod_ir.attributes import ConvDimensions, Dense, Enum, Struct, Symbol, Typed
from hlod_ir.diagnostics import Fault, require
from hlod_ir.forms import WINDOW_FIELDS
from hlod_ir.scanner import STRING, Scanner, token
from hlod_ir.types import F64, I1, I64, SCALARS, Type, memref, opaque, order_of, strides_of, tensor, vector

NAME = token(r"([A-Za-z_][\w$.]*)")
_STRING = token(f"({STRING})")
_ESCAPE = re.compile(rb"\\([0-9a-fA-F]{2}|.)")
_NUMBER = token(r"(0x[0-9a-fA-F]{1,32}|[-+]?\d{1,400}(?:\.\d*)?(?:[eE][-+]?\d+)?|true\b|false\b)")
_SHAPED = token(r"(memref|tensor|vector)<\s*((?:\d{1,19}x)*)")
_PLAIN_TYPE = token(r"((?:memref|tensor)<\w+>|![\w$.]+)")
_SCALAR = token(r"(complex<\w+>|\w+)")
_AFFINE_MAP = token(r"affine_map<\s*\(([\w\s,]*)\)\s*->\s*\(([\w\s,*+]*)\)\s*>")
_AFFINE_TERM = re.compile(r"\s*(\w+)\s*(?:\*\s*(\d{1,19})\s*)?")
_ENUM = token(r'#(\w+)<\s*"?(\w+) (\w+)"?\s*>')
_LABEL = token(r"(\w)")
_HEX_STRING = token(r'"0x([0-9a-fA-F]*)"')
_MAX_BYTES = 1 << 60


class AttributeParser(Scanner):
    def __init__(self, text: str, max_depth: int) -> None:
        super().__init__(text, max_depth)
        self.aliases: dict[str, Any] = {}
        self._types: dict[str, Type] = {}  # by their text, for a module names the same few again and again

    def string(self) -> str:
        def unescape(escape: re.Match[bytes]) -> bytes:
            code = escape[1]
            return bytes([int(code, 16)]) if len(code) == 2 else {b"n": b"\n", b"t": b"\t"}.get(code, code)

        return _ESCAPE.sub(unescape, self.take(_STRING, "a string")[1][1:-1].encode()).decode(errors="replace")

    def name(self) -> str:
        return self.string() if self.peek('"') else self.take(NAME, "a name")[1]

    def symbol(self) -> str:
        self.expect("@")
        return self.name()

    def type(self) -> Type:
        plain = _PLAIN_TYPE.match(self.text, self.position)
        if not plain:
            return self._new_type()
        if plain[1] not in self._types:
            self._types[plain[1]] = self._new_type()
        self.position = plain.end()
        return self._types[plain[1]]

    def _new_type(self) -> Type:
        if self.accept("!"):
            return opaque(self.take(NAME, "a type")[1])
        shaped = self.match(_SHAPED)
        element = self.scalar_type()
        if not shaped:
            return element
        shape = tuple(map(int, shaped[2].split("x")[:-1]))
        require(math.prod(size or 1 for size in shape) * element.bits < _MAX_BYTES, "this type is too large")
        strides = self.layout(shape) if shaped[1] == "memref" and self.accept(",") else None
        self.expect(">")
        if shaped[1] == "vector":
            require(len(shape) == 1, "a vector has one dimension")
            return vector(shape[0], element)
        return memref(shape, element, strides) if shaped[1] == "memref" else tensor(shape, element)

    def scalar_type(self) -> Type:
        name = self.take(_SCALAR, "a type with static sizes")[1]
        require(name in SCALARS, f"unknown type {name!r}")
        return SCALARS[name]

    def layout(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """Reads a memref's layout map and returns its strides.

        The map is a sum of scaled dimensions, or a permutation.
        """
        found = self.attribute()
        require(isinstance(found, re.Match) and found.re is _AFFINE_MAP, "expected an affine map")
        names, results = ([part.strip() for part in group.split(",") if part.strip()] for group in found.groups())
        require(len(set(names)) == len(names) == len(shape), f"the layout of a memref needs {len(shape)} dimensions")
        if sorted(results) == sorted(names):
            return strides_of(shape, [names.index(name) for name in reversed(results)])
        terms = [_AFFINE_TERM.fullmatch(term) for term in ",".join(results).split("+")]
        strides = {term[1]: int(term[2] or 1) for term in terms if term}
        require(len(terms) == len(names) and set(strides) == set(names), "a layout must give each dimension a stride")
        written = [strides[name] for name in names]
        packed = strides_of(shape, order_of(shape, written))
        is_valid = all(size == 1 or pair[0] == pair[1] for size, *pair in zip(shape, written, packed, strict=True))
        require(is_valid or 0 in shape, f"the strides {written} leave gaps or overlap: a memref must be dense")
        return packed

    def dictionary(self) -> dict[str, Any]:
        return dict(self.delimited("{", lambda: (self.name(), self.attribute() if self.accept("=") else True), "}"))

    def attribute(self) -> Any:
        if self.peek('"'):
            return self.string()
        if self.peek("["):
            return self.delimited("[", self.attribute, "]")
        if self.peek("{"):
            return self.dictionary()
        if self.peek("#"):
            return self.dialect_attribute()
        if self.peek("@"):
            return Symbol(self.symbol())
        if self.peek("dense"):
            elements = self.dense_elements()
            self.expect(":")
            return dense(elements, self.type())
        if number := self.match(_NUMBER):
            return self.typed_number(number[1])
        return self.match(_AFFINE_MAP) or self.type()

    def typed_number(self, text: str) -> Any:
        if text in ("true", "false"):
            return text == "true"
        type = self.scalar_type() if self.accept(":") else F64 if "." in text else I64
        value = number(text, type)
        return value if type in (I64, F64) else Typed(value, type)

    def number_text(self) -> str:
        return self.take(_NUMBER, "a number")[1]

    def dialect_attribute(self) -> Any:
        if enum := self.match(_ENUM):
            return Enum(*enum.groups())
        self.expect("#")
        name = self.take(NAME, "an attribute")[1]
        if not self.peek("<"):
            require(name in self.aliases, f"#{name} is not defined")
            return self.aliases[name]
        if name == "mhlo.conv":
            return next(iter(self.delimited("<", self.conv_dimensions, ">")), None)
        return Struct(name, dict(self.delimited("<", self.field, ">")))

    def field(self) -> tuple[str, Any]:
        name = self.take(NAME, "a field's name")[1]
        self.expect("=")
        return name, self.bare()

    def bare(self) -> Any:
        if self.peek("["):
            return self.delimited("[", self.bare, "]")
        if self.peek("@"):
            return Symbol(self.symbol())
        if found := self.match(_NUMBER):
            return found[1] == "true" if found[1] in ("true", "false") else number(found[1], I64)
        return self.take(NAME, "a keyword, a number or a list")[1]

    def dense_elements(self) -> Any:
        """Reads `dense<...>` as bytes or as nested lists of numbers' texts, since its type only comes afterwards."""

        def element() -> Any:
            if self.peek("["):
                return self.delimited("[", element, "]")
            return tuple(self.delimited("(", self.number_text, ")")) if self.peek("(") else self.number_text()

        self.expect("dense")
        self.expect("<")
        if digits := self.match(_HEX_STRING):
            require(len(digits[1]) % 2 == 0, "a constant has an odd number of hexadecimal digits")
        elements = bytes.fromhex(digits[1]) if digits else b"" if self.peek(">") else element()
        self.expect(">")
        return elements

    def conv_dimensions(self) -> ConvDimensions:
        labels = []
        for separator in ("", "x", "->"):
            self.expect(separator)
            labels.append("".join(self.delimited("[", lambda: self.take(_LABEL, "a dimension's label")[1], "]")))
        return ConvDimensions(*labels)

    def window(self) -> dict[str, Any]:
        self.expect("dim_numbers")
        self.expect("=")
        attrs: dict[str, Any] = {"dimension_numbers": self.conv_dimensions()}
        for literal in (",", "window", "="):
            self.expect(literal)
        for keyword, values in self.delimited("{", self.field, "}"):
            require(keyword in WINDOW_FIELDS, f"a window has {', '.join(WINDOW_FIELDS)}, but no {keyword}")
            require(isinstance(values, list), f"the window's {keyword} must be a list")
            shape: tuple[int, ...] = (len(values),)
            if keyword == "pad":
                values = [end for pad in values for end in (pad if isinstance(pad, list) else (pad, pad))]
                shape += (2,)
            is_valid = len(values) == math.prod(shape) and all(isinstance(value, int) for value in values)
            require(is_valid, f"the window's {keyword} must hold whole numbers")
            flags = keyword == "reverse"
            attrs[WINDOW_FIELDS[keyword]] = Dense.of(
                [*map(bool, values)] if flags else values, I1 if flags else I64, shape
            )
        return attrs


def number(text: str, type: Type) -> int | float:
    require(type.kind in ("int", "float", "index"), f"a number cannot have the type {type}")
    return numbers.decode(numbers.element_bytes(text, type), type)


def dense(elements: Any, type: Type) -> Dense:
    require(type.kind in ("tensor", "vector"), f"a dense constant needs a tensor type, not {type}")
    if isinstance(elements, bytes):
        data = elements
    else:
        flat = [elements]
        for size in type.shape if isinstance(elements, list) else ():
            require(all(isinstance(row, list) and len(row) == size for row in flat), f"the values do not fit {type}")
            flat = [item for row in flat for item in row]
        data = b"".join(_element_bytes(item, type.element) for item in flat)
    require(len(data) in (type.nbytes, type.element.nbytes), f"the values do not fit {type}")
    return Dense(type, data)


def _element_bytes(item: Any, element: Type) -> bytes:
    if element.kind == "complex" and isinstance(item, tuple) and len(item) == 2:
        return b"".join(numbers.element_bytes(part, numbers.part_of(element)) for part in item)
    if element.kind != "complex" and isinstance(item, str):
        return numbers.element_bytes(item, element)
    raise Fault(f"a constant's element is not of type {element}")
