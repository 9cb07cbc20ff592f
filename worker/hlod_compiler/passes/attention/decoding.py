"""Attention with few queries and many keys, as when a model decodes a token.

Heads that share their keys become rows of one tile, so the cache is read once. The keys are dealt out among blocks in
runs of 64, so that all of them have work however much of the cache is masked. A second kernel combines their results.
"""

from hlod_compiler.hlo import build
from hlod_compiler.hlo.graph import Instruction
from hlod_compiler.passes.attention.axes import Order, by_dimension, joined, size_of, source_of, without
from hlod_compiler.passes.attention.forward import SCHEDULE
from hlod_compiler.passes.attention.region import Region
from hlod_compiler.passes.attention.replacements import Replacements
from hlod_compiler.passes.attention.softmax import Softmax, row_maximum, scaled
from hlod_compiler.passes.fusion.scheduled import scheduled_fusion
from hlod_targets import Target

_FEW_QUERIES = 64  # the rows of one block
_RUN = 64  # keys
_FEWEST_KEYS_A_BLOCK, _FEWEST_PIECES, _MOST_PIECES = 128, 3, 128


def layout_for_few_queries(region: Region, target: Target) -> tuple[Order, Order, Order] | None:
    """Gives the axes of the batch, the queries and the keys, where they should differ from the program's own."""
    if size_of(region.queries) > _FEW_QUERIES:
        return None
    of_keys = [source.of_keys for source in region.sources.values()]
    of_keys += [sink.values for sink in region.sinks.values() if sink.values]
    shared = region.batch
    for operand in of_keys:
        shared = without(shared, source_of(operand.array, operand.order)[1])
    batch, queries = without(region.batch, shared), joined([shared, region.queries])

    blocks, keys = size_of(batch) * -(-size_of(queries) // _FEW_QUERIES), region.key_count
    most = min(2 * target.enough_blocks // blocks, keys // _FEWEST_KEYS_A_BLOCK, _MOST_PIECES)
    runs = keys // _RUN if keys % _RUN == 0 else keys
    count = next((count for count in range(most, _FEWEST_PIECES - 1, -1) if runs % count == 0), None)
    if not count or len(region.keys) != 1:
        return (batch, queries, region.keys) if shared else None
    dims = (runs // count, count, _RUN) if keys % _RUN == 0 else (1, count, keys // count)
    rounds, piece, within = by_dimension(region.keys, dims)
    return batch + piece, queries, rounds + within


def fuse_in_pieces(softmax: Softmax, replacements: Replacements) -> None:
    """Makes a kernel that treats each piece of the keys as a batch of its own, and the ops that combine the pieces."""
    canonical = softmax.canonical
    count, batch = canonical.region.key_count // canonical.dims[2], without(canonical.batch, canonical.region.keys)
    sums = {sink: softmax.early_sum(sink) for sink in softmax.early}
    roots = list(dict.fromkeys([softmax.maximum, softmax.total, *sums.values()]))
    stored = zip(roots, scheduled_fusion(SCHEDULE, roots, canonical.inputs), strict=True)
    pieces = {root: build.reshape(x, (x.dims[0] // count, count, *x.dims[1:])) for root, x in stored}
    maxima, totals = pieces[softmax.maximum], pieces[softmax.total]

    replacements.give(softmax.first, row_maximum(maxima, 1), batch)
    for sink, root in sums.items():
        partial = pieces[root]
        weights = _weights_of_pieces(_spread(maxima, partial.dims))
        result = build.total(build.op("multiply", partial, weights), [1])
        if softmax.is_mean(sink):
            total = build.total(build.op("multiply", _spread(totals, partial.dims), weights), [1])
            result = build.op("divide", result, total)
        replacements.give(sink, scaled(result, [], softmax.factors[sink].constant), batch)


def _spread(x: Instruction, dims: tuple[int, ...]) -> Instruction:
    """Repeats a piece's maximum or sum for each feature, so that one kernel can reduce them with the products."""
    return x if x.dims == dims else build.broadcast(x, dims, range(3))


def _weights_of_pieces(maxima: Instruction) -> Instruction:
    highest = build.broadcast(row_maximum(maxima, 1), maxima.dims, (0, *range(2, maxima.shape.rank)))
    return build.op("exponential", build.op("subtract", maxima, highest))
