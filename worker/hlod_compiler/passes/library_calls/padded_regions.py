"""Keeps arrays padded between one padded product and the next.

Attention over 197 tokens cuts its scores from 200 columns to 197, takes their softmax, and pads that to 200 again. Here
the softmax is taken of all 200, with the last three masked out of its sums. It then stays one kernel, and its rows can
be read as vectors.
"""

from collections.abc import Sequence

from hlod_compiler.hlo import build
from hlod_compiler.hlo.attributes import Padding, Slice
from hlod_compiler.hlo.combiners import MONOIDS, identity
from hlod_compiler.hlo.graph import Computation, Instruction, postorder
from hlod_compiler.hlo.ops import ELEMENTWISE
from hlod_compiler.hlo.shapes import Shape, inverse, pick, reshape_groups
from hlod_ir.diagnostics import NOWHERE

Dims = tuple[int, ...]


def work_on_padded_arrays(computation: Computation, slices: Sequence[Instruction], pads: Sequence[Instruction]) -> None:
    """Makes the ops between `slices` and `pads` work on the padded arrays.

    `slices` cut the results of padded products to size, and `pads` fill their operands up with zeros.
    """
    if not slices:
        return
    order = computation.instructions()
    widener = _Widener(_padded_dims(order, {op: op.operands[0].dims for op in slices}))
    widener.wide.update((op, op.operands[0]) for op in slices)
    replacements = [
        (pad, _masked(widener.widened(pad.operands[0], pad.dims), pad.operands[0].dims, pad.operands[1]))
        for pad in pads
        if widener.padded_dims.get(pad.operands[0]) == pad.dims
    ]
    # A reduce joins a region that leads to a pad. By itself it would only be parted from the ops that read its result.
    in_regions = _padded_dims(order, {op: wide.dims for op, wide in widener.wide.items() if op in widener.used})
    for op in order:
        if op.opcode == "reduce" and op.operands[0] in in_regions and (masked := _masked_reduce(op, widener)):
            replacements.append((op, masked))
    for op, wide in widener.wide.items():
        if op.opcode != "slice":
            replacements.append((op, build.op("slice", wide, slice=tuple(Slice(0, size) for size in op.dims))))
    known = set(order)
    for op, replacement in replacements:
        for made in postorder([replacement], known):
            known.add(made)
            made.location = op.location if made.location is NOWHERE else made.location
    for op, replacement in replacements:
        op.become(replacement)


def _padded_dims(order: Sequence[Instruction], sources: dict[Instruction, Dims]) -> dict[Instruction, Dims]:
    """Returns the dimensions that each value would have, if it were computed from the sources as they are padded."""
    found = dict(sources)
    for op in order:
        if op in found or found.keys().isdisjoint(op.operands):
            continue
        padded = next(found[x] for x in op.operands if x in found)
        if op.opcode in ELEMENTWISE:
            found[op] = padded
        elif op.opcode == "transpose":
            found[op] = pick(padded, op.attrs["dimensions"])
        elif op.opcode == "reshape" and (dims := _across_reshape(op.operands[0].dims, padded, op.dims)):
            found[op] = dims
    return found


def _across_reshape(old: Dims, padded: Dims, new: Dims) -> Dims | None:
    """Returns the padded dimensions after a reshape, or None if it splits or merges a dimension that is padded."""
    dims = list(new)
    for before, after in reshape_groups(old, new):
        if any(old[d] != padded[d] for d in before):
            if len(before) != 1 or len(after) != 1:
                return None
            dims[after[0]] = padded[before[0]]
    return tuple(dims)


class _Widener:
    def __init__(self, padded_dims: dict[Instruction, Dims]) -> None:
        self.padded_dims = padded_dims
        self.wide: dict[Instruction, Instruction] = {}
        self.used: set[Instruction] = set()

    def widened(self, x: Instruction, dims: Dims) -> Instruction:
        """Returns an array of these dimensions that starts with `x` along each, and holds anything at all beyond."""
        if x.dims == dims:
            return x
        if self.padded_dims.get(x) == dims:
            if x not in self.wide:
                self.wide[x] = x.copy(self._operands(x, dims), Shape(x.dtype, dims))
            self.used.add(x)
            return self.wide[x]
        if x.opcode in ("broadcast", "iota"):
            operands = [self.widened(operand, pick(dims, x.attrs["dimensions"])) for operand in x.operands]
            return x.copy(operands, Shape(x.dtype, dims))
        padding = {d: Padding(0, size - x.dims[d]) for d, size in enumerate(dims)}
        return build.pad(x, build.constant(x.dtype, 0), padding)

    def _operands(self, x: Instruction, dims: Dims) -> list[Instruction]:
        if x.opcode == "transpose":
            dims = pick(dims, inverse(x.attrs["dimensions"]))
        elif x.opcode == "reshape":
            dims = self.padded_dims[x.operands[0]]
        return [self.widened(operand, dims) for operand in x.operands]


def _masked_reduce(op: Instruction, widener: _Widener) -> Instruction | None:
    x, opcode = op.operands[0], op.attrs["to_apply"].lone_opcode
    dims = widener.padded_dims[x]
    if opcode not in MONOIDS or any(
        size != x.dims[d] and d not in op.attrs["dimensions"] for d, size in enumerate(dims)
    ):
        return None
    neutral = build.constant(x.dtype, identity(opcode, x.dtype))
    return op.copy([_masked(widener.widened(x, dims), x.dims, neutral), op.operands[1]])


def _masked(wide: Instruction, dims: Dims, filler: Instruction) -> Instruction:
    """Returns an array that is `wide` within `dims`, and the scalar `filler` beyond them."""
    for d, size in enumerate(dims):
        if size != wide.dims[d]:
            inside = build.compare(build.iota("s32", wide.dims, d), "LT", size)
            wide = build.op("select", inside, wide, build.broadcast(filler, wide.dims))
    return wide
