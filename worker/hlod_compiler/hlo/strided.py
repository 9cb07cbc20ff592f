"""Describes arrays by their sizes and strides, which is how the libraries see them."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from hlod_compiler.hlo.attributes import DotDimensions
from hlod_compiler.hlo.memo import memoized
from hlod_compiler.hlo.shapes import Shape, other_dimensions, pick

# The dimensions of an array that make up a stack of matrices: those of the batch, of the rows and of the columns.
Grouping = tuple[tuple[int, ...], tuple[int, ...], tuple[int, ...]]


class Strided(NamedTuple):
    """An array's sizes, and its strides in elements. The stride of a dimension of size 1 means nothing."""

    dims: tuple[int, ...]
    strides: tuple[int, ...]

    @staticmethod
    @memoized
    def of(shape: Shape) -> "Strided":
        return Strided(shape.dims, shape.strides)

    @property
    @memoized
    def major_to_minor(self) -> tuple[int, ...]:
        return tuple(sorted(range(len(self.dims)), key=lambda d: -self.strides[d]))

    def has_strides(self, strides: Sequence[int]) -> bool:
        return all(size == 1 or a == b for size, a, b in zip(self.dims, self.strides, strides, strict=True))

    def transposed(self, order: Sequence[int]) -> "Strided":
        return Strided(pick(self.dims, order), pick(self.strides, order))

    @memoized
    def reshaped(self, dims: tuple[int, ...]) -> "Strided | None":
        """Returns the same memory with other dimensions, or None if strides cannot describe that."""
        if 0 in dims:
            return Strided.of(Shape("", tuple(dims)))
        unread = [(size, stride) for size, stride in zip(self.dims, self.strides, strict=True) if size != 1]
        strides, left, step = [], 1, 1  # `left` elements, `step` apart, have been read and not yet given a dimension
        for size in reversed(dims):
            while left % size:
                more, stride = unread.pop()
                if left > 1 and stride != left * step:
                    return None
                left, step = left * more, step if left > 1 else stride
            strides.append(step)
            left, step = left // size, step * size
        return Strided(tuple(dims), tuple(reversed(strides)))

    @memoized
    def matrices(self, grouping: Grouping) -> "Strided | None":
        """Returns the array as (batch, rows, columns), or None if BLAS cannot take it so.

        BLAS needs the elements of a row, or those of a column, to be adjacent.
        """
        sizes = group_sizes(self.dims, grouping)
        stack = self.transposed([d for group in grouping for d in group]).reshaped(sizes)
        return stack if stack and (stack.is_contiguous(1) or stack.is_contiguous(2)) else None

    def is_contiguous(self, dimension: int) -> bool:
        return self.dims[dimension] <= 1 or self.strides[dimension] == 1


@memoized
def dot_groupings(numbers: DotDimensions, lhs_rank: int, rhs_rank: int) -> tuple[Grouping, Grouping, Grouping]:
    """Groups the dimensions of a dot's operands and result as (batch, m, k), (batch, k, n) and (batch, m, n)."""
    lhs_free = other_dimensions(lhs_rank, numbers.lhs_batch, numbers.lhs_contracting)
    rhs_free = other_dimensions(rhs_rank, numbers.rhs_batch, numbers.rhs_contracting)
    m_start = len(numbers.lhs_batch)
    n_start = m_start + len(lhs_free)
    return (
        (numbers.lhs_batch, lhs_free, numbers.lhs_contracting),
        (numbers.rhs_batch, numbers.rhs_contracting, rhs_free),
        (tuple(range(m_start)), tuple(range(m_start, n_start)), tuple(range(n_start, n_start + len(rhs_free)))),
    )


def has_layout(shape: Shape, minor_to_major: Sequence[int]) -> bool:
    """Says whether the array's elements lie as they would in that layout."""
    return not shape.size or Strided.of(shape).has_strides(shape.with_layout(minor_to_major).strides)


@memoized
def group_sizes(dims: tuple[int, ...], grouping: Grouping) -> tuple[int, ...]:
    return tuple(math.prod(pick(dims, group)) for group in grouping)


def column_major(rank: int) -> tuple[int, ...]:
    """Returns the layout of a packed stack of column-major matrices."""
    return (rank - 2, rank - 1, *reversed(range(rank - 2)))


def row_major(rank: int) -> tuple[int, ...]:
    return tuple(reversed(range(rank)))
