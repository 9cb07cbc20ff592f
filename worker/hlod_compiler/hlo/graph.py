"""The HLO graph. Nothing here recurses along operands: a chain may be 100,000 instructions long."""

from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from hlod_compiler.hlo.ops import OPS
from hlod_compiler.hlo.shapes import Shape
from hlod_ir.diagnostics import NOWHERE, Diagnostic, Location
from hlod_runtime.bundle import Sharding

ELIDED = "elided-constant"  # printed as `constant({...})`; its `number` is that of the entry's parameter that gives it
_EFFECTS = frozenset(name for name, definition in OPS.items() if definition.has_effect)
_CALLERS = frozenset(name for name, definition in OPS.items() if definition.callee_attrs)
CONTROL_FLOW = frozenset(name for name in _CALLERS if OPS[name].family == "runtime")


class Instruction:
    __slots__ = ("attrs", "location", "name", "opcode", "operands", "shape")

    def __init__(
        self,
        opcode: str,
        shape: Shape,
        operands: tuple["Instruction", ...],
        attrs: dict[str, Any],
        location: Location = NOWHERE,
        name: str | None = None,
    ) -> None:
        self.opcode = opcode
        self.shape = shape
        self.operands = operands
        self.attrs = attrs  # hashable values, never changed in place: copies share the dictionary
        self.location = location
        self.name = name

    @property
    def dims(self) -> tuple[int, ...]:
        return self.shape.dims

    @property
    def dtype(self) -> str:
        return self.shape.dtype

    @property
    def callees(self) -> list["Computation"]:
        if self.opcode not in _CALLERS:
            return []
        if self.opcode in ("conditional", "custom-call"):
            return list(self.attrs["branch_computations" if self.opcode == "conditional" else "called_computations"])
        return [value for value in self.attrs.values() if isinstance(value, Computation)]

    @property
    def has_effect(self) -> bool:
        if self.opcode == "custom-call":
            return bool(self.attrs["custom_call_has_side_effect"])
        return self.opcode in _EFFECTS or (self.opcode in _CALLERS and any(callee.effects for callee in self.callees))

    def copy(self, operands: Iterable["Instruction"], shape: Shape | None = None, **attrs: Any) -> "Instruction":
        merged = {**self.attrs, **attrs} if attrs else self.attrs
        return Instruction(self.opcode, shape or self.shape, tuple(operands), merged, self.location, self.name)

    def become(self, other: "Instruction") -> None:
        """Turns this instruction into a copy of another, so that its users need not be found."""
        self.opcode, self.shape, self.operands, self.attrs = other.opcode, other.shape, other.operands, other.attrs

    def map_callees(self, replace: Callable[["Computation"], "Computation"]) -> None:
        if self.opcode in _CALLERS:
            self.attrs = {name: _with_callees_replaced(value, replace) for name, value in self.attrs.items()}

    def __repr__(self) -> str:
        return f"<{self.name or self.opcode}: {self.shape}>"


def _with_callees_replaced(value: Any, replace: Callable[["Computation"], "Computation"]) -> Any:
    if isinstance(value, tuple) and value and isinstance(value[0], Computation):
        return tuple(map(replace, value))
    return replace(value) if isinstance(value, Computation) else value


@dataclass(eq=False, slots=True)
class Computation:
    """A graph of instructions. It holds only what its root and its effects need, so dead code needs no pass."""

    name: str
    parameters: list[Instruction]
    root: Instruction
    effects: list[Instruction] = field(default_factory=list)  # in the order in which they must happen

    def instructions(self) -> list[Instruction]:
        """Returns the instructions, with operands before their users."""
        return postorder([*self.parameters, *self.effects, self.root])

    @property
    def lone_opcode(self) -> str | None:
        """Gives the root's opcode if the computation only applies that op to its two parameters, in either order."""
        is_direct = len(self.parameters) == 2 and list(self.root.operands) in (self.parameters, self.parameters[::-1])
        return self.root.opcode if is_direct else None

    def users(self) -> dict[Instruction, list[Instruction]]:
        users: dict[Instruction, list[Instruction]] = defaultdict(list)
        for instruction in self.instructions():
            for operand in dict.fromkeys(instruction.operands):
                users[operand].append(instruction)
        return users

    def cloned_onto(self, arguments: Sequence[Instruction]) -> tuple[Instruction, list[Instruction]]:
        """Copies the computation with `arguments` in place of the parameters, and returns the root and effects."""
        copies = dict(zip(self.parameters, arguments, strict=True))
        for instruction in self.instructions():
            if instruction not in copies:
                operands = [copies[operand] for operand in instruction.operands]
                is_known = instruction.opcode == "get-tuple-element" and operands[0].opcode == "tuple"
                copies[instruction] = (
                    operands[0].operands[instruction.attrs["index"]] if is_known else instruction.copy(operands)
                )
        return copies[self.root], [copies[effect] for effect in self.effects]


class Shardings(NamedTuple):
    """The sharding of each array among the entry's parameters, and among its results."""

    parameters: tuple[Sharding, ...]
    results: tuple[Sharding, ...]


@dataclass(slots=True)
class Module:
    name: str
    entry: Computation
    # The entry's parameters and result as callers lay them out, which the instructions need not agree with.
    parameter_shapes: tuple[Shape, ...]
    result_shape: Shape
    aliases: dict[int, int] = field(default_factory=dict)  # result leaf -> parameter leaf, each counted depth first
    replicas: int | None = None  # each partition counts as one
    has_whole_arrays: bool = False  # whether callers see whole arrays of a module with manual computations
    shardings: Shardings | None = None  # of such a module, once the pass `partition` has run
    has_dynamic_shapes: bool = False  # known once calls are inlined
    elided_constants: int = 0  # how many of the last parameters stand for them
    warnings: list[Diagnostic] = field(default_factory=list)

    def computations(self) -> list[Computation]:
        """Returns all the computations, with callees before their callers."""
        found: dict[Computation, None] = {}

        def visit(computation: Computation) -> None:
            if computation not in found:
                for instruction in computation.instructions():
                    for callee in instruction.callees:
                        visit(callee)
                found[computation] = None

        visit(self.entry)
        return list(found)

    def sequences(self) -> list[Computation]:
        """Returns the computations that run op by op, callees first: the entry, loops and branches."""
        found = [self.entry]
        for computation in found:
            for instruction in computation.instructions():
                if instruction.opcode in CONTROL_FLOW:
                    found += instruction.callees
        return found[::-1]


def postorder(roots: Iterable[Instruction], known: Container[Instruction] = ()) -> list[Instruction]:
    """Returns `roots` and all that they need, operands first. It stops at instructions that are `known`."""
    order: list[Instruction] = []
    seen: set[Instruction] = set()
    stack: list[tuple[Instruction | None, Iterator[Instruction]]] = [(None, iter(roots))]
    while stack:
        for operand in stack[-1][1]:
            if operand not in seen and operand not in known:
                seen.add(operand)
                stack.append((operand, iter(operand.operands)))
                break
        else:
            if finished := stack.pop()[0]:
                order.append(finished)
    return order


def has_cycle(computation: Computation) -> bool:
    """Says whether an instruction needs its own result, as it may after a pass has merged several into one."""
    earlier: set[Instruction] = set()
    for instruction in computation.instructions():
        if not earlier.issuperset(instruction.operands):
            return True
        earlier.add(instruction)
    return False
