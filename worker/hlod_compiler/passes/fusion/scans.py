"""Cuts the scans of a few long rows into pieces that fill the machine."""

from collections.abc import Sequence

from hlod_compiler.hlo import build
from hlod_compiler.hlo.attributes import Padding
from hlod_compiler.hlo.combiners import MONOIDS, lift
from hlod_compiler.hlo.graph import Instruction
from hlod_compiler.passes.expand.cumulative import Cumulation
from hlod_compiler.passes.fusion.reductions import accumulate_in_f32
from hlod_compiler.passes.fusion.spaces import Scan, scan_of
from hlod_targets import Target

_COLUMNS_PER_BLOCK = 32
_BLOCKS_ON_THE_HOST = 16
_SHORTEST_ROW, _SHORTEST_COLUMN = 4096, 256  # that a block should be left with
_FEWEST_PIECES = 8


def split_long_scan(target: Target, op: Instruction) -> Instruction | None:
    """Scans each piece by itself, and offsets it by the total of the pieces before it. No block waits for another.

    The input is read twice: once for the pieces' totals, and once for their scans.
    """
    if not (space := scan_of(op)) or (pieces := _pieces(space, target)) < _FEWEST_PIECES:
        return None
    if wide := accumulate_in_f32(op):
        return wide
    (outer, length, inner), count, combine = space.sizes, len(op.operands) // 2, op.attrs["to_apply"]
    identities, piece = op.operands[count:], -(-length // pieces)
    dims = (outer, pieces, piece, inner)
    whole = _padded(
        [build.reshape(x, space.sizes) for x in op.operands[:count]], identities, 0, pieces * piece - length
    )
    cut = [build.reshape(x, dims) for x in whole]
    within = Cumulation(combine, identities, 2, space.reverse).of(cut)
    if combine.lone_opcode in MONOIDS:
        totals = [build.op("reduce", *cut, *identities, dimensions=(2,), to_apply=combine)]
    else:  # a reduce combines in any order, which this combiner may not allow
        end = 0 if space.reverse else piece - 1
        totals = [build.reshape(build.slice_along(x, 2, end, end + 1), (outer, pieces, inner)) for x in within]
    shift = -1 if space.reverse else 1
    passed = _padded(Cumulation(combine, identities, 1, space.reverse).of(totals), identities, shift, -shift)
    offsets = [build.broadcast(x, dims, (0, 1, 3)) for x in passed]
    results = lift(combine, within + offsets if space.reverse else offsets + within)
    rows = [build.reshape(x, whole[0].dims) for x in results]
    rows = rows if pieces * piece == length else [build.slice_along(x, 1, 0, length) for x in rows]
    return build.assemble(op.shape, [build.reshape(x, op.operands[0].dims) for x in rows])


def _pieces(space: Scan, target: Target) -> int:
    """Gives the number of pieces for each row or column, and prefers one that divides their length."""
    outer, length, inner = space.sizes
    enough, blocks = (
        _BLOCKS_ON_THE_HOST if target.is_host else target.enough_blocks,
        outer * -(-inner // _COLUMNS_PER_BLOCK),
    )
    wanted = min(16 * enough // blocks, length // (_SHORTEST_ROW if space.along_rows else _SHORTEST_COLUMN))
    if 2 * blocks >= enough:
        return 1
    return next((count for count in range(wanted, wanted // 2, -1) if length % count == 0), wanted)


def _padded(arrays: Sequence[Instruction], fills: Sequence[Instruction], low: int, high: int) -> list[Instruction]:
    return [build.pad(x, fill, {1: Padding(low, high)}) for x, fill in zip(arrays, fills, strict=True)]
