"""Brings tiles of attention's operands into shared memory, and from there into the tensor cores' fragments."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

from hlod_compiler.hlo.graph import Instruction, postorder
from hlod_compiler.hlo.shapes import Shape
from hlod_compiler.kernels import tiles
from hlod_compiler.kernels.buffers import Buffer
from hlod_compiler.kernels.indices import ZERO, Index, lane, position_of
from hlod_compiler.kernels.movement import stored_position
from hlod_compiler.kernels.numbers import Number, when, where
from hlod_compiler.kernels.positions import lies_in, repeat, repeat_in_groups
from hlod_compiler.kernels.schedules.fragments import load_fragments
from hlod_compiler.kernels.schedules.grid import Thread, ceil_div
from hlod_compiler.passes.fusion.spaces import transposition_of

FRAGMENT = 16  # rows and columns of what one `load_matrices` reads
_RUN = 8  # halves in one copy. Each line is also padded by as many, so that eight lines lie in different banks
_MOST_UNROLLED = 16

T = TypeVar("T")


@dataclass(frozen=True)
class Tile:
    """A tile is some rows of an operand [batch, rows, features]. Rows and features beyond its own are zeros."""

    op: Instruction
    rows: int
    stages: int  # tiles that shared memory holds at once

    @property
    def width(self) -> int:
        return ceil_div(self.op.dims[2], FRAGMENT) * FRAGMENT

    @cached_property
    def is_transposed(self) -> bool:
        """Says whether rows, and not features, seem to be neighbours in memory. The tile then lies so too."""
        return sum(transposition_of(op) is not None for op in postorder([self.op])) == 1

    @cached_property
    def shape(self) -> Shape:
        lines, length = self._oriented(self.rows, self.width)
        return Shape(self.op.dtype, (self.stages, lines, length + _RUN))

    def fetch(
        self,
        thread: Thread,
        buffer: Buffer,
        stage: Index,
        batch: Index,
        first: Index,
        aligned: bool,
        is_rare: bool = False,
    ) -> None:
        """Starts to fill a stage. What is not a plain copy of aligned bytes is computed here and now.

        A fetch that is rare gets the shortest code, and not the fastest.
        """
        builder, dims = thread.builder, self.op.dims
        lines, length = self._oriented(self.rows, self.width)
        lanes = math.gcd(_RUN, self._oriented(*dims[1:])[1]) if aligned else 1
        count = lines * length // lanes

        def copy(turn: Index) -> None:
            item = turn * thread.block_size + thread.number
            line, along = divmod(item.confined(count) * lanes + lane(lanes), length)
            row, feature = self._oriented(line, along)
            exists = lies_in(builder, first + row, dims[1]) & lies_in(builder, feature, dims[2])
            position = position_of([batch, (first + row).confined(dims[1]), feature.confined(dims[2])], dims)
            target = position_of([stage, line, along], self.shape.dims)
            with when(lies_in(builder, item, count)):
                number, stored = stored_position(thread.emitter, self.op, position) or (0, ZERO)
                source, start, chunk = thread.inputs[number], target.first_lane(), stored.chunk()
                if lanes == _RUN and start and chunk and not source.shape.layout:
                    tiles.copy_async(buffer, start, source, chunk * _RUN, None if exists.constant else exists)
                else:
                    buffer.store(target, where(exists, thread.emitter.number(self.op, position), 0))

        turns = ceil_div(count, thread.block_size)
        if is_rare or turns > _MOST_UNROLLED:
            repeat_in_groups(builder, turns, copy, 1 if is_rare else _MOST_UNROLLED // 2)
        else:
            repeat(builder, turns, copy, turns)

    def fragments(self, thread: Thread, buffer: Buffer, at: tuple[Index, Index, Index], role: str) -> list[Number]:
        """Reads the 16 x 16 elements from a stage, a row and a feature on, for one of three roles in `mma`.

        "left" gives a left operand. "keys" gives two right ones, summed over features, and "values" two over rows.
        """
        stage, row, feature = at
        along_first, transposed = (role == "keys") != self.is_transposed, (role == "values") != self.is_transposed
        corner = stage, *self._oriented(row, feature)
        return load_fragments(thread, buffer, corner, along_first=along_first, transposed=transposed)

    def _oriented(self, row: T, feature: T) -> tuple[T, T]:
        return (feature, row) if self.is_transposed else (row, feature)
