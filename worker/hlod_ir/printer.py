"""Prints ops as MLIR's text."""

from collections.abc import Collection, Iterable, Sequence
from typing import Any

from hlod_ir.attribute_printer import bare, dense, dictionary, identifier, window
from hlod_ir.attributes import Dense
from hlod_ir.core import Op, Region, Value
from hlod_ir.dialects import FORMS
from hlod_ir.forms import Form
from hlod_ir.numbers import number_text, part_of
from hlod_ir.types import Type, affine_map


def print_module(module: Op) -> str:
    printer = _Printer()
    printer.op(module, "")
    aliases = [f"{alias} = {layout}" for layout, alias in printer.layouts.items()]
    return "\n".join([*aliases, *printer.lines, ""])


class _Printer:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self.layouts: dict[str, str] = {}
        self.names: dict[Value, str] = {}
        self.results = self.arguments = 0

    def op(self, op: Op, indent: str) -> None:
        head = indent + self.define(op.results) if op.results else indent
        form = FORMS[op.name]
        if form.generic:
            self.generic(op, head, indent)
        elif op.name in _SPECIAL_SYNTAX:
            _SPECIAL_SYNTAX[op.name](self, op, head, indent)
        else:
            text = self.syntax(op, form)
            self.lines.append(f"{head}{op.name}{'' if text[:1] == '(' else ' '}{text}".rstrip(" :"))

    def constant(self, op: Op, head: str, indent: str) -> None:
        name, value = identifier(op.attrs["sym_name"]), dense(op.attrs["initial_value"])
        self.lines.append(f'{head}memref.global "private" constant @{name} : {self.type(op.attrs["type"])} = {value}')

    def module(self, op: Op, head: str, indent: str) -> None:
        name = f" @{identifier(op.attrs['sym_name'])}" if "sym_name" in op.attrs else ""
        attrs = self.attrs(op, ["sym_name"], " attributes")
        self.lines.append(f"{head}{op.name.removeprefix('builtin.')}{name}{attrs} {{")
        self.region_body(op.body, indent)

    def function(self, op: Op, head: str, indent: str) -> None:
        self.results = self.arguments = 0
        arguments = self.declare(op.body)
        # A kernel's arguments are bare, and their attributes stand among the function's own.
        inline = op.name == "func.func" or not op.attrs["arg_attrs"]
        for number, attrs in enumerate(op.attrs["arg_attrs"] if inline else ()):
            arguments[number] += f" {dictionary(attrs.items())}" if attrs else ""
        results = f" -> {self.result_types(op.attrs['result_types'])}" if op.attrs["result_types"] else ""
        kernel = " kernel" if op.name == "gpu.func" else ""
        rest = self.attrs(op, ["sym_name", "result_types", *["arg_attrs"] * inline], " attributes")
        name = identifier(op.attrs["sym_name"])
        self.lines.append(f"{head}{op.name} @{name}({', '.join(arguments)}){results}{kernel}{rest} {{")
        self.region_body(op.body, indent)

    def control(self, op: Op, head: str, indent: str) -> None:
        operands = [self.names[operand] for operand in op.operands]
        header = operands[0]
        if op.name == "scf.for":
            self.declare(op.body)
            counter, *carried = (self.names[argument] for argument in op.body.arguments)
            header = f"{counter} = {operands[0]} to {operands[1]} step {operands[2]}"
            if carried:
                header += f" iter_args({', '.join(map('{} = {}'.format, carried, operands[3:]))})"
        results = f" -> ({self.types(op.results)})" if op.results else ""
        self.lines.append(f"{head}{op.name} {header}{results} {{")
        self.region_body(op.body, indent)
        for otherwise in op.regions[1:]:
            self.lines[-1] += " else {"
            self.region_body(otherwise, indent)
        self.lines[-1] += self.attrs(op, ())

    def generic(self, op: Op, head: str, indent: str) -> None:
        self.lines.append(f'{head}"{op.name}"({self.values(op.operands)})')
        for number, region in enumerate(op.regions):
            self.lines[-1] += ", {" if number else " ({"
            if region.arguments:
                self.lines.append(f"{indent}^bb0({', '.join(self.declare(region))}):")
            self.region_body(region, indent)
        self.lines[-1] += f"{')' if op.regions else ''}{self.attrs(op, ())} : {self.signature(op)}"

    def syntax(self, op: Op, form: Form) -> str:
        operands, parts = form.group(op), []
        for kind, name in form.pieces:
            if kind == "text":
                parts.append(name)
            elif kind == "operand":
                parts.append(self.names[operands[name]])
            elif kind == "operands":
                parts.append(self.values(operands[name]))
            elif kind == "attribute":
                parts.append(bare(op.attrs[name]))
            elif kind == "attrs":
                parts.append(self.attrs(op, form.inline_attrs))
            elif kind == "type":
                parts.append(self.types([operands[name]] if isinstance(operands[name], Value) else operands[name]))
            elif kind == "result":
                parts.append(self.types(op.results))
            elif kind == "signature":
                parts.append(self.signature(op))
            elif kind == "value":
                parts.append(_constant(op.attrs["value"], op.result.type))
            else:
                parts.append(window(op.attrs))
        return "".join(parts)

    def region_body(self, region: Region, indent: str) -> None:
        deeper = indent + "  "
        for op in region.ops:
            self.op(op, deeper)
        self.lines.append(indent + "}")

    def define(self, results: Sequence[Value]) -> str:
        name = f"%{self.results}"
        self.results += 1
        if len(results) == 1:
            self.names[results[0]] = name
            return f"{name} = "
        self.names.update((result, f"{name}#{number}") for number, result in enumerate(results))
        return f"{name}:{len(results)} = "

    def declare(self, region: Region) -> list[str]:
        for argument in region.arguments:
            self.names[argument] = f"%arg{self.arguments}"
            self.arguments += 1
        return [f"{self.names[argument]}: {self.type(argument.type)}" for argument in region.arguments]

    def attrs(self, op: Op, printed: Collection[str], keyword: str = "") -> str:
        rest = op.attrs and sorted([item for item in op.attrs.items() if item[0] not in printed])
        return f"{keyword} {dictionary(rest)}" if rest else ""

    def values(self, values: Iterable[Value]) -> str:
        return ", ".join([self.names[value] for value in values])

    def types(self, values: Iterable[Value]) -> str:
        return ", ".join([self.type(value.type) if value.type.strides else value.type.text for value in values])

    def signature(self, op: Op) -> str:
        return f"({self.types(op.operands)}) -> {self.result_types([result.type for result in op.results])}"

    def result_types(self, types: Sequence[Type]) -> str:
        return self.type(types[0]) if len(types) == 1 else f"({', '.join(map(self.type, types))})"

    def type(self, type: Type) -> str:
        if not type.strides:
            return type.text
        layout = affine_map(type.strides)
        return type.text.replace(layout, self.layouts.setdefault(layout, f"#map{len(self.layouts)}"))


_SPECIAL_SYNTAX = {
    **dict.fromkeys(("builtin.module", "gpu.module"), _Printer.module),
    **dict.fromkeys(("func.func", "gpu.func"), _Printer.function),
    **dict.fromkeys(("scf.for", "scf.if"), _Printer.control),
    "memref.global": _Printer.constant,
}


def _constant(value: Any, type: Type) -> str:
    if isinstance(value, Dense):
        return dense(value)
    if type.kind == "vector":
        return f"dense<{_constant(value, type.element)}>"
    if type.kind == "complex":
        return f"{number_text(value.real, part_of(type))}, {number_text(value.imag, part_of(type))}"
    return number_text(value, type)
