"""Says, for each op that moves elements, where the one at a position comes from. No position ever leaves its array."""

import cmath
from collections.abc import Callable, Sequence

import numpy as np

from hlod_compiler.hlo.graph import Instruction
from hlod_compiler.hlo.literals import array_of
from hlod_compiler.hlo.shapes import ELEMENT_TYPES, inverse, other_dimensions
from hlod_compiler.kernels.builder import Builder
from hlod_compiler.kernels.conversions import convert, from_bits, to_bits
from hlod_compiler.kernels.emitter import Emitter, Rules
from hlod_compiler.kernels.indices import ZERO, Index, coordinates, position_of
from hlod_compiler.kernels.numbers import Element, Number, branch, constant, select
from hlod_compiler.kernels.positions import clamped, is_zero, lies_in, number_of
from hlod_ir.diagnostics import require

_LARGEST_TABLE = 4096


def undilated(builder: Builder, spread: Index, size: int, dilation: int) -> tuple[Index, Number]:
    """Says which of `size` elements that lie `dilation` apart is at a place, and whether one is."""
    extent = (size - 1) * dilation + 1
    coordinate, gap = divmod(spread.confined(extent), dilation)
    return coordinate, lies_in(builder, spread, extent) & is_zero(builder, gap)


def window_starts(
    emitter: Emitter, op: Instruction, starts: Sequence[Instruction], sizes: Sequence[int]
) -> list[Index]:
    """Says where a dynamic window starts in the op's first operand."""
    one_vector = len(starts) == 1 and starts[0].dims
    numbers = [
        emitter.number(*((starts[0], Index((), d)) if one_vector else (starts[d], ZERO))) for d in range(len(sizes))
    ]
    return [
        clamped(start, whole - size + 1) for start, whole, size in zip(numbers, op.operands[0].dims, sizes, strict=True)
    ]


def index_vector(emitter: Emitter, indices: Instruction, batch: Sequence[Index], axis: int) -> list[Number]:
    """Returns the start indices of a gather or scatter for one of its windows."""
    dims = (*indices.dims, 1) if axis == len(indices.dims) else indices.dims
    places = ([*batch[:axis], Index((), n), *batch[axis:]] for n in range(dims[axis]))
    return [emitter.number(indices, position_of(place, dims)) for place in places]


def _moved(emitter: Emitter, op: Instruction, position: Index) -> Element:
    return emitter.element(op.operands[0], OPERAND_POSITIONS[op.opcode](emitter, op, position))


def stored_position(emitter: Emitter, op: Instruction, position: Index) -> tuple[int, Index] | None:
    """Gives the parameter's number and the position in it, if the op only picks its elements from one."""
    while op.opcode in OPERAND_POSITIONS:
        op, position = op.operands[0], OPERAND_POSITIONS[op.opcode](emitter, op, position)
    return (op.attrs["number"], position) if op.opcode == "parameter" else None


def _literal(builder: Builder, value: np.generic, dtype: str) -> Element:
    """Makes a constant element. A NaN goes by its bits, since a Python float would not keep its sign and payload."""
    if cmath.isnan(value.item()):
        return from_bits(Number.of(builder, int.from_bytes(value.tobytes(), "little"), f"u{8 * value.itemsize}"), dtype)
    return constant(builder, value.item(), dtype)


def _constant(emitter: Emitter, op: Instruction, position: Index) -> Element:
    literal, size = op.attrs["literal"], op.shape.size
    values = array_of(literal, op.shape).reshape(-1)
    if literal == values[:1].tobytes() * size:
        return _literal(emitter.builder, values[0], op.dtype)
    require(size <= _LARGEST_TABLE, f"a constant of over {_LARGEST_TABLE} elements must be an operand of the fusion")
    chosen, *others = [_literal(emitter.builder, value, op.dtype) for value in values]
    for number, other in enumerate(others, 1):
        chosen = select(is_zero(emitter.builder, position - number), other, chosen)
    return chosen


def _iota(emitter: Emitter, op: Instruction, position: Index) -> Element:
    coordinate = coordinates(position, op.dims)[op.attrs["iota_dimension"]]
    return convert(
        number_of(emitter.builder, coordinate).resized("s32" if coordinate.high < 1 << 31 else "s64"), op.dtype
    )


def _bitcast_convert(emitter: Emitter, op: Instruction, position: Index) -> Element:
    """Computes an element of a `bitcast-convert`.

    The pieces of a wide element run from its low bits to its high ones.
    """
    (operand,), bits = op.operands, ELEMENT_TYPES[op.dtype].bits
    source_bits = ELEMENT_TYPES[operand.dtype].bits
    if source_bits >= bits:
        whole, piece = divmod(position, source_bits // bits)
        source = to_bits(emitter.element(operand, whole))
        shift = number_of(emitter.builder, piece * bits)
        return from_bits(source if piece == ZERO else source >> shift.resized(source.dtype), op.dtype)
    count = bits // source_bits
    joined = Number.of(emitter.builder, 0, f"u{bits}")
    for n in range(count):
        joined |= to_bits(emitter.element(operand, position * count + n)).resized(joined.dtype) << n * source_bits
    return from_bits(joined, op.dtype)


def _broadcast(_: Emitter, op: Instruction, position: Index) -> Index:
    (operand,) = op.operands
    at = coordinates(position, op.dims) if operand.dims else []
    pairs = zip(op.attrs["dimensions"], operand.dims, strict=True)
    return position_of([at[d] if size > 1 else ZERO for d, size in pairs], operand.dims)


def _transpose(_: Emitter, op: Instruction, position: Index) -> Index:
    at = coordinates(position, op.dims)
    return position_of([at[d] for d in inverse(op.attrs["dimensions"])], op.operands[0].dims)


def _reverse(_: Emitter, op: Instruction, position: Index) -> Index:
    at = coordinates(position, op.dims)
    for d in op.attrs["dimensions"]:
        at[d] = at[d] * -1 + (op.dims[d] - 1)
    return position_of(at, op.dims)


def _slice(_: Emitter, op: Instruction, position: Index) -> Index:
    pairs = zip(coordinates(position, op.dims), op.attrs["slice"], strict=True)
    return position_of([coordinate * part.stride + part.start for coordinate, part in pairs], op.operands[0].dims)


def _pad(emitter: Emitter, op: Instruction, position: Index) -> Element:
    (operand, filler), at = op.operands, coordinates(position, op.dims)
    inside = Number.of(emitter.builder, True, "pred")
    for d, padding in enumerate(op.attrs["padding"]):
        at[d], there = undilated(emitter.builder, at[d] - padding.low, operand.dims[d], padding.interior + 1)
        inside &= there
    return select(inside, emitter.at(operand, at), emitter.element(filler, ZERO))


def _concatenate(emitter: Emitter, op: Instruction, position: Index) -> Element:
    (d,), at = op.attrs["dimensions"], coordinates(position, op.dims)

    def search(parts: Sequence[Instruction], start: int) -> Element:
        if len(parts) == 1:
            return emitter.at(parts[0], [*at[:d], (at[d] - start).confined(parts[0].dims[d]), *at[d + 1 :]])
        left, right = parts[: len(parts) // 2], parts[len(parts) // 2 :]
        middle = start + sum(part.dims[d] for part in left)
        is_left = lies_in(emitter.builder, at[d], middle)
        return branch(is_left, lambda: search(left, start), lambda: search(right, middle), emitter.lanes_at(position))

    return search([part for part in op.operands if part.dims[d]], 0)


def _dynamic_slice(emitter: Emitter, op: Instruction, position: Index) -> Index:
    starts = window_starts(emitter, op, op.operands[1:], op.dims)
    pairs = zip(starts, coordinates(position, op.dims), strict=True)
    return position_of([start + x for start, x in pairs], op.operands[0].dims)


def _dynamic_update_slice(emitter: Emitter, op: Instruction, position: Index) -> Element:
    operand, update, *starts = op.operands
    inside, at = Number.of(emitter.builder, True, "pred"), coordinates(position, op.dims)
    for d, start in enumerate(window_starts(emitter, op, starts, update.dims)):
        at[d], there = undilated(emitter.builder, at[d] - start, update.dims[d], 1)
        inside &= there
    return select(inside, emitter.at(update, at), emitter.element(operand, position))


def _gather(emitter: Emitter, op: Instruction, position: Index) -> Index:
    (operand, indices), attrs, at = op.operands, op.attrs, coordinates(position, op.dims)
    axis, batching = attrs["index_vector_dim"], attrs["operand_batching_dims"]
    batch = [at[d] for d in other_dimensions(len(at), attrs["offset_dims"])]
    source = [ZERO] * len(operand.dims)
    spanned = other_dimensions(len(source), attrs["collapsed_slice_dims"], batching)
    for d, offset in zip(spanned, attrs["offset_dims"], strict=True):
        source[d] = at[offset]
    for d, paired in zip(batching, attrs["start_indices_batching_dims"], strict=True):
        source[d] = batch[paired - (paired > axis)]
    for d, start in zip(attrs["start_index_map"], index_vector(emitter, indices, batch, axis), strict=True):
        source[d] += clamped(start, max(operand.dims[d] - max(attrs["slice_sizes"][d], 1) + 1, 1))
    return position_of(source, operand.dims)


# For the ops that pick each element from their first operand: where in it the element at a position comes from.
OPERAND_POSITIONS: dict[str, Callable[[Emitter, Instruction, Index], Index]] = {
    **dict.fromkeys(("copy", "reshape"), lambda _, __, position: position),
    "broadcast": _broadcast,
    "transpose": _transpose,
    "reverse": _reverse,
    "slice": _slice,
    "dynamic-slice": _dynamic_slice,
    "gather": _gather,
}
RULES: Rules = {
    **dict.fromkeys(OPERAND_POSITIONS, _moved),
    "constant": _constant,
    "iota": _iota,
    "tuple": lambda emitter, op, position: [emitter.element(operand, position) for operand in op.operands],
    "get-tuple-element": lambda emitter, op, position: emitter.elements(op.operands[0], position)[op.attrs["index"]],
    "bitcast-convert": _bitcast_convert,
    "pad": _pad,
    "concatenate": _concatenate,
    "dynamic-update-slice": _dynamic_update_slice,
}
