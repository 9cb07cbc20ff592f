"""Decides which tiles of scores a block may skip, and in which it may leave out the masks."""

from typing import NamedTuple

from hlod_compiler.hlo.shapes import Shape
from hlod_compiler.kernels.buffers import Buffer
from hlod_compiler.kernels.emitter import Emitter
from hlod_compiler.kernels.indices import Index, position_of, variable
from hlod_compiler.kernels.intervals import Interval, Intervals
from hlod_compiler.kernels.numbers import Element, Number, numbers_in, when, where
from hlod_compiler.kernels.positions import fold, lies_in, number_of, opaque
from hlod_compiler.kernels.schedules.attention.form import Form
from hlod_compiler.kernels.schedules.grid import Thread, ceil_div
from hlod_compiler.passes.attention.masks import Condition


class Verdict(NamedTuple):
    counts: Number  # whether any of the tile's scores may count
    is_unmasked: Number  # whether all of `assumed` hold throughout, and no column lies beyond the last
    assumed: list[Condition]


def judge_tile(form: Form, emitter: Emitter, corner: tuple[Index, Index, Index], rows: int, columns: int) -> Verdict:
    """Bounds the masks over a tile. One that reaches past the edge is judged as if it were moved back inside."""
    sizes = min(rows, form.rows), min(columns, form.columns)
    top, left = corner[1].confined(form.rows - sizes[0] + 1), corner[2].confined(form.columns - sizes[1] + 1)
    intervals = Intervals(emitter, sizes, lambda i, j: position_of([corner[0], top + i, left + j], form.dims))

    def bounds(condition: Condition) -> Interval:
        low, high = intervals.of_predicate(condition.predicate)
        return Interval(low, high) if condition.value else Interval(~high, ~low)

    is_unmasked, assumed = lies_in(emitter.builder, corner[2] + (columns - 1), form.columns), []
    for condition in form.usual_conditions:
        if intervals.is_bounded(condition.predicate):
            is_unmasked &= bounds(condition).low
            assumed.append(condition)
    counts = is_unmasked.like(True)
    for condition in form.conditions:
        counts &= bounds(condition).high
    return Verdict(counts, is_unmasked, assumed)


class TileList:
    """Lists a block's tiles of columns in shared memory: first those that count, in order, and then the others.

    Each thread judges a few tiles and publishes how many count. That tells every thread where its own belong.
    """

    MOST_TILES = 1 << 12

    @staticmethod
    def shapes(tiles: int, threads: int) -> list[Shape]:
        return [Shape("u16", (tiles,)), Shape("u8", (tiles,)), Shape("u16", (threads,))]

    def __init__(
        self, form: Form, thread: Thread, buffers: list[Buffer], corner: tuple[Index, Index], sizes: tuple[int, int]
    ) -> None:
        self._entries, verdicts, counts = buffers
        builder, tiles = thread.builder, self._entries.shape.size
        each = ceil_div(tiles, thread.block_size)
        zero = Number.of(builder, 0, "u16")
        self.assumed: list[Condition] = []

        def judge(turn: Index, so_far: list[Element]) -> list[Element]:
            tile = thread.number * each + turn
            exists, tile = lies_in(builder, tile, tiles), opaque(builder, tile, tiles)
            verdict = judge_tile(form, thread.emitter, (*corner, tile * sizes[1]), *sizes)
            self.assumed = verdict.assumed
            with when(exists):
                verdicts.store(tile, verdict.counts.resized("u8") * 2 + verdict.is_unmasked.resized("u8"))
            return [numbers_in(so_far)[0] + (verdict.counts & exists).resized("u16")]

        def add(other: Index, so_far: list[Element]) -> list[Element]:
            before, total, count = numbers_in([*so_far, counts.load(other)])
            is_before = number_of(builder, other) < number_of(builder, thread.number)
            return [before + where(is_before, count, 0), total + count]

        def place(turn: Index, so_far: list[Element]) -> list[Element]:
            tile = thread.number * each + turn
            exists, tile = lies_in(builder, tile, tiles), opaque(builder, tile, tiles)
            before, verdict = numbers_in([*so_far, verdicts.load(tile)])
            own, is_counted = number_of(builder, tile).resized("u16"), verdict > 1
            with when(exists):
                rank = where(is_counted, before, total + own - before).resized("index")
                self._entries.store(variable(rank.value, tiles), own * 2 + (verdict & 1).resized("u16"))
            return [before + is_counted.resized("u16")]

        counts.store(thread.number, fold(builder, each, [zero], judge, unrolled=1)[0])
        thread.barrier()
        before, total = numbers_in(fold(builder, ceil_div(tiles, each), [zero, zero], add))
        fold(builder, each, [before], place, unrolled=1)
        thread.barrier()
        self.counted = total.resized("index")

    def entry(self, rank: Number) -> tuple[Number, Number]:
        """Gives the number of the tile at this rank, and whether it is unmasked."""
        (entry,) = numbers_in([self._entries.load(variable(rank.value, self._entries.shape.size))])
        return (entry >> 1).resized("index"), (entry & 1).ne(0)
