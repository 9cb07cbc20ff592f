"""Describes how an op is written and what it holds. One Form drives the printer, the parser and the verifier.

A syntax is the text after the op's name, with these directives; anything else stands for itself:

    %name:type    an operand. The type is a kind (`memref`) or a type (`i32`, `!tfrt.chain`), and may be left out.
                  `%name*` is a list. `%name!` is a buffer that the op writes, `%name~` one it uses as scratch
    $name         an attribute, bare: a keyword, a number, a symbol or a list of those
    <attrs>       the attributes that the syntax does not name, as a dictionary
    <type name>   the type of an operand, or the types of a list
    <result>      the types of the results
    <signature>   `(operand types) -> result types`
    <value>       a constant's value, in the result's type
    <window>      a convolution's `dim_numbers = ..., window = {...}`

An op with `generic=True` is printed in MLIR's generic form, and its syntax only names the operands.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from hlod_ir.core import Op
from hlod_ir.diagnostics import Fault, require
from hlod_ir.types import I32, I64, Type

_PIECE = re.compile(r"%(\w+)([!~]?)(\*?)(?::([!\w.]+))?|\$(\w+)|<(\w+) ?(\w*)>|([^%$<]+)")

# The keywords of `window = {...}`, and the attributes that they stand for.
WINDOW_FIELDS = {
    "stride": "window_strides",
    "pad": "padding",
    "lhs_dilate": "lhs_dilation",
    "rhs_dilate": "rhs_dilation",
    "reverse": "window_reversal",
}


class Operand(NamedTuple):
    name: str
    type: str
    variadic: bool
    written: bool
    scratch: bool


class Form:
    """The definition of one op: its syntax, operands, attributes, regions and results."""

    def __init__(
        self,
        syntax: str = "",
        results: tuple[Type, ...] | None = (),
        attrs: Mapping[str, Any] | None = None,
        regions: int | None = 0,
        generic: bool = False,
    ) -> None:
        """Takes None for `results` and `regions` where they vary.

        `attrs` gives each attribute's class, under `name`, or under `name?` if it is optional.
        """
        self.results = results
        self.attrs = attrs or {}
        self.regions = regions
        self.generic = generic
        self.operands: list[Operand] = []
        self.pieces: list[tuple[str, str]] = []
        for name, role, star, constraint, attribute, directive, argument, text in _PIECE.findall(syntax):
            if name:
                self.operands.append(Operand(name, constraint, bool(star), role == "!", role == "~"))
                self.pieces.append(("operands" if star else "operand", name))
            elif attribute:
                self.pieces.append(("attribute", attribute))
            else:
                self.pieces.append((directive, argument) if directive else ("text", text))
        self.inline_attrs = {name for kind, name in self.pieces if kind == "attribute"}
        if ("window", "") in self.pieces:
            self.inline_attrs |= {"dimension_numbers", *WINDOW_FIELDS.values()}
        self.known_attrs = [(name.removesuffix("?"), name[-1] != "?", kind) for name, kind in self.attrs.items()]
        self._names = [operand.name for operand in self.operands]
        self._lists = sum(operand.variadic for operand in self.operands)

    def group(self, op: Op) -> dict[str, Any]:
        """Returns the op's operands by name.

        Lists are of equal length, unless `operand_segment_sizes` says otherwise.
        """
        if not self._lists and len(op.operands) == len(self._names):
            return dict(zip(self._names, op.operands, strict=True))
        if self._lists == len(self._names) == 1:
            return {self._names[0]: op.operands}
        groups, start = {}, 0
        for operand, size in zip(self.operands, self._sizes(op), strict=True):
            groups[operand.name] = op.operands[start : start + size] if operand.variadic else op.operands[start]
            start += size
        return groups

    def _sizes(self, op: Op) -> Sequence[int]:
        spare = len(op.operands) - len(self.operands) + self._lists
        if "operand_segment_sizes" in self.attrs:
            stated = op.attrs["operand_segment_sizes"]
            is_valid = stated.type.element in (I32, I64) and stated.type.size == len(self.operands)
            require(is_valid, f"operand_segment_sizes must be {len(self.operands)} integers")
            sizes = list(stated.integers)
        else:
            sizes = [spare // self._lists if operand.variadic else 1 for operand in self.operands]
        if sum(sizes) != len(op.operands) or min(sizes, default=0) < 0:
            names = ", ".join(operand.name + "..." * operand.variadic for operand in self.operands)
            raise Fault(f"{op.name} takes ({names}), but has {len(op.operands)} operands")
        return sizes
