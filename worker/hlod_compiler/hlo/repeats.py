"""Reads in one step a line that repeats an earlier line's op and attributes, as nearly all of a model's lines do.

This is only a short cut. A line that is new, unusual or wrong is left to the parser, which reports every fault.
"""

import re
from collections.abc import Hashable, Iterator, Mapping
from operator import attrgetter

from hlod_compiler.hlo.custom_calls import ANNOTATIONS
from hlod_compiler.hlo.graph import Computation, Instruction
from hlod_compiler.hlo.header import Header
from hlod_compiler.hlo.ops import ELEMENTAL
from hlod_compiler.hlo.reader import Reader
from hlod_compiler.hlo.shapes import UNKNOWN
from hlod_compiler.hlo.verifier import verify
from hlod_ir.diagnostics import Fault, Location
from hlod_ir.scanner import STRING

_NAME = r"[\w.\-]++"
_SHAPE = r"\w++\[[^ \n]++|\([^()\n]*+\)"
_INSIDE = r"[^()\n]{0,65536}+"  # a longer constant is not worth keeping a copy of
_FLAT = rf'\{{(?:[^"{{}}\n]++|{STRING})*+\}}'
_VALUE = rf'(?:[\w.\->]++|{STRING}|\{{(?:[^"{{}}\n]++|{STRING}|{_FLAT})*+\}})'
_OTHERS = rf"(?:, (?!to_apply=|metadata=)[\w\-]++={_VALUE})*+"
# The callee and the metadata are taken apart, since they differ among lines that are otherwise alike.
_ATTRIBUTES = rf"({_OTHERS})(?:, to_apply=%?+({_NAME}))?+({_OTHERS})(?:, metadata=({_FLAT}))?+({_OTHERS})"
# A line as XLA prints it, and the next one's indent.
_LINE = re.compile(
    rf"((?:ROOT )?+%?+)({_NAME}) = ({_SHAPE}) ([\w\-]++)\(({_INSIDE})\)(?:(?=,){_ATTRIBUTES})?+"
    r"\r?+\n([ \t]*+)(?![,\s])",
    re.ASCII,
)
_BETWEEN_OPERANDS = re.compile(", *+%?+")
_NUMBER = re.compile("[0-9]{1,9}")
# The rules of these ops read only shapes and attributes, and they call at most one computation.
_REPEATABLE = (ELEMENTAL - {"select-and-scatter"}) | {"parameter", "tuple", "get-tuple-element", "call", "scatter"}
_shape_of = attrgetter("shape")


class Repeats:
    """Remembers the forms of one module's lines. A form is an op and the text of its attributes."""

    def __init__(self, reader: Reader, header: Header, callees: Mapping[str, Computation], check_shapes: bool) -> None:
        self._reader, self._header, self._callees, self._check_shapes = reader, header, callees, check_shapes
        self._models: dict[Hashable, Instruction] = {}  # the first instruction of each form
        self._new_forms: dict[int, Hashable] = {}  # of the lines that were left to the parser, by where they end
        self._valid: set[Hashable] = set()  # the models, each with shapes that have passed its rule

    def read(self, values: dict[str, Instruction]) -> Iterator[tuple[bool, Instruction]]:
        """Adds the lines to `values` up to the first that is no repeat. Yields each, and whether it is the root."""
        reader, value_of = self._reader, values.__getitem__
        row, column = reader.line_and_column(reader.position)
        while line := _LINE.match(reader.text, reader.position):
            lead, name, shape_text, opcode, inside, before, callee, between, metadata, after, indent = line.groups()
            if name in values or not (shape := reader.shapes.get(shape_text) or reader.shape_in(shape_text)):
                return
            operands: tuple[Instruction, ...] = ()
            if inside and opcode != "parameter" and opcode != "constant":
                try:
                    operands = tuple(map(value_of, _BETWEEN_OPERANDS.split(inside.removeprefix("%"))))
                except KeyError:
                    return

            form: Hashable = opcode if before is None else (opcode, before, not callee, between, after)
            if opcode == "constant" or opcode == "custom-call":  # their attributes depend on their shapes
                form = form, shape, "" if operands else inside, *map(_shape_of, operands)
            if not (model := self._models.get(form)):
                self._new_forms[line.end()] = form
                return

            source = self._header.source_of(metadata) if metadata else None
            location = Location._make((row, column + len(lead), name, source, ()))
            op = Instruction(model.opcode, shape, operands, model.attrs, location, name)
            if opcode == "parameter":
                if not _NUMBER.fullmatch(inside):
                    return
                op.attrs = {"number": int(inside)}
            elif callee:
                if not self._add_callee(op, model, callee):
                    return
            elif (key := (model, shape, *map(_shape_of, operands))) not in self._valid and not self._check(op, key):
                return
            if opcode == "custom-call":
                self._header.partitioning.note_alike(op, model)
            values[name], reader.position, row, column = op, line.end(), row + 1, len(indent) + 1
            yield lead.startswith("ROOT"), op

    def learn(self, op: Instruction) -> None:
        """Takes the instruction that the parser has just read without a fault."""
        is_annotation = op.attrs.get("custom_call_target") in ANNOTATIONS and not op.callees
        form = self._new_forms.pop(self._reader.position, None)
        if form and (op.opcode in _REPEATABLE or is_annotation):
            self._models[form] = op

    def _add_callee(self, op: Instruction, model: Instruction, name: str) -> bool:
        if not (callee := self._callees.get(name)):
            return False
        op.attrs = op.attrs | {"to_apply": callee}
        key = model, len(op.operands), *map(_shape_of, (op, *op.operands, callee.root, *callee.parameters))
        return key in self._valid or self._check(op, key)

    def _check(self, op: Instruction, key: tuple[Hashable, ...]) -> bool:
        if UNKNOWN in key:
            return False
        try:
            if self._check_shapes:
                verify(op)
        except Fault:
            return False
        self._valid.add(key)
        return True
