"""Writes one block's work on a product of few rows, which is a panel of columns through the whole depth."""

import math
from collections.abc import Sequence
from functools import reduce

from hlod_compiler.hlo.shapes import Shape
from hlod_compiler.kernels.buffers import Buffer
from hlod_compiler.kernels.conversions import convert_number
from hlod_compiler.kernels.indices import Index, variable
from hlod_compiler.kernels.numbers import Element, Number, loop, numbers_in, when
from hlod_compiler.kernels.positions import lies_in, number_of, opaque, repeat
from hlod_compiler.kernels.schedules.config import Config
from hlod_compiler.kernels.schedules.grid import Thread, ceil_div
from hlod_compiler.kernels.schedules.products.operands import Runs, position_in
from hlod_compiler.kernels.schedules.products.parts import Part
from hlod_compiler.kernels.schedules.products.sums import MEMBERS, SIDES

_PADDING = 4  # after a row of sums, so that the rows of a side's four members lie in different banks


class Panels:
    def __init__(self, part: Part, config: Config) -> None:
        self.part, self.tile = part, config.tile
        self.sides, self.members = (SIDES, MEMBERS) if config.threads > 1 else (1, 1)
        self.warps = config.threads // (self.sides * self.members)
        self.width, self.height = config.tile // self.sides, config.unroll * part.least_height  # of a thread's share
        self.column_run = math.gcd(self.width, part.column_run, part.columns)
        self.depth_run = math.gcd(part.least_height, part.depth)
        self.across = ceil_div(part.columns, config.tile)
        self.blocks = part.batch * self.across
        self.shared = Shape(part.sums.dtype, (len(part.products) * self.warps * part.rows * (self.tile + _PADDING),))

    def compute(self, thread: Thread, shared: Buffer) -> None:
        part, builder = self.part, thread.builder
        matrix, panel = divmod(thread.block, self.across)
        warp, place = divmod(thread.number, self.sides * self.members)
        side, member = divmod(place, self.members)
        for number, sums in enumerate(self._multiply(thread, matrix, panel, warp, side, member)):
            for row, is_mine, totals in part.sums.totals(thread, sums):
                with when(is_mine):
                    for j, total in enumerate(totals):
                        shared.store(self._slot(number, warp, row, side + j * self.sides), total)
        thread.barrier()

        def finish(turn: Index) -> None:
            item, count = turn * thread.block_size + thread.number, part.rows * self.tile
            with when(lies_in(builder, item, count)):
                self._finish(thread, shared, matrix, panel, *divmod(opaque(builder, item, count, True), self.tile))

        repeat(builder, ceil_div(part.rows * self.tile, thread.block_size), finish)

    def _multiply(
        self, thread: Thread, matrix: Index, panel: Index, warp: Index, side: Index, member: Index
    ) -> list[list[Number]]:
        """Gives the thread's sums of each product. The warps take chunks of the depth in turn."""
        part, builder, emitter = self.part, thread.builder, thread.emitter
        numbers = [self._run_number(panel, n, side) for n in range(self.width // self.column_run)]
        columns = Runs.numbered(builder, numbers, self.column_run, part.columns)
        rows = Runs.numbered(builder, part.sums.rows_to_read(side), 1, part.rows)
        count, runs = part.sums.count(self.width), self.height // self.depth_run
        chunks = ceil_div(part.depth, self.height * self.members)

        def by_product(sums: Sequence[Element]) -> list[list[Number]]:
            return [numbers_in(sums[first : first + count]) for first in range(0, len(sums), count)]

        def step(turn: Number, sums: list[Element]) -> list[Number]:
            chunk = variable((turn * self.warps + number_of(builder, warp)).value, chunks)
            numbers = [(chunk * runs + n) * self.members + member for n in range(runs)]
            depth = Runs.numbered(builder, numbers, self.depth_run, part.depth)
            weights = [operand.read(emitter, matrix, depth, columns) for operand in part.weights]
            x = [operand.read(emitter, matrix, depth, rows) for operand in part.x]
            return [total for each in map(part.sums.add, by_product(sums), x, weights) for total in each]

        turns = number_of(builder, (warp * -1 + (chunks + self.warps - 1)) // self.warps)
        zeros = [Number.of(builder, 0, part.sums.dtype)] * (count * len(part.products))
        return by_product(loop(turns, zeros, step, part.sums.lanes, rolled=True))

    def _finish(self, thread: Thread, shared: Buffer, matrix: Index, panel: Index, row: Index, slot: Index) -> None:
        """Adds up the warps' sums for one element, and computes the results there."""
        part, builder = self.part, thread.builder
        j, side = divmod(slot, self.sides)
        column = self._run_number(panel, j // self.column_run, side) * self.column_run + j % self.column_run
        with when(lies_in(builder, column, part.columns)):
            position = position_in(part.products[0].result, matrix, row, opaque(builder, column, part.columns, True))
            for number, product in enumerate(part.products):
                sums = numbers_in(shared.load(self._slot(number, warp, row, slot)) for warp in range(self.warps))
                total = convert_number(reduce(Number.__add__, sums), product.dot.dtype)
                thread.emitter.remember(product.dot, position, [total])
            thread.write(part.results, position)

    def _run_number(self, panel: Index, own: Index | int, side: Index) -> Index:
        """Numbers a run of columns. The sides take runs in turn, so that each load reads neighbouring bytes."""
        return (panel * (self.width // self.column_run) + own) * self.sides + side

    def _slot(self, product: int, warp: Index | int, row: Index, slot: Index) -> Index:
        pitch = self.tile + _PADDING
        return slot + row * pitch + (warp + product * self.warps) * (self.part.rows * pitch)
