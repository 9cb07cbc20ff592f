"""Keeps the update of a large array, such as a cache, to the window that changes."""

from collections.abc import Sequence

from hlod_compiler.hlo import build
from hlod_compiler.hlo.graph import Instruction
from hlod_compiler.hlo.shapes import inverse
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
    window_starts = list(starts)
    inner = without_reshapes(window)
    if _is_window_of(inner, op):
        return array
    if inner.opcode != "dynamic-update-slice" or not _is_window_of(without_reshapes(inner.operands[0]), op):
        return None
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
    op.operands = (array, build.reshape(part, sizes), *(build.convert(start, dtype) for start in starts))
    stored = build.op("dynamic-slice", op, *window_starts, dynamic_slice_sizes=window.dims)
    inner.become(build.op("reshape", stored, shape=inner.shape))
    for made in (stored, *op.operands):
        made.location = op.location if made.location is NOWHERE else made.location
    return None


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
