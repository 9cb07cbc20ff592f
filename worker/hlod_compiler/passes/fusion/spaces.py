"""Defines iteration spaces, which say how a kernel goes over its elements: as a reduction, a transpose or a scan.

Fusion groups ops by their spaces, and a kernel picks its schedule by them.
"""

import math
from collections.abc import Container, Sequence
from itertools import groupby
from typing import NamedTuple

from hlod_compiler.hlo.graph import Instruction
from hlod_compiler.hlo.memo import memoized
from hlod_compiler.hlo.ops import ELEMENTWISE
from hlod_compiler.passes.expand.cumulative import window_of

FEW_TO_REDUCE = 4  # one thread combines this many faster than a team could
FEW_TO_SCAN = 16  # up to here, each element adds up all that come before it
NARROWEST_TILE = 16


class Reduction(NamedTuple):
    """An array seen as alternating runs of kept and reduced dimensions. It also describes the broadcast back."""

    sizes: tuple[int, ...]
    is_reduced: tuple[bool, ...]

    @classmethod
    def of(cls, dims: Sequence[int], reduced: Container[int]) -> "Reduction":
        real = [d for d, size in enumerate(dims) if size != 1]
        runs = [(math.prod([dims[d] for d in run]), flag) for flag, run in groupby(real, reduced.__contains__)]
        return cls(tuple([size for size, _ in runs]), tuple([flag for _, flag in runs]))

    def runs(self, reduced: bool) -> list[int]:
        return [size for size, flag in zip(self.sizes, self.is_reduced, strict=True) if flag == reduced]

    @property
    def kept(self) -> int:
        return math.prod(self.runs(reduced=False))

    @property
    def reduced(self) -> int:
        return math.prod(self.runs(reduced=True))

    @property
    def along_rows(self) -> bool:
        return self.is_reduced[-1]

    @property
    def result_sizes(self) -> tuple[int, ...]:
        """Gives the sizes of the arrays that a kernel over this space can write."""
        return math.prod(self.sizes), self.kept


class Transposition(NamedTuple):
    """A transpose that changes the minor dimension, with the dimensions that stay side by side merged."""

    sizes: tuple[int, ...]  # of the operand
    order: tuple[int, ...]

    @property
    def result_sizes(self) -> tuple[int, ...]:
        return (math.prod(self.sizes),)


class Scan(NamedTuple):
    """An array seen as three dimensions, with running totals along the middle one."""

    sizes: tuple[int, int, int]
    reverse: bool

    @property
    def along_rows(self) -> bool:
        return self.sizes[2] == 1

    @property
    def result_sizes(self) -> tuple[int, ...]:
        return (math.prod(self.sizes),)


Space = Reduction | Transposition | Scan


def reduction_of(op: Instruction) -> Reduction | None:
    """Returns the op's space if it is a reduce that threads should work on together."""
    if op.opcode != "reduce" or not op.operands[0].shape.size:
        return None
    return _reduction(op.operands[0].shape.dims, op.attrs["dimensions"])


@memoized
def _reduction(dims: tuple[int, ...], reduced: tuple[int, ...]) -> Reduction | None:
    space = Reduction.of(dims, reduced)
    return space if space.reduced > FEW_TO_REDUCE else None


def scan_of(op: Instruction, longer_than: int = FEW_TO_SCAN) -> Scan | None:
    """Returns the op's space if it is a reduce-window of running totals that threads should work on together."""
    if op.opcode != "reduce-window" or not op.operands[0].shape.size:
        return None
    dims, window = op.operands[0].dims, op.attrs["window"]
    d = next((d for d, part in enumerate(window) if part.size > longer_than), None)
    if d is None or window != window_of(dims, d, reverse=window[d].high > 0):
        return None
    return Scan((math.prod(dims[:d]), dims[d], math.prod(dims[d + 1 :])), window[d].high > 0)


def transposition_of(op: Instruction) -> Transposition | None:
    """Returns the op's space if it is a transpose that should go through tiles."""
    if op.opcode != "transpose" or not op.shape.size:
        return None
    sizes, order = merged_dimensions(op)
    if not order or order[-1] == len(order) - 1 or min(sizes[-1], sizes[order[-1]]) < NARROWEST_TILE:
        return None
    return Transposition(sizes, order)


def merged_dimensions(transpose: Instruction) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Returns the operand's sizes and their new order, with the dimensions that stay side by side merged."""
    return _merged(transpose.operands[0].shape.dims, transpose.attrs["dimensions"])


@memoized
def _merged(dims: tuple[int, ...], order: tuple[int, ...]) -> tuple[tuple[int, ...], tuple[int, ...]]:
    ranks = {d: rank for rank, d in enumerate(d for d, size in enumerate(dims) if size != 1)}
    moved = [d for d in order if d in ranks]
    runs = [[d for _, d in run] for _, run in groupby(enumerate(moved), lambda pair: ranks[pair[1]] - pair[0])]
    before = sorted(runs)
    return tuple([math.prod([dims[d] for d in run]) for run in before]), tuple(map(before.index, runs))


def is_relabelling(op: Instruction) -> bool:
    """Says whether the op gives its operand's elements in their order, only under other dimensions."""
    if op.opcode not in ("transpose", "broadcast"):
        return op.opcode == "reshape"
    if op.shape.size != op.operands[0].shape.size:
        return False
    sizes = (op if op.opcode == "transpose" else op.operands[0]).dims
    moved = [d for d, size in zip(op.attrs["dimensions"], sizes, strict=True) if size != 1]
    return moved == sorted(moved)


def keeps_order(op: Instruction) -> bool:
    """Says whether the op's nth element needs just the nth element of each operand."""
    if op.opcode in ELEMENTWISE or op.opcode == "copy":
        return True
    return op.dims == op.operands[0].dims if op.opcode == "bitcast-convert" else is_relabelling(op)


def domain_of(op: Instruction) -> int:
    """Returns the number of elements in each of the op's results."""
    return (op.shape.elements[0] if op.shape.elements else op.shape).size


def broadcast_space(op: Instruction) -> Reduction | None:
    """Returns the space of the reduction that would undo a broadcast, or None if the broadcast also transposes."""
    return _undoing(op.operands[0].shape.dims, op.shape.dims, op.attrs["dimensions"])


@memoized
def _undoing(source: tuple[int, ...], dims: tuple[int, ...], kept: tuple[int, ...]) -> Reduction | None:
    mapped = [d for d, size in zip(kept, source, strict=True) if size != 1]
    return Reduction.of(dims, set(range(len(dims))).difference(mapped)) if mapped == sorted(mapped) else None
