"""Writes in plain ops the linear algebra for which jaxlib has a kernel of its own, or which is only a product."""

import numpy as np

from hlod_compiler.hlo import build
from hlod_compiler.hlo.backend_config import flag
from hlod_compiler.hlo.build import apply, compare
from hlod_compiler.hlo.combiners import combiner
from hlod_compiler.hlo.custom_calls import CHOLESKY_UPDATE, PERTURBED_SOLVE, SYRK
from hlod_compiler.hlo.graph import Instruction
from hlod_compiler.hlo.shapes import REAL_PART
from hlod_compiler.passes.rewrite import Rule
from hlod_runtime.dtypes import DTYPES


def _syrk(op: Instruction) -> Instruction:
    """Gives alpha A Aᵀ + beta C in both triangles. As in BLAS, C is ignored if beta is 0."""
    (a, c, *scales), rank = op.operands, op.shape.rank
    alpha, beta = (build.broadcast(scale, op.dims) for scale in scales)
    batch, depth = tuple(range(rank - 2)), (rank - 1 - flag(op.attrs["backend_config"], "transpose", default=False),)
    sides = {"lhs_batch_dims": batch, "rhs_batch_dims": batch, "lhs_contracting_dims": depth}
    product = build.op(
        "dot", a, a, shape=op.shape.plain, operand_precision=("highest",) * 2, rhs_contracting_dims=depth, **sides
    )
    addend = apply("select", compare(beta, "EQ", 0), 0, apply("multiply", beta, c))
    return apply("add", apply("multiply", alpha, product), addend)


def _cholesky_update(op: Instruction) -> Instruction:
    """Turns the upper factor of A into that of A + w wᵀ. Step k rotates w into row k, so that w[k] becomes 0."""

    def rotate(k: Instruction, r: Instruction, w: Instruction) -> list[Instruction]:
        row, last = _at(r, -2, k), w.shape.rank - 1
        x, y = _at(row, -1, k), _at(w, -1, k)
        larger = apply("maximum", apply("abs", x), apply("abs", y))  # so that the squares cannot overflow
        cosine, sine = (apply("divide", each, larger) for each in (x, y))
        length = apply("sqrt", apply("add", apply("multiply", cosine, cosine), apply("multiply", sine, sine)))
        cosine, sine = (_along_row(apply("divide", each, length), w) for each in (cosine, sine))
        is_in_triangle = compare(build.iota(k.dtype, w.dims, last), "GE", build.broadcast(k, w.dims))
        turns = apply("and", is_in_triangle, _along_row(compare(y, "NE", 0), w))
        new_row = apply("add", apply("multiply", cosine, row), apply("multiply", sine, w))
        new_w = apply("subtract", apply("multiply", cosine, w), apply("multiply", sine, row))
        return [_with_row(r, k, apply("select", turns, new_row, row)), apply("select", turns, new_w, w)]

    return build.make_tuple(build.repeat(op.operands[1].dims[-1], op.operands, rotate))


def _perturbed_solve(op: Instruction) -> Instruction:
    """Solves a tridiagonal system that may be singular, as inverse iteration needs, after LAPACK's lagtf and lagts.

    Each equation is one row: its three coefficients, and then its right sides.
    """
    (*diagonals, b), last = op.operands, op.shape.rank - 1
    count = b.dims[-2]
    is_last = compare(build.iota("s32", diagonals[2].dims, last - 1), "EQ", count - 1)
    diagonals[2] = apply("select", is_last, 0, diagonals[2])
    rows = build.concatenate([*(build.reshape(each, (*each.dims, 1)) for each in diagonals), b], last)
    first, blank = (
        _shifted(_at(rows, -2, build.constant("s32", 0))),
        build.full(op.dtype, (*op.dims[:-2], 1, 3 + op.dims[-1]), 0),
    )
    following = build.concatenate([build.slice_along(rows, last - 1, 1, count), blank], last - 1)
    upper, _, _ = build.repeat(count, [following, first, _weight(first)], _eliminate)

    tiny, eps = (float(getattr(np.finfo(DTYPES[op.dtype]), name)) for name in ("tiny", "eps"))
    nudge = apply("maximum", apply("multiply", _largest(build.slice_along(upper, last, 0, 3), 2), eps), tiny)

    def substitute(step: Instruction, *state: Instruction) -> list[Instruction]:
        x, below, two_below, upper, nudge = state
        k = apply("subtract", count - 1, step)
        row = _at(upper, -2, k)
        rest = build.slice_along(row, last - 1, 3, row.dims[-1])
        for column, known in ((1, below), (2, two_below)):
            rest = apply("subtract", rest, apply("multiply", _along_row(_entry(row, column), known), known))
        pivot = _away_from_zero(_entry(row, 0), apply("multiply", _largest(rest, 1), tiny), nudge)
        solved = apply("divide", rest, _along_row(pivot, rest))
        return [_with_row(x, k, solved), solved, below, upper, nudge]

    zeros = build.full(op.dtype, (*op.dims[:-2], op.dims[-1]), 0)
    return build.repeat(count, [build.full(op.dtype, op.dims, 0), zeros, zeros, upper, nudge], substitute)[0]


def _eliminate(k: Instruction, rows: Instruction, held: Instruction, weight: Instruction) -> list[Instruction]:
    """Stores whichever of the held row and row k leads with more of its weight, and holds what is left of the other."""
    row = _at(rows, -2, k)
    row_weight, held_lead = _weight(row), apply("abs", _entry(held, 0))
    held_share = apply("select", compare(held_lead, "EQ", 0), 0, apply("divide", held_lead, weight))
    swaps = compare(apply("divide", apply("abs", _entry(row, 0)), row_weight), "GT", held_share)
    top, bottom = (apply("select", _along_row(swaps, row), *pair) for pair in ((row, held), (held, row)))
    lead = _entry(bottom, 0)
    factor = apply("select", compare(lead, "EQ", 0), 0, apply("divide", lead, _entry(top, 0)))
    rest = _shifted(apply("subtract", bottom, apply("multiply", _along_row(factor, row), top)))
    return [_with_row(rows, k, top), rest, apply("select", swaps, _weight(rest), row_weight)]


def _away_from_zero(pivot: Instruction, least: Instruction, nudge: Instruction) -> Instruction:
    """Moves a pivot that is no larger than `least`, dividing by which would overflow, by at least `nudge`."""
    step = apply("maximum", nudge, least)
    step = apply("select", compare(apply("real", pivot), "LT", 0), apply("negate", step), step)
    moved = apply("add", pivot, build.convert(step, pivot.dtype))
    return apply("select", compare(apply("abs", pivot), "LE", least), moved, pivot)


def _shifted(row: Instruction) -> Instruction:
    """Drops an equation's first coefficient, and gives it a third of 0."""
    last, zero = row.shape.rank - 1, build.full(row.dtype, (*row.dims[:-1], 1), 0)
    return build.concatenate(
        [build.slice_along(row, last, 1, 3), zero, build.slice_along(row, last, 3, row.dims[-1])], last
    )


def _weight(row: Instruction) -> Instruction:
    first, second, third = (apply("abs", _entry(row, column)) for column in range(3))
    return apply("add", apply("add", first, second), third)


def _largest(x: Instruction, rank: int) -> Instruction:
    """Gives the largest magnitude in the last `rank` dimensions."""
    real, dimensions = REAL_PART.get(x.dtype, x.dtype), tuple(range(x.shape.rank))[-rank:]
    zero = build.constant(real, 0)
    return build.op("reduce", apply("abs", x), zero, dimensions=dimensions, to_apply=combiner("maximum", real))


def _entry(row: Instruction, column: int) -> Instruction:
    return build.reshape(build.slice_along(row, row.shape.rank - 1, column, column + 1), row.dims[:-1])


def _along_row(x: Instruction, row: Instruction) -> Instruction:
    return build.broadcast(x, row.dims, range(x.shape.rank))


def _starts(x: Instruction, dimension: int, index: Instruction) -> list[Instruction]:
    return [index if d == dimension else build.constant(index.dtype, 0) for d in range(-x.shape.rank, 0)]


def _at(x: Instruction, dimension: int, index: Instruction) -> Instruction:
    """Indexes a dimension that is counted from the end."""
    before, after = x.dims[:dimension], x.dims[dimension:][1:]
    part = build.op("dynamic-slice", x, *_starts(x, dimension, index), dynamic_slice_sizes=(*before, 1, *after))
    return build.reshape(part, before + after)


def _with_row(x: Instruction, index: Instruction, row: Instruction) -> Instruction:
    update = build.reshape(row, (*row.dims[:-1], 1, row.dims[-1]))
    return build.op("dynamic-update-slice", x, update, *_starts(x, -2, index))


RULES: dict[str, Rule] = {SYRK: _syrk, CHOLESKY_UPDATE: _cholesky_update, PERTURBED_SOLVE: _perturbed_solve}
