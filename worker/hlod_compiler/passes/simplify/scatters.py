"""Turns scatters whose windows cannot overlap into plainer ops."""

from functools import reduce

from hlod_compiler.hlo import build
from hlod_compiler.hlo.graph import Instruction
from hlod_compiler.hlo.shapes import other_dimensions, pick
from hlod_compiler.passes.rewrite import Rule
from hlod_compiler.passes.simplify.constants import splat_value


def as_update(op: Instruction, start: Instruction, values: range) -> Instruction | None:
    """Rewrites a scatter that sets one window, given its one index as a scalar and the values which that can have."""
    attrs, combiner = op.attrs, op.attrs["to_apply"]
    if len(op.operands) != 3 or op.operands[1].shape.size != 1 or combiner.root is not combiner.parameters[1]:
        return None
    (operand, _, updates), indexed = op.operands, attrs["scatter_dims_to_operand_dims"]
    spanned = other_dimensions(op.shape.rank, attrs["inserted_window_dims"], attrs["input_batching_dims"])
    window = dict(zip(spanned, pick(updates.dims, attrs["update_window_dims"]), strict=True))
    sizes = [window.get(d, 1) for d in range(op.shape.rank)]
    if len(indexed) != 1 or values[0] < 0 or values[-1] > min(op.dims[indexed[0]] - sizes[indexed[0]], 1 << 30):
        return None
    starts = [start if d in indexed else build.constant(start.dtype, 0) for d in range(op.shape.rank)]
    return build.op("dynamic-update-slice", operand, build.reshape(updates, sizes), *starts)


def _at_a_constant(op: Instruction) -> Instruction | None:
    """Rewrites a scatter that sets one window at a constant place, as `cache.at[layer].set(x)` does."""
    start = splat_value(op.operands[1]) if len(op.operands) == 3 else None
    if start is None or not 0 <= start < 1 << 31:
        return None
    return as_update(op, build.constant("s32", start), range(start, start + 1))


def _as_select(op: Instruction) -> Instruction | None:
    """Rewrites a scatter of one update into each row of a constant array.

    A cross-entropy's gradient is that, and is as large as the logits.
    """
    if len(op.operands) != 3 or splat_value(op.operands[0]) is None or not all(x.shape.size for x in op.operands):
        return None
    (operand, indices, updates), attrs, combiner = op.operands, op.attrs, op.attrs["to_apply"]
    axis, indexed = attrs["index_vector_dim"], attrs["scatter_dims_to_operand_dims"]
    replaces = combiner.root is combiner.parameters[1]
    if (
        not (replaces or combiner.lone_opcode in ("add", "multiply"))
        or indices.dtype not in ("s32", "s64")
        or not indexed
    ):
        return None

    # The operand's dimension for each one of the indices and of the updates. One that picks among windows has none.
    batching = dict(zip(attrs["scatter_indices_batching_dims"], attrs["input_batching_dims"], strict=True))
    of_indices = [batching.get(d) for d in range(indices.shape.rank)]
    spanned = other_dimensions(op.shape.rank, attrs["inserted_window_dims"], attrs["input_batching_dims"])
    windows, others = iter(spanned), (d for number, d in enumerate(of_indices) if number != axis)
    of_updates = [next(windows if d in attrs["update_window_dims"] else others) for d in range(updates.shape.rank)]
    covered = {d: size for d, size in zip(of_updates, updates.dims, strict=True) if size > 1}
    is_whole = all(d is not None and size == op.dims[d] for d, size in covered.items())
    if not is_whole or any(size > 1 and d not in covered and d not in indexed for d, size in enumerate(op.dims)):
        return None

    def spread(x: Instruction, places: list[int | None]) -> Instruction:
        kept = [number for number, size in enumerate(x.dims) if size > 1]
        return build.broadcast(build.reshape(x, pick(x.dims, kept)), op.dims, [places[number] or 0 for number in kept])

    def is_hit(number: int, d: int) -> Instruction:
        start = build.slice_along(indices, axis, number, number + 1) if len(indexed) > 1 else indices
        return build.compare(
            spread(start, of_indices), "EQ", 0 if d in covered else build.iota(indices.dtype, op.dims, d)
        )

    hit = reduce(lambda a, b: build.op("and", a, b), [is_hit(number, d) for number, d in enumerate(indexed)])
    update = spread(updates, of_updates)
    return build.op("select", hit, update if replaces else build.op(combiner.root.opcode, operand, update), operand)


RULES: dict[str, Rule] = {"scatter": lambda op: _at_a_constant(op) or _as_select(op)}
