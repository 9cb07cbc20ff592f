"""Threads that combine their partial results: by shuffles within a warp, and through shared memory across warps."""

from collections.abc import Callable
from functools import partial, reduce

from hlod_compiler.kernels.buffers import shared_buffers
from hlod_compiler.kernels.builder import lanes_of
from hlod_compiler.kernels.indices import ZERO, Index, coordinates, lane
from hlod_compiler.kernels.numbers import Element, choose, map_values, numbers_in, when, widest
from hlod_compiler.kernels.positions import fold, is_zero, lies_in
from hlod_compiler.kernels.schedules.config import WARP
from hlod_compiler.kernels.schedules.grid import Thread
from hlod_ir.core import Value
from hlod_ir.types import I32

Combine = Callable[[list[Element], list[Element]], list[Element]]


def add(left: list[Element], right: list[Element]) -> list[Element]:
    return [a + b for a, b in zip(numbers_in(left), numbers_in(right), strict=True)]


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
        if readers == 1 and len(mine) == 1:
            return self._warp_by_warp(mine[0], combine)
        theirs = zip(*[self._from_other_warps(element, readers) for element in mine], strict=True)
        return self._butterfly(reduce(combine, map(list, theirs)), combine, readers)

    def scanned(
        self, start: list[Element], mine: list[Element], combine: Combine
    ) -> tuple[list[Element], list[Element]]:
        """Gives `start` combined with what the members before this one have, and with what the whole team has.

        It keeps the members' order, so `combine` need only be associative.
        """
        halves = []  # at each step, the total of the other half of this member's group, and whether that is the first
        for step in range(self.in_a_warp.bit_length() - 1):
            theirs = map_values(partial(self._of_partner, self.member_stride << step), mine)
            is_first = ~is_zero(self.builder, self.member // (1 << step) % 2)
            halves.append((theirs, is_first))
            mine = combine(choose(is_first, theirs, mine), choose(is_first, mine, theirs))
        others = zip(*[self._from_other_warps(x, 1) for x in mine], strict=True) if self.warps > 1 else [tuple(mine)]
        before = total = start
        for warp, its_total in enumerate(others):
            before = choose(lies_in(self.builder, self.member // self.in_a_warp, warp), before, total)
            total = combine(total, list(its_total))
        for theirs, is_first in reversed(halves):
            before = choose(is_first, combine(before, theirs), before)
        return before, total

    def _warp_by_warp(self, mine: Element, combine: Combine) -> list[Element]:
        """Combines in a loop. Written out, all the warps' vectors would wait in registers until the total is used."""
        of_warp = self._shared(mine)

        def step(n: Index, so_far: list[Element]) -> list[Element]:
            return combine(so_far, [of_warp(n + 1)])

        total = fold(self.builder, self.warps - 1, [of_warp(ZERO)], step, widest([mine]), unrolled=1)
        self.thread.barrier()
        return total

    def _from_other_warps(self, mine: Element, readers: int) -> list[Element]:
        """This member's share of what each warp has. `readers` neighbouring members get all of it between them."""
        of_warp = self._shared(mine)
        theirs = [of_warp(self.member % readers + first) for first in range(0, self.warps, readers)]
        self.thread.barrier()
        return theirs

    def _shared(self, mine: Element) -> Callable[[Index], Element]:
        """Gives a way to load what any warp of the team has. A barrier must follow the loads."""
        lanes = widest([mine])
        (slots,) = shared_buffers(self.builder, [mine.dtype], self.stacks * self.warps * self.member_stride * lanes)

        def slot(warp: Index) -> Index:
            return ((self.stack * self.warps + warp) * self.member_stride + self.side) * lanes + lane(lanes)

        with when(is_zero(self.builder, self.member % self.in_a_warp)):
            slots.store(slot(self.member // self.in_a_warp), mine)
        self.thread.barrier()
        return lambda warp: slots.load(slot(warp))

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
