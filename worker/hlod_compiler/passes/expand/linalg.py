"""Rewrites the linear algebra that the libraries do not take as it is written."""

import json
import math

from hlod_compiler.hlo import build
from hlod_compiler.hlo.attributes import WindowDimension
from hlod_compiler.hlo.backend_config import solve_options
from hlod_compiler.hlo.custom_calls import CHOLESKY, GEMM_EPILOGUE, TRIANGULAR_SOLVE
from hlod_compiler.hlo.graph import Instruction
from hlod_compiler.hlo.shapes import NARROW_FLOATS, Shape, tuple_of
from hlod_compiler.passes.rewrite import Rule


def _in_f32(op: Instruction) -> Instruction | None:
    if op.dtype not in NARROW_FLOATS:
        return None
    return build.convert(op.copy([build.convert(x, "f32") for x in op.operands], Shape("f32", op.dims)), op.dtype)


def _cholesky(op: Instruction) -> Instruction:
    """Rewrites `cholesky` as cuSOLVER's call.

    The other triangle is zero, and a matrix that is not positive definite gives NaNs.
    """
    (a,), lower, batch = op.operands, op.attrs["lower"], op.dims[:-2]
    call = build.op(
        "custom-call",
        a,
        shape=tuple_of((op.shape.plain, Shape(op.dtype, (0,)), Shape("s32", batch))),
        custom_call_target=CHOLESKY,
        backend_config=json.dumps({"lower": lower}),
        operand_layout_constraints=(a.shape,),
    )
    succeeded = build.broadcast(build.compare(build.element(call, 2), "EQ", 0), op.dims, range(len(batch)))
    factor = build.op("select", succeeded, build.element(call, 0), build.full(op.dtype, op.dims, math.nan))
    row, column = (build.iota("s32", op.dims, len(batch) + d) for d in (0, 1))
    return build.apply("select", build.compare(row, "GE" if lower else "LE", column), factor, 0)


def _triangular_solve_call(op: Instruction) -> Instruction:
    solution, scratch = (
        build.op("triangular-solve", *op.operands, **solve_options(op.attrs["backend_config"])),
        op.shape.elements[1],
    )
    return build.make_tuple([solution, build.full(scratch.dtype, scratch.dims, 0)])


def _activation_without_bias(op: Instruction) -> Instruction | None:
    config, result = op.attrs["backend_config"], next(op.shape.leaves())
    if config.epilogue not in ("RELU", "GELU"):
        return None
    operands = (*op.operands, build.full(result.dtype, result.dims[-1:], -0.0))
    layouts = (*op.attrs["operand_layout_constraints"], operands[-1].shape)
    with_bias = config._replace(epilogue=f"BIAS_{config.epilogue}")
    return op.copy(operands, backend_config=with_bias, operand_layout_constraints=layouts)


def _permutation(op: Instruction) -> Instruction:
    """Turns an LU factorisation's pivots into a permutation.

    Step i swaps the elements at i and at pivots[i]. A thread follows one place back through all the steps.

    That is a window over the steps, which a kernel visits in order. As in JAX, a pivot out of range swaps nothing.
    """
    (pivots,), last = op.operands, op.shape.rank - 1
    if not pivots.shape.size:
        return build.iota("s32", op.dims, last)
    steps = pivots.dims[-1]
    dims = (*op.dims, steps)

    def undo_swap(place: Instruction, *values: Instruction) -> Instruction:
        *unused, start, step, pivot = values
        place = build.op("select", build.compare(place, "LT", 0), start, place)
        swaps = build.op("and", build.compare(pivot, "GE", 0), build.compare(pivot, "LT", op.dims[-1]))
        pivot = build.op("select", swaps, pivot, step)
        moved = build.op("select", build.compare(place, "EQ", pivot), step, place)
        return build.make_tuple([build.op("select", build.compare(place, "EQ", step), pivot, moved), *unused])

    inputs = (
        build.iota("s32", dims, last),
        build.apply("subtract", steps - 1, build.iota("s32", dims, last + 1)),
        build.broadcast(build.op("reverse", pivots, dimensions=(last,)), dims, (*range(last), last + 1)),
    )
    window = (*[WindowDimension()] * op.shape.rank, WindowDimension(steps))
    undo = build.computation("undo_swap", [Shape("s32")] * 6, undo_swap)
    places = build.op("reduce-window", *inputs, *[build.constant("s32", -1)] * 3, window=window, to_apply=undo)
    return build.reshape(build.element(places, 0), op.dims)


RULES: dict[str, Rule] = {
    "cholesky triangular-solve": _in_f32,
    "cholesky": _cholesky,
    "cu_lu_pivots_to_permutation": _permutation,
    TRIANGULAR_SOLVE: _triangular_solve_call,
    GEMM_EPILOGUE: _activation_without_bias,
}
