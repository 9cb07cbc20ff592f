"""Transposes rows that do not start where a vector may. Each row is shifted so that its accesses are vectors.

Take `bf16[8191,6007]` to `bf16[6007,8191]`, with 8 lanes and a tile of 128. To read 128 elements of a row, the block
loads the 17 aligned vectors that cover them. Its part of each row of the result is moved back by up to 7 elements, to
the start of a vector, so the tile in shared memory has 8 more rows. Only a vector that spans two rows of the result is
written element by element.
"""

import math
from collections.abc import Iterator, Sequence

from hlod_compiler.hlo.graph import Instruction, postorder
from hlod_compiler.hlo.shapes import Shape, pick
from hlod_compiler.kernels.buffers import Buffer, shared_buffers
from hlod_compiler.kernels.indices import Index, coordinates, lane, position_of
from hlod_compiler.kernels.numbers import when
from hlod_compiler.kernels.positions import lies_in, opaque, repeat
from hlod_compiler.kernels.schedules.config import Config, Machine
from hlod_compiler.kernels.schedules.grid import Results, Thread, ceil_div
from hlod_compiler.passes.fusion.spaces import Transposition

_MOST_LANES = 8
_SHORTEST_SIDE = 256  # a shorter one is mostly edges
_SHARED_BYTES = 40 << 10
_MOST_OPS = 32  # of the fusion, which is written out for each of a thread's loads


def is_unaligned(machine: Machine, space: Transposition, roots: Sequence[Instruction]) -> bool:
    """Says whether a tiled transpose would have to take a quarter of a vector at a time, or less."""
    sides, lanes = pick(space.sizes, (-1, space.order[-1])), _lanes(machine, space, roots)
    is_suited = not machine.is_host and min(sides) >= _SHORTEST_SIDE and len(postorder(roots)) <= _MOST_OPS
    return is_suited and 4 * math.gcd(lanes, *sides) <= lanes


def _lanes(machine: Machine, space: Transposition, roots: Sequence[Instruction]) -> int:
    return machine.lane_choices(roots, math.prod(space.sizes), _MOST_LANES)[0]


class UnalignedTranspose:
    name = "unaligned transpose"

    def __init__(
        self, machine: Machine, space: Transposition, op: Instruction, results: Results, config: Config | None = None
    ) -> None:
        self.machine, self.space, self.op, self.results = machine, space, op, results
        self.read_along, self.written_along = len(space.sizes) - 1, space.order[-1]
        self.lanes = _lanes(machine, space, [root for root, _ in results])
        self.config = config or Config(machine.threads, self.lanes, tile=self._sides()[0])
        self.threads, self.side = self.config.threads, self.config.tile
        self.shape = self._tile(self.side)
        ends = {self.read_along: 0, self.written_along: self.lanes - 1}
        self.grid = [ceil_div(n + ends[d], self.side) if d in ends else n for d, n in enumerate(space.sizes)]
        self.blocks = math.prod(self.grid)

    def _tile(self, side: int) -> Shape:
        """Gives the tile's shape. A row has room on both sides for the rest of its first and last vectors."""
        return Shape(self.op.dtype, (side + self.lanes, side + 2 * self.lanes + 1))

    def _sides(self) -> list[int]:
        return [side for side in (16 * self.lanes, 8 * self.lanes, 32) if self._tile(side).nbytes <= _SHARED_BYTES]

    def alternatives(self) -> Iterator[Config]:
        for threads in self.machine.block_sizes(512):
            yield from (Config(threads, self.lanes, tile=side) for side in self._sides()[:2])

    def emit(self, thread: Thread) -> None:
        (tile,) = shared_buffers(thread.builder, [self.op.dtype], self.shape.size)
        corner = coordinates(thread.block, self.grid)
        for d in (self.read_along, self.written_along):
            corner[d] *= self.side
        turns = ceil_div(self.shape.dims[0] * (self.side // self.lanes + 1), self.threads)
        thread.share(turns * self.threads, lambda item: self._read(thread, tile, corner, item), unrolled=turns)
        self._read_tail(thread, tile, corner)
        thread.barrier()
        turns = ceil_div(self.side * self.side // self.lanes, self.threads)
        thread.share(turns * self.threads, lambda item: self._write(thread, tile, corner, item))

    def _slot(self, row: Index, column: Index) -> Index:
        """Gives the place in the tile of the element that lies this far from the corner."""
        return position_of([row + self.lanes, column + self.lanes], self.shape.dims)

    def _read(self, thread: Thread, tile: Buffer, corner: Sequence[Index], item: Index) -> None:
        """Reads a vector into the tile. A spare thread repeats the last item, and one past the end the last vector."""
        builder, lanes, sizes, at = thread.builder, self.lanes, self.space.sizes, list(corner)
        across, vectors = self.side // lanes + 1, self.op.shape.size // lanes
        row, n = divmod(item.confined(self.shape.dims[0] * across), across)
        at[self.written_along] = (at[self.written_along] + row - lanes).confined(sizes[self.written_along])
        first, shift = divmod(opaque(builder, position_of(at, sizes), self.op.shape.size, known=True), lanes)
        vector = opaque(builder, first + n, vectors)
        element = thread.emitter.element(self.op.operands[0], vector * lanes + lane(lanes))
        start = opaque(builder, self._slot(row - lanes, (vector - first) * lanes - shift), self.shape.size - lanes + 1)
        tile.store(start + lane(lanes), element)

    def _read_tail(self, thread: Thread, tile: Buffer, corner: Sequence[Index]) -> None:
        """Reads the elements after the array's last whole vector."""
        builder, size, sizes = thread.builder, self.op.shape.size, self.space.sizes
        if tail := size % self.lanes:
            position = thread.number.confined(tail) + (size - tail)
            offsets = [own - start for own, start in zip(coordinates(position, sizes), corner, strict=True)]
            inside = lies_in(builder, thread.number, tail)
            for d, offset in enumerate(offsets):
                before = self.lanes if d == self.written_along else 0
                extent = self.side if d in (self.read_along, self.written_along) else 1
                inside &= lies_in(builder, offset + before, before + extent)
            with when(inside):
                slot = self._slot(offsets[self.written_along], offsets[self.read_along])
                tile.store(slot, thread.emitter.element(self.op.operands[0], position))

    def _write(self, thread: Thread, tile: Buffer, corner: Sequence[Index], item: Index) -> None:
        builder, lanes, (sizes, order), at = thread.builder, self.lanes, self.space, list(corner)
        column, n = divmod(item, self.side // lanes)
        at[self.read_along] += column
        exists = lies_in(builder, at[self.read_along], sizes[self.read_along]) & lies_in(builder, column, self.side)
        size, length = self.op.shape.size, sizes[self.written_along]

        def write(position: Index, row: Index) -> None:
            thread.emitter.remember(self.op, position, [tile.load(self._slot(row, column))])
            thread.write(self.results, position)

        def write_lane(k: Index) -> None:
            with when(lies_in(builder, corner[self.written_along] + row + k, length)):
                write(opaque(builder, (first + n) * lanes + k, size, known=True), row + k)

        with when(exists):
            start = position_of([at[d] for d in order], pick(sizes, order))
            first, shift = divmod(opaque(builder, start, size + lanes, known=True), lanes)
            row = n * lanes - shift
            is_whole = lies_in(builder, corner[self.written_along] + row, length - lanes + 1)
            with when(is_whole):
                write(opaque(builder, first + n, size // lanes, known=True) * lanes + lane(lanes), row + lane(lanes))
            with when(~is_whole):
                repeat(builder, lanes, write_lane)
