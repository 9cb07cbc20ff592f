"""Reads a thread's share of a product's operand, with vectors that follow the array in memory."""

from collections.abc import Sequence
from typing import NamedTuple

from hlod_compiler.hlo.graph import postorder
from hlod_compiler.hlo.shapes import ELEMENT_TYPES, inverse, pick
from hlod_compiler.kernels import folds, movement
from hlod_compiler.kernels.builder import Builder
from hlod_compiler.kernels.conversions import convert_number
from hlod_compiler.kernels.emitter import Emitter
from hlod_compiler.kernels.indices import ZERO, Index, coordinates, lane, position_of
from hlod_compiler.kernels.numbers import Element, Number, constant, where
from hlod_compiler.kernels.positions import lies_in, opaque
from hlod_compiler.kernels.schedules.config import Machine
from hlod_compiler.passes.matrices import Matrices

RULES = {**movement.RULES, **folds.RULES}
_STRIDES = (1, 2, 4, 8)  # as many as eight weights may be packed in one stored element


def position_in(matrices: Matrices, *at: Index) -> Index:
    """Gives the position in the array of the element in a matrix, a row and a column."""
    dims, groups = matrices.array.dims, zip(at, matrices.grouping, strict=True)
    found = [coordinate for index, group in groups for coordinate in coordinates(index, pick(dims, group))]
    return position_of([found[n] for n in inverse(sum(matrices.grouping, ()))], dims)


class Storage(NamedTuple):
    """Says how the elements of a matrix lie in the largest parameter that they are computed from."""

    along_rows: bool  # whether neighbours in memory are in one row, and not in one column
    stride: int  # how far apart those neighbours are in the matrix; above 1 where several elements are packed in one
    lanes: int  # stored elements in the widest load
    bytes_each: float  # for an element of the matrix

    @property
    def widest_run(self) -> int:
        return self.stride * self.lanes


def storage_of(machine: Machine, matrices: Matrices) -> Storage:
    """Finds the storage by asking the emitter for a few elements and noting what it reads, so any packing will do."""
    parameters = [op for op in postorder([matrices.array]) if op.opcode == "parameter"]
    if not parameters:
        return Storage(True, 1, 1, 1)
    stored = max(parameters, key=lambda op: op.shape.nbytes)
    builder, dtypes = Builder(()), {op.attrs["number"]: op.dtype for op in parameters}

    def reads(*places: tuple[Index, Index]) -> set[Index]:
        found = set()

        def note(number: int, position: Index) -> Element:
            found.update([position] if number == stored.attrs["number"] else [])
            return constant(builder, 0, dtypes[number])

        emitter = Emitter(builder, RULES, note)
        for place in places:
            emitter.element(matrices.array, position_in(matrices, ZERO, *place))
        return found

    width, (_, rows, columns) = ELEMENT_TYPES[stored.dtype].nbytes, matrices.sizes
    lanes = machine.target.vector_bytes // width if machine.aligned else 1
    for stride in _STRIDES:
        pair = lane(2) * stride
        if columns % (2 * stride) == 0 and any(position.first_lane() for position in reads((ZERO, pair))):
            below = [(ZERO + row, ZERO) for row in range(min(rows, _STRIDES[-1]))]
            return Storage(True, stride, lanes, width / stride * max(len(reads(*below)), 1) / len(below))
        if rows % (2 * stride) == 0 and any(position.first_lane() for position in reads((pair, ZERO))):
            return Storage(False, stride, lanes, width / stride)
    return Storage(True, 1, 1, width)


class Runs(NamedTuple):
    """Holds a thread's rows or columns, as runs of neighbours. A run beyond the matrix is moved into it."""

    starts: Sequence[Index]
    length: int
    exist: Sequence[Number]

    @classmethod
    def numbered(cls, builder: Builder, numbers: Sequence[Index], length: int, size: int) -> "Runs":
        """Gives the runs with these numbers. `size` is that of the whole dimension, and a multiple of `length`."""
        count = size // length
        starts = [(n if n.high < count else opaque(builder, n, count)) * length for n in numbers]
        return cls(starts, length, [lies_in(builder, n, count) for n in numbers])

    def vectors(self, stride: int = 1, most_lanes: int = 1) -> list[tuple[Index, range]]:
        """Covers the runs with vectors. Each comes with the places of its lanes among all of the thread's elements."""
        stride = min(stride, self.length)
        span = min(stride * most_lanes, self.length)
        return [
            (start + lane(span // stride) * stride + offset, range(first + offset, first + piece + span, stride))
            for first, start in zip(range(0, self.size, self.length), self.starts, strict=True)
            for piece in range(0, self.length, span)
            for offset in range(piece, piece + stride)
        ]

    @property
    def size(self) -> int:
        return len(self.starts) * self.length


class Operand(NamedTuple):
    """An operand is a stack of matrices whose rows are summed over: the weights, or the transpose of x."""

    matrices: Matrices
    storage: Storage
    dtype: str  # in which it is multiplied

    def read(self, emitter: Emitter, matrix: Index, depth: Runs, across: Runs) -> list[list[Number]]:
        """Gives a list of scalars along the depth for each of the thread's columns. Beyond the depth they are zero."""
        builder, found = emitter.builder, {}
        shape = self.storage.stride, self.storage.lanes
        rows, columns = (
            (depth.vectors(), across.vectors(*shape))
            if self.storage.along_rows
            else (depth.vectors(*shape), across.vectors())
        )
        for row, row_places in rows:
            for column, column_places in columns:
                vector = emitter.number(self.matrices.array, position_in(self.matrices, matrix, row, column))
                vector = where(depth.exist[row_places[0] // depth.length], convert_number(vector, self.dtype), 0)
                for n, place in enumerate((j, k) for j in column_places for k in row_places):
                    found[place] = vector.holding(builder.lane(vector.value, n))
        return [[found[j, k] for k in range(depth.size)] for j in range(across.size)]
