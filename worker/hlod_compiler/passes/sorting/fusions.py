"""Turns sorts of long rows into fusions for the schedules of the merge sort and the radix sort.

A sort of several launches needs room to work in. As with a library call, that is given as further results, which
nothing reads: a second array for each operand, and for a radix sort a table of counts.
"""

from collections.abc import Collection, Sequence

from hlod_compiler.hlo import build
from hlod_compiler.hlo.graph import Instruction
from hlod_compiler.hlo.shapes import ELEMENT_TYPES, Shape
from hlod_compiler.passes.fusion.scheduled import absorb_producers, scheduled_fusion
from hlod_compiler.passes.sorting.keys import Key, comparator_of
from hlod_compiler.passes.sorting.rows import as_rows, from_rows, positions_in, take
from hlod_targets import Target

MERGE_SORT, RADIX_SORT = "merge-sort", "radix-sort"
WIDEST_ELEMENT = {MERGE_SORT: 64, RADIX_SORT: 16}  # bytes, of all the operands together
RADIX, FEWEST_RADIX_ITEMS = 256, 7  # a block has a thread for each digit, and each thread has at least these items

_LONGEST_NETWORK = 256  # a sorting network does well on rows up to this length, and takes many of them in a block
_LONGEST_TILE = 512 * 17
_LENGTH_FOR_A_DIGIT = 1 << 16  # in a shorter row, the merges cost less than a pass for each byte of the key
_WIDEST_RADIX_KEY = 4  # bytes
_BLOCKS_AT_ONCE = 3  # that a multiprocessor should have the shared memory for
_HOST_BYTES = 64 << 10
_FREE_OPS = frozenset(("iota", "broadcast", "reverse", "reshape"))


def element_bytes(operands: Collection[Instruction]) -> int:
    return sum(ELEMENT_TYPES[x.dtype].nbytes for x in operands)


def tile_capacity(operands: Collection[Instruction], target: Target) -> int:
    """Gives the length of the longest row that one block of a merge sort takes. Shared memory has to hold it twice."""
    room = _HOST_BYTES if target.is_host else target.shared_bytes // _BLOCKS_AT_ONCE
    return min(room // (2 * element_bytes(operands)), _LONGEST_TILE)


def counts_of(x: Instruction) -> Shape:
    """Gives the shape of the table that a radix sort of this array needs: a count for each digit in each tile."""
    return Shape("s32", (*x.dims[:-1], -(-x.dims[-1] // (RADIX * FEWEST_RADIX_ITEMS)), RADIX))


def as_fusion(sort: Instruction, keys: Sequence[Key], wanted: Collection[int], target: Target) -> Instruction | None:
    """Gives the sort as a fusion, if its rows are long enough. Only the results numbered in `wanted` are read."""
    (d,), compared = sort.attrs["dimensions"], {number for key in keys for number in key.operands}
    rows = dict(enumerate(as_rows(x, d) for x in sort.operands))
    payloads = [number for number in rows if number in wanted and number not in compared]
    gathered = payloads if len(payloads) > 1 else []  # one gather at the end costs less than a move in every pass
    moved = {number: x for number, x in rows.items() if number in compared or (number in payloads and not gathered)}
    if gathered:
        moved[len(rows)] = positions_in(rows[0])
    if rows[0].dims[-1] <= _LONGEST_NETWORK or element_bytes(moved.values()) > WIDEST_ELEMENT[MERGE_SORT]:
        return None
    results = _fused(moved, keys, {*wanted, len(rows)}, target)
    results |= {number: take(rows[number], results[len(rows)]) for number in gathered}
    return build.assemble(sort.shape, [from_rows(results.get(number, x), d) for number, x in rows.items()])


def _fused(
    operands: dict[int, Instruction], keys: Sequence[Key], wanted: Collection[int], target: Target
) -> dict[int, Instruction]:
    arrays = list(operands.values())
    by_digits = _suits_radix_sort(arrays, keys, target)
    comparator = comparator_of([keys[0].integral()] if by_digits else keys, {n: x.dtype for n, x in operands.items()})
    sort = build.op("sort", *arrays, dimensions=(arrays[0].shape.rank - 1,), is_stable=True, to_apply=comparator)
    results, room = dict(zip(operands, build.leaves(sort), strict=True)), []
    if by_digits:
        room = [*results.values(), build.full("s32", counts_of(arrays[0]).dims, 0)]
    elif arrays[0].dims[-1] > tile_capacity(arrays, target):
        room = [*results.values()]
    else:
        results = {number: x for number, x in results.items() if number in wanted}
    given = scheduled_fusion(RADIX_SORT if by_digits else MERGE_SORT, [*results.values(), *room], set(arrays))
    fusion = given[0].operands[0] if len(given) > 1 else given[0]
    absorb_producers(fusion, [_is_free] * len(fusion.operands), most_weight=1)
    return dict(zip(results, given, strict=False))


def _suits_radix_sort(arrays: Sequence[Instruction], keys: Sequence[Key], target: Target) -> bool:
    digits = element_bytes([keys[0].value])
    is_narrow = len(keys) == 1 and digits <= _WIDEST_RADIX_KEY and element_bytes(arrays) <= WIDEST_ELEMENT[RADIX_SORT]
    return is_narrow and digits * _LENGTH_FOR_A_DIGIT <= arrays[0].dims[-1] < 1 << 31 and not target.is_host


def _is_free(op: Instruction) -> bool:
    return op.opcode in _FREE_OPS and not any(x.shape.layout for x in (op, *op.operands))
