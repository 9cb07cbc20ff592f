"""Parses the text of LMHLO and tfrt_gpu programs into ops. The gpu stage is only ever printed."""

import re
from difflib import get_close_matches
from functools import cache
from typing import Any

from hlod_ir import core
from hlod_ir.attribute_parser import NAME, AttributeParser, dense, number
from hlod_ir.core import Op, Region, Value
from hlod_ir.diagnostics import Fault, Faults, Location, require
from hlod_ir.dialects import FORMS
from hlod_ir.forms import Form
from hlod_ir.numbers import part_of
from hlod_ir.scanner import STRING, UnexpectedToken, token
from hlod_ir.types import SCALARS, Type, tensor
from hlod_ir.verifier import verify_form

_VALUE_NAME = r"(%[0-9A-Za-z_$.\-]++)"
_VALUE = token(_VALUE_NAME + r"(?:#(\d{1,9}))?")
_RESULT = token(_VALUE_NAME + r"(?::(\d{1,9}))?")
_PLAIN_ARGUMENT = re.compile(rf"{_VALUE_NAME}: (![\w$.]++)(?=[,)])", re.ASCII)  # a network has hundreds
_ALIAS = token(r"#([\w.$]+)\s*=")
_BLOCK = token(r"\^\w+")
_VISIBILITY = token(r'"?(?:private|public)"?')
_LOCATION = token(rf'loc\((?:{STRING}|[^"\n])*\)')
# A line with at most one result. It may hold a whole op, since what follows can only start an op or end a block.
# Its length is bounded, or many ops on one line would take quadratic time.
_LINE = re.compile(rf'(?:{_VALUE_NAME} = )?(["a-z].{{,4000}}+)(?<!{{)\n\s*+(?=[%"}}]|\w++\.)', re.ASCII)
_OPERAND = re.compile(_VALUE_NAME)
_INTEGER_CONSTANT = re.compile(r"(tfrt\.constant\.(u?i32|u?i64)) ([0-9]{1,19})")
_OLDER_NAMES = {"module": "builtin.module", "func": "func.func", "builtin.func": "func.func", "return": "func.return"}

_KnownOp = tuple[str, list[Type], dict[str, Any]]  # a name, the types of the results, and the attributes


def parse_module(text: str, max_depth: int = 200, *, verify: bool = False) -> Op:
    """Parses a module. Raises InvalidModule at the first fault of syntax.

    With `verify` it does the work of `verify_forms` too, in less time, since a line that repeats is checked once.
    """
    parser = _Parser(text, max_depth, verify)
    faults = parser.faults
    module = core.module()
    try:
        while not parser.at_end:
            if alias := parser.match(_ALIAS):
                parser.aliases[alias[1]] = parser.match(_LOCATION) or parser.attribute()
                parser.known_lines.clear()
            else:
                module.body.ops.append(parser.op())
    except Fault as fault:
        at = (
            parser.position
            if isinstance(fault, UnexpectedToken)
            else max(len(parser.text[: parser.position].rstrip()) - 1, 0)
        )
        faults.add(parser.location(parser.current_op, at), str(fault))
    faults.raise_any()
    return module.body.ops[0] if [op.name for op in module.body.ops] == ["builtin.module"] else module


class _Parser(AttributeParser):
    def __init__(self, text: str, max_depth: int, verify: bool) -> None:
        super().__init__(text, max_depth)
        self.verify, self.faults = verify, Faults()
        self.scope: dict[str, list[Value]] = {}
        self.shadowed: dict[str, list[Value]] = {}  # what the current block's names stood for outside it
        self.current_op: str | None = None
        self.known_lines: dict[tuple[str | Type, ...], _KnownOp] = {}  # by their text, with types for operands

    def ops(self) -> list[Op]:
        """Reads the ops of a block, and its closing brace."""
        ops = []
        while (line := _LINE.match(self.text, self.position)) or not self.accept("}"):
            ops.append(self.op_in_line(line) if line else self.op())
        return ops

    def op_in_line(self, line: re.Match[str]) -> Op:
        """Reads the op that starts a line.

        Most lines differ from an earlier one only in their values' names. Such an op is copied, and not read again.
        """
        label, text = line.groups()
        if "%" in text:
            parts, scope = _OPERAND.split(text), self.scope
            try:
                operands = [scope[name][0] for name in parts[1::2]]
            except LookupError:
                return self.op()
            parts[1::2] = [operand.type for operand in operands]
            known = self.known_lines.get(key := tuple(parts))
        else:
            operands, known = [], self.known_lines.get(key := (text,)) or _integer_constant(text)
        if known is None or (label and len(known[1]) != 1):
            op = self.op()
            if self.position == line.end() and op.operands == operands and not op.regions and not self.faults.found:
                self.known_lines[key] = op.name, [result.type for result in op.results], op.attrs
            return op
        name, result_types, attrs = known
        op = Op(name, operands, result_types, attrs.copy(), (), self.location(name))
        self.current_op, self.position = name, line.end()
        if label:
            self.bind(label, op.results)
        return op

    def op(self) -> Op:
        start, results = self.location(), []
        while result := self.match(_RESULT):
            results.append((result[1], int(result[2] or 1)))
            if not self.accept(","):
                self.expect("=")
                break
        generic = self.peek('"')
        name = self.string() if generic else self.take(NAME, "an op")[1]
        name = self.current_op = _OLDER_NAMES.get(name, name)
        if name not in FORMS:
            hint = "".join(f"; did you mean {close}?" for close in get_close_matches(name, FORMS, 1))
            raise Fault(f"unknown op {name!r}{hint}")
        if name in _SPECIAL_SYNTAX:
            require(not generic, f"{name} cannot be written in the generic form")
            op = _SPECIAL_SYNTAX[name](self)
        else:
            op = self.generic(name) if generic else self.custom(name)
        self.match(_LOCATION)
        op.location = Location(start.line, start.column, name)
        named = 0
        for label, count in results:
            self.bind(label, op.results[named : named + count])
            named += count
        if results and named != len(op.results):
            raise Fault(f"{name} has {len(op.results)} results, but {named} are named")
        if self.verify:
            try:
                verify_form(op)
            except Fault as fault:
                self.faults.add(op.location, str(fault))
        return op

    def module(self) -> Op:
        name = self.symbol() if self.peek("@") else None
        op = core.module(name)
        op.attrs = {**(self.dictionary() if self.accept("attributes") else {}), **op.attrs}
        self.block(op.body, [])
        return op

    def function(self) -> Op:
        self.match(_VISIBILITY)
        name = self.symbol()
        arguments = self.delimited("(", self.argument, ")")
        op = core.function(name, Region(), self.type_list() if self.accept("->") else [])
        op.attrs["arg_attrs"] = [attrs for _, _, attrs in arguments]
        op.attrs = {**(self.dictionary() if self.accept("attributes") else {}), **op.attrs}
        outer, self.scope = self.scope, {}
        self.block(op.body, arguments)
        self.scope = outer
        return op

    def constant(self) -> Op:
        self.match(_VISIBILITY)
        self.expect("constant")
        name = self.symbol()
        self.expect(":")
        type = self.type()
        self.expect("=")
        value = dense(self.dense_elements(), tensor(type.shape, type.element))
        if self.peek("{"):
            self.dictionary()
        return Op("memref.global", attrs={"sym_name": name, "type": type, "initial_value": value})

    def generic(self, name: str) -> Op:
        operands = self.delimited("(", self.value, ")")
        regions = self.delimited("(", lambda: self.block(Region(), []), ")") if self.peek("(") else []
        self.current_op = name
        attrs = self.dictionary() if self.peek("{") else {}
        self.expect(":")
        return Op(name, operands, self.signature(operands), attrs, regions)

    def custom(self, name: str) -> Op:
        form = FORMS[name]
        if form.generic:
            return self.short_form(name)
        operands: dict[str, list[Value]] = {}
        attrs: dict[str, Any] = {}
        results = list(form.results or ())
        for kind, piece in form.pieces:
            if kind == "text":
                for literal in _literals(piece):
                    self.expect(literal)
            elif kind in ("operand", "operands"):
                operands[piece] = [self.value()] if kind == "operand" else self.values()
            elif kind == "attribute":
                attrs[piece] = self.bare()
            elif kind == "attrs":
                attrs = {**(self.dictionary() if self.peek("{") else {}), **attrs}
            elif kind == "type":
                _check_types(operands[piece], self.types(len(operands[piece])))
            elif kind == "result":
                results = self.types()
            elif kind == "signature":
                results = self.signature([value for group in operands.values() for value in group])
            elif kind == "value":
                attrs["value"] = self.untyped_value(form)
            else:
                attrs |= self.window()
        flat = [value for group in operands.values() for value in group]
        if name == "bufferization.to_tensor":
            results = [tensor(flat[0].type.shape, flat[0].type.element)]
        if ("value", "") in form.pieces:
            attrs["value"] = _typed_value(attrs["value"], results[0])
        return Op(name, flat, results, attrs)

    def short_form(self, name: str) -> Op:
        """Reads `mhlo.abs %x : tensor<f32>` or `mhlo.convert(%x) : (...) -> ...`, which some versions of MLIR print."""
        operands = self.delimited("(", self.value, ")") if self.peek("(") else self.values()
        attrs = self.dictionary() if self.peek("{") else {}
        self.expect(":")
        results = self.signature(operands) if self.peek("(") else self.types()
        return Op(name, operands, results if FORMS[name].results is None else [], attrs)

    def untyped_value(self, form: Form) -> Any:
        if self.peek("dense"):
            return [self.dense_elements()]
        text = self.number_text()
        if form.results and form.results[0].kind == "complex":
            self.expect(",")
            return text, self.number_text()
        return text

    def block(self, region: Region, arguments: list[tuple[str, Type, dict[str, Any]]]) -> Region:
        self.expect("{")
        outer, self.shadowed = self.shadowed, {}
        if self.match(_BLOCK):
            arguments = self.delimited("(", self.argument, ")") if self.peek("(") else []
            self.expect(":")
        for label, type, _ in arguments:
            region.arguments.append(Value(type))
            self.bind(label, region.arguments[-1:])
        with self.nested():
            region.ops += self.ops()
        self.scope.update(self.shadowed)
        self.shadowed = outer
        return region

    def argument(self) -> tuple[str, Type, dict[str, Any]]:
        if (plain := _PLAIN_ARGUMENT.match(self.text, self.position)) and plain[2] in self._types:
            self.position = plain.end()
            return plain[1], self._types[plain[2]], {}
        label = self.take(_VALUE, "an argument")[1]
        self.expect(":")
        return label, self.type(), self.dictionary() if self.peek("{") else {}

    def bind(self, label: str, values: list[Value]) -> None:
        if label in self.shadowed:
            raise Fault(f"{label} is defined twice")
        self.shadowed[label], self.scope[label] = self.scope.get(label, []), values

    def value(self) -> Value:
        found = self.take(_VALUE, "a value such as %0")
        values, position = self.scope.get(found[1], ()), int(found[2] or 0)
        if position >= len(values):
            self.position = found.start()
            raise UnexpectedToken(f"{found[0].strip()} is not defined")
        return values[position]

    def values(self) -> list[Value]:
        values = [self.value()] if self.peek("%") else []
        while values and self.accept(","):
            values.append(self.value())
        return values

    def types(self, most: int | None = None) -> list[Type]:
        types = [] if most == 0 else [self.type()]
        while len(types) != most and self.accept(","):
            types.append(self.type())
        return types

    def type_list(self) -> list[Type]:
        return self.delimited("(", self.type, ")") if self.peek("(") else [self.type()]

    def signature(self, operands: list[Value]) -> list[Type]:
        _check_types(operands, self.delimited("(", self.type, ")"))
        self.expect("->")
        return self.type_list()


_SPECIAL_SYNTAX = {"builtin.module": _Parser.module, "func.func": _Parser.function, "memref.global": _Parser.constant}


def _integer_constant(text: str) -> _KnownOp | None:
    """Reads a size or an offset in one step. Such lines are many, and few of them are equal."""
    if (found := _INTEGER_CONSTANT.fullmatch(text)) and (value := int(found[3])) < 1 << SCALARS[found[2]].bits - 1:
        return found[1], [SCALARS[found[2]]], {"value": value}
    return None


@cache
def _literals(syntax: str) -> list[str]:
    return re.findall(r"->|\w+|\S", syntax)


def _check_types(operands: list[Value], written: list[Type]) -> None:
    if (actual := [operand.type for operand in operands]) != written:
        raise Fault(f"the operands have the types {actual}, but {written} is written")


def _typed_value(value: Any, type: Type) -> Any:
    if isinstance(value, list):
        return dense(value[0], type)
    if isinstance(value, tuple):
        return complex(*(number(part, part_of(type)) for part in value))
    return number(value, type)
