"""Rewrites the linear algebra that the libraries do not take as it is written."""

import json
import math

from hlod_compiler.hlo import build
from hlod_compiler.hlo.attributes import WindowDimension
from hlod_compiler.hlo.backend_config import solve_options
from hlod_compiler.hlo.custom_calls import (
    CHOLESKY,
    GEMM_EPILOGUE,
    GESVDP,
    PERMUTATION,
    TRIANGULAR_SOLVE,
    XLA_EIGH,
    XLA_LU,
    XLA_Q,
    XLA_QR,
)
from hlod_compiler.hlo.graph import Instruction
from hlod_compiler.hlo.shapes import NARROW_FLOATS, Shape, tuple_of
from hlod_compiler.hlo.verifier import inferred_shape
from hlod_compiler.passes.rewrite import Rule
from hlod_ir.library.calls import GEQRF, GESVDJ, GETRF, ORGQR, SYEVD
from hlod_ir.library.record import LibraryCall


def _in_f32(op: Instruction) -> Instruction | None:
    if op.dtype not in NARROW_FLOATS:
        return None
    return build.convert(op.copy([build.convert(x, "f32") for x in op.operands], Shape("f32", op.dims)), op.dtype)


def _with_a_zero(op: Instruction) -> Instruction | None:
    """Widens a product's arrays of `f8e8m0fnu`, which has no zero to pad with or to start a sum from."""
    if op.dtype == "f8e8m0fnu":
        return build.convert(op.copy(op.operands, Shape("f32", op.dims)), op.dtype)
    if all(x.dtype != "f8e8m0fnu" for x in op.operands):
        return None
    return op.copy(build.convert(x, "bf16") if x.dtype == "f8e8m0fnu" else x for x in op.operands)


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
    factor = _nan_unless_zero(build.element(call, 2), build.element(call, 0))
    row, column = (build.iota("s32", op.dims, len(batch) + d) for d in (0, 1))
    return build.apply("select", build.compare(row, "GE" if lower else "LE", column), factor, 0)


def _triangular_solve_call(op: Instruction) -> Instruction:
    solution, scratch = (
        build.op("triangular-solve", *op.operands, **solve_options(op.attrs["backend_config"])),
        op.shape.elements[1],
    )
    return build.make_tuple([solution, build.full(scratch.dtype, scratch.dims, 0)])


def _as_call_of(call: LibraryCall, op: Instruction, config: str = "") -> Instruction:
    made = op.copy(op.operands, custom_call_target=call.target, backend_config=config)
    made.shape = inferred_shape(made)
    return made


def _xla_eigh(op: Instruction) -> Instruction:
    """Rewrites XLA's `Eigh`, whose config starts with `lower`. Its other fields only steer XLA's Jacobi method."""
    lower = not op.attrs["backend_config"].startswith("0")
    *results, info = build.elements(_as_call_of(SYEVD, op, json.dumps({"lower": lower})))
    return build.make_tuple(_nan_unless_zero(info, each) for each in results)


def _xla_lu(op: Instruction) -> Instruction:
    lu, from_one, _ = build.elements(_as_call_of(GETRF, op))
    pivots = build.apply("subtract", from_one, 1)
    order = build.op("custom-call", pivots, shape=op.shape.elements[2].plain, custom_call_target=PERMUTATION)
    return build.make_tuple([lu, pivots, order])


def _nan_unless_zero(info: Instruction, x: Instruction) -> Instruction:
    succeeded = build.broadcast(build.compare(info, "EQ", 0), x.dims, range(info.shape.rank))
    return build.op("select", succeeded, x, build.full(x.dtype, x.dims, math.nan))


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
    "dot convolution ragged-dot": _with_a_zero,
    "cholesky": _cholesky,
    PERMUTATION: _permutation,
    GESVDP: lambda op: _as_call_of(GESVDJ, op, op.attrs["backend_config"]),
    XLA_QR: lambda op: _as_call_of(GEQRF, op),
    XLA_Q: lambda op: _as_call_of(ORGQR, op),
    XLA_EIGH: _xla_eigh,
    XLA_LU: _xla_lu,
    TRIANGULAR_SOLVE: _triangular_solve_call,
    GEMM_EPILOGUE: _activation_without_bias,
}
