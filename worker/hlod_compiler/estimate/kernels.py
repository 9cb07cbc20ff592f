"""The cost of a kernel, from the HLO computation that it runs. It may be hlod's fusion or another compiler's."""

from collections.abc import Sequence

from hlod_compiler.estimate.arithmetic import arithmetic
from hlod_compiler.estimate.cost import Cost, step_cost
from hlod_compiler.estimate.footprint import needed_elements
from hlod_compiler.hlo.graph import ELIDED, Computation, Instruction, postorder
from hlod_compiler.hlo.shapes import ELEMENT_TYPES, Shape
from hlod_compiler.passes.fusion.in_place import results_of, updated_count
from hlod_compiler.passes.fusion.spaces import domain_of, reduction_of
from hlod_targets import Target

TENSOR_CORE_SHARE = 0.4  # of the libraries' rate, which hlod's own kernels are taken to reach

# docs/estimate.md says what each of these was fitted to.
_NARROW_SHARE = 0.6  # of the bandwidth
_MANY_SUMS_SHARE = 0.6  # of the bandwidth
_MANY_SUMS = 3
_SORT_TRAFFIC = 0.75  # a sort writes only the pairs that are out of order, which is about half of them
_LINE_BYTES = 128
_ATOMIC_SECONDS = 2e-9  # between two atomic updates of one cache line


def kernel_cost(
    computation: Computation,
    target: Target,
    *,
    in_place: bool = False,
    tensor_cores: bool = False,
    rate_share: float = TENSOR_CORE_SHARE,
    sort_steps: int = 1,
) -> Cost:
    """Gives the cost of one launch of a kernel that computes `computation`.

    With `in_place`, a result that updates an array is written into that array, and only the updated part counts.
    With `tensor_cores`, its dots run on them, at `rate_share` of their rate.
    A sort runs `sort_steps` of its network's steps in this launch.
    """
    results = results_of(computation)
    updates = list(dict.fromkeys(filter(None, map(update_behind, results)))) if in_place else []
    needed = needed_elements(postorder([computation.root]), results, updates)
    stored = [op for op in needed if op.opcode == "parameter" or (op.opcode in ("constant", ELIDED) and op.dims)]
    written = [result for result in results if update_behind(result) not in updates]
    nbytes = sum(needed[op] * _width(op.shape) for op in stored)
    nbytes += sum(op.shape.nbytes for op in written) + sum(map(_updated_bytes, updates))
    work = [
        arithmetic(op, count, target, rate_share if tensor_cores else 0, sort_steps) for op, count in needed.items()
    ]
    seconds = [sum(seconds for _, seconds in work), *(_contention(op, target) for op in updates)]
    traffic = nbytes * _slowdown(list(needed), target)
    return step_cost(target, nbytes, sum(operations for operations, _ in work), max(seconds), traffic)


def update_behind(result: Instruction) -> Instruction | None:
    """Gives the scatter, the sort or the dynamic-update-slice that makes this result, if one does."""
    while result.opcode in ("get-tuple-element", "bitcast"):
        result = result.operands[0]
    return result if updated_count(result) else None


def _width(shape: Shape) -> int:
    """Gives the bytes of one element, or of one element of each array in a tuple."""
    return sum(ELEMENT_TYPES[leaf.dtype].nbytes for leaf in shape.leaves() if leaf.is_array)


def _updated_bytes(op: Instruction) -> int:
    """Gives the bytes that an op moves in the arrays that it updates. A scatter and a sort read what they write."""
    if op.opcode == "dynamic-update-slice":
        return op.operands[1].shape.nbytes
    return 2 * min(op.operands[-1].shape.size, domain_of(op)) * _width(op.shape)


def _slowdown(ops: Sequence[Instruction], target: Target) -> float:
    """Gives a kernel's time in memory, over the time that its bytes would take at the full bandwidth."""
    if any(op.opcode == "sort" for op in ops):
        return _SORT_TRAFFIC
    if target.is_host:
        return 1
    largest = max(map(domain_of, ops))
    large = [op for op in ops if op.operands and 2 * domain_of(op.operands[0]) >= largest]
    if any(map(_has_odd_rows, large)):
        return 1 / _NARROW_SHARE
    sums = sum(len(op.operands) // 2 for op in large if (space := reduction_of(op)) and not space.along_rows)
    return 1 / _MANY_SUMS_SHARE if sums >= _MANY_SUMS else 1


def _has_odd_rows(op: Instruction) -> bool:
    """Says whether an op goes through rows of an odd length one by one, so that no access can be a vector."""
    if space := reduction_of(op):
        return space.sizes[-1] % 2 == 1
    if op.opcode != "transpose":
        return False
    order, dims = op.attrs["dimensions"], op.operands[0].dims
    moved = [d for d in order if dims[d] > 1]
    return bool(moved) and moved[-1] != max(moved) and any(dims[d] % 2 for d in (moved[-1], max(moved)))


def _contention(op: Instruction, target: Target) -> float:
    """Gives the least time that a scatter's atomic updates take, if they are spread evenly over the array."""
    if op.opcode != "scatter" or op.attrs["unique_indices"] or target.is_host:
        return 0.0
    return _ATOMIC_SECONDS * op.operands[-1].shape.size / max(op.shape.nbytes / _LINE_BYTES, 1)
