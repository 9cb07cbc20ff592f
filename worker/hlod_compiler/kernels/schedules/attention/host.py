"""Computes attention on the host, where a vector holds one number of each of a block's rows.

With 32 lanes and `tile` 48, a block turns its 32 queries into f32 vectors, one for each feature. For each 48 keys it
widens the keys and values, and then multiplies: a vector of scores is a sum of those vectors, each times one number of
a key. With `unroll` 3 it takes three keys at once, which fills the registers of AVX2. The maximum and the sum need no
shuffles, since a lane is a row. The products with the values go the same way, into a vector for each feature.
"""

import math
from collections.abc import Callable, Iterator
from functools import partial

from hlod_compiler.hlo.graph import Instruction
from hlod_compiler.hlo.shapes import Shape
from hlod_compiler.kernels.buffers import Buffer, shared_arrays
from hlod_compiler.kernels.conversions import convert_number
from hlod_compiler.kernels.indices import ZERO, Index, coordinates, lane, position_of
from hlod_compiler.kernels.numbers import Element, Number, branch_all, numbers_in, when, where
from hlod_compiler.kernels.positions import fold, is_zero, lies_in, repeat
from hlod_compiler.kernels.schedules.attention.form import Form
from hlod_compiler.kernels.schedules.attention.scores import Scores, exp_of_difference, write_result
from hlod_compiler.kernels.schedules.attention.skipping import judge_tile
from hlod_compiler.kernels.schedules.config import Config, Machine
from hlod_compiler.kernels.schedules.grid import Thread, ceil_div, power_of_two_above
from hlod_compiler.kernels.tiles import any_in_block
from hlod_compiler.passes.attention.softmax import LOWEST

_SHAPES = ((32, 3), (16, 6), (64, 3), (32, 6), (8, 8))  # rows in a vector, and vectors that a product sums at once
_TILE = 48  # columns; a multiple of each count of vectors
_FEATURE_LANES = 8


class HostAttention:
    name = "attention"
    threads = 1

    def __init__(self, machine: Machine, form: Form, config: Config | None = None) -> None:
        self.machine, self.form = machine, form
        self.config = config or next(self.alternatives())
        self.blocks = form.batch * ceil_div(form.rows, self.config.lanes)

    def alternatives(self) -> Iterator[Config]:
        most = max(power_of_two_above(self.form.rows), _SHAPES[-1][0])
        return (Config(1, lanes, unroll, tile=_TILE) for lanes, unroll in _SHAPES if lanes <= most)

    def emit(self, thread: Thread) -> None:
        _Block(self.form, self.config, thread, _FEATURE_LANES if self.machine.aligned else 1).emit()


class _Block:
    """Writes the code of one block."""

    def __init__(self, form: Form, config: Config, thread: Thread, feature_lanes: int) -> None:
        self.form, self.thread, self.builder, self.feature_lanes = form, thread, thread.builder, feature_lanes
        self.lanes, self.unroll, self.columns = config.lanes, config.unroll, config.tile
        self.batch, down = coordinates(thread.block, (form.batch, ceil_div(form.rows, self.lanes)))
        self.top = down * self.lanes
        self.reduces = [*filter(None, [form.maximum]), *form.sums]

        dots = [*form.sources, *form.products]
        widths = {dot: ceil_div(dot.operands[1].dims[2], self.unroll) * self.unroll for dot in dots}
        pitches = {dot.operands[1]: ceil_div(widths[dot], _FEATURE_LANES) * _FEATURE_LANES for dot in dots}
        shapes = {("by feature", dot): (widths[dot], self.lanes) for dot in dots}  # queries, or running products
        shapes |= {("by column", op): (self.columns, self.lanes) for op in (*dots, *filter(None, [form.maximum]))}
        shapes |= {("streamed", op): (self.columns, pitch) for op, pitch in pitches.items()}
        arrays = dict(zip(shapes, shared_arrays(self.builder, [Shape("f32", x) for x in shapes.values()]), strict=True))
        self.streamed, self.by_feature, self.by_column = (
            {op: array for (own, op), array in arrays.items() if own == kind}
            for kind in ("streamed", "by feature", "by column")
        )

    def emit(self) -> None:
        form, builder = self.form, self.builder
        zero = Number.of(builder, 0, "f32")
        for dot, buffer in self.by_feature.items():
            repeat(builder, buffer.shape.dims[0], lambda k, buffer=buffer: buffer.store(self._vector(k), zero))  # type: ignore[misc]
            if dot in form.sources:
                self._widen(dot.operands[0], self.top, self.lanes, buffer, lambda row, k: k * self.lanes + row)
        for buffer in self.streamed.values():
            repeat(builder, buffer.shape.size, lambda at, buffer=buffer: buffer.store(at, zero))  # type: ignore[misc]
        initial = [zero.like(-math.inf) if op is form.maximum else zero for op in self.reduces]
        totals = fold(builder, 1 if form.floor is None else 2, initial, self._walk, self.lanes, unrolled=1)
        self._write(numbers_in(totals))

    def _walk(self, turn: Index, totals: list[Element]) -> list[Element]:
        """Adds the tiles that count in the first turn, and the others in a second if a row is masked whole."""
        form, is_first = self.form, is_zero(self.builder, turn)
        goes_on = is_first if form.floor is None else any_in_block(~(numbers_in(totals)[0] > form.floor))

        def step(tile: Index, so_far: list[Element]) -> list[Element]:
            corner = self.batch, self.top, tile * self.columns
            counts = judge_tile(form, self.thread.emitter, corner, self.lanes, self.columns).counts
            is_due = where(is_first, counts, goes_on & ~counts)
            return branch_all(is_due, lambda: self._add_tile(corner[2], numbers_in(so_far)), lambda: so_far, self.lanes)

        return fold(self.builder, ceil_div(form.columns, self.columns), totals, step, self.lanes, unrolled=1)

    def _add_tile(self, left: Index, totals: list[Number]) -> list[Number]:
        form, zero = self.form, Number.of(self.builder, 0, "f32")
        for op, buffer in self.streamed.items():
            self._widen(op, left, self.columns, buffer, lambda *at, dims=buffer.shape.dims: position_of(at, dims))
        for dot in form.sources:
            self._multiply(self.by_column[dot], None, self.by_feature[dot], dot.operands[1], are_columns=True)

        maximum, factor, sums = None, zero.like(1), totals
        if form.maximum:
            before, *sums = totals
            (maximum,) = self._over_columns([before], partial(self._raise_maximum, left))
            factor = exp_of_difference(before.max(LOWEST), maximum)
        sums = self._over_columns([x * factor for x in sums], partial(self._weigh, left, maximum))
        for dot in form.products:
            self._multiply(self.by_feature[dot], factor, self.by_column[dot], dot.operands[1], are_columns=False)
        return [*filter(None, [maximum]), *sums]

    def _over_columns(self, initial: list[Number], step: Callable[[Index, list[Number]], list[Number]]) -> list[Number]:
        return numbers_in(fold(self.builder, self.columns, initial, lambda at, x: step(at, numbers_in(x)), self.lanes))

    def _scores(self, left: Index, column: Index) -> Scores:
        sources = numbers_in(self.by_column[dot].load(self._vector(column)) for dot in self.form.sources)
        return Scores(self.form, self.thread.emitter, (self.batch, self.top + lane(self.lanes), left + column), sources)

    def _raise_maximum(self, left: Index, column: Index, so_far: list[Number]) -> list[Number]:
        assert self.form.maximum
        scores = self._scores(left, column).for_maximum()
        self.by_column[self.form.maximum].store(self._vector(column), scores)
        return [so_far[0].max(scores)]

    def _weigh(self, left: Index, maximum: Number | None, column: Index, sums: list[Number]) -> list[Number]:
        form, weights = self.form, None
        if form.maximum and maximum:
            (scores,) = numbers_in([self.by_column[form.maximum].load(self._vector(column))])
            weights = exp_of_difference(scores, maximum)
        summands = dict(zip(form.sinks, self._scores(left, column).summands(weights), strict=True))
        for dot in form.products:
            self.by_column[dot].store(self._vector(column), convert_number(summands[dot], "f32"))
        return [total + summands[op] for op, total in zip(form.sums, sums, strict=True)]

    def _multiply(
        self, results: Buffer, factor: Number | None, vectors: Buffer, op: Instruction, are_columns: bool
    ) -> None:
        """Sums the vectors, each times a number of the streamed `op`, onto `factor` times what the results hold."""
        numbers, zero = self.streamed[op], Number.of(self.builder, 0, "f32")

        def group(number: Index) -> None:
            places = [number * self.unroll + n for n in range(self.unroll)]

            def step(k: Index, sums: list[Element]) -> list[Number]:
                at = [position_of((place, k) if are_columns else (k, place), numbers.shape.dims) for place in places]
                vector, *scalars = numbers_in([vectors.load(self._vector(k)), *map(numbers.load, at)])
                return [total + vector * x for total, x in zip(numbers_in(sums), scalars, strict=True)]

            start = [numbers_in([results.load(self._vector(x))])[0] * factor if factor else zero for x in places]
            for place, total in zip(
                places, fold(self.builder, vectors.shape.dims[0], start, step, self.lanes), strict=True
            ):
                results.store(self._vector(place), total)

        repeat(self.builder, results.shape.dims[0] // self.unroll, group)

    def _widen(self, op: Instruction, first: Index, rows: int, buffer: Buffer, place: Callable[..., Index]) -> None:
        """Stores some rows of an operand as f32, and zeros for those beyond its last."""
        _, row_count, features = op.dims
        lanes = math.gcd(features, self.feature_lanes)

        def copy(item: Index) -> None:
            row, feature = divmod(item * lanes + lane(lanes), features)
            x = self.thread.emitter.number(
                op, position_of([self.batch, (first + row).confined(row_count), feature], op.dims)
            )
            exists = lies_in(self.builder, first + row, row_count)
            buffer.store(place(row, feature), where(exists, convert_number(x, "f32"), 0))

        repeat(self.builder, rows * features // lanes, copy)

    def _write(self, totals: list[Number]) -> None:
        form, builder = self.form, self.builder
        held = self.by_column[form.sources[0]]  # free by now, and a loop over rows cannot pick lanes from registers
        for number, total in enumerate(totals):
            held.store(self._vector(ZERO + number), total)

        def write(row: Index, output: int, turn: Index) -> None:
            result, place = form.results[output], self.batch * form.rows + (self.top + row).confined(form.rows)
            feature = turn * lanes_of[output] + lane(lanes_of[output])
            at = {op: held.load(row + number * self.lanes) for number, op in enumerate(self.reduces)}
            at |= {dot: self.by_feature[dot].load(feature * self.lanes + row) for dot in result.products}
            write_result(
                self.thread, output, result, place, feature, dict(zip(at, numbers_in(at.values()), strict=True))
            )

        def write_row(row: Index) -> None:
            with when(lies_in(builder, self.top + row, form.rows)):
                for output, count in enumerate(features):
                    repeat(builder, count // lanes_of[output], partial(write, row, output))

        features = [math.prod(result.value.dims[2:]) for result in form.results]
        lanes_of = [math.gcd(count, self.feature_lanes) for count in features]
        repeat(builder, self.lanes, write_row)

    def _vector(self, number: Index) -> Index:
        return number * self.lanes + lane(self.lanes)
