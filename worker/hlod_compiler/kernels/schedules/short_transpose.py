"""Transposes arrays with one short side, such as an image's channels. Both sides are accessed in vectors.

Take `u8[512,3,50176]` to `bf16[512,50176,3]`, with 8 lanes. A thread loads 8 pixels from each of the 3 planes, and
rearranges them in its registers into the 3 vectors in which they lie side by side. Those pass through shared memory,
so that a warp writes 512 bytes in a row. In the other direction a thread loads its 3 neighbouring vectors directly,
since the cache keeps the rest of each sector for its next load.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from hlod_compiler.hlo.graph import Instruction, postorder
from hlod_compiler.hlo.shapes import Shape
from hlod_compiler.kernels.buffers import shared_buffers
from hlod_compiler.kernels.indices import Index, lane, position_of
from hlod_compiler.kernels.numbers import Number
from hlod_compiler.kernels.positions import lies_in, opaque
from hlod_compiler.kernels.schedules.config import Config, Machine
from hlod_compiler.kernels.schedules.grid import Results, Thread, ceil_div
from hlod_compiler.passes.fusion.spaces import NARROWEST_TILE, merged_dimensions

_FEWEST_ELEMENTS = 1 << 16  # below this, a plain loop is over as soon
_MOST_OPS = 400  # in a thread, which has a copy of the fusion for each plane
_MOST_LANES = 8
_SHARED_BYTES = 40 << 10


class Planes(NamedTuple):
    """One side of the transpose is [batch, count, length], and the other is [batch, length, count]."""

    op: Instruction
    sizes: tuple[int, int, int]
    interleaves: bool  # whether the operand has the planes
    lanes: int


def planes_of(machine: Machine, op: Instruction, roots: Sequence[Instruction]) -> Planes | None:
    """Gives the planes of a transpose that swaps a short and a long dimension at the end, if it can use vectors."""
    if machine.is_host or op.opcode != "transpose" or op.shape.size < _FEWEST_ELEMENTS:
        return None
    sizes, order = merged_dimensions(op)
    if order not in ((1, 0), (0, 2, 1)):
        return None
    (count, length), size = sorted(sizes[-2:]), op.shape.size
    lanes = math.gcd(machine.lane_choices(roots, size, length)[0], _MOST_LANES)
    while Shape(op.dtype, (machine.threads, count | 1, lanes)).nbytes > _SHARED_BYTES and lanes > 1:
        lanes //= 2
    if lanes == 1 or count >= NARROWEST_TILE or count * len(postorder(roots)) > _MOST_OPS:
        return None
    return Planes(op, (size // (count * length), count, length), sizes[-2] == count, lanes)


class ShortTranspose:
    name = "short transpose"

    def __init__(self, machine: Machine, planes: Planes, results: Results, config: Config | None = None) -> None:
        self.machine, self.planes, self.op, self.results = machine, planes, planes.op, results
        self.config = config or Config(machine.threads, planes.lanes)
        self.threads, self.lanes, self.count = self.config.threads, self.config.lanes, planes.sizes[1]
        self.groups = self.op.shape.size // (self.count * self.lanes)  # a thread's group has a vector of each plane
        self.blocks = ceil_div(self.groups, self.threads)

    def alternatives(self) -> Iterator[Config]:
        for threads in self.machine.block_sizes(128):
            yield from (Config(threads, lanes) for lanes in (self.planes.lanes, self.planes.lanes // 2) if lanes > 1)

    def emit(self, thread: Thread) -> None:
        if self.planes.interleaves:
            self._interleave(thread)
            return
        with thread.item_of_grid(self.groups) as group:
            flat = self._load(thread, [self._vector(group * self.count + n) for n in range(self.count)])
            for n in range(self.count):
                self._write(thread, self._in_plane(group, n), _vector_of(flat[n :: self.count]))

    def _interleave(self, thread: Thread) -> None:
        builder, first = thread.builder, thread.block * self.threads
        pitch = self.count | 1  # vectors from one thread's to the next one's, which then lie in other banks
        (tile,) = shared_buffers(builder, [self.op.dtype], self.threads * pitch * self.lanes)
        group = opaque(builder, first + thread.number, self.groups)
        planar = self._load(thread, [self._in_plane(group, n) for n in range(self.count)])
        flat = [x for n in range(self.lanes) for x in planar[n :: self.lanes]]
        for n in range(self.count):
            tile.store(self._vector(thread.number * pitch + n), _vector_of(flat[n * self.lanes :][: self.lanes]))

        def write(item: Index) -> None:
            (owner, n), vectors = divmod(item, self.count), self.groups * self.count
            position = self._vector(opaque(builder, first * self.count + item, vectors))
            thread.emitter.remember(self.op, position, [tile.load(self._vector(owner * pitch + n))])
            thread.write(self.results, position, lies_in(builder, first * self.count + item, vectors))

        thread.barrier()
        thread.share(self.threads * self.count, write, self.count)

    def _vector(self, number: Index) -> Index:
        return number * self.lanes + lane(self.lanes)

    def _in_plane(self, group: Index, plane: int) -> Index:
        batch, pixel = divmod(self._vector(group), self.planes.sizes[2])
        return position_of([batch, Index((), plane), pixel], self.planes.sizes)

    def _load(self, thread: Thread, positions: Sequence[Index]) -> list[Number]:
        """Gives the lanes of the operand's vectors at these positions, one vector after the other."""
        vectors = [thread.emitter.number(self.op.operands[0], position) for position in positions]
        return [x.holding(thread.builder.lane(x.value, n)) for x in vectors for n in range(self.lanes)]

    def _write(self, thread: Thread, position: Index, element: Number) -> None:
        thread.emitter.remember(self.op, position, [element])
        thread.write(self.results, position)


def _vector_of(scalars: Sequence[Number]) -> Number:
    return scalars[0].holding(scalars[0].builder.from_lanes([x.value for x in scalars]))
