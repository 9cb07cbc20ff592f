"""Transposes through tiles of shared memory, so that both the reads and the writes are of neighbouring elements.

Take `f32[4096,1024]` to `f32[1024,4096]`, with 256 threads, 4 lanes and a tile of 32. A block reads a square of 32 by
32: eight threads take 128 bytes of each row, and put them in shared memory. After a barrier, each thread fetches four
elements of one column from there, and eight threads write 128 bytes of a row of the result. The tile's rows are 33
elements apart, so that the elements of a column lie in different banks. At the array's edge, a thread reads the nearest
element that exists, and writes nothing.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import accumulate

from hlod_compiler.hlo.graph import Instruction
from hlod_compiler.hlo.shapes import Shape, pick
from hlod_compiler.kernels.buffers import shared_buffers
from hlod_compiler.kernels.indices import Index, coordinates, lane, position_of
from hlod_compiler.kernels.positions import lies_in
from hlod_compiler.kernels.schedules.config import WARP, Config, Machine
from hlod_compiler.kernels.schedules.grid import Results, Thread, ceil_div
from hlod_compiler.passes.fusion.spaces import Transposition

_MOST_LANES = 8
_SHARED_BYTES = 40 << 10  # every card gives a block 48 KiB without being asked


class TiledTranspose:
    name = "tiled transpose"

    def __init__(
        self,
        machine: Machine,
        space: Transposition,
        transposes: Sequence[Instruction],
        results: Results,
        config: Config | None = None,
    ) -> None:
        self.machine, self.space, self.results = machine, space, results
        self.read_along, self.written_along = len(space.sizes) - 1, space.order[-1]
        extent = math.gcd(_MOST_LANES, space.sizes[self.read_along], space.sizes[self.written_along])
        lanes = machine.lanes([op for op, _ in results], math.prod(space.sizes), extent)
        self.config = config or Config(machine.threads, lanes, tile=WARP if machine.is_host else max(WARP, 8 * lanes))
        self.lanes, self.side = self.config.lanes, self.config.tile
        self.pitch = self.side + 1  # a column then lies in every bank of shared memory
        used = accumulate(Shape(op.dtype, (self.side, self.pitch)).nbytes for op in transposes)
        self.transposes = [op for op, total in zip(transposes, used, strict=True) if total <= _SHARED_BYTES]
        tiled = (self.read_along, self.written_along)
        self.grid = [ceil_div(size, self.side) if d in tiled else size for d, size in enumerate(space.sizes)]
        self.threads, self.blocks = self.config.threads, math.prod(self.grid)

    def alternatives(self) -> Iterator[Config]:
        for threads in self.machine.block_sizes(128, 512):
            for tile in (32, 64, 16):
                fits = sum(Shape(op.dtype, (tile, tile + 1)).nbytes for op in self.transposes) <= _SHARED_BYTES
                if fits and tile * tile % (threads * self.lanes) == 0:
                    yield Config(threads, self.lanes, tile=tile)

    def emit(self, thread: Thread) -> None:
        emitter, builder, (sizes, order) = thread.emitter, thread.builder, self.space
        tiles = shared_buffers(builder, [op.dtype for op in self.transposes], self.side * self.pitch)

        def read(item: Index) -> None:
            row, column = self._in_tile(item)
            position = position_of(self._confined(self._in_operand(thread, row, column)), sizes)
            for op, tile in zip(self.transposes, tiles, strict=True):
                tile.store(row * self.pitch + column, emitter.element(op.operands[0], position))

        def write(item: Index) -> None:
            column, row = self._in_tile(item)
            at = self._in_operand(thread, row, column)
            position = position_of([self._confined(at)[d] for d in order], pick(sizes, order))
            for op, tile in zip(self.transposes, tiles, strict=True):
                emitter.remember(op, position, [tile.load(row * self.pitch + column)])
            across, down = (lies_in(builder, at[d], sizes[d]) for d in (self.read_along, self.written_along))
            thread.write(self.results, position, across & down)

        thread.share(self.side * self.side // self.lanes, read)
        thread.barrier()
        thread.share(self.side * self.side // self.lanes, write)

    def _in_tile(self, item: Index) -> tuple[Index, Index]:
        return divmod(item * self.lanes + lane(self.lanes), self.side)

    def _in_operand(self, thread: Thread, row: Index, column: Index) -> list[Index]:
        at = coordinates(thread.block, self.grid)
        at[self.written_along] = at[self.written_along] * self.side + row
        at[self.read_along] = at[self.read_along] * self.side + column
        return at

    def _confined(self, at: Sequence[Index]) -> list[Index]:
        return [coordinate.confined(size) for coordinate, size in zip(at, self.space.sizes, strict=True)]
