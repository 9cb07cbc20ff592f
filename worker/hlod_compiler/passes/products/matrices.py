"""A dot's arrays as stacks of matrices. The pass that makes a product's fusion and its kernel both see it this way."""

import math
from typing import NamedTuple

from hlod_compiler.hlo.graph import Instruction
from hlod_compiler.hlo.rules.reductions import dot_dimensions
from hlod_compiler.hlo.shapes import pick
from hlod_compiler.hlo.strided import Grouping, dot_groupings

FEW_ROWS = "few-rows"  # the name of the schedule

_EIGHT_BITS = frozenset(("pred", "s2", "u2", "s4", "u4", "s8", "u8", "f8e4m3fn", "f8e5m2"))
_EXACT_IN = {half: _EIGHT_BITS | {half} for half in ("bf16", "f16")}


class Matrices(NamedTuple):
    """An array whose dimensions fall in three groups: those of the batch, of the rows and of the columns."""

    array: Instruction
    grouping: Grouping

    @property
    def sizes(self) -> tuple[int, ...]:
        return tuple(math.prod(pick(self.array.dims, group)) for group in self.grouping)

    def transposed(self) -> "Matrices":
        batch, rows, columns = self.grouping
        return Matrices(self.array, (batch, columns, rows))


class Product(NamedTuple):
    """A dot as x[rows, depth] @ weights[depth, columns], where the weights are the larger operand on either side."""

    x: Matrices
    weights: Matrices
    result: Matrices

    @classmethod
    def of(cls, dot: Instruction) -> "Product":
        groupings = dot_groupings(dot_dimensions(dot), *(x.shape.rank for x in dot.operands))
        lhs, rhs, result = map(Matrices, (*dot.operands, dot), groupings)
        if lhs.array.shape.size <= rhs.array.shape.size:
            return cls(lhs, rhs, result)
        return cls(rhs.transposed(), lhs.transposed(), result.transposed())

    @property
    def dot(self) -> Instruction:
        return self.result.array

    @property
    def sizes(self) -> tuple[int, ...]:
        """The batch, the rows, the depth and the columns."""
        return (*self.x.sizes, self.result.sizes[2])

    @property
    def factor_type(self) -> str | None:
        """The type in which our kernels multiply the operands, or None if they have none for this dot."""
        operands = {x.dtype for x in self.dot.operands}
        if self.dot.dtype == "s32":
            return "s32" if all(x.shape.kind.endswith("signed") for x in self.dot.operands) else None
        if self.dot.shape.kind != "float" or self.dot.dtype == "f64":
            return None
        return half_holding(*operands) or ("f32" if operands <= _EIGHT_BITS | {"bf16", "f16", "f32"} else None)

    @property
    def is_transposed(self) -> bool:
        """Whether the result lies column by column, as it does when the weights are the left operand."""
        _, rows, columns = self.result.grouping
        return self.sizes[1] > 1 and columns < rows


def half_holding(*dtypes: str) -> str | None:
    """Gives bf16 or f16, if it holds every value of these types exactly."""
    return next((half for half, held in _EXACT_IN.items() if held.issuperset(dtypes)), None)
