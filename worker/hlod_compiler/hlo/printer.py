"""Prints a graph as HLO text, and works out the canonical form that identifies it."""

import hashlib
import json
from collections.abc import Callable, Hashable
from typing import Any

from hlod_compiler.hlo.attribute_syntax import SYNTAX, braced, shapes_text
from hlod_compiler.hlo.graph import ELIDED, Computation, Instruction, Module
from hlod_compiler.hlo.literals import literal_text
from hlod_compiler.hlo.memo import memoized
from hlod_compiler.hlo.ops import CALLEE_ATTRS, CALLEE_LIST_ATTRS, OPS
from hlod_compiler.hlo.shapes import Shape, tuple_of

_IN_PARENTHESES = ("literal", "number")
_OUR_OWN = ("parts", "schedule", "trip_count")  # XLA keeps such things in a backend_config


class Names:
    """Gives each thing the name it asks for, or that name with a number where it is taken."""

    def __init__(self) -> None:
        self._given: dict[Hashable, str] = {}
        self._taken: dict[str, int] = {}

    def fresh(self, wanted: str) -> str:
        name = wanted
        while name in self._taken:
            self._taken[wanted] += 1
            name = f"{wanted}.{self._taken[wanted]}"
        self._taken[name] = 0
        return name

    def of(self, thing: Hashable, wanted: str) -> str:
        if thing not in self._given:
            self._given[thing] = self.fresh(wanted)
        return self._given[thing]


def print_hlo(module: Module) -> str:
    names = Names()
    names.of(module.entry, module.entry.name)
    blocks = [_header(module)]
    for computation in module.computations():
        local = Names()
        lines = [f"{'ENTRY ' * (computation is module.entry)}{names.of(computation, computation.name)} {{"]
        for op in computation.instructions():
            operands = ", ".join(local.of(operand, "") for operand in op.operands)
            if op.opcode == "constant":
                operands = literal_text(op.attrs["literal"], op.shape)
            name = f"{'ROOT ' * (op is computation.root)}{local.of(op, op.name or op.opcode)}"
            if op.opcode == ELIDED:
                lines.append(f"  {name} = {op.shape.text()} constant({{...}})")
                continue
            attributes = _attributes(op, lambda callee: names.of(callee, callee.name))
            lines.append(f"  {name} = {op.shape.text()} {op.opcode}({op.attrs.get('number', operands)}){attributes}")
        blocks.append("\n".join([*lines, "}"]))
    return "\n\n".join(blocks) + "\n"


def _header(module: Module) -> str:
    parameters = tuple_of(module.parameter_shapes)
    header = f"HloModule {module.name}, entry_computation_layout={{{parameters.text()}->{module.result_shape.text()}}}"
    if module.aliases:
        results, sources = module.result_shape.paths(), parameters.paths()
        aliases = (
            f"{braced(results[result])}: ({sources[source][0]}, {braced(sources[source][1:])})"
            for result, source in sorted(module.aliases.items())
        )
        header += f", input_output_alias={braced(aliases)}"
    return f"{header}, replica_count={module.replicas}" if module.replicas else header


def _attributes(op: Instruction, name_of: Callable[[Computation], str]) -> str:
    defaults, written = OPS[op.opcode].attrs, []
    for name, value in op.attrs.items():
        if name in _IN_PARENTHESES or (value == defaults[name] and op.opcode != "broadcast"):
            continue
        if name in _OUR_OWN:
            written.append(f"backend_config={json.dumps({name: value})}")
        elif name in CALLEE_ATTRS:
            written.append(f"{name}={name_of(value)}")
        elif name in CALLEE_LIST_ATTRS:
            written.append(f"{name}={braced(map(name_of, value))}")
        else:
            written.append(
                f"{name}={(shapes_text if name == 'operand_layout_constraints' else SYNTAX[name].write)(value)}"
            )
    return "".join(f", {attribute}" for attribute in written)


class Digests:
    """Hashes what computations do, whatever their instructions are called and however their lines are ordered."""

    def __init__(self) -> None:
        self._known: dict[Computation, str] = {}

    def of(self, computation: Computation) -> str:
        if computation not in self._known:
            self._known[computation] = hashlib.sha256(self._text(computation).encode()).hexdigest()
        return self._known[computation]

    def of_attributes(self, op: Instruction) -> str:
        return repr([*map(self._plain, op.attrs.values())])

    def _text(self, computation: Computation) -> str:
        """Writes a row for each instruction. Plans name kernels by these digests, so the text must keep its form."""
        order = computation.instructions()
        number_of = dict(zip(order, map(str, range(len(order))), strict=True)).__getitem__
        attributes: dict[int, str] = {}  # by the dictionary's identity, since many instructions share one
        rows = []
        for op in order:
            if not (attrs := attributes.get(id(op.attrs)) if op.attrs else "[]"):
                attrs = attributes[id(op.attrs)] = self.of_attributes(op)
            rows.append(
                f"('{op.opcode}', {_fields_text(op.shape)}, [{', '.join(map(number_of, op.operands))}], {attrs})"
            )
        results = ", ".join(map(number_of, (computation.root, *computation.effects)))
        return f"[[{results}], {', '.join(rows)}]"

    def _plain(self, value: Any) -> Any:
        if isinstance(value, Computation):
            return self.of(value)
        if isinstance(value, bytes):
            return value if len(value) <= 32 else hashlib.sha256(value).digest()
        return (
            [*map(self.of, value)]
            if value and isinstance(value, tuple) and isinstance(value[0], Computation)
            else value
        )


@memoized
def _fields_text(shape: Shape) -> str:
    return repr(shape.fields)


def canonicalize(module: Module) -> str:
    """Drops every name but the module's and the entry's, and gives the hash of what is left."""
    for computation in module.computations():
        computation.name = computation.name if computation is module.entry else "computation"
        for op in computation.instructions():
            op.name = None
    identity = (_header(module), module.has_whole_arrays, module.entry.name, Digests().of(module.entry))
    return hashlib.sha256(repr(identity).encode()).hexdigest()
