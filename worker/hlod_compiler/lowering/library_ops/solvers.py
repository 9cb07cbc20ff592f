"""Reads triangular solves and factorisations, which take packed stacks of matrices."""

import math
from typing import NamedTuple

from hlod_compiler.hlo.conventions import Convention
from hlod_compiler.hlo.shapes import Shape
from hlod_compiler.hlo.strided import column_major
from hlod_compiler.lowering.fields import integers, laid_out, shape_of
from hlod_ir.core import Op
from hlod_ir.diagnostics import require


class Stack(NamedTuple):
    """A stack of matrices as the libraries see it. They read columns, so they see a row-major one transposed."""

    rows: int
    columns: int
    batch: int
    transposed: bool


def read_stack(convention: Convention, *shapes: Shape) -> Stack:
    """Describes the first of a call's arrays, which must all hold matrices in an order that the call takes."""
    require(min(shape.rank for shape in shapes) >= 2, f"{' and '.join(map(str, shapes))} must hold matrices")
    *batch, rows, columns = shapes[0].dims
    if convention.order_of(shapes) is column_major:
        return Stack(rows, columns, math.prod(batch), transposed=False)
    return Stack(columns, rows, math.prod(batch), transposed=True)


def triangular_solve_shapes(op: Op) -> list[Shape]:
    """Returns the shapes of a, b and the output. The op's layouts override the buffers'."""
    names = ("layout_a", "layout_b", "layout_output")
    return [laid_out(shape_of(x), integers(op, name), name) for x, name in zip(op.operands, names, strict=True)]
