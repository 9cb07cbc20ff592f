"""What all schedules share: the thread whose code they write, and how its work is dealt out."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

from hlod_compiler.hlo.graph import Instruction, postorder
from hlod_compiler.kernels.buffers import Buffer
from hlod_compiler.kernels.builder import Builder
from hlod_compiler.kernels.emitter import Emitter
from hlod_compiler.kernels.indices import Index
from hlod_compiler.kernels.numbers import Number, when
from hlod_compiler.kernels.positions import lies_in, opaque, repeat
from hlod_compiler.kernels.schedules.config import Config
from hlod_compiler.passes.fusion.spaces import keeps_order

Results = Sequence[tuple[Instruction, int]]  # each with the number of its output


@dataclass(frozen=True, slots=True)
class Thread:
    emitter: Emitter
    inputs: Sequence[Buffer]
    outputs: Sequence[Buffer]
    block: Index
    number: Index  # in its block
    block_size: int

    @property
    def builder(self) -> Builder:
        return self.emitter.builder

    @contextmanager
    def item_of_grid(self, count: int) -> Iterator[Index]:
        """One of `count` items for each thread of the grid. Spare threads skip the body."""
        item = self.block * self.block_size + self.number
        with when(lies_in(self.builder, item, count)):
            yield opaque(self.builder, item, count, known=True)

    def share(self, count: int, body: Callable[[Index], None], unrolled: int = 1) -> None:
        """Deals `count` items, a multiple of the block's size, to the threads of the block.

        Up to `unrolled` turns are written out, which lets their loads be in flight together.
        """
        turns = count // self.block_size
        repeat(self.builder, turns, lambda turn: body(turn * self.block_size + self.number), unrolled)

    def barrier(self) -> None:
        if self.block_size > 1:
            self.builder.barrier()

    def write(self, results: Results, position: Index, condition: Number | None = None) -> None:
        """Reads all before it writes any, since an output may lie in an input's buffer."""
        elements = [self.emitter.element(op, position) for op, _ in results]
        with when(condition if condition and results else Number.of(self.builder, True, "pred")):
            for (_, output), element in zip(results, elements, strict=True):
                self.outputs[output].store(position, element)


class Schedule(Protocol):
    """One that may use over 48 KiB of shared memory also has `shared_bytes`, its total, which the launch asks for.

    One whose dots run on them has `tensor_cores`. One that has `resident_blocks` tells ptxas to budget the registers
    for that many blocks on a multiprocessor.
    """

    name: str
    config: Config
    blocks: int
    threads: int

    def alternatives(self) -> Iterable[Config]:
        """Other configs that are right for the same work, the likeliest to be faster first."""

    def emit(self, thread: Thread) -> None: ...


@runtime_checkable
class Part(Protocol):
    """A schedule that can share a kernel with others."""

    @property
    def results(self) -> Results: ...


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def power_of_two_above(n: int) -> int:
    return 1 << (n - 1).bit_length()


def power_of_two_below(n: int) -> int:
    return 1 << n.bit_length() - 1


def first_reorderings(roots: Sequence[Instruction]) -> list[Instruction]:
    """The ops that are computed at the roots' own positions, but read their operands at others."""
    reached = set(roots)
    found = []
    for op in reversed(postorder(roots)):
        if op in reached and op.operands and keeps_order(op):
            reached.update(op.operands)
        elif op in reached and op.opcode != "parameter":
            found.append(op)
    return found


def run_length(roots: Sequence[Instruction]) -> int:
    """A length such that every aligned run of it stays in one row, wherever rows matter."""
    length = roots[0].shape.size
    for op in first_reorderings(roots):
        if op.opcode != "broadcast" or op.operands[0].shape.size > 1:
            length = math.gcd(length, *[size for size in op.dims if size != 1][-1:])
    return length
