"""Parses HLO text into a verified graph, and reports at once every fault that can be found."""

import re
from collections.abc import Iterator
from itertools import islice
from typing import Any

from hlod_compiler.hlo import build
from hlod_compiler.hlo.advice import why_unknown
from hlod_compiler.hlo.attribute_syntax import IGNORED_ATTRS, SYNTAX, braced, items_of
from hlod_compiler.hlo.backend_config import read_config
from hlod_compiler.hlo.graph import CALLERS, ELIDED, MAY_HAVE_EFFECTS, Computation, Instruction, Module, postorder
from hlod_compiler.hlo.header import ATTRIBUTE_NAME, Header
from hlod_compiler.hlo.literals import WHY_ELIDED, parse_literal
from hlod_compiler.hlo.memo import forget_results
from hlod_compiler.hlo.ops import CALLEE_ATTRS, CALLEE_LIST_ATTRS, OPS, REQUIRED
from hlod_compiler.hlo.reader import Reader
from hlod_compiler.hlo.repeated_lines import RepeatedLines
from hlod_compiler.hlo.rules.custom_calls import is_known
from hlod_compiler.hlo.shapes import UNKNOWN, Shape, tuple_of
from hlod_compiler.hlo.typos import Typo, closest_op, find_typo
from hlod_compiler.hlo.verifier import inferred_shape, verify
from hlod_compiler.options import Limits
from hlod_ir.diagnostics import NOWHERE, Fault, Faults, Location, require
from hlod_ir.scanner import UnexpectedToken, token

_COMPUTATION = token(r"(ENTRY\s+)?%?([\w.\-]+):?")
_NAME = token(r"%?([\w.\-]+)")
_PARAMETER_NAME = re.compile(r"(?<=[( ])[\w.\-]++: ", re.ASCII)
_FLAT_PARAMETERS = re.compile(r"\((?:[\w.\-]++: [^ ()]++(?:(?<=,) ++(?=\w)|(?=\))))++\)", re.ASCII)
_DEFINITION = token(r"(ROOT\s+)?%?([\w.\-]+):?\s*=")
_LINE_OF_A_DEFINITION = re.compile(r"\n[ \t]*+[%\w.\-]++ = ")
_OPCODE = token(r"([\w\-]+)(?=\s*\()")
_PLAIN_OPERANDS = token(r"\(([\w%.\-,\s]*+)\)")
_OPERAND = token(r"%?([\w.\-]+)((?:#\d{1,9})*):?")
_BRANCH_ATTRS = ("true_computation", "false_computation")
_ASYNC_STEP = re.compile(r"([\w\-]+)-(start|update|done)")
_NUMBER = token(r"\(\s*(\d{1,9})\s*\)")
_SCALAR = token(r"((?:[\w.+\-]|\((?:[\w.+\-,\s]|\(\w*\))*+\))++)")
_NO_VALUES = token(r"\{\s*\.\.\.\s*\}")
_NOT_DEFINED = "the operand {!r:.82} is not defined above this line, in this computation"
_MOST_UNWRITTEN = 1 << 14  # parts of a tuple whose shape the text leaves out
_BROKEN = "broken"  # the opcode of an instruction with a fault, which its users are not blamed for


def parse(
    text: str, limits: Limits, *, check_shapes: bool = True, must_run: bool = False, allow_elided: bool = False
) -> Module:
    """Parses a module, or raises InvalidModule. With `must_run`, a custom call that hlod cannot run is a fault too.

    With `allow_elided`, each constant that was printed without its values becomes one more parameter of the entry.
    """
    forget_results()
    parser = _Parser(text.removeprefix("\ufeff"), limits, check_shapes, must_run, allow_elided)
    try:
        module = parser.module()
    except Fault as fault:
        if isinstance(fault, UnexpectedToken) and (typo := find_typo(parser.text, parser.outermost, parser.position)):
            parser.blame(typo)
        else:
            parser.faults.add(parser.location(parser.current.instruction), str(fault))
    parser.faults.raise_any()
    return module


class _Parser(Reader):
    def __init__(self, text: str, limits: Limits, check_shapes: bool, must_run: bool, allow_elided: bool) -> None:
        super().__init__(text, limits.nesting)
        self.limits, self.check_shapes, self.must_run = limits, check_shapes, must_run
        self.allow_elided = allow_elided
        self.elided: list[tuple[dict[str, Any], Instruction]] = []  # each one's attributes, and its parameter
        self.faults = Faults()
        self.header = Header()
        self.computations: dict[str, Computation] = {}
        self.repeated_lines = RepeatedLines(self, self.header, self.computations, check_shapes)
        self.values: dict[str, Instruction] = {}
        self.current = NOWHERE
        self.undefined: list[Instruction] | None = None  # the parameters that a lone instruction's operands imply
        self.problems: list[str] = []  # of the current instruction
        self.count = 0
        self.outermost = 0  # where the header or the computation that is being read starts
        self.extent: dict[Computation, tuple[int, int]] = {}  # instructions after inlining, and depth of calls

    def module(self) -> Module:
        start = self.position
        self.header.read(self)
        if self.text.count("\n") > self.limits.instructions:  # so that a huge module is not read to the limit first
            self.check_size(sum(1 for _ in _LINE_OF_A_DEFINITION.finditer(self.text)))
        entry = None
        if _DEFINITION.match(self.text, self.position) or self.at_shape:
            self.undefined = None if self.header.name else []
            entry = self.body("main", closing=None)
        while not self.at_end or not (entry or self.computations):
            self.outermost, self.values = self.position, {}
            is_entry, name = self.take(_COMPUTATION, "a computation").groups()
            require(name not in self.computations, f"the computation {name} is defined twice")
            require(not (is_entry and entry), "a module has only one ENTRY")
            self.signature()
            self.computations[name] = self.body(name, closing="}")
            entry = self.computations[name] if is_entry else entry
            while self.match(ATTRIBUTE_NAME):
                self.raw_value()
        self.faults.raise_any()
        self.position = start
        return self.with_elided_constants(self.header.module(entry or [*self.computations.values()][-1]))

    def blame(self, typo: Typo) -> None:
        """Reports a typo, in place of the faults that reading past it has caused."""
        place = self.location(None, typo.position)
        starts = [each for each in (self.current, *(op.location for op in self.values.values())) if each.line]
        if not typo.is_keyword and (earlier := [each for each in starts if each[:2] <= place[:2]]):
            start = max(earlier, key=lambda each: each[:2])
            self.faults.found = [each for each in self.faults.found if each.location[:2] < start[:2]]
            place = place._replace(instruction=start.instruction)
        self.faults.add(place, typo.message)

    def with_elided_constants(self, module: Module) -> Module:
        for attrs, parameter in self.elided:
            attrs["number"] = parameter.attrs["number"] = len(module.entry.parameters)
            module.entry.parameters.append(parameter)
        module.parameter_shapes += tuple(parameter.shape for _, parameter in self.elided)
        module.elided_constants = len(self.elided)
        return module

    def check_size(self, instructions: int) -> None:
        if instructions > self.limits.instructions:
            raise self.too_large()

    def too_large(self) -> Fault:
        return Fault(f"with calls inlined, the module is over the limit of {self.limits.instructions} instructions")

    def signature(self) -> None:
        """Skips a computation's signature, which only repeats what its instructions say, and its opening brace."""

        def parameter() -> None:
            self.take(_NAME, "a parameter's name")
            self.accept(":")
            self.shape()

        if self.peek("("):
            # Without their names, parameters that are all arrays read as one tuple, which is seldom a new one.
            flat = _FLAT_PARAMETERS.match(self.text, self.position)
            if flat and self.shape_in(_PARAMETER_NAME.sub("", flat[0])):
                self.skip(len(flat[0]))
            else:
                self.delimited("(", parameter, ")")
            self.expect("->")
            self.shape()
        self.expect("{")

    def body(self, name: str, closing: str | None) -> Computation:
        self.values, root, size, depth, most = {}, None, 0, 0, self.limits.instructions
        for is_root, op in self.instructions(closing):
            if self.undefined and not self.at_end:
                self.faults.add(op.location, _NOT_DEFINED.format(self.undefined[0].name))
            self.undefined = None
            if is_root and root:
                self.faults.add(op.location, f"{name} has a second ROOT")
            root = op if is_root else root
            if op.opcode in CALLERS:
                for callee in op.callees:
                    size, depth = size + self.extent[callee][0], max(depth, self.extent[callee][1] + 1)
            if size + len(self.values) > most or self.count > most:
                raise self.too_large()
            if depth > self.max_depth:
                raise Fault(f"calls nest deeper than the limit of {self.max_depth}")
        self.current = NOWHERE
        written = list(self.values.values())
        parameters = sorted((op for op in written if op.opcode == "parameter"), key=lambda op: op.attrs["number"])
        for number, parameter in enumerate(parameters):
            if parameter.attrs["number"] != number:
                self.faults.add(parameter.location, f"the parameters of {name} must be numbered 0, 1, 2 and so on")
                break
        effects = [op for op in written if op.opcode in MAY_HAVE_EFFECTS and op.has_effect]
        computation = Computation(name, parameters, root or written[-1], effects)
        self.extent[computation] = size + len(written), depth
        return computation

    def instructions(self, closing: str | None) -> Iterator[tuple[bool, Instruction]]:
        """Yields each instruction of a computation, and whether it is marked as the root."""
        while True:
            # The parser itself takes a lone instruction, and the line that is over the limit.
            room = self.limits.instructions - self.count if self.undefined is None else 0
            for is_root, op in islice(self.repeated_lines.read(self.values), room):
                self.current, self.count = op.location, self.count + 1
                yield is_root, op
            if self.values and (self.accept(closing) if closing else self.at_end):
                return
            is_root, op = self.instruction()
            if not self.problems:
                self.repeated_lines.learn(op)
            yield is_root, op

    def instruction(self) -> tuple[bool, Instruction]:
        self.current, self.problems = NOWHERE, []
        if self.undefined is not None and self.at_shape:
            self.current = self.location("result")
            return True, self.right_side("result", self.result_shape())
        definition = self.take(_DEFINITION, "an instruction such as `y = f32[2] negate(x)`")
        self.current = self.location(definition[2], definition.start(2))
        return bool(definition[1]), self.right_side(definition[2], self.result_shape())

    def right_side(self, name: str | None, shape: Shape) -> Instruction:
        """Reads an op and its operands. One without a name is written in place of an operand, and has no attributes."""
        self.count += 1
        self.check_size(self.count)
        opcode = self.take(_OPCODE, "an op and its operands")[1]
        op = Instruction(opcode, shape, (), {}, name=name)
        if opcode == "constant":
            self.expect("(")
            op.become(self.literal(self.repeated_shape(shape)))
            self.expect(")")
        elif opcode == "parameter":
            op.attrs["number"] = int(self.take(_NUMBER, "a parameter's number")[1])
        else:
            op.operands = self.operands()
        written = {}
        while name and (attribute := self.match(ATTRIBUTE_NAME)):
            written[attribute[1]] = self.attribute_text(attribute[1])
        if metadata := written.pop("metadata", None):
            self.current = self.current._replace(source=self.header.source_of(metadata))
        op.location = self.current
        for part in postorder([op]) if opcode == "constant" and op.operands else ():
            part.location = self.current
        if op.opcode != ELIDED:
            self.complete(op, written)
        if name is None:
            self.values[f"in place {len(self.values)}"] = op
            return op
        if name in self.values:
            self.problems.append(f"{name} is defined twice")
        for problem in dict.fromkeys(self.problems):
            self.faults.add(self.current, problem)
        self.values[name] = op
        return op

    def attribute_text(self, name: str) -> str:
        """Reads an attribute's value. A computation that is written in place is defined, and its new name returned."""
        if name in CALLEE_ATTRS + _BRANCH_ATTRS and self.peek("{"):
            return self.callee_name()
        if name in CALLEE_LIST_ATTRS and self.peek("{"):
            return braced(self.delimited("{", self.callee_name, "}"))
        if name == "literal" and not self.peek("("):
            self.shape(before_values=True)
        value = self.raw_value()
        if name in SYNTAX and '"' not in value and value.count("[") != value.count("]"):
            self.fail("square brackets in pairs")  # the attributes' own readers look only at the numbers
        return value

    def callee_name(self) -> str:
        if not self.accept("{"):
            return self.take(_NAME, "a computation")[1]
        outer = self.values, self.current, self.problems, self.undefined
        self.undefined = None
        with self.nested(), self.nested():  # two levels, since this takes more of Python's stack than a tuple does
            computation = self.body(f"{self.current.instruction}.computation", closing="}")
        self.values, self.current, self.problems, self.undefined = outer
        return self.define(computation)

    def define(self, computation: Computation) -> str:
        name = f"in place {len(self.computations)}"  # no text can hold this name
        self.computations[name] = computation
        return name

    def result_shape(self) -> Shape:
        start = self.position
        try:
            return self.shape() if self.at_shape else UNKNOWN
        except Fault as fault:
            # A shape that is well formed but not supported does not stop us from reading on.
            self.position = start
            self.raw_value()
            self.problems.append(str(fault))
            return UNKNOWN

    def complete(self, op: Instruction, written: dict[str, str]) -> None:
        """Reads the attributes and checks the shapes."""
        try:
            if op.opcode not in OPS and (step := _ASYNC_STEP.fullmatch(op.opcode)) and step[1] in OPS:
                written = self.wrapped(op, step[1], written) if step[2] == "start" else {}
                op.opcode = f"async-{step[2]}"
            if op.opcode not in OPS:
                close = closest_op(op.opcode, len(op.operands), written)
                hint = f"; did you mean {close}?" if close else ""
                raise Fault(f"the op {op.opcode[:80]} is unknown or not supported{hint}")
            op.attrs = self.attributes(op, written)
            self.header.partitioning.note(op, written)
            if op.opcode == "custom-call" and self.must_run and not is_known(op.attrs["custom_call_target"]):
                raise Fault(why_unknown(op.attrs["custom_call_target"]))
            if not self.problems and all(operand.shape is not UNKNOWN for operand in op.operands):
                if op.shape is UNKNOWN:
                    op.shape = self.within_limits(inferred_shape(op))
                elif self.check_shapes and not any(_has_unknown_shape(callee) for callee in op.callees):
                    verify(op)
        except Fault as fault:
            self.problems.append(str(fault))
        if self.problems and op.opcode != "parameter":
            op.opcode, op.attrs = _BROKEN, {}

    def within_limits(self, inferred: Shape) -> Shape:
        """Checks a shape that is not written, since a few lines of `tuple(t, t)` make one of any size."""
        require(inferred.depth <= self.max_depth, f"nesting is deeper than the limit of {self.max_depth}")
        require(inferred.parts <= _MOST_UNWRITTEN, f"a tuple of over {_MOST_UNWRITTEN} parts needs its shape written")
        return inferred

    def wrapped(self, start: Instruction, opcode: str, written: dict[str, str]) -> dict[str, str]:
        """Returns the attributes of the `async-start` that an op such as `dynamic-slice-start` is short for."""
        require(len(start.shape.elements) >= 2, f"{start.opcode} gives a tuple of its operands and its result")
        require(opcode not in ("parameter", "constant"), f"{opcode} cannot be asynchronous")
        parameters = [_parameter(number, x.shape, self.current) for number, x in enumerate(start.operands)]
        root = Instruction(opcode, start.shape.elements[1], tuple(parameters), {}, self.current, start.name)
        self.complete(root, written)
        computation = Computation(f"{start.name}.computation", parameters, root, [root] * root.has_effect)
        extents = [self.extent[callee] for callee in root.callees]
        self.extent[computation] = 1 + sum(size for size, _ in extents), max((d + 1 for _, d in extents), default=0)
        return {"calls": self.define(computation)}

    def operands(self) -> tuple[Instruction, ...]:
        if plain := self.match(_PLAIN_OPERANDS):
            names = plain[1].strip().removesuffix(",")
            return tuple(self.value(name.strip().lstrip("%")) for name in names.split(",") if names)
        return tuple(filter(None, self.delimited("(", lambda: None if self.peek(")") else self.operand(), ")")))

    def operand(self) -> Instruction:
        written = self.result_shape()
        if _OPCODE.match(self.text, self.position):
            with self.nested():  # a second level, since this takes more of Python's stack than a tuple does
                return self.right_side(None, written)
        if self.undefined is not None and written is not UNKNOWN and self.peek((",", ")")):
            name, path = f"operand {len(self.undefined)}", ""
        else:
            name, path = self.take(_OPERAND, "an operand").groups()
        if self.undefined is not None and name not in self.values and written is not UNKNOWN:
            self.values[name] = _parameter(len(self.undefined), written, self.current, name.replace(" ", "_"))
            self.undefined.append(self.values[name])
        operand = self.value(name)
        for index in map(int, path.split("#")[1:]):
            if index >= len(operand.shape.elements):
                self.problems.append(f"{name} has no element {index}")
                break
            operand = build.element(operand, index)
            operand.location = self.current if operand.location is NOWHERE else operand.location
        if self.check_shapes and UNKNOWN not in (written, operand.shape) and written.plain != operand.shape.plain:
            self.problems.append(f"{name} is {operand.shape}, but {written} is written before it")
        return operand

    def value(self, name: str) -> Instruction:
        if name in self.values:
            return self.values[name]
        self.problems.append(_NOT_DEFINED.format(name))
        return Instruction(_BROKEN, UNKNOWN, (), {})

    def literal(self, shape: Shape) -> Instruction:
        if self.match(_NO_VALUES):
            return self.elided_constant(shape)
        if shape.is_tuple:
            shapes = iter(shape.elements)
            parts = self.delimited("(", lambda: self.literal(self.literal_shape(next(shapes, UNKNOWN))), ")")
            return build.make_tuple(parts)
        if self.peek("{"):
            end = _end_of_literal(self.text, self.position)
            text = self.text[self.position : end]
            self.skip(len(text))
        else:
            text = self.take(_SCALAR, "a constant's value")[1]
        try:
            require(shape.is_array or self.problems, "a constant needs an array's shape")
            literal = parse_literal(text, shape) if shape.is_array else b""
        except Fault as fault:
            self.problems.append(str(fault))
            literal = b""
        return Instruction("constant", shape, (), {"literal": literal})

    def elided_constant(self, shape: Shape) -> Instruction:
        if not self.allow_elided:
            self.problems.append(WHY_ELIDED)
        elif not all(leaf.is_array and not leaf.dynamic for leaf in shape.leaves()):
            self.problems.append("a constant needs an array's shape")
        op = Instruction(ELIDED, shape, (), {})
        self.elided.append((op.attrs, Instruction("parameter", shape, (), {}, self.current, self.current.instruction)))
        return op

    def repeated_shape(self, declared: Shape) -> Shape:
        if (repeated := self.literal_shape(declared)).plain != declared.plain:
            self.problems.append(f"this constant is {declared}, but {repeated} is written before its values")
        return declared

    def literal_shape(self, declared: Shape) -> Shape:
        """Returns a constant's shape. Older printers repeat it before the values, in a tuple too."""
        return self.shape(before_values=True) if not self.peek("(") and self.at_shape else declared

    def attributes(self, op: Instruction, written: dict[str, str]) -> dict[str, Any]:
        known = OPS[op.opcode].attrs
        attrs = {**known, **op.attrs}
        if op.opcode == "conditional" and "true_computation" in written:
            branches = written.pop("true_computation"), written.pop("false_computation", "")
            written["branch_computations"] = "{{{},{}}}".format(*branches)
        if op.opcode == "custom-call" and "to_apply" in written:
            written["called_computations"] = braced([written.pop("to_apply")])
        if op.opcode in ("async-update", "async-done"):  # older printers repeat those of the start
            written.clear()
        if op.opcode == "broadcast" and op.shape is UNKNOWN and op.operands and op.operands[0].shape.is_array:
            op.shape, written["dimensions"] = _with_leading_sizes(op.operands[0].shape, written.get("dimensions", "{}"))
        if op.opcode == "compare" and written.pop("type", None) == "TOTALORDER":
            written["order"] = "TOTAL"
        for name, text in written.items():
            if name in known:
                attrs[name] = self.attribute(name, text)
            else:
                require(name in IGNORED_ATTRS, f"{op.opcode} has no attribute {name[:80]}")
        for name, value in attrs.items():
            if value is REQUIRED:
                raise Fault(f"{op.opcode} needs the attribute {name}")
        if op.opcode == "custom-call":
            attrs["backend_config"] = read_config(attrs["custom_call_target"], attrs["backend_config"])
            # Passes change layouts, so those that the call was given are kept with it.
            layouts, given = attrs["operand_layout_constraints"], tuple(operand.shape for operand in op.operands)
            attrs["operand_layout_constraints"] = layouts if tuple_of(layouts).plain == tuple_of(given).plain else given
        return attrs

    def attribute(self, name: str, text: str) -> Any:
        try:
            if name in CALLEE_ATTRS:
                return self.callee(text)
            if name in CALLEE_LIST_ATTRS:
                return tuple(map(self.callee, items_of(text)))
            if name == "operand_layout_constraints":
                reader = Reader(text, self.max_depth)
                return tuple(reader.delimited("{", reader.shape, "}"))
            return SYNTAX[name].read(text)
        except (ValueError, KeyError, TypeError):
            example = f"; it should look like {SYNTAX[name].example}" if name in SYNTAX else ""
            raise Fault(f"{name}={text[:80]} cannot be read{example}") from None

    def callee(self, name: str) -> Computation:
        name = name.lstrip("%")
        if name not in self.computations:
            raise Fault(f"the computation {name[:80]!r} is not defined above this one, and none may call itself")
        return self.computations[name]


def _with_leading_sizes(operand: Shape, sizes: str) -> tuple[Shape, str]:
    """Gives the shape and `dimensions` of a broadcast with no shape written, whose `dimensions` XLA takes as sizes."""
    leading = sizes.strip("{ }")
    dims = ",".join(filter(None, (leading, *map(str, operand.dims))))
    shape = Reader(f"{operand.dtype}[{dims}]", 1).shape()
    return shape, braced(range(shape.rank - operand.rank, shape.rank))


def _parameter(number: int, shape: Shape, location: Location, name: str | None = None) -> Instruction:
    return Instruction("parameter", shape, (), {"number": number}, location, name)


def _has_unknown_shape(computation: Computation) -> bool:
    return any(op.shape is UNKNOWN for op in (computation.root, *computation.parameters))


def _end_of_literal(text: str, start: int) -> int:
    """Returns the position after the brace that closes the one at `start`. It does not look at the numbers."""
    depth = 0
    for brace in re.compile(r"[{}]").finditer(text, start):
        depth += 1 if brace[0] == "{" else -1
        if not depth:
            return brace.end()
    raise UnexpectedToken("a constant's values have no closing brace")
