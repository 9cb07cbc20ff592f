"""Triangular solves and factorisations, which take packed stacks of matrices."""

import math
from typing import NamedTuple

from hlod_compiler.hlo.shapes import Shape
from hlod_compiler.hlo.strided import column_major, has_layout, row_major
from hlod_compiler.lowering.fields import integers, laid_out, shape_of
from hlod_ir.core import Op
from hlod_ir.diagnostics import Fault, require


class Stack(NamedTuple):
    """As the libraries see it. They read columns, so to them a row-major matrix is its transpose."""

    rows: int
    columns: int
    batch: int
    transposed: bool


def read_stack(*shapes: Shape) -> Stack:
    """That of the first of some arrays, which must be all column-major or all row-major."""
    require(min(shape.rank for shape in shapes) >= 2, f"{_listed(shapes)} must hold matrices")
    *batch, rows, columns = shapes[0].dims
    if all(has_layout(shape, column_major(shape.rank)) for shape in shapes):
        return Stack(rows, columns, math.prod(batch), transposed=False)
    if all(has_layout(shape, row_major(shape.rank)) for shape in shapes):
        return Stack(columns, rows, math.prod(batch), transposed=True)
    raise Fault(f"{_listed(shapes)} must all be stacks of row-major matrices, or all of column-major ones")


def triangular_solve_shapes(op: Op) -> list[Shape]:
    """Those of a, b and the output. The op's layouts override the buffers'."""
    names = ("layout_a", "layout_b", "layout_output")
    return [laid_out(shape_of(x), integers(op, name), name) for x, name in zip(op.operands, names, strict=True)]


def _listed(shapes: tuple[Shape, ...]) -> str:
    return " and ".join(shape.text() for shape in shapes)
