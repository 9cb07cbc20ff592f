"""Rewrites reductions so that their kernels are accurate and fill the machine."""

from hlod_compiler.hlo import build
from hlod_compiler.hlo.attributes import Padding
from hlod_compiler.hlo.combiners import combiner, identity
from hlod_compiler.hlo.graph import Computation, Instruction
from hlod_compiler.hlo.ops import INTEGER
from hlod_compiler.hlo.shapes import NARROW_FLOATS, Shape
from hlod_compiler.passes.fusion.spaces import reduction_of
from hlod_targets import Target

_NOT_IDEMPOTENT = ("add", "multiply", "xor")
_COLUMNS_PER_BLOCK = 128
_PIECES_ON_THE_HOST = 256  # more than its cores need, since shorter sums also round less
_SHORTEST_ROW, _SHORTEST_COLUMN = 8192, 128  # that a block should be left with


def accumulate_in_f32(op: Instruction) -> Instruction | None:
    if op.opcode not in ("reduce", "reduce-window") or op.dtype not in NARROW_FLOATS:
        return None
    if (opcode := op.attrs["to_apply"].lone_opcode) not in ("add", "multiply"):
        return None
    wide = op.copy(
        [build.convert(x, "f32") for x in op.operands], Shape("f32", op.dims), to_apply=combiner(opcode, "f32")
    )
    return build.op("convert", wide, shape=op.shape)


def combine_in_order(op: Instruction) -> None:
    """Makes a reduce that carries positions combine the earlier candidate first, however a team shares them out.

    JAX's argmax needs that to find the first of several NaNs.
    """
    if len(op.operands) != 4 or op.operands[0].shape.kind != "float":
        return
    positions = op.operands[1]
    combine: Computation = op.attrs["to_apply"]
    while positions.opcode in ("broadcast", "reshape"):
        positions = positions.operands[0]
    if positions.opcode != "iota" or positions.shape.kind not in INTEGER:
        return

    def ordered(*given: Instruction) -> Instruction:
        is_earlier, pairs = build.compare(given[1], "LE", given[3]), zip(given, given[2:] + given[:2], strict=True)
        return combine.cloned_onto([build.op("select", is_earlier, *pair) for pair in pairs])[0]

    op.map_callees(lambda _: build.computation(combine.name, [x.shape for x in combine.parameters], ordered))


def split_long_reduction(target: Target, op: Instruction) -> Instruction | None:
    """Splits a reduction with few results in two: many blocks each reduce a piece, and then the pieces are reduced."""
    if not (space := reduction_of(op)):
        return None
    blocks = _PIECES_ON_THE_HOST if target.is_host else target.enough_blocks
    enough, shortest = (blocks, _SHORTEST_ROW) if space.along_rows else (blocks * _COLUMNS_PER_BLOCK, _SHORTEST_COLUMN)
    reduced = [run for run, flag in enumerate(space.is_reduced) if flag]
    run = max(reduced, key=space.sizes.__getitem__)
    length = space.sizes[run]
    wanted = min(4 * enough // space.kept, space.reduced // shortest, length // 2)
    if space.kept >= enough or wanted < 8 or space.result_sizes[0] < 1 << 16:
        return None
    pieces = next((count for count in range(wanted, wanted // 2, -1) if length % count == 0), wanted)
    piece = -(-length // pieces)

    count, combine = len(op.operands) // 2, op.attrs["to_apply"]
    inputs, initial = op.operands[:count], op.operands[count:]
    neutral = initial  # as XLA's semantics allow
    if combine.lone_opcode in _NOT_IDEMPOTENT:
        neutral = (build.constant(op.dtype, identity(combine.lone_opcode, op.dtype)),)
    padding = {run: Padding(0, pieces * piece - length)}
    dims = (*space.sizes[:run], pieces, piece, *space.sizes[run + 1 :])
    cut = [
        build.reshape(build.pad(build.reshape(x, space.sizes), value, padding), dims)
        for x, value in zip(inputs, neutral, strict=True)
    ]
    within = tuple([d + (d >= run) for d in reduced])
    partial = build.op("reduce", *cut, *neutral, dimensions=within, to_apply=combine)
    across = (space.is_reduced[:run].count(False),)
    whole = build.op("reduce", *build.leaves(partial), *initial, dimensions=across, to_apply=combine)
    return build.map_leaves(whole, lambda x: build.reshape(x, next(op.shape.leaves()).dims))
