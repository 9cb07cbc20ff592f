"""Finds attention in plain HLO, forward and backward, and turns it into kernels that never write its scores.

1. `region` starts from a softmax's maximum, and gathers every array that has a value for each query and key.
2. `canonical` writes that region again over three dimensions: batch, queries and keys.
3. `forward` takes the maximum, the sum and the products with the values in one pass over the keys.
4. `backward` gives each remaining product a kernel that computes the scores again.

Nothing here knows a particular mask, scale or gradient: those are the elementwise ops that the program has.
"""

from hlod_compiler.hlo.graph import Computation, Instruction, Module, has_cycle, postorder
from hlod_compiler.options import Options
from hlod_compiler.passes.attention import backward, decoding, forward
from hlod_compiler.passes.attention.axes import Mismatch
from hlod_compiler.passes.attention.canonical import Canonical
from hlod_compiler.passes.attention.extra_logits import split_extra_logits
from hlod_compiler.passes.attention.region import Region, Users, is_row_maximum
from hlod_compiler.passes.attention.replacements import Replacements
from hlod_compiler.passes.attention.softmax import Softmax
from hlod_compiler.passes.attention.statistics import implied_maxima
from hlod_compiler.passes.layouts import lay_out_signature
from hlod_targets import Target

_FEWEST_KEYS = 32  # with fewer, most of a tile would be padding
_FRAGMENT_BYTES, _BYTES_OF_A_TILE_LIST = 16 * 24 * 2, 13 << 10  # at most, in shared memory
_FEWEST_SCORES_ON_THE_HOST = 1 << 20  # below this, the scores stay in the cache, and BLAS is faster


def fuse_attention(module: Module, options: Options) -> None:
    fewest = _FEWEST_SCORES_ON_THE_HOST if options.machine.is_host else 1
    lay_out_signature(module)  # now, so that the kernels can absorb its transposes
    for computation in module.sequences():
        maxima = _maxima(computation, fewest)
        if split_extra_logits(computation, maxima):
            maxima = _maxima(computation, fewest)
        implied = [op for op in implied_maxima(computation) if op.operands[0].shape.size >= fewest]
        for starts in filter(None, (maxima, implied)):
            _fuse_in(computation, starts, options.machine)


def _maxima(computation: Computation, fewest_scores: int) -> list[Instruction]:
    return [
        op for op in computation.find("reduce") if is_row_maximum(op) and op.operands[0].shape.size >= fewest_scores
    ]


def _fuse_in(computation: Computation, maxima: list[Instruction], target: Target) -> None:
    users, known = computation.users().copy(), set(computation.instructions())
    originals: dict[Instruction, Instruction] = {}
    for maximum in maxima:
        if maximum not in known:
            users[maximum.operands[0]] = [*users[maximum.operands[0]], maximum]
        try:
            found = _replacements(Region(maximum, users, computation.root), users, computation.root, target)
        except Mismatch:
            continue
        new = postorder(found.values(), known)
        if not all(_fits_a_block(op.attrs["calls"], target) for op in new if op.opcode == "fusion"):
            continue
        for made in new:
            made.location = maximum.location
            known.add(made)
        for op, replacement in found.items():
            originals.setdefault(op, op.copy(op.operands))
            op.become(replacement)
    # Products that share a kernel must not depend on each other. They hardly ever do, so that is checked only once.
    if originals and has_cycle(computation):
        for op, original in originals.items():
            op.become(original)


def _fits_a_block(body: Computation, target: Target) -> bool:
    """Says whether shared memory holds the smallest tiles: one of each source's rows, and two of each other operand."""
    dots = [op for op in body.instructions() if op.opcode == "dot"]
    resident = {dot.operands[0] for dot in dots if dot.attrs["rhs_contracting_dims"] == (2,)}
    streamed = {dot.operands[1] for dot in dots}
    fragments = sum(-(-x.dims[2] // 16) for x in (*resident, *streamed, *streamed))
    return target.is_host or fragments * _FRAGMENT_BYTES + _BYTES_OF_A_TILE_LIST <= target.shared_bytes


def _replacements(region: Region, users: Users, root: Instruction, target: Target) -> dict[Instruction, Instruction]:
    """Gives what the region's sinks are to become. It changes nothing itself."""
    if region.key_count < _FEWEST_KEYS:
        raise Mismatch
    layout = decoding.layout_for_few_queries(region, target)
    softmax = Softmax(Canonical(region, *layout)) if layout else None
    if not softmax or softmax.late:
        softmax = Softmax(Canonical(region, region.batch, region.queries, region.keys))
    if decoding.leaves_the_gpu_idle(softmax.canonical, target):
        raise Mismatch
    replacements = Replacements(softmax.canonical, users, root)
    if softmax.canonical.keys != region.keys:
        decoding.fuse_in_pieces(softmax, replacements)
    else:
        backward.fuse(softmax, replacements, forward.fuse(softmax, replacements, backward.means_wanted(softmax)))
    return replacements.found
