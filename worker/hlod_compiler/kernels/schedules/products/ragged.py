"""Computes `ragged-dot` on the tensor cores. Each block finds its group from the sizes, and makes one result tile.

Take `bf16[300,K]` in groups of 200, 0 and 90 rows, with tiles of 128 x 128. The first group takes two tiles of rows,
the third takes one, and the 10 rows of no group take one of zeros. The grid has 6, the most that any sizes could need,
times the tiles of columns, and spare blocks write nothing. Four warps each keep 64 x 64 sums. While they multiply 32 of
the depth, the next two such stages are on their way to shared memory.

In the weights' gradient the groups lie along the depth. Each has its own result, and a block sums over its rows only.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from hlod_compiler.hlo.graph import Computation
from hlod_compiler.kernels import tiles
from hlod_compiler.kernels.buffers import shared_arrays, shared_bytes_of
from hlod_compiler.kernels.conversions import convert_number
from hlod_compiler.kernels.indices import ZERO, Index, coordinates, lane, variable
from hlod_compiler.kernels.numbers import Element, Number, choose, loop, numbers_in, when, where
from hlod_compiler.kernels.positions import clamped, fold, lies_in, number_of, opaque
from hlod_compiler.kernels.schedules.config import WARP, Config, Machine
from hlod_compiler.kernels.schedules.grid import Thread, ceil_div, power_of_two_above
from hlod_compiler.kernels.schedules.products.operands import Operand, storage_of
from hlod_compiler.kernels.schedules.products.staging import STAGES, Staged
from hlod_compiler.passes.matrices import RaggedProduct
from hlod_ir.diagnostics import Fault, require

_FRAGMENT = 16
_COLUMNS = _MOST_ROWS = 128  # of a tile


class _Work(NamedTuple):
    """Holds a block's group, and the part of the ragged dimension that is its own."""

    group: Index
    first: Index
    end: Number
    turns: Number


class Ragged:
    """Schedules a ragged product. A config's `tile` is a tile's rows, and `unroll` a stage's depth in sixteens."""

    name = "ragged product"
    tensor_cores = True
    resident_blocks = 1

    def __init__(self, machine: Machine, computation: Computation, config: Config | None = None) -> None:
        product = RaggedProduct.of(computation.root) if computation.root.opcode == "ragged-dot" else None
        if not product or not product.half:
            raise Fault("this schedule computes one ragged_dot of halves, with no batch dimensions")
        require(not machine.is_host, "this schedule needs tensor cores; for the host, compile the HLO")
        self.product, (_, self.rows, self.columns), self.depth = product, product.result.sizes, product.lhs.sizes[2]
        self.operands = [
            Operand(x, storage_of(machine, x), product.half) for x in (product.lhs.transposed(), product.rhs)
        ]
        self.aligned = machine.aligned
        self.config = config or self._best_guess()
        self.threads, tile, self.step = self.config.threads, self.config.tile, self.config.unroll * _FRAGMENT
        self.staged = (
            Staged(self.operands[0], True, self.step, tile, ragged=0 if product.is_ragged_sum else 1),
            Staged(self.operands[1], False, self.step, _COLUMNS, ragged=0 if product.is_ragged_sum else None),
        )
        self.shared_bytes = shared_bytes_of(each.shape for each in self.staged)
        down = 2 if tile > 2 * _FRAGMENT else 1
        self.warps = down, self.threads // WARP // down
        self.share = tile // down, _COLUMNS // self.warps[1]  # of a warp
        stacked = (product.groups, ceil_div(self.rows, tile))
        self.grid = (
            *(stacked if product.is_ragged_sum else (1, product.most_tiles(tile, 1))),
            ceil_div(self.columns, _COLUMNS),
        )
        self.blocks = self.grid[0] * self.grid[1] * self.grid[2]

    def _best_guess(self) -> Config:
        """Picks a config. Eight warps have the registers to compute an operand or guard odd edges; four only copy."""
        rows = self.rows if self.product.is_ragged_sum else 2 * ceil_div(self.rows, self.product.groups)
        tile = min(max(power_of_two_above(rows), _FRAGMENT), _MOST_ROWS)
        is_plain = all(x.storage.bytes_each == 2 and x.matrices.array.dims[-1] % 8 == 0 for x in self.operands)
        return Config(128 if is_plain or tile < _MOST_ROWS else 256, unroll=2 if tile == _MOST_ROWS else 4, tile=tile)

    def alternatives(self) -> Iterator[Config]:
        yield self.config._replace(threads=256)
        yield self.config._replace(tile=max(self.config.tile // 2, _FRAGMENT))
        yield self.config._replace(unroll=2)

    def emit(self, thread: Thread) -> None:
        group, down, across = coordinates(thread.block, self.grid)
        work = self._rows_of_group(thread, group) if self.product.is_ragged_sum else self._tile_of_rows(thread, down)
        top, left = down * self.config.tile if self.product.is_ragged_sum else work.first, across * _COLUMNS
        self._write(thread, work, top, left, self._multiply(thread, work, top, left))

    def _end_of(self, thread: Thread, group: Index, start: Number) -> Number:
        length = self.product.length
        size = clamped(thread.emitter.number(self.product.sizes, group), length + 1)
        return (start + number_of(thread.builder, size)).min(length)

    def _rows_of_group(self, thread: Thread, group: Index) -> _Work:
        def step(earlier: Number, bounds: list[Element]) -> list[Number]:
            start = numbers_in(bounds)[1]
            return [start, self._end_of(thread, variable(earlier.value, self.product.groups), start)]

        zero = number_of(thread.builder, ZERO)
        start, end = numbers_in(loop(number_of(thread.builder, group + 1), [zero, zero], step))
        return _Work(
            group, variable(start.value, self.product.length + 1), end, (end - start + (self.step - 1)) / self.step
        )

    def _tile_of_rows(self, thread: Thread, number: Index) -> _Work:
        """Goes through the groups, and counts their tiles off. The rows after the last are a group with no depth."""
        builder, tile, groups, length = thread.builder, self.config.tile, self.product.groups, self.product.length

        def step(group: Index, state: list[Element]) -> list[Element]:
            remaining, start, *found = numbers_in(state)
            end = self._end_of(thread, group, start)
            own = [number_of(builder, group), start + remaining * tile, end]
            return [remaining - (end - start + (tile - 1)) / tile, end, *choose(remaining >= 0, own, found)]

        zero = number_of(builder, ZERO)
        remaining, start, group, first, end = numbers_in(
            fold(builder, groups, [number_of(builder, number), *[zero] * 4], step)
        )
        first, end = numbers_in(choose(remaining >= 0, [start + remaining * tile, zero.like(length)], [first, end]))
        turns = where(remaining >= 0, zero, ceil_div(self.depth, self.step))
        return _Work(variable(group.value, groups), variable(first.min(length).value, length + 1), end, turns)

    def _multiply(self, thread: Thread, work: _Work, top: Index, left: Index) -> list[Number]:
        builder, buffers = thread.builder, shared_arrays(thread.builder, [each.shape for each in self.staged])
        first, matrices = (work.first, (ZERO, ZERO)) if self.product.is_ragged_sum else (ZERO, (ZERO, work.group))

        def fetch(turn: Index) -> None:
            """Starts to fill a stage. Past the end it fetches the last again, which spares the loop a branch."""
            down = first + opaque(builder, turn, ceil_div(self.depth, self.step)) * self.step
            for staged, buffer, matrix, across in zip(self.staged, buffers, matrices, (top, left), strict=True):
                staged.fetch(thread, buffer, turn % STAGES, (matrix, down, across), work.end)
            tiles.commit_copies(builder)

        def step(counter: Number, sums: list[Element]) -> list[Number]:
            turn, totals = variable(counter.value, ceil_div(self.depth, self.step)), numbers_in(sums)
            tiles.wait_for_copies(builder, STAGES - 2)
            thread.barrier()
            fetch(turn + (STAGES - 1))
            for k in range(0, self.step, _FRAGMENT):
                sides = zip(self.staged, buffers, self._corner_of_warp(thread), self.share, strict=True)
                lhs, rhs = (
                    [staged.fragments(thread, buffer, turn % STAGES, k, start + n) for n in range(0, size, _FRAGMENT)]
                    for staged, buffer, start, size in sides
                )
                totals = _products_added(lhs, rhs, totals)
            return totals

        for turn in range(STAGES - 1):
            fetch(ZERO + turn)
        zeros = [Number.of(builder, 0, "f32")] * (self.share[0] * self.share[1] // (2 * WARP))
        sums = loop(work.turns, zeros, step, lanes=2, rolled=True)
        tiles.wait_for_copies(builder, 0)
        return numbers_in(sums)

    def _write(self, thread: Thread, work: _Work, top: Index, left: Index, sums: Sequence[Number]) -> None:
        builder, result, (down, across) = thread.builder, self.product.result, self._corner_of_warp(thread)
        line, pair = divmod(thread.number % WARP, 4)
        matrix, end = (work.group, work.end.like(self.rows)) if self.product.is_ragged_sum else (ZERO, work.end)
        for number, total in enumerate(sums):
            i, j, half = coordinates(ZERO + number, (self.share[0] // _FRAGMENT, self.share[1] // 8, 2))
            row, column = top + down + line + i * _FRAGMENT + half * 8, left + across + pair * 2 + j * 8
            value = convert_number(total, result.array.dtype)
            singles = [(column + n, value.holding(builder.lane(value.value, n))) for n in range(2)]
            for at, part in singles if self.columns % 2 or not self.aligned else [(column + lane(2), value)]:
                with when((number_of(builder, row) < end) & lies_in(builder, at, self.columns)):
                    thread.outputs[0].store((matrix * self.rows + row) * self.columns + at, part)

    def _corner_of_warp(self, thread: Thread) -> list[Index]:
        return [at * size for at, size in zip(coordinates(thread.number // WARP, self.warps), self.share, strict=True)]


def _products_added(
    lhs: Sequence[Sequence[Number]], rhs: Sequence[Sequence[Number]], sums: Sequence[Number]
) -> list[Number]:
    pairs = [(a, b[first : first + 2]) for a in lhs for b in rhs for first in (0, 2)]
    return [total for n, (a, b) in enumerate(pairs) for total in tiles.mma(a, b, sums[2 * n : 2 * n + 2])]
