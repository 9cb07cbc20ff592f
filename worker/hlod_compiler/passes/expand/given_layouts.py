"""Rewrites the ops that mean something only under their declared layouts, before any layout changes."""

from hlod_compiler.hlo import build
from hlod_compiler.hlo.attributes import DotDimensions
from hlod_compiler.hlo.custom_calls import GEMM_EPILOGUE
from hlod_compiler.hlo.graph import Computation, Instruction, postorder
from hlod_compiler.hlo.shapes import ELEMENT_TYPES, REAL_PART, Shape, inverse, one_or_tuple, pick
from hlod_ir.diagnostics import Faults, require


def spell_out_layouts(computation: Computation) -> None:
    faults = Faults()
    for op in computation.find("bitcast", "custom-call"):
        if op.opcode == "bitcast" or _has_bias_along_rows(op):
            with faults.at(op.location):
                value = _from_memory_order(op) if op.opcode == "bitcast" else _transposed_product(op)
                for made in postorder([value], op.operands):
                    made.location = op.location
                # It keeps its declared shape, which a later bitcast of it needs.
                op.become(build.op("copy", value, shape=op.shape))
    faults.raise_any()


def _from_memory_order(bitcast: Instruction) -> Instruction:
    (operand,), result = bitcast.operands, bitcast.shape
    memory = _retyped(build.transpose(operand, operand.shape.minor_to_major[::-1]), result.dtype)
    order = result.minor_to_major[::-1]
    return build.transpose(build.reshape(memory, pick(result.dims, order)), inverse(order))


def _has_bias_along_rows(call: Instruction) -> bool:
    """Says whether a call adds its bias along a column-major result.

    XLA's bias runs along the result's minor dimension, and ours along its last.
    """
    if call.attrs["custom_call_target"] != GEMM_EPILOGUE or not call.attrs["backend_config"].epilogue.startswith(
        "BIAS"
    ):
        return False
    return next(call.shape.leaves()).layout == (0, 1)


def _transposed_product(call: Instruction) -> Instruction:
    (lhs, rhs, *addend, bias), (result, *scratch) = call.operands, call.shape.leaves()
    config = call.attrs["backend_config"]
    numbers = config.dimensions
    are_matrices = all(x.shape.rank == 2 for x in (lhs, rhs, *addend)) and len(numbers.lhs_contracting) == 1
    require(are_matrices and not numbers.lhs_batch, "a column-major product with a bias must be of two matrices")
    operands = [rhs, lhs, *(build.transpose(x, (1, 0)) for x in addend), bias]
    swapped = config._replace(
        dimensions=DotDimensions((), numbers.rhs_batch, numbers.rhs_contracting, numbers.lhs_contracting)
    )
    shape = one_or_tuple([Shape(result.dtype, result.dims[::-1]), *scratch])
    layouts = tuple(x.shape for x in operands)
    product, *rest = build.leaves(
        call.copy(operands, shape, backend_config=swapped, operand_layout_constraints=layouts)
    )
    return build.one_or_tuple([build.transpose(product, (1, 0)), *rest])


def _retyped(x: Instruction, dtype: str) -> Instruction:
    """Gives the same bytes in the same order as elements of another type, in any dimensions."""
    if x.dtype == dtype:
        return x
    if x.dtype == "pred":
        return _retyped(build.convert(x, "u8"), dtype)
    if dtype == "pred":
        return build.convert(_retyped(x, "u8"), dtype)
    if x.dtype in REAL_PART:
        column = build.reshape(x, (x.shape.size, 1))
        return _retyped(build.concatenate([build.op("real", column), build.op("imag", column)], 1), dtype)
    count = x.shape.nbytes // ELEMENT_TYPES[dtype].nbytes
    if dtype in REAL_PART:
        pairs = build.reshape(_retyped(x, REAL_PART[dtype]), (count, 2))
        return build.op("complex", build.slice_along(pairs, 1, 0, 1), build.slice_along(pairs, 1, 1, 2))
    ratio = ELEMENT_TYPES[dtype].bits / ELEMENT_TYPES[x.dtype].bits
    if ratio > 1:
        return build.op("bitcast-convert", build.reshape(x, (count, int(ratio))), shape=Shape(dtype, (count,)))
    return build.op("bitcast-convert", x, shape=Shape(dtype, x.dims + (round(1 / ratio),) * (ratio < 1)))
