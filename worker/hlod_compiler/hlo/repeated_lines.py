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

# Every repetition is possessive, so that a line which does not match is given up in linear time.
_NAME = r"[\w.\-]++"
_SHAPE = r"\w++\[[^ \n]++|\([^()\n]*+\)"
_ARGUMENTS = r"[^()\n]{0,65536}+"  # operands, a number or a literal; a longer literal is not worth keeping a copy of
_BRACED = rf'\{{(?:[^"{{}}\n]++|{STRING})*+\}}'
_VALUE = rf'(?:[\w.\->]++|{STRING}|\{{(?:[^"{{}}\n]++|{STRING}|{_BRACED})*+\}})'
_OTHERS = rf"(?:, (?!to_apply=|metadata=)[\w\-]++={_VALUE})*+"
# The callee and the metadata are captured on their own, since they differ among lines that are otherwise alike.
_ATTRIBUTES = rf"({_OTHERS})(?:, to_apply=%?+({_NAME}))?+({_OTHERS})(?:, metadata=({_BRACED}))?+({_OTHERS})"
# A line as XLA prints it, and the next one's indent. The next must start a token, and not go on with more attributes.
_LINE = re.compile(
    rf"((?:ROOT )?+%?+)({_NAME}) = ({_SHAPE}) ([\w\-]++)\(({_ARGUMENTS})\)(?:(?=,){_ATTRIBUTES})?+"
    r"\r?+\n([ \t]*+)(?!(?u:[,\s]))",
    re.ASCII,
)
_BETWEEN_OPERANDS = re.compile(", *+%?+")
_NUMBER = re.compile("[0-9]{1,9}")
# These ops call at most one computation, and their rules read only shapes and attributes.
_REPEATABLE = (ELEMENTAL - {"select-and-scatter"}) | {"parameter", "tuple", "get-tuple-element", "call", "scatter"}
_shape_of = attrgetter("shape")


class RepeatedLines:
    """Remembers the forms of one module's lines. A form is an opcode and the text of its attributes.

    The parser reads the first line of each form. That instruction is the template for the rest, which share its
    attributes, and are verified once for each combination of shapes.
    """

    def __init__(self, reader: Reader, header: Header, callees: Mapping[str, Computation], check_shapes: bool) -> None:
        self._reader, self._header, self._callees, self._check_shapes = reader, header, callees, check_shapes
        self._templates: dict[Hashable, Instruction] = {}  # by form
        self._new_forms: dict[int, Hashable] = {}  # of the lines that were left to the parser, by where they end
        self._verified: set[Hashable] = set()  # templates, each with shapes that have passed its rule

    def read(self, values: dict[str, Instruction]) -> Iterator[tuple[bool, Instruction]]:
        """Adds the lines to `values` up to the first that is no repeat. Yields each, and whether it is the root."""
        reader, value_of = self._reader, values.__getitem__
        if not reader.can_nest:  # a tuple's shape or a list of operands may then be over the limit
            return
        row, column = reader.line_and_column(reader.position)
        while line := _LINE.match(reader.text, reader.position):
            lead, name, shape_text, opcode, arguments, before, callee, between, metadata, after, indent = line.groups()
            if name in values or not (shape := reader.shapes.get(shape_text) or reader.shape_in(shape_text)):
                return
            operands: tuple[Instruction, ...] = ()
            if arguments and opcode != "parameter" and opcode != "constant":
                try:
                    operands = tuple(map(value_of, _BETWEEN_OPERANDS.split(arguments.removeprefix("%"))))
                except KeyError:
                    if not (operands := self._operands_after_shapes(arguments, values)):
                        return

            form: Hashable = opcode if before is None else (opcode, before, not callee, between, after)
            if opcode == "constant" or opcode == "custom-call":  # their attributes depend on their shapes
                form = form, shape, "" if operands else arguments, *map(_shape_of, operands)
            if not (template := self._templates.get(form)):
                self._new_forms[line.end()] = form
                return

            source = self._header.source_of(metadata) if metadata else None
            location = Location(row, column + len(lead), name, source)
            op = Instruction(template.opcode, shape, operands, template.attrs, location, name)
            if opcode == "parameter":
                if not _NUMBER.fullmatch(arguments):
                    return
                op.attrs = {"number": int(arguments)}
            elif callee:
                if not self._add_callee(op, template, callee):
                    return
            else:
                key = template, shape, *map(_shape_of, operands)
                if key not in self._verified and not self._verify(op, key):
                    return
            if opcode == "custom-call":
                self._header.partitioning.note_repeat(op, template)
            values[name], reader.position, row, column = op, line.end(), row + 1, len(indent) + 1
            yield lead.startswith("ROOT"), op

    def learn(self, op: Instruction) -> None:
        """Takes the instruction that the parser has just read without a fault, as the template of its form."""
        is_annotation = op.attrs.get("custom_call_target") in ANNOTATIONS and not op.callees
        form = self._new_forms.pop(self._reader.position, None)
        if form and (op.opcode in _REPEATABLE or is_annotation):
            self._templates[form] = op

    def _operands_after_shapes(self, text: str, values: Mapping[str, Instruction]) -> tuple[Instruction, ...]:
        """Reads operands that each follow their shape, as older printers write them. It gives none if that fails."""
        operands = []
        for written in text.split(", "):
            shape_text, _, name = written.lstrip(" ").partition(" ")
            shape, operand = self._reader.shape_in(shape_text), values.get(name.removeprefix("%"))
            # The parser keeps unnamed operands under names with a space, which no text may refer to.
            if not shape or not operand or shape.plain is not operand.shape.plain or " " in name:
                return ()
            operands.append(operand)
        return tuple(operands)

    def _add_callee(self, op: Instruction, template: Instruction, name: str) -> bool:
        """Gives the op its `to_apply`, and says whether it is then valid."""
        if not (callee := self._callees.get(name)):
            return False
        op.attrs = op.attrs | {"to_apply": callee}
        key = template, len(op.operands), *map(_shape_of, (op, *op.operands, callee.root, *callee.parameters))
        return key in self._verified or self._verify(op, key)

    def _verify(self, op: Instruction, key: tuple[Hashable, ...]) -> bool:
        if UNKNOWN in key:
            return False
        try:
            if self._check_shapes:
                verify(op)
        except Fault:
            return False
        self._verified.add(key)
        return True
