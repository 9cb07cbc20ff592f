"""Removes the ops that only pass a value on, and rewrites the rare spellings of common ops."""

from hlod_compiler.hlo import build
from hlod_compiler.hlo.custom_calls import ANNOTATIONS
from hlod_compiler.hlo.graph import Instruction
from hlod_compiler.hlo.rules.control import is_ordered_by_scalar
from hlod_compiler.hlo.shapes import one_or_tuple
from hlod_compiler.passes.rewrite import Rule

MOST_CONCATENATED = 64  # a kernel's arguments are limited, and it finds an element's operand by comparisons


def element_of_tuple(op: Instruction) -> Instruction | None:
    return build.element(op.operands[0], op.attrs["index"]) if op.operands[0].opcode == "tuple" else None


def _copy_of_tuple(op: Instruction) -> Instruction | None:
    if op.shape.is_array:
        return None
    pairs = zip(build.leaves(op.operands[0]), op.shape.leaves(), strict=True)
    return build.assemble(op.shape, (op.copy([leaf], shape) if shape.is_array else leaf for leaf, shape in pairs))


def _scalar_operands(op: Instruction) -> Instruction | None:
    if all(operand.dims == op.dims for operand in op.operands):
        return None
    return op.copy(operand if operand.dims else build.broadcast(operand, op.dims) for operand in op.operands)


def _vector_of_starts(op: Instruction) -> Instruction | None:
    *arrays, starts = op.operands
    if len(arrays) != (1 if op.opcode == "dynamic-slice" else 2) or not starts.dims:
        return None
    return op.copy(arrays + [build.reshape(build.slice_along(starts, 0, d, d + 1), ()) for d in range(op.shape.rank)])


def _wide_concatenate(op: Instruction) -> Instruction | None:
    if len(op.operands) <= MOST_CONCATENATED:
        return None
    (dimension,), starts = op.attrs["dimensions"], range(0, len(op.operands), MOST_CONCATENATED)
    return op.copy(build.concatenate(op.operands[start : start + MOST_CONCATENATED], dimension) for start in starts)


def _scalar_beside_collective(op: Instruction) -> Instruction | None:
    if not is_ordered_by_scalar(op):
        return None
    *arrays, scalar = op.operands
    return build.make_tuple([*build.leaves(op.copy(arrays, one_or_tuple(op.shape.elements[:-1]))), scalar])


def _static_size(op: Instruction) -> Instruction:
    return build.constant("s32", op.operands[0].dims[op.attrs["dimensions"][0]])


RULES: dict[str, Rule] = {
    " ".join(ANNOTATIONS): lambda op: op.operands[0],
    "AllocateBuffer": lambda op: build.full(op.dtype, op.dims, 0),  # never what another run left there
    "domain add-dependency": lambda op: op.operands[0],  # effects keep their order without these
    "get-tuple-element": element_of_tuple,
    "copy": _copy_of_tuple,
    "select clamp": _scalar_operands,
    "dynamic-slice dynamic-update-slice": _vector_of_starts,
    "concatenate": _wide_concatenate,
    "all-gather reduce-scatter": _scalar_beside_collective,  # effects keep their order without it
    "get-dimension-size": _static_size,
}
