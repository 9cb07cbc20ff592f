"""Computes attention on the tensor cores.

Take 8,192 queries and keys with 64 features, 128 threads, `unroll` 2 and `tile` 64. Each of the four warps owns two
strips of 16 queries, so a block has 128, and it holds them in registers. In each turn the block starts to copy the next
64 keys and values into one stage of shared memory, and works on the other. A warp's 64 `mma` give it 32 x 64 scores,
of which a thread has 16 in each of 4 rows. They become weights where they are, and are the left operands of 64 more.
Under a causal mask, the block for queries 256 to 383 takes 6 of the 128 tiles, and tests the mask in the last 2.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from operator import add

from hlod_compiler.hlo.graph import Instruction
from hlod_compiler.kernels import tiles
from hlod_compiler.kernels.buffers import shared_arrays
from hlod_compiler.kernels.indices import ZERO, Index, coordinates, lane, variable
from hlod_compiler.kernels.numbers import Element, Number, branch_all, loop, numbers_in, when, where
from hlod_compiler.kernels.positions import is_zero, lies_in
from hlod_compiler.kernels.schedules.attention.form import Form, Result
from hlod_compiler.kernels.schedules.attention.layout import Layout
from hlod_compiler.kernels.schedules.attention.scores import (
    LOG2_E,
    Scores,
    exp_of_difference,
    exponent_of,
    write_result,
)
from hlod_compiler.kernels.schedules.attention.skipping import TileList
from hlod_compiler.kernels.schedules.attention.staging import FRAGMENT
from hlod_compiler.kernels.schedules.config import WARP, Config, Machine
from hlod_compiler.kernels.schedules.grid import Thread, ceil_div, power_of_two_above
from hlod_compiler.kernels.schedules.teams import Team
from hlod_compiler.passes.attention.masks import Condition
from hlod_compiler.passes.attention.softmax import LOWEST
from hlod_ir.diagnostics import require

_USUAL_WARPS = 4
_ENOUGH_ROWS = 128  # on a multiprocessor at once, so that some are multiplied while others are weighed
_HUGE_SCORE = 2.0**14  # below this, rounding a maximum changes a weight by less than rounding it to bf16 does
_SHAPES = ((2, 64), (1, 64), (1, 128), (2, 32), (1, 32), (1, 16))  # strips for each warp, and columns; the best first
_SMALLEST = Config(WARP, unroll=1, tile=FRAGMENT)

# A thread's pairs of an array, by the op, the thread's row, and the number of the pair along that row.
Pairs = dict[tuple[Instruction, int, int], Number]


class GpuAttention:
    name = "attention"
    tensor_cores = True

    def __init__(self, machine: Machine, form: Form, config: Config | None = None) -> None:
        self.machine, self.form = machine, form
        config = config or next(self.alternatives(), None)
        require(config, f"this attention does not fit a block of {machine.target.name}")
        assert config
        self.config, self.layout = config, Layout(form, config)
        self.threads, self.blocks, self.shared_bytes = config.threads, self.layout.blocks, self.layout.shared_bytes
        # With a multiprocessor for each block, ptxas has no reason to spill for the sake of a second one.
        self.resident_blocks = int(self.blocks <= machine.target.multiprocessors)

    def alternatives(self) -> Iterator[Config]:
        form, target = self.form, self.machine.target
        usual, layouts = min(_USUAL_WARPS, power_of_two_above(ceil_div(form.rows, FRAGMENT))), []
        for (strips, columns), warps in itertools.product(_SHAPES, (usual, 2 * usual, ceil_div(usual, 2))):
            layout = Layout(form, Config(warps * WARP, unroll=strips, tile=columns))
            is_filled = strips == 1 or (layout.rows <= form.rows and layout.blocks >= target.enough_blocks)
            if is_filled and layout.fits(target) and columns < 2 * max(form.columns, FRAGMENT):
                layouts.append(layout)
        if not layouts:  # the smallest block, even if its sums spill
            layouts = [x for x in [Layout(form, _SMALLEST)] if x.shared_bytes <= target.shared_bytes]
        if form.rows >= _ENOUGH_ROWS:
            layouts.sort(key=lambda layout: layout.rows * (target.shared_bytes // layout.shared_bytes) < _ENOUGH_ROWS)
        portable = [layout for layout in layouts if layout.shared_bytes <= target.portable_shared_bytes]
        return (layout.config for layout in dict.fromkeys([*portable[:1], *layouts]))

    def emit(self, thread: Thread) -> None:
        self.block(thread).emit()

    def block(self, thread: Thread) -> "_Block":
        return _Block(self.layout, thread, self.machine.aligned)


class _Block:
    """Writes the code of one block."""

    def __init__(self, layout: Layout, thread: Thread, aligned: bool) -> None:
        self.layout, self.form, self.thread, self.builder, self.aligned = (
            layout,
            layout.form,
            thread,
            thread.builder,
            aligned,
        )
        per_batch = layout.blocks // self.form.batch
        self.batch, down = coordinates(thread.block, (self.form.batch, per_batch))
        self.top = (down * -1 + (per_batch - 1)) * layout.rows  # under a causal mask, the longest blocks start first
        warp, self.group, self.member = coordinates(thread.number, (thread.block_size // WARP, 8, 4))
        self.strips = [(warp * layout.strips + strip) * FRAGMENT for strip in range(layout.strips)]
        self.rows = [self.top + strip + self.group + half for strip in self.strips for half in layout.halves]
        self.quad = Team(thread, 4, 1)  # the threads that share their rows
        arrays = shared_arrays(self.builder, layout.shared_shapes)
        self.buffers, self.list_buffers = dict(zip(layout.tiles, arrays, strict=False)), arrays[len(layout.tiles) :]
        self.listed: TileList | None = None
        self.held: dict[tuple[Instruction, Index, int], list[Number]] = {}

    def emit(self) -> None:
        layout, thread, builder = self.layout, self.thread, self.builder
        for tile in dict.fromkeys(layout.resident.values()):
            tile.fetch(thread, self.buffers[tile], ZERO, self.batch, self.top, self.aligned)
        count = Number.of(builder, layout.tile_count, "index")
        if layout.lists_tiles:
            sizes = layout.rows, layout.columns
            self.listed = TileList(self.form, thread, self.list_buffers, (self.batch, self.top), sizes)
            count = self.listed.counted
        self._fetch(count.like(0), count, ZERO)
        tiles.wait_for_copies(builder, 0)
        thread.barrier()
        for source, tile in layout.resident.items() if layout.holds_resident else ():
            for strip, k in itertools.product(self.strips, range(0, tile.width, FRAGMENT)):
                self.held[source, strip, k] = self._left(source, strip, k)

        totals = self._initial()
        if layout.tile_count == 1:
            totals = self._add_tile(totals, count.like(0), ZERO)
        elif self.listed and self.form.floor is not None:
            totals = self._walk_twice(totals, count)
        else:
            totals = self._walk(totals, count.like(0), count)
        tiles.wait_for_copies(builder, 0)
        self._write(totals)

    def _initial(self) -> Pairs:
        form, rows = self.form, range(len(self.rows))
        lengths = dict.fromkeys(filter(None, [form.maximum, *form.sums]), 1)
        lengths |= {dot: self.layout.streamed[dot].width // 8 for dot in form.products}
        start = {op: Number.of(self.builder, -math.inf if op is form.maximum else 0, "f32") for op in lengths}
        return {(op, row, n): start[op] for op, length in lengths.items() for row in rows for n in range(length)}

    def _walk_twice(self, totals: Pairs, counted: Number) -> Pairs:
        """Goes on to the skipped tiles if a row is masked whole, since all its keys then have the same weight."""
        form, all_tiles = self.form, counted.like(self.layout.tile_count)
        assert form.maximum and form.floor is not None
        maximum, floor = form.maximum, form.floor

        def walk(turn: Number, carried: list[Element]) -> list[Number]:
            so_far = dict(zip(totals, numbers_in(carried), strict=True))
            lowest = reduce(Number.min, [so_far[maximum, row, 0] for row in range(len(self.rows))])
            is_first, goes_on = turn.eq(0), tiles.any_in_block(~(_lanes(lowest)[0] > floor))
            start, end = where(is_first, 0, counted), where(goes_on & ~is_first, all_tiles, counted)
            with when(~is_first):
                self._fetch(start, end, ZERO, is_rare=True)
            return list(self._walk(so_far, start, end).values())

        final = loop(counted.like(2), list(totals.values()), walk, lanes=2, rolled=True)
        return dict(zip(totals, numbers_in(final), strict=True))

    def _walk(self, totals: Pairs, start: Number, end: Number) -> Pairs:
        """Adds the tiles whose ranks lie between `start` and `end`. The first is on its way already."""

        def step(turn: Number, carried: list[Element]) -> list[Number]:
            stage = variable((turn & 1).value, 2)
            tiles.wait_for_copies(self.builder, 0)
            self.thread.barrier()
            self._fetch(start + turn + 1, end, stage * -1 + 1)
            return list(
                self._add_tile(dict(zip(totals, numbers_in(carried), strict=True)), start + turn, stage).values()
            )

        final = loop(end - start, list(totals.values()), step, lanes=2, rolled=True)
        return dict(zip(totals, numbers_in(final), strict=True))

    def _tile_at(self, rank: Number) -> tuple[Number, Number]:
        """Gives a tile's number, and whether it is unmasked and whole."""
        if self.listed:
            return self.listed.entry(rank)
        last_column = self._first_column(rank, self.layout.tile_count) + (self.layout.columns - 1)
        return rank, lies_in(self.builder, last_column, self.form.columns)

    def _first_column(self, number: Number, tile_count: int) -> Index:
        return variable(number.value, tile_count) * self.layout.columns

    def _fetch(self, rank: Number, end: Number, stage: Index, is_rare: bool = False) -> None:
        with when(rank < end):
            first = self._first_column(self._tile_at(rank)[0], self.layout.tile_count)
            for tile in self.layout.fetched_in_turns:
                tile.fetch(self.thread, self.buffers[tile], stage, self.batch, first, self.aligned, is_rare)
        tiles.commit_copies(self.builder)

    def _add_tile(self, totals: Pairs, rank: Number, stage: Index) -> Pairs:
        form, layout = self.form, self.layout
        number, is_unmasked = self._tile_at(rank)
        sources = {key: pair for source in form.sources for key, pair in self._scores(source, stage).items()}
        assumed, whole_tiles = self.listed.assumed if self.listed else [], form.columns // layout.columns
        if not whole_tiles or (whole_tiles == layout.tile_count and not assumed):
            is_unmasked = is_unmasked.like(False)
        summands: Pairs = {}

        def weigh(tile_count: int, assumed: Sequence[Condition]) -> list[Number]:
            summands.update(self._weigh(self._first_column(number, tile_count), sources, totals, assumed))
            return list(summands.values())

        chosen = branch_all(is_unmasked, lambda: weigh(whole_tiles, assumed), lambda: weigh(layout.tile_count, ()), 2)
        summands = dict(zip(summands, numbers_in(chosen), strict=True))
        totals = self._rescaled(totals, summands, form.maximum) if form.maximum else dict(totals)
        for key in itertools.product(form.sums, range(len(self.rows)), [0]):
            totals[key] += summands[key]
        for product in form.products:
            self._add_product(totals, product, summands, stage)
        return totals

    def _left(self, source: Instruction, strip: Index, k: int) -> list[Number]:
        tile = self.layout.resident[source]
        held = self.held.get((source, strip, k))
        return held or tile.fragments(self.thread, self.buffers[tile], (ZERO, strip, ZERO + k), "left")

    def _scores(self, source: Instruction, stage: Index) -> Pairs:
        tile, zero = self.layout.streamed[source], Number.of(self.builder, 0, "f32")
        scores = {(source, row, n): zero for row in range(len(self.rows)) for n in range(tile.rows // 8)}
        for k in range(0, tile.width, FRAGMENT):
            lefts = [self._left(source, strip, k) for strip in self.strips]
            for column in range(0, tile.rows, FRAGMENT):
                keys = tile.fragments(self.thread, self.buffers[tile], (stage, ZERO + column, ZERO + k), "keys")
                _multiply_add(scores, source, column // 8, lefts, keys)
        return scores

    def _add_product(self, totals: Pairs, product: Instruction, summands: Pairs, stage: Index) -> None:
        tile, zero = self.layout.streamed[product], Number.of(self.builder, 0, product.operands[0].dtype)
        for k in range(0, tile.rows, FRAGMENT):
            corners = [(half, k // 8 + n) for n in (0, 1) for half in (0, 1)]
            tops = range(0, len(self.rows), 2)
            lefts = [[summands.get((product, top + half, n), zero) for half, n in corners] for top in tops]
            for feature in range(0, tile.width, FRAGMENT):
                values = tile.fragments(self.thread, self.buffers[tile], (stage, ZERO + k, ZERO + feature), "values")
                _multiply_add(totals, product, feature // 8, lefts, values)

    def _weigh(self, left: Index, sources: Pairs, totals: Pairs, assumed: Sequence[Condition]) -> Pairs:
        """Gives each row's new maximum, and what each sink adds for it. A sum's pairs are added up already."""
        form, found = self.form, Pairs()
        is_whole = lies_in(self.builder, left + (self.layout.columns - 1), form.columns).constant
        # With one row, a thread has too few scores to pay for the branch in the scaled softmax.
        scale = form.scale_where(assumed) if form.maximum and is_whole and len(self.rows) > 1 else None
        scaled = self._scaled_softmax(sources, totals, scale) if scale else None
        for row in range(len(self.rows)):
            pairs = self._row_of_scores(row, left, sources, assumed)
            weights: Sequence[Number | None] = [None] * len(pairs)
            if form.maximum:
                key = form.maximum, row, 0
                found[key], weights = scaled[row] if scaled else self._softmax(pairs, _lanes(totals[key])[0])
            by_sink = zip(*(pair.summands(weight) for pair, weight in zip(pairs, weights, strict=True)), strict=True)
            for sink, summands in zip(form.sinks, by_sink, strict=True):
                kept = [reduce(add, summands)] if sink in form.sums else summands
                found |= {(sink, row, n): pair for n, pair in enumerate(kept)}
        return found

    def _row_of_scores(self, row: int, left: Index, sources: Pairs, assumed: Sequence[Condition]) -> list[Scores]:
        """Gives a row's pairs. Use them before the next row's, since one beyond the last may share their positions."""
        form, pairs = self.form, []
        for n in range(self.layout.columns // 8):
            at = self.batch, self.rows[row], left + self.member * 2 + lane(2) + n * 8
            pairs.append(Scores(form, self.thread.emitter, at, [sources[x, row, n] for x in form.sources], assumed))
        return pairs

    def _softmax(self, pairs: Sequence[Scores], before: Number) -> tuple[Number, list[Number]]:
        """Gives a row's maximum so far, and its weights."""
        values = [pair.for_maximum() for pair in pairs]
        maximum = before.max(self._highest(values))
        return maximum, [exp_of_difference(x, maximum) for x in values]

    def _scaled_softmax(self, sources: Pairs, totals: Pairs, scale: float) -> list[tuple[Number, list[Number]]]:
        """Gives each row's maximum and weights, where a score is the source times `scale`. An exponent is one FMA.

        That rounds the maximum and not the scores, so a thread that meets a huge maximum goes the longer way.
        """
        (source,), maximum, rows = self.form.sources, self.form.maximum, range(len(self.rows))
        assert maximum
        products = [[sources[source, row, n] for n in range(self.layout.columns // 8)] for row in rows]
        maxima = [_lanes(totals[maximum, row, 0])[0].max(self._highest(products[row]) * scale) for row in rows]
        exponents = branch_all(
            reduce(Number.max, map(abs, maxima)) < _HUGE_SCORE,
            lambda: [x.math("fma", scale * LOG2_E, maxima[row] * -LOG2_E) for row in rows for x in products[row]],
            lambda: [exponent_of(x * scale, maxima[row]) for row in rows for x in products[row]],
            2,
        )
        weights = map(tiles.fast_exp2, numbers_in(exponents))
        return [(maxima[row], [next(weights) for _ in products[row]]) for row in rows]

    def _highest(self, pairs: Sequence[Number]) -> Number:
        return self._across_quad(reduce(Number.max, pairs), Number.max)

    def _rescaled(self, totals: Pairs, summands: Pairs, maximum: Instruction) -> Pairs:
        """Takes the totals from the old maxima to the new ones."""
        old, new = (
            [_lanes(pairs[maximum, row, 0])[0] for row in range(len(self.rows))] for pairs in (totals, summands)
        )
        factors = [exp_of_difference(before.max(LOWEST), after) for before, after in zip(old, new, strict=True)]
        scaled = {key: x if x.constant == 0 else x * factors[key[1]] for key, x in totals.items()}
        return scaled | {(maximum, row, 0): highest for row, highest in enumerate(new)}

    def _across_quad(self, pair: Number, combine: Callable[[Number, Number], Number]) -> Number:
        mine: list[Element] = [combine(*_lanes(pair))]
        return numbers_in(self.quad.combined(mine, lambda a, b: [combine(*numbers_in(a + b))]))[0]

    def _write(self, totals: Pairs) -> None:
        form = self.form
        for number, row in enumerate(self.rows):
            reduced = {op: self._across_quad(totals[op, number, 0], add) for op in form.sums}
            reduced |= {form.maximum: _lanes(totals[form.maximum, number, 0])[0]} if form.maximum else {}
            place = self.batch * form.rows + row.confined(form.rows)
            with when(lies_in(self.builder, row, form.rows)):
                for output, result in enumerate(form.results):
                    for feature, is_mine, products in self._shares(result, totals, number):
                        with when(is_mine):
                            write_result(self.thread, output, result, place, feature, reduced | products)

    def _shares(
        self, result: Result, totals: Pairs, row: int
    ) -> Iterator[tuple[Index, Number, dict[Instruction, Number]]]:
        """Gives the features of a result that this thread holds, whether it stores each, and the products there."""
        if not result.products:
            yield ZERO, is_zero(self.builder, self.member), {}
            return
        features = result.value.dims[2]
        for n in range(ceil_div(features, 8)):
            pairs, first = {op: totals[op, row, n] for op in result.products}, self.member * 2 + n * 8
            shares = [(first + lane(2), pairs)]
            if features % 2:
                shares = [(first + side, {op: _lanes(pair)[side] for op, pair in pairs.items()}) for side in (0, 1)]
            for feature, products in shares:
                yield feature.confined(features), lies_in(self.builder, feature, features), products


def _lanes(pair: Number) -> list[Number]:
    return [pair.holding(pair.builder.lane(pair.value, side)) for side in (0, 1)]


def _multiply_add(
    sums: Pairs, op: Instruction, first: int, lefts: Sequence[Sequence[Number]], rights: Sequence[Number]
) -> None:
    """Adds the products of each strip's left operand with two right ones, to two neighbouring pairs of its rows.

    Where the strips have no lower half, that half of the product is dropped.
    """
    for (strip, left), n in itertools.product(enumerate(lefts), (0, 1)):
        upper, lower = (op, 2 * strip, first + n), (op, 2 * strip + 1, first + n)
        before = [sums[upper], sums.get(lower, sums[upper].like(0))]
        sums[upper], below = tiles.mma(left, rights[2 * n : 2 * n + 2], before)
        if lower in sums:
            sums[lower] = below
