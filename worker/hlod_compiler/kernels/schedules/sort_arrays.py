"""Holds what the merge sort and the radix sort share: the form of their fusions, and their operands in memory."""

from collections.abc import Sequence
from dataclasses import dataclass

from hlod_compiler.hlo.graph import Computation, Instruction
from hlod_compiler.kernels.buffers import Buffer
from hlod_compiler.kernels.indices import variable
from hlod_compiler.kernels.numbers import Element, Number, numbers_in
from hlod_compiler.kernels.schedules.grid import Thread
from hlod_compiler.passes.sorting.fusions import WIDEST_ELEMENT, element_bytes
from hlod_ir.diagnostics import require


def sort_behind(schedule: str, results: Sequence[Instruction]) -> tuple[Instruction, list[int]]:
    """Gives the sort that makes these results, and their numbers among its own. Raises a Fault if there is none."""
    ops, widest = [x.operands[0] if x.opcode == "get-tuple-element" else x for x in results], WIDEST_ELEMENT[schedule]
    require(len(set(ops)) == 1 and ops[0].opcode == "sort", f"the results of a {schedule} must be those of one sort")
    operands = ops[0].operands
    require(ops[0].attrs["dimensions"] == (operands[0].shape.rank - 1,), f"a {schedule} sorts the last dimension")
    require(operands[0].shape.size, f"a {schedule} needs at least one element")
    require(
        element_bytes(operands) <= widest, f"the operands of a {schedule} may have {widest} bytes an element in all"
    )
    return ops[0], [result.attrs.get("index", 0) for result in results]


@dataclass(frozen=True)
class Arrays:
    """Holds the operands of a sort in one kind of memory. An element of the sort has a value in each."""

    thread: Thread
    buffers: Sequence[Buffer]
    comparator: Computation

    def load(self, at: Number) -> list[Element]:
        return [buffer.load(variable(at.value, buffer.shape.size)) for buffer in self.buffers]

    def store(self, at: Number, element: Sequence[Element]) -> None:
        for buffer, value in zip(self.buffers, element, strict=True):
            buffer.store(variable(at.value, buffer.shape.size), value)

    def is_before(self, a: Sequence[Element], b: Sequence[Element]) -> Number:
        pairs = [value for pair in zip(a, b, strict=True) for value in pair]
        return numbers_in(self.thread.emitter.call(self.comparator, pairs))[0]
