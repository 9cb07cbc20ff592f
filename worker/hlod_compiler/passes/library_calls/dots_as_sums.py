"""Rewrites dots that are bound by memory as a multiplication and a sum, which fuse with the ops around them."""

from hlod_compiler.hlo import build
from hlod_compiler.hlo.graph import Instruction
from hlod_compiler.hlo.rules.reductions import dot_dimensions
from hlod_compiler.hlo.shapes import inverse, other_dimensions, pick
from hlod_compiler.hlo.strided import dot_groupings


def multiply_and_sum(dot: Instruction, dtype: str) -> Instruction:
    """Rewrites an outer or an inner product.

    These move more bytes than they compute, so they are better fused with their neighbours.
    """
    lhs, rhs = dot.operands
    left, right, (batch, m, n) = dot_groupings(dot_dimensions(dot), lhs.shape.rank, rhs.shape.rank)
    dims = dot.dims + pick(lhs.dims, left[2])
    k = tuple(range(dot.shape.rank, len(dims)))

    def spread(x: Instruction, order: tuple[int, ...], positions: tuple[int, ...]) -> Instruction:
        ordered = build.transpose(build.convert(x, dtype), order)
        return ordered if ordered.dims == dims else build.broadcast(ordered, dims, positions)

    factors = spread(lhs, sum(left, ()), batch + m + k), spread(rhs, right[0] + right[2] + right[1], batch + n + k)
    product = build.op("multiply", *factors)
    total = build.total(product, k) if product.shape.size > dot.shape.size else build.reshape(product, dot.dims)
    return build.convert(total, dot.dtype)


def matrix_times_vector(dot: Instruction, dtype: str) -> Instruction:
    """Rewrites a product with a vector.

    The terms are formed in the matrix's own order, so it is read as it lies, by rows or by columns.
    """
    (lhs, rhs), numbers = dot.operands, dot_dimensions(dot)
    sides = [(lhs, numbers.lhs_batch, numbers.lhs_contracting), (rhs, numbers.rhs_batch, numbers.rhs_contracting)]
    (vector, *own), (matrix, batch, summed) = sorted(sides, key=lambda side: side[0].shape.size)
    shared = own[0] + own[1]
    packed = build.reshape(
        build.transpose(vector, shared + other_dimensions(vector.shape.rank, shared)), pick(vector.dims, shared)
    )
    spread = build.broadcast(build.convert(packed, dtype), matrix.dims, batch + summed)
    total = build.total(build.op("multiply", build.convert(matrix, dtype), spread), sorted(summed))
    order = batch + other_dimensions(matrix.shape.rank, batch, summed)
    return build.reshape(build.transpose(build.convert(total, dot.dtype), inverse(inverse(order))), dot.dims)
