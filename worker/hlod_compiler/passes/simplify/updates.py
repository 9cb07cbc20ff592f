"""Keeps the update of a large array, such as a cache, to the window that changes."""

from collections.abc import Sequence

from hlod_compiler.hlo import build
from hlod_compiler.hlo.graph import Instruction, postorder
from hlod_compiler.hlo.shapes import inverse, other_dimensions, pick
from hlod_compiler.passes.rewrite import Rule
from hlod_compiler.passes.simplify.constants import splat_value
from hlod_compiler.passes.simplify.slices import permuted
from hlod_ir.diagnostics import NOWHERE


def update_before_transpose(update: Instruction) -> None:
    """Turns the update of a transposed array into the transpose of an updated one."""
    transpose, window, *starts = update.operands
    order = transpose.attrs["dimensions"]
    back = inverse(order)
    source = transpose.operands[0]
    moved = update.copy([source, build.transpose(window, back), *permuted(starts, back)], source.shape)
    moved.operands[1].location = update.location if moved.operands[1] is not window else window.location
    update.become(transpose.copy([moved]))


def _written_back(op: Instruction) -> Instruction | None:
    """Simplifies a window that is read, perhaps updated in part, and put back where it was.

    Only that part is then written. The updated window's other readers, such as attention, read it in the array.
    """
    array, window, *starts = op.operands
    inner = without_reshapes(window)
    if _is_window_of(inner, op):
        return array
    is_edit = inner.opcode in ("dynamic-update-slice", "scatter") and inner.shape.is_array
    if not is_edit or not _is_window_of(without_reshapes(inner.operands[0]), op):
        return None
    edited = _updated_in_place(op, inner) if inner.opcode != "scatter" else _scattered_in_place(op, inner)
    if edited:
        known = {*op.operands, *inner.operands}
        op.become(edited)
        stored = build.op("dynamic-slice", op, *starts, dynamic_slice_sizes=window.dims)
        for made in postorder([stored], known):
            made.location = op.location if made.location is NOWHERE else made.location
        inner.become(build.op("reshape", stored, shape=inner.shape))
    return None


def _updated_in_place(op: Instruction, inner: Instruction) -> Instruction | None:
    """Gives the update of the whole array that does what `inner` does to the window which `op` writes."""
    array, window, *starts = op.operands
    long_outside, long_inside = _long_dimensions(window.dims), _long_dimensions(inner.dims)
    if [window.dims[d] for d in long_outside] != [inner.dims[d] for d in long_inside]:
        return None
    part, sizes = inner.operands[1], list(window.dims)
    for outside, inside in zip(long_outside, long_inside, strict=True):
        if part.dims[inside] != inner.dims[inside]:
            if window.dims[outside] != array.dims[outside]:  # two starts, each clamped by itself, would have to add up
                return None
            starts[outside], sizes[outside] = inner.operands[2 + inside], part.dims[inside]
    dtype = "s64" if len({start.dtype for start in starts}) > 1 else starts[0].dtype
    if dtype == "s64" and any(start.dtype == "u64" for start in starts):
        return None
    return op.copy([array, build.reshape(part, sizes), *(build.convert(start, dtype) for start in starts)])


def _scattered_in_place(op: Instruction, inner: Instruction) -> Instruction | None:
    """Does the same for a scatter into one layer of a stack. The layer's number joins each vector of indices."""
    (array, window, *starts), (_, indices, updates), attrs = op.operands, inner.operands, inner.attrs
    cut = [d for d, size in enumerate(window.dims) if size != array.dims[d]]
    kept, axis = other_dimensions(array.shape.rank, cut), attrs["index_vector_dim"]
    is_layer = pick(window.dims, kept) == inner.dims and all(window.dims[d] == 1 for d in cut)
    if not is_layer or not {indices.dtype, starts[0].dtype} <= {"s32", "s64"} or max(array.dims) >= 1 << 31:
        return None
    dims = (*indices.dims[:axis], 1, *indices.dims[axis + 1 :])
    layers = [build.convert(build.apply("clamp", 0, starts[d], array.dims[d] - 1), indices.dtype) for d in cut]
    vectors = indices if axis < indices.shape.rank else build.reshape(indices, dims)
    return inner.copy(
        [array, build.concatenate([vectors, *(build.broadcast(x, dims) for x in layers)], axis), updates],
        array.shape,
        inserted_window_dims=tuple(sorted((*pick(kept, attrs["inserted_window_dims"]), *cut))),
        scatter_dims_to_operand_dims=(*pick(kept, attrs["scatter_dims_to_operand_dims"]), *cut),
        input_batching_dims=pick(kept, attrs["input_batching_dims"]),
    )


def _is_window_of(x: Instruction, update: Instruction) -> bool:
    array, window, *starts = update.operands
    if x.opcode not in ("slice", "dynamic-slice") or x.operands[0] is not array or x.dims != window.dims:
        return False
    if x.opcode == "slice":
        parts = zip(x.attrs["slice"], starts, strict=True)
        return all(part.stride == 1 and part.start == splat_value(start) for part, start in parts)
    places = zip(x.operands[1:], starts, x.dims, array.dims, strict=True)
    return all(read is written or size == whole for read, written, size, whole in places)


def without_reshapes(x: Instruction) -> Instruction:
    while x.opcode == "reshape":
        x = x.operands[0]
    return x


def _long_dimensions(dims: Sequence[int]) -> list[int]:
    return [d for d, size in enumerate(dims) if size != 1]


RULES: dict[str, Rule] = {"dynamic-update-slice": _written_back}
