"""Brings tiles of a product's operand through shared memory to the tensor cores."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

from hlod_compiler.hlo.shapes import Shape
from hlod_compiler.kernels import tiles
from hlod_compiler.kernels.buffers import Buffer
from hlod_compiler.kernels.conversions import convert_number
from hlod_compiler.kernels.indices import ZERO, Index, lane, position_of
from hlod_compiler.kernels.movement import stored_position
from hlod_compiler.kernels.numbers import Number, when, where
from hlod_compiler.kernels.positions import lies_in, number_of, repeat
from hlod_compiler.kernels.schedules.fragments import load_fragments
from hlod_compiler.kernels.schedules.grid import Thread, ceil_div
from hlod_compiler.kernels.schedules.products.operands import Operand, position_in

STAGES = 3
_RUN = 8  # halves in one copy. Each line is also padded by as many, so that eight lines lie in different banks
_MOST_UNROLLED = 8

T = TypeVar("T")


@dataclass(frozen=True)
class Staged:
    """A tile is `depth` x `width` of the operand. Its lines in shared memory run the way that the operand is stored."""

    operand: Operand
    is_left: bool
    depth: int
    width: int
    ragged: int | None  # the axis, 0 for the depth, along which a tile may start and end anywhere

    @property
    def shape(self) -> Shape:
        lines, length = self._oriented(self.depth, self.width)
        return Shape(self.operand.dtype, (STAGES, lines, length + _RUN))

    def fetch(self, thread: Thread, buffer: Buffer, stage: Index, corner: Sequence[Index], end: Number) -> None:
        """Starts to fill a stage from a matrix, a row and a column on. From `end` on, the ragged axis has zeros."""
        builder, (matrix, *firsts), (_, *sizes) = thread.builder, corner, self.operand.matrices.sizes
        (lines, length), minor = self._oriented(self.depth, self.width), self._oriented(0, 1)[1]
        lanes = 1 if minor == self.ragged or self.operand.storage.lanes == 1 else math.gcd(_RUN, sizes[minor])
        count = lines * length // lanes

        def copy(turn: Index) -> None:
            item = turn * thread.block_size + thread.number
            line, along = divmod(item.confined(count) * lanes + lane(lanes), length)
            if length == 4 * _RUN:  # eight threads fill two such lines, which must be four apart to miss in the banks
                line = line // 8 * 8 + line % 2 * 4 + line // 2 % 4
            at = [first + offset for first, offset in zip(firsts, self._oriented(line, along), strict=True)]
            in_depth, in_width = (
                number_of(builder, x) < end if axis == self.ragged else lies_in(builder, x, sizes[axis])
                for axis, x in enumerate(at)
            )
            target = position_of([stage, line, along], self.shape.dims)
            position = position_in(self.operand.matrices, matrix, *map(Index.confined, at, sizes))
            with when(lies_in(builder, item, count)):
                self._copy(thread, buffer, target, position, in_depth & in_width)

        repeat(builder, ceil_div(count, thread.block_size), copy, _MOST_UNROLLED)

    def _copy(self, thread: Thread, buffer: Buffer, target: Index, position: Index, exists: Number) -> None:
        """Starts to copy a vector into the tile. What is not a plain copy of aligned bytes is computed at once."""
        array, dtype = self.operand.matrices.array, self.operand.dtype
        number, stored = stored_position(thread.emitter, array, position) or (0, ZERO)
        source, start, chunk = thread.inputs[number], target.first_lane(), stored.chunk()
        if stored.lanes == _RUN and start and chunk and array.dtype == dtype and not source.shape.layout:
            tiles.copy_async(buffer, start, source, chunk * _RUN, None if exists.constant else exists)
        else:
            buffer.store(target, where(exists, convert_number(thread.emitter.number(array, position), dtype), 0))

    def fragments(self, thread: Thread, buffer: Buffer, stage: Index, k: int, first: Index) -> list[Number]:
        """Reads 16 x 16 elements, as the fragments of one left operand of `mma` or of two right ones."""
        corner, along_rows = (stage, *self._oriented(ZERO + k, first)), self.operand.storage.along_rows
        along_first = self.is_left == along_rows
        return load_fragments(thread, buffer, corner, along_first=along_first, transposed=along_rows)

    def _oriented(self, down: T, across: T) -> tuple[T, T]:
        return (down, across) if self.operand.storage.along_rows else (across, down)
