"""Reads the pieces of HLO text that are smaller than an instruction, such as shapes and attributes' values."""

import math
import re

from hlod_compiler.hlo.meshes import MESH_GROUPS
from hlod_compiler.hlo.shapes import ELEMENT_TYPES, TOKEN, Shape, tuple_of
from hlod_ir.diagnostics import Fault, require
from hlod_ir.scanner import STRING, Scanner, token

_ARRAY = token(r"(\w++)\s*+\[([^\[\]]*)\](?:(?:\s++(?=\{\s*+[\d:]))?\{([\d,\s]*)(:[^{}]*)?\})?")
_BEFORE_VALUES = token(r"(\w+)\[([^\[\]]*)\](?:\{([\d,\s]*)(:[^{}]*)?\})?")  # where braces after a space are no layout
_FLAT_TUPLE = re.compile(r"\([^()]*+\)")
_SIZE = re.compile(r"\s*(<=)?\s*(\d{1,30})\s*", re.ASCII)
_STATIC_SIZES = re.compile("[0-9]{1,30}+(?:,[0-9]{1,30}+)*+")
_FLAT_VALUE = token(rf'({STRING}|\{{(?:{STRING}|[^"{{}}]++)*+\}}|[\w%.\-+>]++)(?=[\s,]|\Z)')
_MESH_VALUE = token(f"({MESH_GROUPS})")  # it has a space, and may have a comma, outside all brackets
_VALUE_PIECE = re.compile(rf'{STRING}|[^"\s,(){{}}\[\]]+|\s+|.')
_MOST_BYTES = 1 << 48
_MOST_DIMENSIONS = 64
_ROW_MAJOR = [",".join(map(str, reversed(range(rank)))) for rank in range(_MOST_DIMENSIONS + 1)]  # by rank


class Reader(Scanner):
    def __init__(self, text: str, max_depth: int) -> None:
        super().__init__(text, max_depth)
        self.shapes: dict[str, Shape] = {}  # by their texts

    @property
    def at_shape(self) -> bool:
        return self.peek("(") or bool(_ARRAY.match(self.text, self.position))

    @property
    def can_nest(self) -> bool:
        """Says whether one more level of brackets is within the limit."""
        return self._depth < self.max_depth

    def shape(self, *, before_values: bool = False) -> Shape:
        if self.peek("("):
            if (flat := _FLAT_TUPLE.match(self.text, self.position)) and (shape := self.shape_in(flat[0])):
                self.skip(len(flat[0]))
                return shape
            return tuple_of(self.delimited("(", self.shape, ")"))
        found = self.take(_BEFORE_VALUES if before_values else _ARRAY, "a shape such as f32[2,3]")
        if found[0] not in self.shapes:
            self.shapes[found[0]] = _array_shape(*found.groups())
        return self.shapes[found[0]]

    def shape_in(self, text: str) -> Shape | None:
        """Returns the array or tuple of arrays that is all of `text`, if it is valid and spaced as XLA does it."""
        if text.startswith("("):
            if not self.can_nest:
                return None
            if text not in self.shapes:
                elements = [self.shape_in(element.lstrip(" ")) for element in text[1:-1].split(", ")]
                if not all(elements):
                    return None
                self.shapes[text] = tuple_of(filter(None, elements))
        elif text not in self.shapes:
            if not (found := _ARRAY.fullmatch(text)):
                return None
            try:
                self.shapes[text] = _array_shape(*found.groups())
            except Fault:
                return None
        return self.shapes[text]

    def raw_value(self) -> str:
        """Reads an attribute's value, which is the text up to a comma or a space that is outside all brackets."""
        if flat := self.match(_FLAT_VALUE) or self.match(_MESH_VALUE):
            return flat[1]
        start, depth = self.position, 0
        for piece in _VALUE_PIECE.finditer(self.text, start):
            first = piece[0][0]
            if not depth and (first in ",)]}" or first.isspace()):
                break
            depth += (first in "([{") - (first in ")]}")
            require(depth <= self.max_depth, f"nesting is deeper than the limit of {self.max_depth}")
            self.position = piece.end()
        if depth or self.position == start:
            self.fail("a closing bracket" if depth else "a value")
        value = self.text[start : self.position]
        self.skip(0)
        return value


def _array_shape(dtype: str, dims: str, layout: str | None, tiling: str | None) -> Shape:
    if dtype == "token":
        return TOKEN
    if dtype not in ELEMENT_TYPES:
        raise Fault(f"the element type {dtype} is not supported; there are {', '.join(ELEMENT_TYPES)}")
    sizes, dynamic = _sizes(dims)
    if len(sizes) > _MOST_DIMENSIONS:
        raise Fault(f"an array has more dimensions than the limit of {_MOST_DIMENSIONS}")
    shape = Shape(dtype, sizes, None, dynamic)
    if math.prod(filter(None, sizes)) * ELEMENT_TYPES[dtype].nbytes > _MOST_BYTES:
        raise Fault(f"{shape} is too large: the limit for one array is 2^48 bytes")
    require("T(" not in (tiling or ""), "tiled layouts, which TPUs use, are not supported: send the unoptimised module")
    if layout is None or layout == _ROW_MAJOR[shape.rank]:
        return shape
    order = [int(d[:9]) for d in layout.replace(",", " ").split()]
    if sorted(order) != list(range(shape.rank)):
        raise Fault(f"the layout {{{layout}}} must name each dimension of {shape}")
    return shape.with_layout(order)


def _sizes(dims: str) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Returns the dimensions' sizes, and which of them are only bounds."""
    if _STATIC_SIZES.fullmatch(dims):
        return tuple(map(int, dims.split(","))), ()
    sizes = []
    for size in dims.split(",") if dims.strip() else ():
        if not (found := _SIZE.fullmatch(size)):
            raise Fault(f"a dimension is a size such as 8, or a bound such as <=8, not {size.strip()[:40]!r}")
        sizes.append(found)
    return tuple(int(size[2]) for size in sizes), tuple(d for d, size in enumerate(sizes) if size[1])
