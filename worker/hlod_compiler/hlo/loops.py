"""Finds what is known of a loop before it runs: the parts of its state that never change, and its trip count."""

from typing import NamedTuple

from hlod_compiler.hlo.graph import Computation, Instruction
from hlod_compiler.hlo.literals import array_of
from hlod_compiler.hlo.shapes import ELEMENT_TYPES

Path = tuple[int, ...]  # into nested tuples

FORWARDING = frozenset(("opt-barrier", "domain", "add-dependency"))  # their result is their first operand
_MIRRORED = {"LT": "GT", "LE": "GE", "GT": "LT", "GE": "LE"}


class Source(NamedTuple):
    """The instruction that computes a value, which leaf of its result that is, and the fusions around it."""

    instruction: Instruction
    path: Path = ()
    fusions: tuple[Instruction, ...] = ()


class _Counter(NamedTuple):
    start: int
    step: int = 0


class Loops:
    """Analyses loops, and remembers the invariants of each."""

    def __init__(self) -> None:
        self._invariants: dict[Instruction, frozenset[Path]] = {}

    def source(self, op: Instruction, path: Path = (), fusions: tuple[Instruction, ...] = ()) -> Source:
        """Finds the instruction that computes a value, by looking through the ops that only hand it on."""
        while True:
            if op.opcode == "tuple" and path:
                op, path = op.operands[path[0]], path[1:]
            elif op.opcode == "get-tuple-element":
                op, path = op.operands[0], (op.attrs["index"], *path)
            elif op.opcode == "fusion":
                op, fusions = op.attrs["calls"].root, (*fusions, op)
            elif op.opcode == "parameter" and fusions:
                op, fusions = fusions[-1].operands[op.attrs["number"]], fusions[:-1]
            elif op.opcode in FORWARDING or (op.opcode == "while" and path in self.invariants(op)):
                op = op.operands[0]
            else:
                return Source(op, path, fusions)

    def invariants(self, loop: Instruction) -> frozenset[Path]:
        """Returns the paths of the state's leaves that the body returns as it got them."""
        if loop not in self._invariants:
            body: Computation = loop.attrs["body"]
            self._invariants[loop] = frozenset(
                path for path in loop.shape.paths() if self.source(body.root, path) == (body.parameters[0], path, ())
            )
        return self._invariants[loop]

    def trip_count(self, loop: Instruction) -> int | None:
        """Returns how many times the loop runs, or None if that is not known.

        It is known where the condition compares a constant with an integer that moves by a constant from a constant.
        """
        condition: Computation = loop.attrs["condition"]
        test, _, fusions = self.source(condition.root)
        if condition.effects or test.opcode != "compare" or test.operands[0].shape.kind not in ("signed", "unsigned"):
            return None
        lhs, rhs = (self._counter(loop, self.source(operand, (), fusions)) for operand in test.operands)
        if not lhs or not rhs or bool(lhs.step) == bool(rhs.step):
            return None
        direction = test.attrs["direction"]
        if rhs.step:
            lhs, rhs, direction = rhs, lhs, _MIRRORED.get(direction, direction)
        trips = _trips(lhs, direction, rhs.start)
        return trips if trips is not None and _fits(lhs.start + trips * lhs.step, test.operands[0].dtype) else None

    def _counter(self, loop: Instruction, value: Source) -> _Counter | None:
        if value.instruction.opcode != "parameter":
            return None if (number := _number(value)) is None else _Counter(number)
        start, step = _number(self.source(loop.operands[0], value.path)), self._step(loop, value.path)
        return None if start is None or step is None else _Counter(start, step)

    def _step(self, loop: Instruction, path: Path) -> int | None:
        if path in self.invariants(loop):
            return 0
        body: Computation = loop.attrs["body"]
        update, _, fusions = self.source(body.root, path)
        if update.opcode not in ("add", "subtract"):
            return None
        terms = [self.source(operand, (), fusions) for operand in update.operands]
        for counter, amount in [terms, terms[::-1]] if update.opcode == "add" else [terms]:
            if counter == (body.parameters[0], path, ()) and (number := _number(amount)) is not None:
                return number if update.opcode == "add" else -number
        return None


def _number(value: Source) -> int | None:
    op = value.instruction
    return int(array_of(op.attrs["literal"], op.shape).item()) if op.opcode == "constant" else None


def _trips(counter: _Counter, direction: str, bound: int) -> int | None:
    """Counts the steps until the counter fails its comparison with the bound, as if integers never wrapped."""
    distance, step = bound - counter.start, counter.step
    if step < 0:
        distance, step, direction = -distance, -step, _MIRRORED.get(direction, direction)
    if direction == "NE":
        return distance // step if distance >= 0 and distance % step == 0 else None
    if direction not in ("LT", "LE"):
        return None
    trips = max(0, -(-(distance + (direction == "LE")) // step))
    return trips if trips < 1 << 63 else None


def _fits(number: int, dtype: str) -> bool:
    least, most = ELEMENT_TYPES[dtype].integer_limits
    return least <= number <= most
