"""The shape rules of the ops that move data, such as reshapes, slices, gathers and scatters."""

from collections.abc import Sequence

from hlod_compiler.hlo.rules.checks import (
    check_combiner,
    check_dimensions,
    check_integers,
    check_rank,
    check_same,
    declared_array,
    only_dimension,
    resized,
    same,
    shapes,
)
from hlod_compiler.hlo.rules.protocols import InstructionLike
from hlod_compiler.hlo.shapes import (
    ELEMENT_TYPES,
    Shape,
    one_or_tuple,
    other_dimensions,
    pick,
)
from hlod_ir.diagnostics import Fault, require


def iota(op: InstructionLike) -> Shape:
    check_dimensions("iota_dimension", [op.attrs["iota_dimension"]], declared_array(op).rank)
    return op.shape.plain


def bitcast(op: InstructionLike) -> Shape:
    operand, result = same(op), declared_array(op)
    if operand.nbytes != result.nbytes:
        raise Fault(f"a bitcast keeps its size, but {operand} has {operand.nbytes} bytes and {result} {result.nbytes}")
    narrow = any(ELEMENT_TYPES[shape.dtype].bits < 8 for shape in (operand, result))
    require(operand.dtype == result.dtype or not narrow, f"{operand.dtype} cannot be read as {result.dtype}")
    return result


def reshape(op: InstructionLike) -> Shape:
    operand, result = op.operands[0].shape, declared_array(op)
    if operand.size != result.size:
        raise Fault(f"{operand} has {operand.size} elements, but {result} has {result.size}")
    return Shape(operand.dtype, result.dims)


def dynamic_reshape(op: InstructionLike) -> Shape:
    result = reshape(op)
    require(shapes(op)[1:] == [Shape("s32")] * result.rank, "dynamic-reshape takes an array, and an s32[] a dimension")
    return result


def broadcast(op: InstructionLike) -> Shape:
    operand, result, dimensions = op.operands[0].shape, declared_array(op), op.attrs["dimensions"]
    check_dimensions("the dimensions", dimensions, result.rank)
    if pick(result.dims, dimensions) != operand.dims:
        raise Fault(f"the dimensions {list(dimensions)} of {result} must have the sizes of the operand, {operand}")
    return Shape(operand.dtype, result.dims)


def transpose(op: InstructionLike) -> Shape:
    operand = op.operands[0].shape
    check_rank("dimensions", op.attrs["dimensions"], operand)
    check_dimensions("the dimensions", op.attrs["dimensions"], operand.rank)
    return Shape(operand.dtype, pick(operand.dims, op.attrs["dimensions"]))


def reverse(op: InstructionLike) -> Shape:
    check_dimensions("the dimensions", op.attrs["dimensions"], op.operands[0].shape.rank)
    return same(op)


def static_slice(op: InstructionLike) -> Shape:
    operand = op.operands[0].shape
    check_rank("slice", op.attrs["slice"], operand)
    for (start, limit, stride), size in zip(op.attrs["slice"], operand.dims, strict=True):
        if not (0 <= start <= limit <= size and stride > 0):
            raise Fault(f"the slice [{start}:{limit}:{stride}] does not fit a dimension of size {size} in {operand}")
    return Shape(operand.dtype, tuple(len(range(*part)) for part in op.attrs["slice"]))


def pad(op: InstructionLike) -> Shape:
    operand, value = shapes(op)
    check_same("the padding value and the operand's elements", [value, Shape(operand.dtype)])
    check_rank("padding", op.attrs["padding"], operand)
    require(all(padding.interior >= 0 for padding in op.attrs["padding"]), "interior padding cannot be negative")
    pairs = zip(operand.dims, op.attrs["padding"], strict=True)
    dims = tuple(low + high + size + max(size - 1, 0) * interior for size, (low, high, interior) in pairs)
    require(min(dims, default=0) >= 0, f"the padding takes more than all of {operand}")
    return Shape(operand.dtype, dims)


def concatenate(op: InstructionLike) -> Shape:
    operands = shapes(op)
    dimension = only_dimension(op, operands[0].rank)
    for operand in operands:
        if operand.rank != operands[0].rank or resized(operand, dimension, 0) != resized(operands[0], dimension, 0):
            raise Fault(f"{operands[0]} and {operand} may differ only in dimension {dimension}")
    return resized(operands[0], dimension, sum(operand.dims[dimension] for operand in operands))


def _check_window_of(operand: Shape, sizes: Sequence[int]) -> None:
    check_rank("the slice", sizes, operand)
    if not all(0 <= size <= whole for size, whole in zip(sizes, operand.dims, strict=True)):
        raise Fault(f"a slice of sizes {list(sizes)} does not fit {operand}")


def _check_starts(operand: Shape, starts: Sequence[Shape]) -> None:
    for start in starts:
        check_integers("the start indices", start)
    if [start.dims for start in starts] not in ([()] * operand.rank, [(operand.rank,)]):
        raise Fault(f"{operand} needs {operand.rank} scalar start indices")


def dynamic_slice(op: InstructionLike) -> Shape:
    operand, *starts = shapes(op)
    _check_starts(operand, starts)
    _check_window_of(operand, op.attrs["dynamic_slice_sizes"])
    return Shape(operand.dtype, op.attrs["dynamic_slice_sizes"])


def dynamic_update_slice(op: InstructionLike) -> Shape:
    require(len(op.operands) >= 2, "dynamic-update-slice takes an operand, an update and the start indices")
    operand, update, *starts = shapes(op)
    _check_starts(operand, starts)
    _check_window_of(operand, update.dims)
    require(operand.dtype == update.dtype, f"{operand} cannot be updated with {update}")
    return operand


def _index_batch(
    operand: Shape, indices: Shape, vector: int, mapped: Sequence[int], batching: Sequence[int], paired: Sequence[int]
) -> tuple[int, ...]:
    """Returns the sizes of the dimensions in which a gather or scatter has one index vector for each position."""
    check_integers("the indices", indices)
    require(0 <= vector <= indices.rank, f"index_vector_dim={vector} is not a dimension of {indices}")
    length = (*indices.dims, 1)[vector]
    require(len(mapped) == length, f"index vectors have {length} entries, but {len(mapped)} dimensions are indexed")
    check_dimensions("the indexed and batching dimensions", [*mapped, *batching], operand.rank)
    check_dimensions("the batching dimensions of the indices", paired, indices.rank)
    if vector in paired or pick(operand.dims, batching) != pick(indices.dims, paired):
        raise Fault(f"the batching dimensions of {operand} and {indices} do not pair up")
    return pick(indices.dims, other_dimensions(indices.rank, [vector]))


def gather(op: InstructionLike) -> Shape:
    (operand, indices), attrs = shapes(op), op.attrs
    batching, offsets, sizes = attrs["operand_batching_dims"], attrs["offset_dims"], attrs["slice_sizes"]
    paired, dropped = attrs["start_indices_batching_dims"], attrs["collapsed_slice_dims"] + batching
    dims = list(_index_batch(operand, indices, attrs["index_vector_dim"], attrs["start_index_map"], batching, paired))
    _check_window_of(operand, sizes)
    check_dimensions("the collapsed and batching dimensions", dropped, operand.rank)
    require(all(sizes[d] <= 1 for d in dropped), "a collapsed or batching dimension needs a slice size of 1")
    kept = pick(sizes, other_dimensions(operand.rank, dropped))
    check_dimensions("offset_dims", offsets, len(dims) + len(kept))
    require(len(offsets) == len(kept) and list(offsets) == sorted(offsets), f"offset_dims must be {len(kept)}, sorted")
    for position, size in zip(offsets, kept, strict=True):
        dims.insert(position, size)
    return Shape(operand.dtype, tuple(dims))


def scatter(op: InstructionLike) -> Shape:
    found, attrs, count = shapes(op), op.attrs, len(op.operands) // 2
    require(count and len(found) % 2, "scatter takes operands, indices, and one update an operand")
    operands, indices, updates = found[:count], found[count], found[count + 1 :]
    check_same("the operands' dimensions", operands, dims_only=True)
    check_same("the updates' dimensions", updates, dims_only=True)
    require([s.dtype for s in operands] == [s.dtype for s in updates], "the updates must have the operands' types")
    check_combiner(attrs["to_apply"], (operand.dtype for operand in operands))
    operand, update, window, batching = (
        operands[0],
        updates[0],
        attrs["update_window_dims"],
        attrs["input_batching_dims"],
    )
    mapped, paired = attrs["scatter_dims_to_operand_dims"], attrs["scatter_indices_batching_dims"]
    batch = _index_batch(operand, indices, attrs["index_vector_dim"], mapped, batching, paired)
    check_dimensions("the inserted and batching dimensions", attrs["inserted_window_dims"] + batching, operand.rank)
    check_dimensions("update_window_dims", window, update.rank)
    require(list(window) == sorted(window), "update_window_dims must be sorted")
    spanned = pick(operand.dims, other_dimensions(operand.rank, attrs["inserted_window_dims"], batching))
    if len(window) != len(spanned) or any(update.dims[d] > size for d, size in zip(window, spanned, strict=True)):
        raise Fault(f"the windows {list(window)} of {update} do not fit {operand}")
    if pick(update.dims, other_dimensions(update.rank, window)) != batch:
        raise Fault(f"{update} must have one window for each index vector in {indices}")
    return one_or_tuple(operands)
