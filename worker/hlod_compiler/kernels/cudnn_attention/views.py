"""Sees an array in a fusion as a strided view of another, through the ops that only move its elements.

The attention pass's `Axis` serves for a run of elements: here its stride is the one in the source's memory.
"""

from collections.abc import Sequence
from typing import NamedTuple

from hlod_compiler.hlo.graph import Instruction
from hlod_compiler.passes.attention.axes import MOVES, Axis, Mismatch, Order, by_dimension, joined, order_after

_STRIDED = (*MOVES, "broadcast", "slice")


class View(NamedTuple):
    """An array as strides into its source.

    The source of an iota's view counts as the numbers 0, 1, 2 and so on, so its strides give its values.
    """

    source: Instruction
    offset: int
    parts: list[Order]  # the runs that make up each dimension, major first

    @property
    def last_stride(self) -> int:
        if len(self.parts[-1]) != 1:
            raise Mismatch
        return self.parts[-1][0].stride


class Moved(NamedTuple):
    """An op that moves nothing itself, and the moves that follow it."""

    op: Instruction
    moves: tuple[Instruction, ...]

    @classmethod
    def of(cls, x: Instruction, then: tuple[Instruction, ...] = ()) -> "Moved":
        while x.opcode in _STRIDED:
            x, then = x.operands[0], (x, *then)
        return cls(x, then)

    def operand(self, number: int) -> "Moved":
        """Gives an operand of an elementwise op, moved as its result is."""
        if self.op.operands[number].dims != self.op.dims:
            raise Mismatch
        return Moved.of(self.op.operands[number], self.moves)

    def view(self) -> View:
        op, offset, order = self.op, 0, run(self.op.shape.size, 1)
        if op.opcode == "iota":
            order = joined(run(size, int(d == op.attrs["iota_dimension"])) for d, size in enumerate(op.dims))
        for move in self.moves:
            if move.opcode == "slice":
                start, order = _sliced(move, by_dimension(order, move.operands[0].dims))
                offset += start
            elif move.opcode == "broadcast":
                parts = dict(zip(move.attrs["dimensions"], by_dimension(order, move.operands[0].dims), strict=True))
                order = joined(parts.get(d) or run(size, 0) for d, size in enumerate(move.dims))
            else:
                order = order_after(move, order)
        return View(op, offset, by_dimension(order, (op, *self.moves)[-1].dims))


def run(size: int, stride: int) -> Order:
    return (Axis(0, stride, size),) if size != 1 else ()


def _sliced(op: Instruction, parts: Sequence[Order]) -> tuple[int, Order]:
    offset, kept = 0, []
    for part, (start, _, step), size, whole in zip(parts, op.attrs["slice"], op.dims, op.operands[0].dims, strict=True):
        if size != whole and len(part) != 1:
            raise Mismatch
        offset += start * part[0].stride if start else 0
        kept.append(part if size == whole else run(size, step * part[0].stride))
    return offset, joined(kept)
