"""Threads that combine their partial results: by shuffles within a warp, and through shared memory across warps."""

from collections.abc import Callable
from functools import partial, reduce

from hlod_compiler.kernels.buffers import shared_buffers
from hlod_compiler.kernels.builder import lanes_of
from hlod_compiler.kernels.indices import Index, coordinates, lane
from hlod_compiler.kernels.numbers import Element, map_values, when, widest
from hlod_compiler.kernels.positions import is_zero
from hlod_compiler.kernels.schedules.config import WARP
from hlod_compiler.kernels.schedules.grid import Thread
from hlod_ir.core import Value
from hlod_ir.types import I32

Combine = Callable[[list[Element], list[Element]], list[Element]]


class Team:
    """Sees a block as [stack, member, side], so members are `member_stride` threads apart. Counts are powers of 2."""

    def __init__(self, thread: Thread, size: int, member_stride: int) -> None:
        self.thread, self.builder, self.size, self.member_stride = thread, thread.builder, size, member_stride
        self.stacks = thread.block_size // (size * member_stride)
        self.in_a_warp = max(1, min(size, WARP // member_stride))
        self.warps = size // self.in_a_warp
        self.stack, self.member, self.side = coordinates(thread.number, (self.stacks, size, member_stride))

    @property
    def number(self) -> Index:
        """Among all the teams of the grid."""
        return (self.thread.block * self.stacks + self.stack) * self.member_stride + self.side

    def combined(self, mine: list[Element], combine: Combine) -> list[Element]:
        """Every member gets the whole team's result."""
        mine = self._butterfly(mine, combine, self.in_a_warp)
        if self.warps == 1:
            return mine
        readers = min(self.warps, self.in_a_warp)
        theirs = zip(*[self._from_other_warps(element, readers) for element in mine], strict=True)
        return self._butterfly(reduce(combine, map(list, theirs)), combine, readers)

    def _from_other_warps(self, mine: Element, readers: int) -> list[Element]:
        """This member's share of what each warp has. `readers` neighbouring members get all of it between them."""
        lanes = widest([mine])
        (slots,) = shared_buffers(self.builder, [mine.dtype], self.stacks * self.warps * self.member_stride * lanes)

        def slot(warp: Index) -> Index:
            return ((self.stack * self.warps + warp) * self.member_stride + self.side) * lanes + lane(lanes)

        with when(is_zero(self.builder, self.member % self.in_a_warp)):
            slots.store(slot(self.member // self.in_a_warp), mine)
        self.thread.barrier()
        theirs = [slots.load(slot(self.member % readers + first)) for first in range(0, self.warps, readers)]
        self.thread.barrier()
        return theirs

    def _butterfly(self, mine: list[Element], combine: Combine, members: int) -> list[Element]:
        for step in range(members.bit_length() - 1):
            mine = combine(mine, map_values(partial(self._of_partner, self.member_stride << step), mine))
        return mine

    def _of_partner(self, distance: int, value: Value) -> Value:
        builder = self.builder
        offset = builder.constant(distance, I32)
        scalars = [builder.lane(value, n) for n in range(lanes_of(value))]
        return builder.from_lanes(
            [builder.add("gpu.shuffle", [x, offset], [x.type], width=WARP).result for x in scalars]
        )
