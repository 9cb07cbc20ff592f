"""Fuses the sinks that need the softmax's maximum or sum first, such as the gradients of queries, keys and values.

Each kernel computes the scores again, a tile at a time (Dao, 2023). One that sums over the queries swaps them with the
keys, so no two blocks add to the same result, and results do not depend on the order in which blocks run.
"""

from collections.abc import Container, Mapping, Sequence

from hlod_compiler.hlo import build
from hlod_compiler.hlo.combiners import combiner
from hlod_compiler.hlo.graph import Instruction, postorder
from hlod_compiler.hlo.shapes import Shape
from hlod_compiler.passes.attention import masks
from hlod_compiler.passes.attention.axes import Mismatch
from hlod_compiler.passes.attention.canonical import product, row_values, times
from hlod_compiler.passes.attention.forward import SCHEDULE, Forward
from hlod_compiler.passes.attention.region import Sink
from hlod_compiler.passes.attention.replacements import Replacements
from hlod_compiler.passes.attention.softmax import Softmax, offset_of, scaled
from hlod_compiler.passes.fusion.scheduled import scheduled_fusion

_MOST_FEATURES = 256  # of all the products that one kernel sums at once, which its registers must hold


def means_wanted(softmax: Softmax) -> list[Instruction]:
    return [source.operands[1] for sink in softmax.late if (source := _weighted_source(softmax, sink))]


def fuse(softmax: Softmax, replacements: Replacements, forward: Forward) -> None:
    remaining = []
    for sink in softmax.late:
        if source := _weighted_source(softmax, sink):
            replacements.give(sink, _from_mean(softmax, sink, source, forward))
        else:
            remaining.append(sink)
    if not remaining:
        return

    # Values for each query, such as a reciprocal, are computed once and not in every tile.
    canonical = softmax.canonical
    scores = {sink: canonical.scores(sink.scores) for sink in remaining}
    inputs = canonical.inputs | {row for op in postorder(scores.values(), canonical.inputs) if (row := row_values(op))}
    inner = postorder(scores.values(), inputs)
    copies = _copies(inner, _with_explicit_zeros(inner, softmax.scores, inputs))
    for sinks in _groups(remaining):
        summands = [copies.get(scores[sink], scores[sink]) for sink in sinks]
        summands = summands if sinks[0].over_keys else _with_keys_first(summands, inputs)
        roots = [
            replacements.as_stored(sink, times(canonical.summed(sink, x), sink.scale))
            for sink, x in zip(sinks, summands, strict=True)
        ]
        for sink, root, stored in zip(
            sinks, roots, scheduled_fusion(SCHEDULE, roots, inputs | canonical.inputs), strict=True
        ):
            replacements.give_stored(sink, root, stored)


def _weighted_source(softmax: Softmax, sink: Sink) -> Instruction | None:
    """Gives the source dO Vᵀ, if the sink sums it times the weights. That sum is dO · O, which needs no pass."""
    _, _, terms, offset = softmax.factors[sink]
    if sink.values or not sink.over_keys or not offset or len(terms) != 1:
        return None
    return terms[0] if terms[0].opcode == "dot" and terms[0] not in softmax.canonical.inputs else None


def _from_mean(softmax: Softmax, sink: Sink, source: Instruction, forward: Forward) -> Instruction:
    constant, rows, _, offset = softmax.factors[sink]
    assert offset
    gradient, mean = (build.convert(x, "f32") for x in (source.operands[0], forward.means[source.operands[1]]))
    total = build.total(build.op("multiply", gradient, mean), [2])
    return scaled(total, [forward.total, forward.correction(offset), *rows], constant)


def _with_explicit_zeros(
    ops: Sequence[Instruction], scores: Instruction, inputs: set[Instruction]
) -> dict[Instruction, Instruction]:
    """Gives weights that select 0 where they are masked, so that a kernel can skip those tiles.

    A row that is masked whole does give weight to its masked keys. Where a batch has such a row, nothing is selected.
    """
    found, changes = masks.masks_of(scores), {}
    for op in ops if found else ():
        if offset := offset_of(op, scores):
            is_low = build.op("not", build.compare(offset, "GT", masks.lowest_safe_maximum(found)))
            false = build.constant("pred", 0)
            any_low = build.op("reduce", is_low, false, dimensions=(1,), to_apply=combiner("or", "pred"))
            inputs.add(any_low)
            weights = op.copy(op.operands)
            for (predicate, value), _ in found:
                holds = predicate if value else build.op("not", predicate)
                counts = build.op("or", holds, build.broadcast(any_low, op.dims, (0,)))
                weights = build.apply("select", counts, weights, 0)
            changes[op] = weights
    return changes


def _copies(ops: Sequence[Instruction], changes: Mapping[Instruction, Instruction]) -> dict[Instruction, Instruction]:
    """Extends the changes to the ops that read what has changed."""
    copies = dict(changes)
    for op in ops:
        if op not in changes and any(operand in copies for operand in op.operands):
            copies[op] = op.copy(copies.get(operand, operand) for operand in op.operands)
    return copies


def _groups(sinks: Sequence[Sink]) -> list[list[Sink]]:
    """Groups the sinks into kernels. A sum over the keys may need another's result, so each of those is alone."""
    groups = [[sink] for sink in sinks if sink.over_keys]
    shared = [sink for sink in sinks if not sink.over_keys]
    features = sum(sink.values.features for sink in shared if sink.values)
    return groups + ([shared] if shared and features <= _MOST_FEATURES else [[sink] for sink in shared])


def _with_keys_first(roots: Sequence[Instruction], inputs: Container[Instruction]) -> list[Instruction]:
    """Gives the same scores as [batch, keys, queries], so that a sum over the queries runs along rows too."""
    swapped: dict[Instruction, Instruction] = {}
    for op in postorder(roots, inputs):
        if op.shape.rank != 3:
            continue
        shape = Shape(op.dtype, (op.dims[0], op.dims[2], op.dims[1]))
        if op.opcode == "dot":
            swapped[op] = product(op.operands[1], op.operands[0], summed=2)
        elif op.opcode == "broadcast":
            swapped[op] = op.copy(op.operands, shape, dimensions=tuple(-d % 3 for d in op.attrs["dimensions"]))
        else:
            swapped |= {x: build.transpose(x, (0, 2, 1)) for x in op.operands if x not in swapped}
            swapped[op] = op.copy((swapped[x] for x in op.operands), shape)
    if not all(root in swapped for root in roots):
        raise Mismatch
    return [swapped[root] for root in roots]
