"""Sorts long rows stably by one integer key, a byte at a time from the lowest (Satish and others, 2009).

Each byte takes three launches, so no block waits for another. Take `f32[16777216]`, with 256 threads of 17 elements
each. The first launch counts the 256 digits in each of the 3,856 tiles. The second sums those counts over the tiles. In
the third, a block sorts its tile by the digit in shared memory, and the sums tell it where each digit's elements go. So
it writes runs of 17 elements on average. The four bytes take 12 launches.

A block sorts by four bits at a time. Each thread counts its own elements in 16 counters of its own, two to a word. The
running total of all the counters, taken digit by digit and within a digit thread by thread, is each element's place.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate

from hlod_compiler.hlo import build
from hlod_compiler.hlo.combiners import combiner
from hlod_compiler.hlo.graph import Computation
from hlod_compiler.hlo.shapes import Shape
from hlod_compiler.kernels import folds, movement
from hlod_compiler.kernels.buffers import Buffer, shared_arrays, shared_bytes_of
from hlod_compiler.kernels.conversions import to_bits
from hlod_compiler.kernels.emitter import Emitter
from hlod_compiler.kernels.indices import Index, lane, position_of, variable
from hlod_compiler.kernels.numbers import Element, Number, loop, numbers_in, when, where
from hlod_compiler.kernels.positions import clamped, is_zero, number_of
from hlod_compiler.kernels.schedules.config import WARP, Config, Machine
from hlod_compiler.kernels.schedules.grid import Schedule, Thread, ceil_div
from hlod_compiler.kernels.schedules.scan import TeamScan
from hlod_compiler.kernels.schedules.scatter import combine_atomically
from hlod_compiler.kernels.schedules.sort_arrays import Arrays, sort_behind
from hlod_compiler.kernels.schedules.teams import Team, add
from hlod_compiler.passes.expand.cumulative import Cumulation
from hlod_compiler.passes.fusion.in_place import results_of
from hlod_compiler.passes.fusion.spaces import Scan
from hlod_compiler.passes.sorting.fusions import FEWEST_RADIX_ITEMS, RADIX, RADIX_SORT, counts_of, element_bytes
from hlod_compiler.passes.sorting.keys import keys_of
from hlod_ir.diagnostics import Fault, require

# A thread's items, for elements of up to 4, 8 and 16 bytes. Odd numbers avoid bank conflicts.
_ITEMS = (17, 11, FEWEST_RADIX_ITEMS)
_WORDS = 8  # that hold a thread's 16 counters: the low half of word n is for the digit n, and the high half for n + 8
_LANES = 4


def radix_sort(machine: Machine, computation: Computation, config: Config | None) -> Sequence[Schedule]:
    sort = _Sort(machine, computation, config)
    sums = SumCounts(sort)
    return [
        launch for byte in range(sort.passes) for launch in (CountDigits(sort, byte), sums, MoveByDigit(sort, byte))
    ]


class _Sort:
    """Holds what the launches share. A config's `unroll` is the number of elements that a thread takes."""

    def __init__(self, machine: Machine, computation: Computation, config: Config | None) -> None:
        *results, table = results_of(computation)
        self.machine, (self.op, numbers) = machine, sort_behind(RADIX_SORT, results)
        x, self.arrays = self.op.operands[0], len(self.op.operands)
        has_room = numbers == [*range(self.arrays)] * 2 and table.shape.plain == counts_of(x)
        require(has_room, f"a {RADIX_SORT} must store all its results twice, and then a table of {counts_of(x)}")
        require(not machine.is_host and x.dims[-1] < 1 << 31, f"a {RADIX_SORT} is for a GPU and rows shorter than 2^31")
        keys = keys_of(self.op.attrs["to_apply"])
        if not keys or len(keys) > 1 or keys[0].value.shape.kind == "float" or keys[0].descending:
            raise Fault(f"the comparator of a {RADIX_SORT} must put one integer key in ascending order")
        self.key, self.length, self.size = keys[0], x.dims[-1], x.shape.size
        self.passes, width = element_bytes([self.key.value]), element_bytes(self.op.operands)
        self.config = config or Config(RADIX, unroll=_ITEMS[(width > 4) + (width > 8)])
        self.tile = RADIX * self.config.unroll
        self.counts = Shape("s32", (self.size // self.length, ceil_div(self.length, self.tile), RADIX))


class _Launch:
    name = "radix sort"

    def __init__(self, sort: _Sort) -> None:
        self.sort, self.config, self.threads, self.blocks = sort, sort.config, RADIX, sort.counts.size // RADIX

    def alternatives(self) -> Iterator[Config]:
        return (Config(RADIX, unroll=items) for items in _ITEMS if items < self.config.unroll)


class SumCounts(_Launch):
    """Turns the counts into their running totals over the tiles, in place."""

    def __init__(self, sort: _Sort) -> None:
        super().__init__(sort)
        rows, tiles, _ = sort.counts.dims
        running = Cumulation(combiner("add", "s32"), [build.constant("s32", 0)], 1, reverse=False)
        (totals,) = running.of([build.parameter(0, sort.counts)])
        config = Config(RADIX, _LANES, unroll=8, team=RADIX // 2)  # the narrowest teams that read whole sectors
        self.scan = TeamScan(sort.machine, Scan((rows, tiles, RADIX), False), [(totals, 2 * sort.arrays)], config)
        self.blocks = self.scan.blocks

    def emit(self, thread: Thread) -> None:
        emitter = Emitter(thread.builder, {**movement.RULES, **folds.RULES}, lambda _, at: thread.outputs[-1].load(at))
        self.scan.emit(replace(thread, emitter=emitter))


class _Pass(_Launch):
    """A block takes one tile. The passes go back and forth between the two sets of results, and end in the first."""

    def __init__(self, sort: _Sort, byte: int) -> None:
        super().__init__(sort)
        self.byte, self.items = byte, sort.config.unroll

    def _written_by(self, thread: Thread, byte: int) -> Arrays:
        first = (self.sort.passes - 1 - byte) % 2 * self.sort.arrays
        return Arrays(thread, thread.outputs[first:][: self.sort.arrays], self.sort.op.attrs["to_apply"])

    def _count(self, thread: Thread) -> Number:
        """Gives the number of elements in the block's tile."""
        start = thread.block % self.sort.counts.dims[1] * self.sort.tile
        return (self.sort.length - number_of(thread.builder, start)).min(self.sort.tile)

    def _read(self, thread: Thread) -> list[tuple[Number, list[Element]]]:
        """Gives this thread's share of the tile, each element with its place. Past the row's end they mean nothing."""
        sort, builder, (row, tile) = self.sort, thread.builder, divmod(thread.block, self.sort.counts.dims[1])
        share = []
        for slot in (thread.number + n * RADIX for n in range(self.items)):
            position = row * sort.length + (tile * sort.tile + slot).confined(sort.length)
            if self.byte:
                element = self._written_by(thread, self.byte - 1).load(number_of(builder, position))
            else:
                element = [thread.emitter.element(x, position) for x in sort.op.operands]
            share.append((number_of(builder, slot), element))
        return share

    def _digit(self, thread: Thread, element: Sequence[Element]) -> Number:
        comparator = self.sort.op.attrs["to_apply"]
        key_of = Computation("key", comparator.parameters, self.sort.key.value)
        (key,) = numbers_in(thread.emitter.call(key_of, [value for value in element for _ in "lr"]))
        bits = to_bits(key) ^ 1 << key.bits - 1 if key.kind == "signed" else key
        return (bits.resized("u64" if key.bits > 32 else "u32") >> 8 * self.byte).resized("u32") & RADIX - 1


class CountDigits(_Pass):
    def emit(self, thread: Thread) -> None:
        (bins,), count = shared_arrays(thread.builder, [Shape("s32", (RADIX,))]), self._count(thread)
        share, one = self._read(thread), Number.of(thread.builder, 1, "s32")
        bins.store(thread.number, one.like(0))
        thread.barrier()
        for slot, element in share:
            with when(slot < count):
                combine_atomically(
                    thread, combiner("add", "s32"), bins, _index(self._digit(thread, element), RADIX), one
                )
        thread.barrier()
        thread.outputs[-1].store(thread.block * RADIX + thread.number, bins.load(thread.number))


class MoveByDigit(_Pass):
    def __init__(self, sort: _Sort, byte: int) -> None:
        super().__init__(sort, byte)
        for_team = Shape("u32", (RADIX // WARP,))  # a team works at the start of shared memory
        self.shapes = [for_team, Shape("s32", (RADIX,)), Shape("u32", (_WORDS * RADIX,))]
        self.shapes += [Shape(x.dtype, (sort.tile,)) for x in sort.op.operands]
        self.shared_bytes = shared_bytes_of(self.shapes)

    def emit(self, thread: Thread) -> None:
        sort, (_, shifts, counters, *buffers) = self.sort, shared_arrays(thread.builder, self.shapes)
        tile, count, share = Arrays(thread, buffers, sort.op.attrs["to_apply"]), self._count(thread), self._read(thread)
        for slot, element in share:
            tile.store(slot, element)
        shifts.store(thread.number, self._shift(thread))
        loop(count.like(2), [], lambda half, _: self._sort_by_half(tile, counters, half.resized("u32"), count))
        thread.barrier()
        row = thread.block // sort.counts.dims[1] * sort.length
        for slot, _element in share:
            element = tile.load(slot)
            (shift,) = numbers_in([shifts.load(_index(self._digit(thread, element), RADIX))])
            target = number_of(thread.builder, row + clamped(shift + slot.resized("s32"), sort.length))
            with when(slot < count):
                self._written_by(thread, self.byte).store(target, element)

    def _shift(self, thread: Thread) -> Number:
        """Gives how far the elements whose digit is this thread's number move, from the sorted tile into the row."""
        dims, (row, tile) = self.sort.counts.dims, divmod(thread.block, self.sort.counts.dims[1])
        tiles = (tile - 1).confined(dims[1]), tile, Index((), dims[1] - 1)
        places = [position_of([row, n, thread.number], dims) for n in tiles]
        before, including, in_row = numbers_in(map(thread.outputs[-1].load, places))
        before = where(is_zero(thread.builder, tile), 0, before)
        in_other_tiles = in_row - (including - before)  # of which those with a lesser digit go first
        return numbers_in(Team(thread, RADIX, 1).scanned([before], [in_other_tiles], add)[0])[0]

    def _sort_by_half(self, tile: Arrays, counters: Buffer, half: Number, count: Number) -> list[Element]:
        """Sorts the tile by four bits. Places past the row's end take the greatest digit, and so do not move."""
        thread, first = tile.thread, number_of(count.builder, tile.thread.number * self.items)
        thread.barrier()
        for n in range(_WORDS):
            counters.store(thread.number + n * RADIX, half.like(0))
        counted = []
        for n in range(self.items):
            element = tile.load(first + n)
            digit = where(count - first > n, self._digit(thread, element) >> half * 4, 15)
            word, shift = _index(digit & _WORDS - 1, _WORDS) * RADIX + thread.number, (digit & _WORDS) * 2
            (earlier,) = numbers_in([counters.load(word)])
            counters.store(word, earlier + (half.like(1) << shift))
            counted.append((element, word, shift, earlier))
        thread.barrier()
        _sum_counters(thread, counters)
        thread.barrier()
        for element, word, shift, earlier in counted:
            (start,) = numbers_in([counters.load(word)])
            tile.store((start + earlier >> shift & 0xFFFF).resized("index"), element)
        return []


def _sum_counters(thread: Thread, counters: Buffer) -> None:
    """Replaces each counter by the total of those before it. All the low halves come before all the high ones."""
    builder, places = thread.builder, [thread.number * _WORDS + n + lane(_LANES) for n in range(0, _WORDS, _LANES)]
    vectors = numbers_in(map(counters.load, places))
    words = [x.holding(builder.lane(x.value, n)) for x in vectors for n in range(_LANES)]
    *within, mine = accumulate(words, initial=words[0].like(0))
    scanned = Team(thread, RADIX, 1).scanned([mine.like(0)], [mine], add)
    before, total = (numbers_in(each)[0] for each in scanned)
    starts = [(before + (total << 16) + x).value for x in within]
    for n, place in enumerate(places):
        counters.store(place, mine.holding(builder.from_lanes(starts[n * _LANES :][:_LANES])))


def _index(number: Number, size: int) -> Index:
    return variable(number.resized("index").value, size)
