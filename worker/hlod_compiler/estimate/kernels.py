"""The cost of a kernel, from the HLO computation that it runs. It may be hlod's fusion or another compiler's."""

import math

from hlod_compiler.estimate.cost import Cost, matrix_rate, scalar_rate, step_cost
from hlod_compiler.estimate.footprint import needed_elements
from hlod_compiler.hlo.graph import Computation, Instruction, postorder
from hlod_compiler.hlo.ops import ELEMENTWISE
from hlod_compiler.hlo.shapes import ELEMENT_TYPES, Shape
from hlod_compiler.passes.fusion.costs import fan_in
from hlod_compiler.passes.fusion.in_place import results_of, updated_count
from hlod_compiler.passes.fusion.spaces import domain_of
from hlod_targets import Target

TENSOR_CORE_SHARE = 0.4  # of the libraries' rate, which is what a generated kernel is taken to reach


def kernel_cost(
    computation: Computation, target: Target, *, in_place: bool = False, tensor_cores: bool = False, launches: int = 1
) -> Cost:
    """Gives the cost of one launch of a kernel that computes `computation`.

    With `in_place`, a result that updates an array is written into that array, and only the updated part counts.
    With `tensor_cores`, its dots run on them. A sort may take several `launches`, which share its comparisons.
    """
    order, results = postorder([computation.root]), results_of(computation)
    updates = list(dict.fromkeys(filter(None, map(update_behind, results)))) if in_place else []
    needed = needed_elements(order, results, updates)
    read = sum(count * _width(op.shape) for op, count in needed.items() if _is_in_memory(op))
    written = sum(result.shape.nbytes for result in results if update_behind(result) not in updates)
    flops, seconds = 0, 0.0
    for op, count in needed.items():
        if operations := _operations(op, count) // launches:
            flops += operations
            seconds += operations / _rate(op, target, tensor_cores)
    return step_cost(target, read + written + sum(map(_updated_bytes, updates)), flops, seconds)


def update_behind(result: Instruction) -> Instruction | None:
    """Gives the scatter, the sort or the dynamic-update-slice that makes this result, if one does."""
    while result.opcode in ("get-tuple-element", "bitcast"):
        result = result.operands[0]
    return result if updated_count(result) else None


def _is_in_memory(op: Instruction) -> bool:
    return op.opcode == "parameter" or (op.opcode == "constant" and bool(op.dims))


def _width(shape: Shape) -> int:
    """Gives the bytes of one element, or of one element of each array in a tuple."""
    return sum(ELEMENT_TYPES[leaf.dtype].nbytes for leaf in shape.leaves() if leaf.is_array)


def _updated_bytes(op: Instruction) -> int:
    """Gives the bytes that an op moves in the arrays that it updates. A scatter and a sort read what they write."""
    if op.opcode == "dynamic-update-slice":
        return op.operands[1].shape.nbytes
    touched = min(op.operands[-1].shape.size, domain_of(op))
    return 2 * touched * _width(op.shape)


def _operations(op: Instruction, count: int) -> int:
    """Gives the arithmetic that `count` elements of an op take. Ops that only move elements have none."""
    if op.opcode in ELEMENTWISE:
        return count
    if op.opcode in ("dot", "convolution"):
        return 2 * count * fan_in(op)
    if op.opcode in ("reduce", "reduce-window"):
        return count * fan_in(op) * _size(op.attrs["to_apply"])
    if op.opcode == "select-and-scatter":
        return op.operands[1].shape.size * fan_in(op) * _size(op.attrs["select"])
    if op.opcode == "scatter":
        return op.operands[-1].shape.size * _size(op.attrs["to_apply"])
    if op.opcode == "sort":
        stages = math.ceil(math.log2(max(op.operands[0].dims[op.attrs["dimensions"][0]], 1)))
        return count * stages * (stages + 1) // 4 * _size(op.attrs["to_apply"])  # a bitonic network's comparisons
    return 0


def _size(computation: Computation) -> int:
    return sum(op.opcode in ELEMENTWISE for op in computation.instructions())


def _rate(op: Instruction, target: Target, tensor_cores: bool) -> float:
    dtype = op.operands[0].dtype
    if tensor_cores and op.opcode == "dot":
        return TENSOR_CORE_SHARE * matrix_rate(target, dtype, "highest" not in op.attrs["operand_precision"])
    return scalar_rate(target, dtype)
