"""The shape rules of the custom calls that hlod knows. A target resolves against our own tables and nothing else.

The sizes in a gemm or a convolution are checked later, on its LMHLO op, since users may also write that op themselves.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from hlod_compiler.hlo.backend_config import attributes_of, solve_options
from hlod_compiler.hlo.custom_calls import (
    ANNOTATIONS,
    BLOCK_SCALED_DOT,
    CHOLESKY,
    CHOLESKY_UPDATE,
    CONV_FUSED,
    CONVOLUTIONS,
    FMHA_BACKWARD,
    FMHA_FORWARD,
    GEMM,
    GEMM_EPILOGUE,
    GESVD,
    GESVDP,
    HOST_EXECUTE,
    PERMUTATION,
    PERTURBED_SOLVE,
    SHARD_TO_WHOLE,
    SYRK,
    THREEFRY,
    TRIANGULAR_SOLVE,
    WHOLE_TO_SHARD,
    XLA_EIGH,
    XLA_LU,
    XLA_Q,
    XLA_QR,
)
from hlod_compiler.hlo.rules import fmha, linalg_calls, manual, numerics, reductions
from hlod_compiler.hlo.rules.checks import array_operands, check_call, check_same, declared, declared_array, shapes
from hlod_compiler.hlo.rules.protocols import InstructionLike
from hlod_compiler.hlo.shapes import Shape, one_or_tuple, tuple_of
from hlod_ir.diagnostics import require
from hlod_ir.library.calls import GEQRF, GESVDJ, GETRF, LIBRARY_CALLS, ORGQR, SYEVD
from hlod_ir.library.record import ArrayType, Invocation, LibraryCall


def _result_and_scratch(op: InstructionLike) -> Shape:
    parts = declared(op).elements
    require(len(parts) == 2 and all(part.is_array for part in parts), "this call gives (result, scratch)")
    return declared(op)


def _gemm(op: InstructionLike) -> Shape:
    config = op.attrs["backend_config"]
    array_operands(op, 2 + (config.beta != 0) + config.epilogue.startswith("BIAS"))
    return declared(op) if op.shape.is_array else _result_and_scratch(op)


def _convolution(op: InstructionLike) -> Shape:
    array_operands(op, *((3, 4) if op.attrs["custom_call_target"] == CONV_FUSED else (2,)))
    require(op.attrs["dim_labels"], "a convolution needs dim_labels")
    return _result_and_scratch(op)


def _cholesky(op: InstructionLike) -> Shape:
    (a,), parts = array_operands(op, 1), declared(op).elements
    numerics.check_square(a)
    require(len(parts) == 3 and parts[1].is_array, f"{CHOLESKY} gives (factor, scratch, info)")
    return tuple_of((a, parts[1], Shape("s32", a.dims[:-2])))


def _triangular_solve(op: InstructionLike) -> Shape:
    require(array_operands(op, 2)[0].kind in ("float", "complex"), f"{TRIANGULAR_SOLVE} takes floats")
    solution = numerics.triangular_solve(op.copy(op.operands, **solve_options(op.attrs["backend_config"])))
    return tuple_of((solution, _result_and_scratch(op).elements[1]))


def invocation_of(call: LibraryCall, operands: Sequence[Shape], config: str) -> Invocation:
    """Applies a library call's record to some operands. Raises a Fault if they do not fit it."""
    require(all(operand.is_array for operand in operands), f"{call.target} takes arrays")
    return call.applied_to([ArrayType(shape.dtype, shape.dims) for shape in operands], attributes_of(call, config))


def result_of(invocation: Invocation) -> Shape:
    return one_or_tuple([Shape(*result) for result in invocation.result_types])


def _library_call(op: InstructionLike, call: LibraryCall) -> Shape:
    return result_of(invocation_of(call, shapes(op), op.attrs["backend_config"]))


def _gesvd(op: InstructionLike) -> Shape:
    """Gives the shape of a call of gesvd.

    U and V come in one of two orientations, which the pass that turns this call into gesvdj's tells apart.
    """
    a, values, u, v, info = _library_call(op, replace(GESVDJ, target=GESVD)).elements
    stated = declared(op).elements
    return tuple_of((a, values, *(stated[2:4] if len(stated) == 5 else (u, v)), info))


def _same_as(call: LibraryCall) -> Callable[[InstructionLike], Shape]:
    """Makes the shape rule of a call that is only another name for a library call."""
    return lambda op: _library_call(op, replace(call, target=op.attrs["custom_call_target"]))


def _xla_eigh(op: InstructionLike) -> Shape:
    return tuple_of(_same_as(SYEVD)(op).elements[:2])


def _xla_lu(op: InstructionLike) -> Shape:
    lu, pivots, _ = _same_as(GETRF)(op).elements
    return tuple_of((lu, pivots, Shape("s32", lu.dims[:-1])))


def _host_execute(op: InstructionLike) -> Shape:
    require(len(op.attrs["called_computations"]) == 1, f"{HOST_EXECUTE} calls one computation")
    return check_call("computation", op.attrs["called_computations"][0], shapes(op))


def _permutation(op: InstructionLike) -> Shape:
    (pivots,), result = array_operands(op, 1), declared(op)
    sound = pivots.dtype == "s32" and pivots.rank == result.rank > 0 and pivots.dims[-1] <= result.dims[-1]
    require(sound, f"{pivots} are not the pivots of a permutation {result}")
    return Shape("s32", (*pivots.dims[:-1], result.dims[-1]))


def _top_k(op: InstructionLike) -> Shape:
    (operand,), values = array_operands(op, 1), next(declared(op).leaves(), op.shape)
    for comparator in op.attrs["called_computations"][:1]:
        dtypes = [operand.dtype, operand.dtype, "s32", "s32"][: max(len(comparator.parameters), 2)]
        check_call("comparator", comparator, map(Shape, dtypes), Shape("pred"))
    return reductions.top(operand, (0, *values.dims)[-1])


def _slice_to_dynamic(op: InstructionLike) -> Shape:
    data, *sizes = array_operands(op, op.shape.rank + 1)
    require(all(size == Shape("s32") for size in sizes), "SliceToDynamic takes an array, and an s32[] a dimension")
    return data


def _pad_to_static(op: InstructionLike) -> Shape:
    (data,) = array_operands(op, 1)
    return tuple_of((data, *[Shape("s32")] * data.rank))


def _threefry(op: InstructionLike) -> Shape:
    operands = array_operands(op, 4)
    check_same("the keys and the counters", [Shape("u32", operands[0].dims), *operands])
    return tuple_of(operands[:2])


def _allocation(op: InstructionLike) -> Shape:
    array_operands(op, 0)
    return declared_array(op)


def _annotation(op: InstructionLike) -> Shape:
    require(len(op.operands) == 1, "an annotation takes one operand")
    return op.operands[0].shape.plain


class CustomCall(NamedTuple):
    rule: Callable[[InstructionLike], Shape]
    runs_as: str


CUSTOM_CALLS = {
    GEMM: CustomCall(_gemm, "cuBLAS"),
    GEMM_EPILOGUE: CustomCall(_gemm, "cuBLASLt"),
    TRIANGULAR_SOLVE: CustomCall(_triangular_solve, "cuBLAS"),
    **dict.fromkeys(CONVOLUTIONS, CustomCall(_convolution, "cuDNN")),
    **dict.fromkeys(
        (*FMHA_FORWARD, *FMHA_BACKWARD), CustomCall(fmha.fmha_call, "[fused attention](#cudnns-attention-calls)")
    ),
    CHOLESKY: CustomCall(_cholesky, "cuSOLVER: Cholesky factor"),
    GESVD: CustomCall(_gesvd, "cuSOLVER: SVD"),
    GESVDP: CustomCall(_same_as(GESVDJ), "cuSOLVER: SVD"),
    XLA_QR: CustomCall(_same_as(GEQRF), GEQRF.runs_as),
    XLA_Q: CustomCall(_same_as(ORGQR), ORGQR.runs_as),
    XLA_EIGH: CustomCall(_xla_eigh, SYEVD.runs_as),
    XLA_LU: CustomCall(_xla_lu, "cuSOLVER: LU factors"),
    SYRK: CustomCall(linalg_calls.syrk, "a dot, which gives both triangles"),
    BLOCK_SCALED_DOT: CustomCall(linalg_calls.block_scaled_dot, "elementwise ops and a dot"),
    CHOLESKY_UPDATE: CustomCall(linalg_calls.cholesky_update, "a loop over the rows"),
    PERTURBED_SOLVE: CustomCall(linalg_calls.perturbed_solve, "a loop over the rows"),
    HOST_EXECUTE: CustomCall(_host_execute, "its computation, on the device"),
    PERMUTATION: CustomCall(_permutation, "one kernel"),
    **dict.fromkeys(THREEFRY, CustomCall(_threefry, "elementwise ops")),
    "AllocateBuffer": CustomCall(_allocation, "zeros"),
    **dict.fromkeys(WHOLE_TO_SHARD + SHARD_TO_WHOLE, CustomCall(manual.boundary, "[shards](sharding.md)")),
    "TopK": CustomCall(_top_k, "a sort"),
    "SliceToDynamic": CustomCall(_slice_to_dynamic, "copies"),
    "PadToStatic": CustomCall(_pad_to_static, "copies"),
    **dict.fromkeys(ANNOTATIONS, CustomCall(_annotation, "nothing")),
}


def is_known(target: str) -> bool:
    return target in CUSTOM_CALLS or target in LIBRARY_CALLS


def custom_call(op: InstructionLike) -> Shape:
    """Gives a custom call's shape. An unknown call keeps the declared one, so that it lowers as far as LMHLO."""
    target = op.attrs["custom_call_target"]
    if target in CUSTOM_CALLS:
        return CUSTOM_CALLS[target].rule(op)
    return _library_call(op, LIBRARY_CALLS[target]) if target in LIBRARY_CALLS else declared(op)
