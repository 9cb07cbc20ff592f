"""Shortens chains of data movement to one step or none.

The form that they end in: a broadcast's operand has no dimension of size 1, and is no broadcast itself.
"""

from collections.abc import Sequence

from hlod_compiler.hlo import build
from hlod_compiler.hlo.attributes import Slice
from hlod_compiler.hlo.combiners import can_lift, lift
from hlod_compiler.hlo.graph import Instruction
from hlod_compiler.hlo.shapes import inverse, pick, reshape_groups
from hlod_compiler.passes.rewrite import Rule
from hlod_compiler.passes.simplify.constants import splat_value


def reshaped_broadcast(x: Instruction, dims: Sequence[int]) -> Instruction | None:
    """Writes a reshape of the broadcast `x` as another broadcast, unless it merges a kept dimension with a new one."""
    source, kept = x.operands[0], x.attrs["dimensions"]
    images: dict[int, Sequence[int]] = {}
    for old, new in reshape_groups(x.dims, tuple(dims)) if kept else ():
        if inside := [d for d in old if d in kept]:
            first = kept.index(inside[0])
            if list(kept[first : first + len(inside)]) != [d for d in old if x.dims[d] != 1 or d in kept]:
                return None
            images[inside[0]] = new
    dimensions = [d for own in kept for d in images.get(own, ())]
    return build.broadcast(build.reshape(source, pick(dims, dimensions)), dims, dimensions)


def _reshape(op: Instruction) -> Instruction | None:
    (x,) = op.operands
    if x.dims == op.dims:
        return x
    if x.opcode == "reshape":
        return build.reshape(x.operands[0], op.dims)
    if x.opcode == "broadcast":
        return reshaped_broadcast(x, op.dims)
    return None if x.dims else build.broadcast(x, op.dims)


def _broadcast(op: Instruction) -> Instruction | None:
    (x,), dimensions = op.operands, op.attrs["dimensions"]
    if x.opcode == "broadcast":
        return build.broadcast(x.operands[0], op.dims, pick(dimensions, x.attrs["dimensions"]))
    if not op.dims or (x.dims and x.shape.size == op.shape.size):
        return build.reshape(build.transpose(x, inverse(dimensions)), op.dims)
    if 1 in x.dims:
        kept = [d for d in dimensions if op.dims[d] != 1]
        return build.broadcast(build.reshape(x, pick(op.dims, kept)), op.dims, kept)
    return None


def _transpose(op: Instruction) -> Instruction | None:
    (x,), order = op.operands, op.attrs["dimensions"]
    if x.opcode == "transpose":
        return build.transpose(x.operands[0], pick(x.attrs["dimensions"], order))
    if x.opcode == "broadcast":
        return build.broadcast(x.operands[0], op.dims, pick(inverse(order), x.attrs["dimensions"]))
    if x.opcode == "iota":
        return build.iota(op.dtype, op.dims, order.index(x.attrs["iota_dimension"]))
    moving = [d for d in order if x.dims[d] != 1]
    return build.reshape(x, op.dims) if moving == sorted(moving) else None


def _slice(op: Instruction) -> Instruction | None:
    (x,), parts = op.operands, op.attrs["slice"]
    if x.dims == op.dims:
        return x
    if x.opcode == "slice":
        return op.copy(x.operands, slice=tuple(map(_slice_of_slice, x.attrs["slice"], parts, op.dims)))
    if x.opcode == "broadcast":
        kept = x.attrs["dimensions"]
        return build.broadcast(build.op("slice", *x.operands, slice=tuple(parts[d] for d in kept)), op.dims, kept)
    return _slice_of_one_part(op, x) if x.opcode == "concatenate" else None


def _slice_of_slice(inner: Slice, outer: Slice, count: int) -> Slice:
    start, stride = inner.start + outer.start * inner.stride, inner.stride * outer.stride
    return Slice(start, start + (count - 1) * stride + 1, stride if count > 1 else 1)


def _slice_of_one_part(op: Instruction, whole: Instruction) -> Instruction | None:
    (d,), parts = whole.attrs["dimensions"], op.attrs["slice"]
    start, limit, stride = parts[d]
    for operand in whole.operands:
        if start >= 0 and limit <= operand.dims[d]:
            return op.copy([operand], slice=(*parts[:d], Slice(start, limit, stride), *parts[d + 1 :]))
        start, limit = start - operand.dims[d], limit - operand.dims[d]
    return None


def _dynamic_slice(op: Instruction) -> Instruction | None:
    x, *starts = op.operands
    if x.opcode == "broadcast" and not x.operands[0].dims:
        return build.broadcast(x.operands[0], op.dims)
    parts = []
    for start, size, whole in zip(starts, op.dims, x.dims, strict=True):
        if (value := 0 if size == whole else splat_value(start)) is None:
            return None
        first = min(max(value, 0), whole - size)
        parts.append(Slice(first, first + size))
    return build.op("slice", x, slice=tuple(parts))


def _reverse(op: Instruction) -> Instruction | None:
    (x,), flipped = op.operands, set(op.attrs["dimensions"])
    if x.opcode == "reverse":
        return op.copy(x.operands, dimensions=tuple(sorted(flipped ^ set(x.attrs["dimensions"]))))
    varying = x.attrs["dimensions"] if x.opcode == "broadcast" else range(x.shape.rank)
    return None if any(d in varying and x.dims[d] > 1 for d in flipped) else x


def _reduce_of_one_element(op: Instruction) -> Instruction | None:
    count, dims = len(op.operands) // 2, next(op.shape.leaves()).dims
    if any(op.operands[0].dims[d] != 1 for d in op.attrs["dimensions"]) or not can_lift(op.attrs["to_apply"]):
        return None
    initial = [build.broadcast(x, dims) for x in op.operands[count:]]
    elements = [build.reshape(x, dims) for x in op.operands[:count]]
    return build.assemble(op.shape, lift(op.attrs["to_apply"], initial + elements))


RULES: dict[str, Rule] = {
    "copy": lambda op: op.operands[0],
    "reshape": _reshape,
    "broadcast": _broadcast,
    "transpose": _transpose,
    "slice": _slice,
    "dynamic-slice": _dynamic_slice,
    "dynamic-update-slice": lambda op: op.operands[1] if op.operands[1].dims == op.dims else None,
    "reverse": _reverse,
    "pad": lambda op: None if any(map(any, op.attrs["padding"])) else op.operands[0],
    "concatenate": lambda op: op.operands[0] if len(op.operands) == 1 else None,
    "reduce": _reduce_of_one_element,
}
