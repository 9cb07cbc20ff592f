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
_CALLEE_ATTRS = {name: definition.callee_attrs for name, definition in OPS.items() if definition.callee_attrs}
CALLERS = frozenset(_CALLEE_ATTRS)
MAY_HAVE_EFFECTS = _EFFECTS | CALLERS
CONTROL_FLOW = frozenset(name for name in CALLERS if OPS[name].family == "runtime")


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
        found: list[Computation] = []
        for name in _CALLEE_ATTRS.get(self.opcode, ()):
            value = self.attrs[name]
            found += value if isinstance(value, tuple) else (value,)
        return found

    @property
    def has_effect(self) -> bool:
        if self.opcode == "custom-call":
            return bool(self.attrs["custom_call_has_side_effect"])
        return self.opcode in _EFFECTS or (self.opcode in CALLERS and any(callee.effects for callee in self.callees))

    def distinct_operands(self) -> Iterable["Instruction"]:
        operands = self.operands
        if len(operands) < 2 or (len(operands) == 2 and operands[0] is not operands[1]):
            return operands
        return dict.fromkeys(operands)

    def copy(self, operands: Iterable["Instruction"], shape: Shape | None = None, **attrs: Any) -> "Instruction":
        merged = {**self.attrs, **attrs} if attrs else self.attrs
        return Instruction(self.opcode, shape or self.shape, tuple(operands), merged, self.location, self.name)

    def become(self, other: "Instruction") -> None:
        """Turns this instruction into a copy of another, so that its users need not be found."""
        self.opcode, self.shape, self.operands, self.attrs = other.opcode, other.shape, other.operands, other.attrs

    def map_callees(self, replace: Callable[["Computation"], "Computation"]) -> None:
        for name in _CALLEE_ATTRS.get(self.opcode, ()):
            old = self.attrs[name]
            new = tuple(map(replace, old)) if isinstance(old, tuple) else replace(old)
            if new != old:
                self.attrs = self.attrs | {name: new}

    def __repr__(self) -> str:
        return f"<{self.name or self.opcode}: {self.shape}>"


class Walk:
    """Some instructions and all that they need, with operands before their users.

    It is a snapshot, which holds until an edge changes. Comparing the edges takes a tenth of the time of a new walk, so
    passes edit instructions freely, and need not invalidate anything.
    """

    __slots__ = ("_operands", "_roots", "_users", "order")

    def __init__(self, roots: list[Instruction]) -> None:
        self._roots, self.order = roots, postorder(roots)
        self._operands = [op.operands for op in self.order]
        self._users: dict[Instruction, list[Instruction]] | None = None

    def renewed(self, roots: list[Instruction]) -> "Walk":
        """Returns the walk from these roots, which is this one if it still holds."""
        return self if self._roots == roots and self._operands == [op.operands for op in self.order] else Walk(roots)

    def users(self) -> dict[Instruction, list[Instruction]]:
        """Maps each instruction to those that read it, in order. The result is shared, and must not be changed."""
        if self._users is None:
            users = self._users = defaultdict(list)
            for op, operands in zip(self.order, self._operands, strict=True):  # as they were: an edit may be undone
                for operand in operands:
                    others = users[operand]
                    if not others or others[-1] is not op:
                        others.append(op)
        return self._users


@dataclass(eq=False, slots=True)
class Computation:
    """A graph of instructions. It holds only what its root and its effects need, so dead code needs no pass."""

    name: str
    parameters: list[Instruction]
    root: Instruction
    effects: list[Instruction] = field(default_factory=list)  # in the order in which they must happen
    _walk: Walk | None = field(default=None, init=False, repr=False)  # the latest, which may be out of date

    def walk(self) -> Walk:
        """Returns the walk of the graph as it is now."""
        roots = [*self.parameters, *self.effects, self.root]
        walk = self._walk = self._walk.renewed(roots) if self._walk else Walk(roots)
        return walk

    def instructions(self) -> list[Instruction]:
        """Returns the instructions, with operands before their users."""
        return self.walk().order.copy()

    def find(self, *opcodes: str) -> list[Instruction]:
        """Returns the instructions that have one of these opcodes, in order."""
        wanted = frozenset(opcodes)
        return [op for op in self.walk().order if op.opcode in wanted]

    def users(self) -> dict[Instruction, list[Instruction]]:
        """Maps each instruction to those that read it. The result is shared, and must not be changed."""
        return self.walk().users()

    @property
    def lone_opcode(self) -> str | None:
        """Gives the root's opcode if the computation only applies that op to its two parameters, in either order."""
        is_direct = len(self.parameters) == 2 and list(self.root.operands) in (self.parameters, self.parameters[::-1])
        return self.root.opcode if is_direct else None

    def cloned_onto(self, arguments: Sequence[Instruction]) -> tuple[Instruction, list[Instruction]]:
        """Copies the computation with `arguments` in place of the parameters, and returns the root and effects."""
        copies = dict(zip(self.parameters, arguments, strict=True))
        copy_of = copies.__getitem__
        for op in self.walk().order:
            if op not in copies:
                operands = tuple(map(copy_of, op.operands))
                if op.opcode == "get-tuple-element" and operands[0].opcode == "tuple":
                    copies[op] = operands[0].operands[op.attrs["index"]]
                else:
                    copies[op] = Instruction(op.opcode, op.shape, operands, op.attrs, op.location, op.name)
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
                    if instruction.opcode in CALLERS:
                        for callee in instruction.callees:
                            visit(callee)
                found[computation] = None

        visit(self.entry)
        return list(found)

    def sequences(self) -> list[Computation]:
        """Returns the computations that run op by op, callees first: the entry, loops and branches."""
        found = [self.entry]
        for computation in found:
            found += [callee for op in computation.find(*CONTROL_FLOW) for callee in op.callees]
        return found[::-1]


def postorder(roots: Iterable[Instruction], known: Container[Instruction] = ()) -> list[Instruction]:
    """Returns `roots` and all that they need, operands first. It stops at instructions that are `known`."""
    order: list[Instruction] = []
    seen: set[Instruction] = set()
    stack: list[tuple[Instruction, Iterator[Instruction]]] = []  # each one, and the siblings that come after it
    pending = iter(roots)
    while True:
        for op in pending:
            if op not in seen and op not in known:
                seen.add(op)
                if op.operands:
                    stack.append((op, pending))
                    pending = iter(op.operands)
                    break
                order.append(op)
        else:
            if not stack:
                return order
            op, pending = stack.pop()
            order.append(op)


def has_cycle(computation: Computation) -> bool:
    """Says whether an instruction needs its own result, as it may after a pass has merged several into one."""
    earlier: set[Instruction] = set()
    for instruction in computation.instructions():
        if not earlier.issuperset(instruction.operands):
            return True
        earlier.add(instruction)
    return False
