"""Joins buffers that are never live together, by union-find."""

from bisect import bisect, insort
from dataclasses import dataclass
from operator import itemgetter

from hlod_compiler.lowering.memory.liveness import Liveness, Span
from hlod_compiler.lowering.memory.sharing import Pair, reuses, updates
from hlod_compiler.lowering.memory.steps import Block, LogicalBuffer, Step

_LiveRange = tuple[int, int, LogicalBuffer]  # a span, and whose it is
_span = itemgetter(0, 1)


@dataclass(eq=False, slots=True)
class Group:
    """A set of logical buffers that share the same memory."""

    owner: LogicalBuffer  # the one that is not a temporary, if there is one
    live_ranges: list[_LiveRange]  # in order of time

    @property
    def spans(self) -> list[Span]:
        """Gives the spans in which the memory is in use, with those that follow one another joined."""
        spans: list[Span] = []
        for start, end, _ in self.live_ranges:
            spans.append((spans.pop()[0], end) if spans and start <= spans[-1][1] + 1 else (start, end))
        return spans


def coalesce(body: Block, live: Liveness) -> dict[LogicalBuffer, Group]:
    """Returns each buffer's group.

    Copies in inner loops are removed first, since they run most often. Reuse that only saves memory comes last.
    """
    groups = _Groups(live)
    steps = [step for step, _ in sorted(body.walk(), key=lambda found: (-found[1], found[0].is_copy))]
    wanted = [groups.permit(step, updates(step)) for step in steps]
    wanted += [groups.permit(step, reuses(step)) for step in steps if groups.could_reuse(step)]
    for pairs in wanted:
        for source, target in pairs:
            groups.join(source, target)
    return groups.of


class _Groups:
    def __init__(self, live: Liveness) -> None:
        self.live = live
        self.of = {
            buffer: Group(buffer, [(*span, buffer) for span in reversed(spans)]) for buffer, spans in live.spans.items()
        }
        self.last_reads = {(end, buffer) for buffer, spans in live.spans.items() for _, end in spans}
        self.may_share: set[tuple[int, LogicalBuffer, LogicalBuffer]] = set()  # when an input may share with an output

    def could_reuse(self, step: Step) -> bool:
        """Says whether the step might reuse an input's buffer.

        This quick test spares most steps the analysis of how they read their inputs.
        """
        moment, sizes = self.live.moments[step], {array.buffer.nbytes for array in step.outputs}
        return any(
            buffer.nbytes in sizes and buffer.role != "read-only" and (moment, buffer) in self.last_reads
            for buffer, _ in step.inputs
        )

    def permit(self, step: Step, pairs: list[Pair]) -> list[Pair]:
        for source, target in pairs:
            self.may_share.add((self.live.moments[step], source, target))
        return pairs

    def join(self, first: LogicalBuffer, second: LogicalBuffer) -> None:
        small, large = self.of[first], self.of[second]
        if len(small.live_ranges) > len(large.live_ranges):
            small, large = large, small
        if small is large or "temporary" not in (small.owner.role, large.owner.role):
            return
        if all(self._fits(live_range, large.live_ranges) for live_range in small.live_ranges):
            for live_range in small.live_ranges:
                insort(large.live_ranges, live_range, key=_span)
                self.of[live_range[2]] = large
            if small.owner.role != "temporary":
                large.owner = small.owner

    def _fits(self, live_range: _LiveRange, others: list[_LiveRange]) -> bool:
        at = bisect(others, _span(live_range), key=_span)
        return (at == 0 or self._precedes(others[at - 1], live_range)) and (
            at == len(others) or self._precedes(live_range, others[at])
        )

    def _precedes(self, earlier: _LiveRange, later: _LiveRange) -> bool:
        (_, end, source), (start, _, target) = earlier, later
        return end < start or (end == start and (end, source, target) in self.may_share)
