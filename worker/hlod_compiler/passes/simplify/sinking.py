"""Moves broadcasts, transposes and reshapes past the ops that read them.

Arithmetic is then done before a broadcast repeats it, and the transposes around two library calls meet and cancel.
"""

from collections.abc import Sequence
from typing import Any

from hlod_compiler.hlo import build
from hlod_compiler.hlo.graph import Instruction
from hlod_compiler.hlo.ops import ELEMENTWISE
from hlod_compiler.hlo.shapes import Shape, inverse, other_dimensions, pick
from hlod_compiler.passes.rewrite import Rule
from hlod_compiler.passes.simplify.movement import reshaped_broadcast

_PER_DIMENSION = ("slice", "padding", "window")


def _elementwise(op: Instruction) -> Instruction | None:
    moved = None
    for x in op.operands:
        if x.opcode in ("transpose", "reshape"):
            moved = moved or x
        elif x.opcode not in ("broadcast", "iota"):
            return None
    if op.operands[0].dims != op.dims:  # a bitcast-convert between widths
        return None
    if not moved:
        return _before_broadcasts(op)
    return _before_transposes(op, op.operands) if moved.opcode == "transpose" else _before_reshapes(op, moved)


def _before_broadcasts(op: Instruction) -> Instruction | None:
    if any(x.opcode != "broadcast" for x in op.operands):
        return None
    varying = sorted({d for x in op.operands for d in x.attrs["dimensions"]})
    dims = pick(op.dims, varying)
    if dims == op.dims:
        return None
    smaller = (build.broadcast(x.operands[0], dims, map(varying.index, x.attrs["dimensions"])) for x in op.operands)
    return build.broadcast(op.copy(smaller, Shape(op.dtype, dims)), op.dims, varying)


def _before_reshapes(op: Instruction, reshape: Instruction) -> Instruction | None:
    """Moves an op ahead of reshapes that only add dimensions of size 1, as `keepdims` does.

    Any other reshape would complicate the indices.
    """
    dims = reshape.operands[0].dims
    if len(dims) >= len(op.dims) or [n for n in dims if n != 1] != [n for n in op.dims if n != 1]:
        return None
    sources = []
    for x in op.operands:
        if x.opcode == "broadcast" and (source := reshaped_broadcast(x, dims)):
            sources.append(source)
        elif x.opcode == "reshape":
            sources.append(build.reshape(x.operands[0], dims))
        else:
            return None
    return build.reshape(op.copy(sources, Shape(op.dtype, dims)), op.dims)


def _shared_order(arrays: Sequence[Instruction]) -> tuple[int, ...] | None:
    """Returns the one permutation by which the arrays are transposed, but for those that can be made in any order."""
    orders = {x.attrs["dimensions"] if _can_sink(x) else None for x in arrays if not _is_generated(x)}
    return orders.pop() if len(orders) == 1 else None


def _can_sink(x: Instruction) -> bool:
    """Says whether `x` is a transpose that is worth moving. A dot's result is transposed for free where it is made."""
    return x.opcode == "transpose" and x.operands[0].opcode != "dot"


def _is_generated(x: Instruction) -> bool:
    return x.opcode in ("broadcast", "iota")


def _untransposed(op: Instruction, order: Sequence[int]) -> list[Instruction]:
    return [build.transpose(x, inverse(order)) if x.dims else x for x in op.operands]


def _before_transposes(op: Instruction, arrays: Sequence[Instruction]) -> Instruction | None:
    if not (order := _shared_order(arrays)) or not op.shape.is_array:
        return None
    # The order in which a window is visited decides ties.
    spanned = [order[d] for d, part in enumerate(op.attrs.get("window", ())) if part.size > 1]
    if spanned != sorted(spanned):
        return None
    back = inverse(order)
    attrs: dict[str, Any] = {
        name: tuple(op.attrs[name][d] for d in back) for name in _PER_DIMENSION if name in op.attrs
    }
    if "dimensions" in op.attrs:
        attrs["dimensions"] = tuple(sorted(pick(order, op.attrs["dimensions"])))
    return build.transpose(op.copy(_untransposed(op, order), Shape(op.dtype, pick(op.dims, back)), **attrs), order)


def _reduce(op: Instruction) -> Instruction | None:
    if not (order := _shared_order(op.operands[: len(op.operands) // 2])):
        return None
    reduced = tuple(sorted(pick(order, op.attrs["dimensions"])))
    kept = pick(order, other_dimensions(len(order), op.attrs["dimensions"]))
    totals = build.op("reduce", *_untransposed(op, order), dimensions=reduced, to_apply=op.attrs["to_apply"])
    return build.map_leaves(totals, lambda total: build.transpose(total, inverse(inverse(kept))))


RULES: dict[str, Rule] = {
    " ".join((*sorted(ELEMENTWISE), "bitcast-convert")): _elementwise,
    "slice pad reverse concatenate reduce-window select-and-scatter": (
        lambda op: _before_transposes(op, [x for x in op.operands if x.dims])
    ),
    "reduce": _reduce,
}
