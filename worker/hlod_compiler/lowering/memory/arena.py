"""Places the temporaries in the arena: the largest first, each at the lowest offset that is free while it is live.

One that would make the arena grow is first offered the buffer of a result that has not been written yet.
"""

from bisect import bisect_left, bisect_right, insort
from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from hlod_compiler.lowering.memory.coalesce import Group
from hlod_compiler.lowering.memory.liveness import Span
from hlod_compiler.lowering.memory.steps import LogicalBuffer

_LARGE_ALIGNMENT = 256  # what the libraries like for large buffers
_SMALL_ALIGNMENT = 16  # what a vector load needs
_MOST_TRIES = 50_000  # tries at an offset, shared among all the temporaries
_GAPS_TRIED = 32  # for each temporary, which keeps the search linear


class Place(NamedTuple):
    root: LogicalBuffer  # the arena, a parameter, a result or a constant
    offset: int = 0


class _Ranges(list[int]):
    """Half-open ranges of integers, merged and in order, as a flat list of their ends."""

    def add(self, start: int, stop: int) -> bool:
        """Adds a range, and says whether that changed anything."""
        left, right = bisect_left(self, start), bisect_right(self, stop)
        ends = [start] * (1 - left % 2) + [stop] * (1 - right % 2)
        if self[left:right] == ends:
            return False
        self[left:right] = ends
        return True

    def end_of_overlap(self, start: int, length: int) -> int:
        """Returns the end of the last range that meets the one given, or `start` if none does."""
        at = bisect_left(self, start + length)
        if at % 2:
            return self[at]
        return self[at - 1] if at and self[at - 1] > start else start


class _Occupancy:
    """The addresses in use at each moment, in a segment tree over time. Node n has the children 2n and 2n + 1."""

    def __init__(self, first_moment: int) -> None:
        self.leaves = 2 << (-first_moment).bit_length()  # moments are negative, and count back from this node
        self.throughout: dict[int, _Ranges] = defaultdict(_Ranges)  # used during all of a node's moments
        self.ever: dict[int, _Ranges] = defaultdict(_Ranges)  # used by a node's `throughout`, or by one below it

    def first_fit(self, spans: Sequence[Span], length: int, most_tries: int) -> int:
        """Returns the lowest offset at which `length` bytes are free during all the spans.

        After `most_tries` tries, each try skips half of what is left, so that no search is long.
        """
        busy = self._busy(spans)
        offset, top = 0, max([ranges[-1] for ranges in busy], default=0)
        while True:
            tried = offset
            for ranges in busy:
                offset = ranges.end_of_overlap(offset, length)
            if offset == tried:
                return offset
            if (most_tries := most_tries - 1) < 0:
                offset = max(offset, (offset + top) // 2 // _LARGE_ALIGNMENT * _LARGE_ALIGNMENT)

    def _busy(self, spans: Sequence[Span]) -> list[_Ranges]:
        busy = [self.ever[node] for span in spans for node in self._covering(span) if node in self.ever]
        above: dict[int, None] = {}
        for span in spans:
            for moment in span:
                node = self.leaves + moment
                while (node := node >> 1) and node not in above:
                    above[node] = None
        return busy + [self.throughout[node] for node in above if node in self.throughout]

    def take(self, spans: Sequence[Span], offset: int, length: int) -> None:
        for span in spans:
            for node in self._covering(span):
                self.throughout[node].add(offset, offset + length)
                while node and self.ever[node].add(offset, offset + length):
                    node >>= 1

    def _covering(self, span: Span) -> list[int]:
        low, high, nodes = self.leaves + span[0], self.leaves + span[1] + 1, []
        while low < high:
            if low % 2:
                nodes.append(low)
            if high % 2:
                nodes.append(high - 1)
            low, high = (low + 1) >> 1, high >> 1
        return nodes


class _Gap(NamedTuple):
    """A stretch of a result's buffer, and the moments at which it is taken."""

    place: Place
    nbytes: int
    busy: _Ranges


class _ResultBuffers:
    """Lends the results' buffers to temporaries.

    The requests only get smaller, so each gap is cut to size as it is taken.
    """

    def __init__(self, results: Iterable[Group]) -> None:
        gaps = (_Gap(Place(group.owner), group.owner.nbytes, _with_spans(_Ranges(), group.spans)) for group in results)
        self.too_small = sorted(gaps, key=_size)
        self.large_enough: deque[_Gap] = deque()

    def take(self, spans: Sequence[Span], nbytes: int) -> Place | None:
        while self.too_small and self.too_small[-1].nbytes >= nbytes:
            self.large_enough.appendleft(self.too_small.pop())
        for _ in range(min(len(self.large_enough), _GAPS_TRIED)):
            place, size, busy = self.large_enough[0]
            self.large_enough.rotate(-1)
            if all(busy.end_of_overlap(start, end + 1 - start) == start for start, end in spans):
                if (length := nbytes + -nbytes % _LARGE_ALIGNMENT) < size:
                    self.large_enough[-1] = _Gap(place, length, busy)
                    rest = _Gap(Place(place.root, place.offset + length), size - length, _Ranges(busy))
                    insort(self.too_small, rest, key=_size)
                _with_spans(busy, spans)
                return place
        return None


def _size(gap: _Gap) -> int:
    return gap.nbytes


def pack(groups: Sequence[Group]) -> tuple[LogicalBuffer, dict[Group, Place]]:
    """Returns the arena, and each group's place."""
    arena = LogicalBuffer(0)
    places = {group: Place(group.owner) for group in groups if group.owner.role != "temporary"}
    result_buffers = _ResultBuffers(group for group in places if group.owner.role == "result")
    occupancy = _Occupancy(min((group.live_ranges[0][0] for group in groups), default=0))
    most_tries = 4 + _MOST_TRIES // (len(groups) + 1)
    for group in sorted((group for group in groups if group not in places), key=_largest_then_longest):
        spans, nbytes = group.spans, group.owner.nbytes
        # Large buffers are all placed before small ones, so rounding up the lengths aligns the offsets.
        length = nbytes + -nbytes % (_LARGE_ALIGNMENT if nbytes >= _LARGE_ALIGNMENT else _SMALL_ALIGNMENT)
        offset = occupancy.first_fit(spans, length, most_tries) if length else 0
        if offset + length > arena.nbytes and (borrowed := result_buffers.take(spans, nbytes)):
            places[group] = borrowed
            continue
        places[group], arena.nbytes = Place(arena, offset), max(arena.nbytes, offset + length)
        if length:
            occupancy.take(spans, offset, length)
    return arena, places


def _largest_then_longest(group: Group) -> tuple[int, int]:
    return -group.owner.nbytes, group.live_ranges[0][0] - group.live_ranges[-1][1]


def _with_spans(ranges: _Ranges, spans: Iterable[Span]) -> _Ranges:
    for start, end in spans:
        ranges.add(start, end + 1)
    return ranges
