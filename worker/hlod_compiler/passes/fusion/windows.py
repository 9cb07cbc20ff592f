"""Rewrites ops with large windows as ops that spread the work, since a kernel walks a window on one thread."""

import math

from hlod_compiler.hlo import build
from hlod_compiler.hlo.attributes import Slice, WindowDimension
from hlod_compiler.hlo.combiners import MONOIDS
from hlod_compiler.hlo.graph import Computation, Instruction
from hlod_compiler.hlo.shapes import Shape

_LONGEST_WALK = 128  # elements that one thread may visit for one result


def pooling_as_reduce(op: Instruction) -> Instruction | None:
    """Rewrites a pool whose windows lie side by side as a reduce, so that a team of threads can share each window."""
    window, combine = op.attrs["window"], op.attrs["to_apply"]
    if math.prod([part.size for part in window]) <= _LONGEST_WALK or combine.lone_opcode not in MONOIDS:
        return None
    (x, initial), pairs = op.operands, list(zip(op.dims, window, strict=True))
    if any(part != WindowDimension(part.size, part.size if count > 1 else part.stride) for count, part in pairs):
        return None
    covered = build.op("slice", x, slice=tuple([Slice(0, count * part.size) for count, part in pairs]))
    tiles = build.reshape(covered, [size for count, part in pairs for size in (count, part.size)])
    return build.op("reduce", tiles, initial, dimensions=tuple(range(1, tiles.shape.rank, 2)), to_apply=combine)


def select_then_scatter(op: Instruction) -> Instruction | None:
    """Rewrites a `select-and-scatter` as a search of each window and a scatter.

    Its own kernel would search a window again for each element under it.
    """
    (_, source, initial), window, size = op.operands, op.attrs["window"], op.shape.size
    if math.prod([part.size * -(-part.size // part.stride) for part in window]) <= _LONGEST_WALK:
        return None
    positions = build.reshape(build.iota("s32" if size < 1 << 31 else "s64", [size], 0), op.dims)
    scattered = build.op(
        "scatter",
        build.broadcast(initial, [size]),
        selected_labels(op, positions),
        source,
        update_window_dims=(),
        inserted_window_dims=(0,),
        scatter_dims_to_operand_dims=(0,),
        index_vector_dim=source.shape.rank,
        to_apply=op.attrs["scatter"],
    )
    return build.reshape(scattered, op.dims)


def selected_labels(op: Instruction, labels: Instruction) -> Instruction:
    """Gives the label of the element that each window of a `select-and-scatter` selects, or -1 if it has none."""
    (x, _, initial), nowhere = op.operands, build.constant(labels.dtype, -1)
    search = _selecting(op.attrs["select"], Shape(op.dtype), nowhere.shape)
    return build.element(
        build.op("reduce-window", x, labels, initial, nowhere, window=op.attrs["window"], to_apply=search), 1
    )


def _selecting(select: Computation, element: Shape, position: Shape) -> Computation:
    def step(best: Instruction, best_at: Instruction, new: Instruction, new_at: Instruction) -> Instruction:
        stays = build.op("and", build.compare(best_at, "GE", 0), select.cloned_onto([best, new])[0])
        return build.make_tuple([build.op("select", stays, best, new), build.op("select", stays, best_at, new_at)])

    return build.computation(select.name, [element, position] * 2, step)
