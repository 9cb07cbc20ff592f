"""Keeps a warp's sums of a product of few rows: on the tensor cores for halves, and one by one otherwise.

A thread's place in its warp is 4 * side + member. A side's four members have the same columns, and share the depth.
"""

from collections.abc import Iterator, Sequence
from functools import reduce
from typing import Protocol

from hlod_compiler.kernels import tiles
from hlod_compiler.kernels.indices import ZERO, Index
from hlod_compiler.kernels.numbers import Element, Number, numbers_in
from hlod_compiler.kernels.positions import is_zero, lies_in
from hlod_compiler.kernels.schedules.grid import Thread, ceil_div
from hlod_compiler.kernels.schedules.teams import Team

SIDES, MEMBERS = 8, 4

Factors = Sequence[Sequence[Number]]  # for each row of x or column of the weights, the thread's part of the depth


class Sums(Protocol):
    dtype: str
    lanes: int  # of each sum
    least_columns: int  # that a thread takes

    def count(self, columns: int) -> int:
        """Says how many sums a thread with that many columns keeps."""

    def rows_to_read(self, side: Index) -> list[Index]: ...

    def add(self, sums: Sequence[Number], x: Factors, weights: Factors) -> list[Number]: ...

    def totals(self, thread: Thread, sums: Sequence[Number]) -> Iterator[tuple[Index, Number, list[Number]]]:
        """Gives rows, each with whether this thread is the one that has it, and the warp's sums for its columns."""


class TensorSums:
    """Two columns of each side make the 16 x 16 operand of `mma`, and eight rows of x the other.

    Any order of the depth gives the same sum if both operands have it, so each member supplies four neighbours.
    """

    dtype, lanes, least_columns = "f32", 2, 2

    def __init__(self, rows: int) -> None:
        self.rows, self.eights = rows, ceil_div(rows, SIDES)

    def count(self, columns: int) -> int:
        return self.eights * columns

    def rows_to_read(self, side: Index) -> list[Index]:
        return [side + SIDES * n for n in range(self.eights)]

    def add(self, sums: Sequence[Number], x: Factors, weights: Factors) -> list[Number]:
        sums = list(sums)
        for k in range(0, len(x[0]), 4):
            for j in range(0, len(weights), 2):
                a = [_pair(column, first) for first in (k, k + 2) for column in weights[j : j + 2]]
                for n, row in enumerate(x):
                    at = n * len(weights) + j
                    sums[at : at + 2] = tiles.mma(a, [_pair(row, k), _pair(row, k + 2)], sums[at : at + 2])
        return sums

    def totals(self, thread: Thread, sums: Sequence[Number]) -> Iterator[tuple[Index, Number, list[Number]]]:
        builder, columns = thread.builder, len(sums) // self.eights
        for n in range(self.eights):
            for half in range(min(2, self.rows - SIDES * n)):
                row, pairs = thread.number % MEMBERS * 2 + (SIDES * n + half), sums[n * columns : (n + 1) * columns]
                yield row, lies_in(builder, row, self.rows), [x.holding(builder.lane(x.value, half)) for x in pairs]


class ScalarSums:
    """Each thread multiplies its weights by every row."""

    lanes = least_columns = 1

    def __init__(self, rows: int, dtype: str) -> None:
        self.rows, self.dtype = rows, "s32" if dtype == "s32" else "f32"

    def count(self, columns: int) -> int:
        return self.rows * columns

    def rows_to_read(self, side: Index) -> list[Index]:
        return [ZERO + row for row in range(self.rows)]

    def add(self, sums: Sequence[Number], x: Factors, weights: Factors) -> list[Number]:
        lines = [(row, column) for row in x for column in weights]
        return [
            reduce(Number.__add__, map(Number.__mul__, *line), total) for line, total in zip(lines, sums, strict=True)
        ]

    def totals(self, thread: Thread, sums: Sequence[Number]) -> Iterator[tuple[Index, Number, list[Number]]]:
        team, columns = Team(thread, min(MEMBERS, thread.block_size), 1), len(sums) // self.rows
        totals = numbers_in(team.combined(list(sums), _added))
        for row in range(self.rows):
            yield ZERO + row, is_zero(thread.builder, team.member), totals[row * columns : (row + 1) * columns]


def _pair(numbers: Sequence[Number], first: int) -> Number:
    return numbers[0].holding(numbers[0].builder.from_lanes([x.value for x in numbers[first : first + 2]]))


def _added(left: list[Element], right: list[Element]) -> list[Element]:
    return [x + y for x, y in zip(numbers_in(left), numbers_in(right), strict=True)]
