"""Views a dot's arrays as stacks of matrices, for both the pass that makes a product's fusion and its kernel."""

from typing import NamedTuple

from hlod_compiler.hlo import build
from hlod_compiler.hlo.graph import Instruction
from hlod_compiler.hlo.rules.reductions import dot_dimensions
from hlod_compiler.hlo.shapes import SMALL_FLOATS, other_dimensions
from hlod_compiler.hlo.strided import Grouping, dot_groupings, group_sizes

FEW_ROWS, RAGGED = "few-rows", "ragged-product"  # the names of the schedules

_LONGEST_RAGGED = 1 << 29  # so that sums of a few row numbers fit in 32 bits
_EIGHT_BITS = frozenset(("pred", "s2", "u2", "s4", "u4", "s8", "u8", *SMALL_FLOATS)) - {"f8e8m0fnu"}
_EXACT_IN = {half: _EIGHT_BITS | {half} for half in ("bf16", "f16")}


class Matrices(NamedTuple):
    """Views an array's dimensions as three groups: those of the batch, of the rows and of the columns."""

    array: Instruction
    grouping: Grouping

    @property
    def sizes(self) -> tuple[int, ...]:
        return group_sizes(self.array.shape.dims, self.grouping)

    def transposed(self) -> "Matrices":
        batch, rows, columns = self.grouping
        return Matrices(self.array, (batch, columns, rows))

    def stacked(self) -> Instruction:
        """Gives new ops that make the array one of three dimensions."""
        return build.reshape(build.transpose(self.array, sum(self.grouping, ())), self.sizes)


def matrices_of(dot: Instruction) -> list[Matrices]:
    """Gives a dot's left operand, its right operand and its result."""
    groupings = dot_groupings(dot_dimensions(dot), dot.operands[0].shape.rank, dot.operands[1].shape.rank)
    return list(map(Matrices, (*dot.operands, dot), groupings))


class Product(NamedTuple):
    """Views a dot as x[rows, depth] @ weights[depth, columns]. The weights are the larger operand, on either side."""

    x: Matrices
    weights: Matrices
    result: Matrices

    @classmethod
    def of(cls, dot: Instruction) -> "Product":
        lhs, rhs, result = matrices_of(dot)
        if lhs.array.shape.size <= rhs.array.shape.size:
            return cls(lhs, rhs, result)
        return cls(rhs.transposed(), lhs.transposed(), result.transposed())

    @property
    def dot(self) -> Instruction:
        return self.result.array

    @property
    def sizes(self) -> tuple[int, ...]:
        """Gives the sizes of the batch, the rows, the depth and the columns."""
        return (*self.x.sizes, self.result.sizes[2])

    @property
    def factor_type(self) -> str | None:
        """Gives the type in which our kernels multiply the operands, or None if they have none for this dot."""
        operands = {x.dtype for x in self.dot.operands}
        if self.dot.dtype == "s32":
            return "s32" if all(x.shape.kind.endswith("signed") for x in self.dot.operands) else None
        if self.dot.shape.kind != "float" or self.dot.dtype == "f64":
            return None
        return half_holding(*operands) or ("f32" if operands <= _EIGHT_BITS | {"bf16", "f16", "f32"} else None)

    @property
    def is_transposed(self) -> bool:
        """Says whether the result lies column by column, as it does when the weights are the left operand."""
        _, rows, columns = self.result.grouping
        return self.sizes[1] > 1 and columns < rows


class RaggedProduct(NamedTuple):
    """Views a ragged-dot whose groups are runs of the left operand's rows, or of the dimension that is summed over."""

    lhs: Matrices
    rhs: Matrices
    result: Matrices
    is_ragged_sum: bool  # if so, each group has a matrix of the result, and otherwise one of the right operand

    @classmethod
    def of(cls, op: Instruction) -> "RaggedProduct | None":
        """Views a ragged-dot as matrices.

        Gives None for batches, for forms that JAX's ragged_dot and its gradient never have, and for empty arrays.
        """
        (lhs, rhs, sizes), numbers = op.operands, dot_dimensions(op)
        ragged, grouped = op.attrs["lhs_ragged_dims"], op.attrs["rhs_group_dims"]
        rows = other_dimensions(lhs.shape.rank, numbers.lhs_contracting)
        columns = other_dimensions(rhs.shape.rank, numbers.rhs_contracting, grouped)
        is_usual = not numbers.lhs_batch and sizes.shape.rank == 1 and ragged in (rows, numbers.lhs_contracting)
        if not is_usual or not all(x.shape.size for x in op.operands) or lhs.dims[ragged[0]] >= _LONGEST_RAGGED:
            return None
        is_sum, dimensions = ragged != rows, tuple(range(op.shape.rank))
        first_column = is_sum + len(rows)
        return cls(
            Matrices(lhs, ((), rows, numbers.lhs_contracting)),
            Matrices(rhs, (grouped, numbers.rhs_contracting, columns)),
            Matrices(op, (dimensions[:is_sum], dimensions[is_sum:first_column], dimensions[first_column:])),
            is_sum,
        )

    @property
    def sizes(self) -> Instruction:
        return self.result.array.operands[2]

    @property
    def groups(self) -> int:
        return self.sizes.shape.size

    @property
    def length(self) -> int:
        """Gives the size of the ragged dimension."""
        return self.lhs.sizes[1 + self.is_ragged_sum]

    @property
    def grouped(self) -> Matrices:
        """Gives the array that has a matrix for each group."""
        return self.result if self.is_ragged_sum else self.rhs

    @property
    def half(self) -> str | None:
        """Gives the type in which the tensor cores can multiply the operands, if there is one."""
        is_summed_in_f32 = self.result.array.shape.kind == "float" and self.result.array.dtype != "f64"
        return half_holding(self.lhs.array.dtype, self.rhs.array.dtype) if is_summed_in_f32 else None

    def most_tiles(self, tile: int, more_groups: int = 0) -> int:
        """Says how many tiles can be needed to cover the ragged dimension, if none may span two groups."""
        return min((self.length + (self.groups + more_groups) * (tile - 1)) // tile, self.length)


def half_holding(*dtypes: str) -> str | None:
    """Gives bf16 or f16, if it holds every value of these types exactly."""
    return next((half for half, held in _EXACT_IN.items() if held.issuperset(dtypes)), None)
