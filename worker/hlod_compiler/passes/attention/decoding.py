"""Lays out attention that has few queries and many keys, as when a model decodes a token.

Heads that share their keys become rows of one tile, so the cache is read once. The keys are dealt out among blocks in
runs of 64, so that all of them have work however much of the cache is masked. A second kernel combines their results.
"""

from hlod_compiler.hlo import build
from hlod_compiler.hlo.graph import Instruction
from hlod_compiler.passes.attention.axes import Order, by_dimension, joined, size_of, source_of, without
from hlod_compiler.passes.attention.canonical import Canonical
from hlod_compiler.passes.attention.forward import SCHEDULE, Forward
from hlod_compiler.passes.attention.region import Region, Sink
from hlod_compiler.passes.attention.replacements import Replacements
from hlod_compiler.passes.attention.softmax import Softmax, row_maximum, scaled
from hlod_compiler.passes.fusion.scheduled import scheduled_fusion
from hlod_targets import Target

_FEW_QUERIES = 64  # the rows of one block
_RUN = 64  # keys
_FEWEST_PIECES, _MOST_PIECES = 3, 128
_LEAST_BUSY_SHARE, _LONG_WALK = 4, 4096  # a quarter of the multiprocessors, and the keys of one block


def layout_for_few_queries(region: Region, target: Target) -> tuple[Order, Order, Order] | None:
    """Gives the axes of the batch, the queries and the keys, where they should differ from the program's own."""
    is_few = size_of(region.queries) <= _FEW_QUERIES
    of_keys = [source.of_keys for source in region.sources.values()]
    of_keys += [sink.values for sink in region.sinks.values() if sink.values]
    shared = region.batch if is_few else ()
    for operand in of_keys:
        shared = without(shared, source_of(operand.array, operand.order)[1])
    batch, queries = without(region.batch, shared), joined([shared, region.queries])

    blocks, keys = size_of(batch) * -(-size_of(queries) // _FEW_QUERIES), region.key_count
    # Each piece writes partial results for all the queries, so with many of those it must have more keys to pay.
    wanted, fewest_keys = (2 * target.enough_blocks, 2 * _RUN) if is_few else (target.enough_blocks, 8 * _RUN)
    most = min(wanted // blocks, keys // fewest_keys, _MOST_PIECES)
    runs = keys // _RUN if keys % _RUN == 0 else keys
    count = next((count for count in range(most, _FEWEST_PIECES - 1, -1) if runs % count == 0), None)
    if not count or len(region.keys) != 1:
        return (batch, queries, region.keys) if shared else None
    dims = (runs // count, count, _RUN) if keys % _RUN == 0 else (1, count, keys // count)
    rounds, piece, within = by_dimension(region.keys, dims)
    return batch + piece, queries, rounds + within


def leaves_the_gpu_idle(canonical: Canonical, target: Target) -> bool:
    """Says whether a few blocks would walk along many keys. Separate products fill the GPU, and write few scores."""
    batch, queries, keys = canonical.dims
    is_idle = batch * _LEAST_BUSY_SHARE <= target.multiprocessors and not target.is_host
    return is_idle and queries <= _FEW_QUERIES and keys >= _LONG_WALK


def fuse_in_pieces(softmax: Softmax, replacements: Replacements) -> None:
    """Makes a kernel that treats each piece of the keys as a batch of its own, and the ops that combine the pieces."""
    canonical = softmax.canonical
    count, batch = canonical.region.key_count // canonical.dims[2], without(canonical.batch, canonical.region.keys)
    sums = {sink: softmax.early_sum(sink) for sink in softmax.early}
    roots = list(dict.fromkeys([softmax.maximum, softmax.total, *sums.values()]))
    stored = dict(zip(roots, scheduled_fusion(SCHEDULE, roots, canonical.inputs), strict=True))
    forward = Forward(stored[softmax.maximum], stored[softmax.total], {})

    def pieces(x: Instruction) -> Instruction:
        return build.reshape(x, (x.dims[0] // count, count, *x.dims[1:]))

    def give(sink: Sink, result: Instruction) -> None:
        replacements.give(sink, result, batch)
        if not sink.values:
            spread = build.broadcast(result, pieces(forward.total).dims, (0, 2))
            canonical.total(sink).become(build.reshape(spread, forward.total.dims))

    give(softmax.first, row_maximum(pieces(forward.maximum), 1))
    for sink, root in sums.items():
        constant, rows, _, offset = softmax.factors[sink]
        assert offset
        if softmax.is_mean(sink):
            result = _mean(*map(pieces, (stored[root], forward.maximum, forward.total)))
        else:
            result = build.total(pieces(scaled(stored[root], [forward.correction(offset), *rows])), [1])
        give(sink, scaled(result, [], constant))


def _mean(products: Instruction, maxima: Instruction, totals: Instruction) -> Instruction:
    weights = _weights_of_pieces(_spread(maxima, products.dims))
    summands = (build.op("multiply", x, weights) for x in (products, _spread(totals, products.dims)))
    return build.op("divide", *(build.total(x, [1]) for x in summands))


def _spread(x: Instruction, dims: tuple[int, ...]) -> Instruction:
    """Repeats a piece's maximum or sum for each feature, so that one kernel can reduce them with the products."""
    return x if x.dims == dims else build.broadcast(x, dims, range(3))


def _weights_of_pieces(maxima: Instruction) -> Instruction:
    highest = build.broadcast(row_maximum(maxima, 1), maxima.dims, (0, *range(2, maxima.shape.rank)))
    return build.op("exponential", build.op("subtract", maxima, highest))
