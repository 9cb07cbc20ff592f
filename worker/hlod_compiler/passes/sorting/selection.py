"""Selects one end of a sorted row where only that end is read, as in a top-k, so that the row is not sorted.

Cut the row into groups. Its first k elements all lie in the k groups whose own first elements come first. So one
reduction reads the row, and the rest works on far fewer elements. The time does not depend on the data.

Take the 50 greatest of 128,256. A reduction finds the greatest of each 64 neighbours, and a sort of those 2,004 picks
50 groups. Their 3,200 elements are gathered, and sorted by value and then by position.
"""

from collections.abc import Mapping, Sequence

from hlod_compiler.hlo import build
from hlod_compiler.hlo.attributes import Slice
from hlod_compiler.hlo.combiners import extremes
from hlod_compiler.hlo.graph import Instruction
from hlod_compiler.hlo.shapes import Shape
from hlod_compiler.passes.sorting.keys import Key, comparator_of, is_before
from hlod_compiler.passes.sorting.rows import as_rows, from_rows, positions_in, take

Users = Mapping[Instruction, Sequence[Instruction]]

_LEAST_RATIO = 32  # of a row's length to k
_SORTED_AT_ONCE = 4096  # a few rows of this length take less time to sort than the launches that would shorten them
_MANY_ELEMENTS, _SHORTEST_ROW = 1 << 18, 128  # but in an array so large, rows so short are worth selecting from


def select_sliced_end(sort: Instruction, keys: Sequence[Key], users: Users) -> None:
    """If the sort is read only by slices that lie near one end of its rows, makes them slices of a selection."""
    (d,), dims = sort.attrs["dimensions"], sort.operands[0].dims
    slices = _slices_of(sort, d, users)
    if not slices:
        return
    spans = [_span(op, d, is_reversed) for op, _, is_reversed in slices]
    front, back = max(span[-1] for span in spans) + 1, dims[d] - min(span[0] for span in spans)
    k, from_back = min(front, back), back < front
    rows = [as_rows(x, d) for x in sort.operands]
    if not _is_worth_selecting(rows[0], k):
        return
    if from_back:  # the last k are the first k of the mirrored row in the opposite order
        mirrored = _first([_mirrored(x) for x in rows], [key.reversed() for key in keys], k)
        positions = _mirrored(build.apply("subtract", dims[d] - 1, mirrored))
    else:
        positions = _first(rows, keys, k)
    ends = [from_rows(take(x, positions), d) for x in rows]
    for op, number, is_reversed in slices:
        end = build.op("reverse", ends[number], dimensions=(d,)) if is_reversed else ends[number]
        parts, skipped = list(op.attrs["slice"]), dims[d] - k if from_back != is_reversed else 0
        parts[d] = Slice(parts[d].start - skipped, min(parts[d].limit - skipped, k), parts[d].stride)
        op.become(build.op("slice", end, slice=tuple(parts)))


def _slices_of(sort: Instruction, d: int, users: Users) -> list[tuple[Instruction, int, bool]] | None:
    """Lists each slice with the number of its result, and whether that is reversed. Any other reader gives None."""
    slices, pending = [], [(sort, 0, False)]
    for op, number, is_reversed in pending:
        for user in users[op]:
            if user.opcode == "get-tuple-element":
                pending.append((user, user.attrs["index"], False))
            elif user.opcode == "reverse" and user.attrs["dimensions"] == (d,):
                pending.append((user, number, not is_reversed))
            elif user.opcode == "slice":
                slices.append((user, number, is_reversed))
            else:
                return None
    return slices


def _span(op: Instruction, d: int, is_reversed: bool) -> range:
    """Gives the positions in the sorted row that a slice reads."""
    positions = range(op.operands[0].dims[d])
    read = (positions[::-1] if is_reversed else positions)[slice(*op.attrs["slice"][d])]
    return read[::-1] if is_reversed else read


def _mirrored(x: Instruction) -> Instruction:
    return build.op("reverse", x, dimensions=(x.shape.rank - 1,))


def _is_worth_selecting(x: Instruction, k: int) -> bool:
    length = x.dims[-1]
    is_large = length > _SORTED_AT_ONCE or (length >= _SHORTEST_ROW and x.shape.size >= _MANY_ELEMENTS)
    return is_large and length >= _LEAST_RATIO * k


def _first(operands: Sequence[Instruction], keys: Sequence[Key], k: int) -> Instruction:
    """Gives the positions of the first k of each row, in the order of a stable sort."""
    positions, order = positions_in(operands[0]), [key.as_integers(operands) for key in keys]
    while _is_worth_selecting(positions, k):
        chosen = _candidates(order, k)
        *operands, positions = (take(x, chosen) for x in (*operands, positions))
        order = [*(key.as_integers(operands) for key in keys), positions]  # the groups are no longer in the row's order
    arrays, last = [*order[: len(keys)], positions], positions.shape.rank - 1
    comparator = comparator_of(_ascending(order), {number: x.dtype for number, x in enumerate(arrays)})
    ordered = build.op("sort", *arrays, dimensions=(last,), is_stable=len(order) == len(keys), to_apply=comparator)
    return build.slice_along(build.leaves(ordered)[-1], last, 0, k)


def _candidates(keys: Sequence[Instruction], k: int) -> Instruction:
    """Gives the positions of the elements of the first k groups, and of those left over after the last whole group."""
    *batch, length = keys[0].dims
    last, size = len(batch), 1 << (length // k).bit_length() // 2  # so that both sorts are about as long
    whole = length // size * size
    groups = [build.reshape(build.slice_along(x, last, 0, whole), (*batch, whole // size, size)) for x in keys]
    every, dims = positions_in(keys[0]), (*batch, k, size)
    starts = build.apply("multiply", build.convert(_first(_least(groups), _ascending(groups), k), every.dtype), size)
    members = build.op("add", build.broadcast(starts, dims, range(last + 1)), build.iota(every.dtype, dims, last + 1))
    left_over = [build.slice_along(every, last, whole, length)] if whole < length else []
    return build.concatenate([build.reshape(members, (*batch, k * size)), *left_over], last)


def _least(keys: Sequence[Instruction]) -> list[Instruction]:
    """Gives the keys of each row's first element."""

    def earlier(*both: Instruction) -> Instruction:
        left, right = (dict(enumerate(side)) for side in (both[: len(keys)], both[len(keys) :]))
        is_left = is_before(_ascending(keys), left, right)
        return build.one_or_tuple([build.op("select", is_left, left[n], right[n]) for n in left])

    greatest = [build.constant(x.dtype, extremes(x.dtype)[1]) for x in keys]
    combiner = build.computation("earlier", [Shape(x.dtype) for x in keys] * 2, earlier)
    return build.leaves(build.op("reduce", *keys, *greatest, dimensions=(keys[0].shape.rank - 1,), to_apply=combiner))


def _ascending(arrays: Sequence[Instruction]) -> list[Key]:
    return [Key.of_operand(number, x.dtype) for number, x in enumerate(arrays)]
