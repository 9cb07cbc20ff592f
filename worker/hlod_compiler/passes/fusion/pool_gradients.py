"""Computes the gradient of a pool with small windows, in two passes that need no atomics.

The first records which element each window selects, in one byte. In the second, each element looks at the few windows
that cover it, and collects the source of those that selected it.

The byte is a label: the element's coordinates modulo the window's sizes, which no two elements of one window share.
"""

import math
from collections.abc import Sequence
from itertools import product

from hlod_compiler.hlo import build
from hlod_compiler.hlo.attributes import Padding, Window
from hlod_compiler.hlo.combiners import lift
from hlod_compiler.hlo.graph import Instruction
from hlod_compiler.passes.fusion.windows import selected_labels

_FEWEST_ELEMENTS = 1 << 16  # below this, searching each window again costs less than a second launch
_MOST_LABELS = 127
_MOST_COVERING = 9  # windows over one element


def select_then_collect(op: Instruction) -> Instruction | None:
    (_, source, initial), window = op.operands, op.attrs["window"]
    covering = [range(-(-part.size // part.stride)) for part in window]
    is_small = (
        math.prod(part.size for part in window) <= _MOST_LABELS and math.prod(map(len, covering)) <= _MOST_COVERING
    )
    if not is_small or not source.shape.size or op.shape.size < _FEWEST_ELEMENTS or max(op.dims) >= 1 << 31:
        return None
    labels = _labels(op.dims, window)
    selected, total = selected_labels(op, labels), build.broadcast(initial, op.dims)
    for steps in product(*covering):
        extents = [min(part.size - step * part.stride, part.stride) for part, step in zip(window, steps, strict=True)]
        chosen = _spread(selected, extents, window, steps, op.dims)
        addends = _spread(source, [part.stride for part in window], window, steps, op.dims)
        selects, (added,) = build.compare(chosen, "EQ", labels), lift(op.attrs["scatter"], [total, addends])
        total = build.op("select", selects, added, total)
    return total


def _labels(dims: Sequence[int], window: Window) -> Instruction:
    labels = build.full("s32", dims, 0)
    for d, part in enumerate(window):
        if part.size > 1:
            digit = build.apply("remainder", build.iota("s32", dims, d), part.size)
            labels = build.op("add", build.apply("multiply", labels, part.size), digit)
    return build.convert(labels, "s8")


def _spread(
    values: Instruction, extents: Sequence[int], window: Window, steps: Sequence[int], dims: Sequence[int]
) -> Instruction:
    """Spreads each window's value over a part of that window, and gives -1 to the elements in no such part.

    In each dimension the part starts `steps` strides into the window, and is at most one stride long.
    """
    nothing = build.convert(build.constant("s8", -1), values.dtype)
    split = [n for pair in zip(values.dims, extents, strict=True) for n in pair]
    repeated = build.broadcast(values, split, range(0, len(split), 2))
    gaps = {2 * d + 1: Padding(0, part.stride - extents[d]) for d, part in enumerate(window)}
    lengths = [count * part.stride for count, part in zip(values.dims, window, strict=True)]
    shifts = [step * part.stride - part.low for step, part in zip(steps, window, strict=True)]
    ends = {d: Padding(shift, dims[d] - lengths[d] - shift) for d, shift in enumerate(shifts)}
    return build.pad(build.reshape(build.pad(repeated, nothing, gaps), lengths), nothing, ends)
