"""Sorts rows stably by merging. One launch sorts tiles in shared memory, and each later one doubles the sorted runs.

Take `f32[200000]`, with 512 threads of 17 elements each. In the first launch a thread puts its 17 in order, by
counting for each how many others go before it. Nine levels of merges then make a run of 8,704. At each level a thread
finds where its 17 results start, and merges them into the other half of shared memory. The count is odd so that
neighbouring threads store to different banks.

The 23 runs take 5 more launches, which go back and forth between the result and a second buffer. In these, a block
finds which parts of two runs make its tile of the result, loads them, and merges them as above.
"""

from collections.abc import Iterator, Sequence
from itertools import combinations

from hlod_compiler.hlo.graph import Computation
from hlod_compiler.hlo.shapes import Shape
from hlod_compiler.kernels.buffers import Buffer, shared_arrays, shared_bytes_of
from hlod_compiler.kernels.indices import ZERO, Index, variable
from hlod_compiler.kernels.numbers import Element, Number, loop, numbers_in, when, where
from hlod_compiler.kernels.positions import is_zero, lies_in, number_of
from hlod_compiler.kernels.schedules.config import WARP, Config, Machine
from hlod_compiler.kernels.schedules.grid import Schedule, Thread, ceil_div, power_of_two_above
from hlod_compiler.kernels.schedules.merge_path import Runs, rounds_to_search
from hlod_compiler.kernels.schedules.sort_arrays import Arrays, sort_behind
from hlod_compiler.kernels.schedules.teams import Team
from hlod_compiler.passes.fusion.in_place import results_of
from hlod_compiler.passes.sorting.fusions import MERGE_SORT, tile_capacity
from hlod_ir.diagnostics import require

_MOST_ITEMS, _FEW_ITEMS = 17, 7  # of one thread
_MOST_THREADS, _MERGING_THREADS = 512, 256


def merge_sort(machine: Machine, computation: Computation, config: Config | None) -> Sequence[Schedule]:
    sort = _Sort(machine, computation, config)
    return [SortTiles(sort), *(MergeRuns(sort, number) for number in range(sort.passes))]


class _Sort:
    """Holds what the launches share. A config's `unroll` is the number of elements that a thread merges."""

    def __init__(self, machine: Machine, computation: Computation, config: Config | None) -> None:
        self.machine, (self.op, self.results) = machine, sort_behind(MERGE_SORT, results_of(computation))
        self.length, self.size = self.op.operands[0].dims[-1], self.op.operands[0].shape.size
        self.capacity = tile_capacity(self.op.operands, machine.target)
        self.has_second_buffer = self.results == [*range(len(self.op.operands))] * 2
        require(
            self.has_second_buffer or self.length <= self.capacity,
            f"a merge sort of rows longer than {self.capacity} must store all its results twice, to have room to work",
        )
        is_small = self.size <= 4 * machine.target.resident_threads  # then threads are to spare
        self.config = config or self.config_with(_FEW_ITEMS if is_small and not self.has_second_buffer else _MOST_ITEMS)
        self.passes = (ceil_div(self.length, self.config.tile) - 1).bit_length()

    def config_with(self, items: int, shrink: int = 1) -> Config:
        """Gives a config in which a thread has about that many items."""
        if self.length <= self.capacity:
            members = min(ceil_div(self.length, items * WARP) * WARP, _MOST_THREADS)
            items = ceil_div(self.length, members) | 1
        else:
            members = max(min(power_of_two_above(ceil_div(self.capacity // shrink, items + 2)), _MOST_THREADS), WARP)
            items = max(min(items, self.capacity // members) - 1, 0) | 1
        return Config(1 if self.machine.is_host else members, unroll=items, tile=members * items)

    def outputs(self, thread: Thread, passes_to_come: int) -> list[tuple[int, Buffer]]:
        """Gives the buffers that a launch writes, each with the number of its operand."""
        pairs, count = list(zip(self.results, thread.outputs, strict=True)), len(self.op.operands)
        return pairs[passes_to_come % 2 * count :][:count] if self.has_second_buffer else pairs


class _Launch:
    """A block makes one tile of one row. Its shared memory has two halves, and a merge goes from one to the other."""

    name = "merge sort"

    def __init__(self, sort: _Sort, tile: int, passes_to_come: int) -> None:
        self.sort, self.config, self.passes_to_come = sort, sort.config, passes_to_come
        self.items, self.tile, self.tiles = sort.config.unroll, tile, ceil_div(sort.length, tile)
        self.threads = 1 if sort.machine.is_host else tile // self.items
        self.blocks = sort.size // sort.length * self.tiles
        self.half = tile + self.items  # a merge may read past its runs
        self.shapes = [*(Shape(x.dtype, (2 * self.half,)) for x in sort.op.operands), Shape("s64", (2,))]
        self.shared_bytes = shared_bytes_of(self.shapes)

    def alternatives(self) -> Iterator[Config]:
        yield from map(self.sort.config_with, (_MOST_ITEMS, 11, _FEW_ITEMS))
        yield self.sort.config_with(_MOST_ITEMS, shrink=2)

    def _shared(self, thread: Thread) -> tuple[Arrays, Buffer]:
        *halves, splits = shared_arrays(thread.builder, self.shapes)
        return Arrays(thread, halves, self.sort.op.attrs["to_apply"]), splits

    def _place(self, thread: Thread) -> tuple[Number, Number, Number]:
        """Gives where the block's row starts, where its tile starts in that row, and the tile's length."""
        builder, (row, tile) = thread.builder, divmod(thread.block, self.tiles)
        builder.largest_index = max(builder.largest_index, self.sort.size + 2 * self.sort.length)
        start = number_of(builder, tile * self.tile)
        return number_of(builder, row * self.sort.length), start, (self.sort.length - start).min(self.tile)

    def _write(self, thread: Thread, shared: Arrays, half: Number, start: Number, count: Number) -> None:
        def write(slot: Index) -> None:
            at = number_of(thread.builder, slot)
            element = shared.load(half + at)
            with when(at < count):
                for operand, output in self.sort.outputs(thread, self.passes_to_come):
                    output.store(variable((start + at).value, self.sort.size), element[operand])

        thread.barrier()
        thread.share(self.tile, write, self.items)


class SortTiles(_Launch):
    def __init__(self, sort: _Sort) -> None:
        super().__init__(sort, sort.config.tile, sort.passes)
        self.levels = (ceil_div(min(self.tile, sort.length), self.items) - 1).bit_length()

    def emit(self, thread: Thread) -> None:
        (shared, _), (row, start, count) = self._shared(thread), self._place(thread)

        def read(slot: Index) -> None:
            at = number_of(thread.builder, slot)
            position = variable((row + start + at.min(count - 1)).value, self.sort.size)
            shared.store(at, [thread.emitter.element(x, position) for x in self.sort.op.operands])

        def merge_level(level: Number, _: list[Element]) -> list[Element]:
            thread.barrier()
            thread.share(self.tile // self.items, lambda member: self._merge(shared, member, level, count))
            return []

        thread.share(self.tile, read, self.items)
        thread.barrier()
        thread.share(self.tile // self.items, lambda member: self._sort_own(shared, member, count))
        loop(count.like(self.levels), [], merge_level)
        self._write(thread, shared, count.like(self.levels % 2 * self.half), row + start, count)

    def _sort_own(self, shared: Arrays, member: Index, count: Number) -> None:
        """Sorts one thread's items. Places past the row's end stay where they are."""
        first = number_of(count.builder, member * self.items)
        own, existing = [shared.load(first + n) for n in range(self.items)], count - first
        places = [first + n for n in range(self.items)]
        for a, b in combinations(range(self.items), 2):
            passes = (shared.is_before(own[b], own[a]) & (existing > b)).resized("index")
            places[a], places[b] = places[a] + passes, places[b] - passes
        for place, element in zip(places, own, strict=True):
            shared.store(place, element)

    def _merge(self, shared: Arrays, member: Index, level: Number, count: Number) -> None:
        own, source = number_of(count.builder, member), (level & 1) * self.half
        first, start = own * self.items, (own >> level + 1 << level + 1) * self.items
        with when(first < count):
            runs = Runs.at(shared, source + start, level.like(self.items) << level, count - start)
            runs.merge(first - start, self.items, level + self.items.bit_length(), self.half - source + first)


class MergeRuns(_Launch):
    """Merges pairs of runs. Its blocks are small, so that more of them overlap their searches, loads and merges."""

    def __init__(self, sort: _Sort, number: int) -> None:
        super().__init__(sort, min(sort.config.tile, _MERGING_THREADS * sort.config.unroll), sort.passes - number - 1)
        self.run = sort.config.tile << number

    def emit(self, thread: Thread) -> None:
        (shared, splits), (row, start, count) = self._shared(thread), self._place(thread)
        given = [buffer for _, buffer in self.sort.outputs(thread, self.passes_to_come + 1)]
        first = start.apply("arith.remui", 2 * self.run)
        pair = start - first
        runs = Runs.at(
            Arrays(thread, given, shared.comparator), row + pair, pair.like(self.run), self.sort.length - pair
        )
        skipped, taken = self._ends(thread, runs, first, count, splits)
        left, right = runs.start + skipped, runs.start + runs.left + (first - skipped) - taken

        def read(slot: Index) -> None:
            at = number_of(thread.builder, slot)
            shared.store(at, runs.arrays.load(where(at < taken, left, right) + at.min(count - 1)))

        def merge(member: Index) -> None:
            at = number_of(thread.builder, member * self.items)
            with when(at < count):
                parts = Runs(shared, at.like(0), taken, count - taken)
                parts.merge(at, self.items, at.like(rounds_to_search(self.tile // 2, 2)), at + self.half)

        thread.share(self.tile, read, self.items)
        thread.barrier()
        thread.share(self.tile // self.items, merge)
        self._write(thread, shared, count.like(self.half), row + start, count)

    def _ends(self, thread: Thread, runs: Runs, first: Number, count: Number, splits: Buffer) -> tuple[Number, Number]:
        """Gives how many elements of the left run come before this tile, and how many are in it.

        Each half of the first warp searches for one end of the tile.
        """
        builder, team = thread.builder, Team(thread, min(thread.block_size, WARP // 2), 1)
        rounds = count.like(rounds_to_search(self.run, team.size + 1))
        with when(lies_in(builder, thread.number, WARP)):
            for end in (team.stack.confined(2),) if team.stacks > 1 else (ZERO, ZERO + 1):
                split = runs.split(first + count * number_of(builder, end), rounds, team)
                with when(is_zero(builder, team.member)):
                    splits.store(end, split.resized("s64"))
        thread.barrier()
        before, after = (x.resized("index") for x in numbers_in([splits.load(ZERO), splits.load(ZERO + 1)]))
        return before, (after - before).max(0).min(count)
