"""Sorts of long rows, as fusions for the merge sort's schedule."""

from collections.abc import Collection, Sequence

from hlod_compiler.hlo import build
from hlod_compiler.hlo.graph import Instruction
from hlod_compiler.hlo.shapes import ELEMENT_TYPES
from hlod_compiler.passes.fusion.scheduled import absorb_producers, scheduled_fusion
from hlod_compiler.passes.sorting.keys import Key, comparator_of
from hlod_compiler.passes.sorting.rows import as_rows, from_rows, positions_in, take
from hlod_targets import Target

MERGE_SORT = "merge-sort"
WIDEST_ELEMENT = 64  # bytes, of all the operands together
LONGEST_TILE = 512 * 17

_LONGEST_NETWORK = 256  # a sorting network does well on rows up to this length, and takes many of them in a block
_BLOCKS_AT_ONCE = 3  # that a multiprocessor should have the shared memory for
_HOST_BYTES = 64 << 10
_FREE_OPS = frozenset(("iota", "broadcast", "reverse", "reshape"))


def element_bytes(operands: Sequence[Instruction]) -> int:
    return sum(ELEMENT_TYPES[x.dtype].nbytes for x in operands)


def tile_capacity(operands: Sequence[Instruction], target: Target) -> int:
    """Gives the length of the longest row that one block sorts. Shared memory has to hold it twice."""
    room = _HOST_BYTES if target.is_host else target.shared_bytes // _BLOCKS_AT_ONCE
    return min(room // (2 * element_bytes(operands)), LONGEST_TILE)


def merge_sort(sort: Instruction, keys: Sequence[Key], wanted: Collection[int], target: Target) -> Instruction | None:
    """Gives the sort as a fusion, if its rows are long enough. Only the results numbered in `wanted` are read."""
    (d,), compared = sort.attrs["dimensions"], {number for key in keys for number in key.operands}
    rows = dict(enumerate(as_rows(x, d) for x in sort.operands))
    moved = {number: x for number, x in rows.items() if number in compared or number in wanted}
    # One gather at the end costs less than moving an array in every pass.
    if gathered := [number for number in moved if number not in compared] * (len(moved) > len(compared) + 1):
        moved = {number: rows[number] for number in sorted(compared)} | {len(rows): positions_in(rows[0])}
    if rows[0].dims[-1] <= _LONGEST_NETWORK or element_bytes(list(moved.values())) > WIDEST_ELEMENT:
        return None
    results = _fused(moved, keys, {*wanted, len(rows)}, target)
    results |= {number: take(rows[number], results[len(rows)]) for number in gathered}
    return build.assemble(sort.shape, [from_rows(results.get(number, x), d) for number, x in rows.items()])


def _fused(
    operands: dict[int, Instruction], keys: Sequence[Key], wanted: Collection[int], target: Target
) -> dict[int, Instruction]:
    """A sort of several launches gives all its results twice. The second of each is the buffer that it works in."""
    arrays = list(operands.values())
    comparator = comparator_of(keys, {number: x.dtype for number, x in operands.items()})
    sort = build.op("sort", *arrays, dimensions=(arrays[0].shape.rank - 1,), is_stable=True, to_apply=comparator)
    results = dict(zip(operands, build.leaves(sort), strict=True))
    if arrays[0].dims[-1] > tile_capacity(arrays, target):
        roots = [*results.values()] * 2
    else:
        results = {number: x for number, x in results.items() if number in wanted}
        roots = [*results.values()]
    given = scheduled_fusion(MERGE_SORT, roots, set(arrays))
    fusion = given[0].operands[0] if len(given) > 1 else given[0]
    absorb_producers(fusion, [_is_free] * len(fusion.operands), most_weight=len(_FREE_OPS))
    return dict(zip(results, given, strict=False))


def _is_free(op: Instruction) -> bool:
    return op.opcode in _FREE_OPS and not any(x.shape.layout for x in (op, *op.operands))
