"""Orders a block's steps so that few bytes are live and few copies are needed.

Steps run depth first from the results, with two exceptions. A step that frees as much as it allocates runs as soon as
it can. A step that could overwrite a buffer waits for that buffer's other readers.
"""

import heapq
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

from hlod_compiler.lowering.memory.sharing import updates
from hlod_compiler.lowering.memory.steps import LogicalBuffer, Step

_EARLY, _IN_TURN = range(2)
_SMALL_BYTES = 1 << 16
_FEW_READERS = 4  # each of a buffer's last few readers is credited with a share of freeing it


def in_order(steps: Sequence[Step], results: Mapping[LogicalBuffer, LogicalBuffer | None]) -> list[Step]:
    """Returns the steps in the order in which they should run.

    `results` maps each buffer that the block returns to the one whose place it will take, if any.
    """
    if len(steps) < 2:
        return list(steps)
    needs, overwrites = _dependencies(steps), {step: _overwritten(step, results) for step in steps}
    return _ListScheduler(_depth_first(needs, overwrites), needs, overwrites, results).run()


def _dependencies(steps: Sequence[Step]) -> dict[Step, list[Step]]:
    """Maps each step to the steps that must run before it, with those that end the longest chains first."""
    needs: dict[Step, list[Step]] = {}
    chain: dict[Step, int] = {}
    writers: dict[LogicalBuffer, Step] = {}
    last_effect: list[Step] = []
    for step in steps:
        before = [writers[buffer] for buffer, _ in step.inputs if buffer in writers]
        if not step.is_copy and step.instruction.has_effect:
            before, last_effect = before + last_effect, [step]
        before.sort(key=chain.__getitem__, reverse=True)
        needs[step], chain[step] = before, chain[before[0]] + 1 if before else 0
        for buffer, _ in step.outputs:
            writers[buffer] = step
    return needs


def _anti_dependencies(steps: Sequence[Step], overwrites: Mapping[Step, list[LogicalBuffer]]) -> dict[Step, list[Step]]:
    """Maps each step that could overwrite buffers to its rivals: their other readers, which had better run first.

    A large array is not made early just to save the copy of a small one, such as a loop's counter.
    """
    # Of several steps that could overwrite one buffer, only the last can.
    last = {buffer: step for step in steps for buffer in overwrites[step]}
    rivals: dict[Step, list[Step]] = defaultdict(list)
    for step in steps:
        for buffer, _ in step.inputs:
            if last.get(buffer, step) is not step and (buffer.nbytes > _SMALL_BYTES or _is_small(step)):
                rivals[last[buffer]].append(step)
    return rivals


def _is_small(step: Step) -> bool:
    return sum(array.buffer.nbytes for array in step.outputs) <= _SMALL_BYTES


def _depth_first(needs: Mapping[Step, list[Step]], overwrites: Mapping[Step, list[LogicalBuffer]]) -> list[Step]:
    """Orders the steps depth first, with the longest chain first.

    A weight is then converted just before its layer, and not before the whole network.

    A step's rivals go before it too, unless they need its result.
    """
    needed = {earlier for before in needs.values() for earlier in before}
    rivals = _anti_dependencies(list(needs), overwrites)
    order: dict[Step, None] = {}
    stack: dict[Step, tuple[Iterator[tuple[Step, bool]], bool]] = {}  # what each still waits for, and if it is a rival
    blocked_by: dict[Step, Step] = {}

    def advances_a_counter(step: Step) -> bool:
        """Says whether a step overwrites a small buffer.

        All of a loop's body may read its counter, so that goes last.
        """
        return any(buffer.nbytes <= _SMALL_BYTES for buffer in overwrites[step])

    def push(step: Step, is_rival: bool) -> None:
        waits = [(earlier, False) for earlier in needs[step]] + [(rival, True) for rival in rivals.get(step, ())]
        stack[step] = iter(waits), is_rival

    for last in sorted((step for step in needs if step not in needed), key=advances_a_counter):
        if last not in order:
            push(last, is_rival=False)
        while stack:
            for earlier, is_rival in stack[next(reversed(stack))][0]:
                blocker = earlier if earlier in stack else blocked_by.get(earlier)
                if earlier in order or (is_rival and blocker in stack):
                    continue
                if blocker in stack:  # a rival's need: give that rival up
                    while not is_rival:
                        abandoned, (_, is_rival) = stack.popitem()
                        blocked_by[abandoned] = blocker
                else:
                    push(earlier, is_rival)
                break
            else:
                order[stack.popitem()[0]] = None
    return list(order)


class _ListScheduler:
    """A list scheduler that moves steps which free memory ahead.

    It knows a step by its place in the depth-first order.
    """

    def __init__(
        self,
        steps: Sequence[Step],
        needs: Mapping[Step, list[Step]],
        overwrites: Mapping[Step, list[LogicalBuffer]],
        results: Iterable[LogicalBuffer],
    ) -> None:
        self.steps = steps
        self.temporaries = {array.buffer for step in steps for array in step.outputs}.difference(results)
        self.reads = [list(dict.fromkeys([array.buffer for array in step.inputs])) for step in steps]
        self.overwrites = [overwrites[step] for step in steps]
        self.waits_for = [len(needs[step]) for step in steps]
        self.followers: dict[Step, list[int]] = defaultdict(list)
        self.readers: dict[LogicalBuffer, dict[int, None]] = defaultdict(dict)  # those that have not run yet
        self.overwriters: dict[LogicalBuffer, list[int]] = defaultdict(list)
        self.ready: list[tuple[int, int]] = []
        self.priority: dict[int, int] = {}  # of the steps that are ready
        for position, step in enumerate(steps):
            for earlier in needs[step]:
                self.followers[earlier].append(position)
            for buffer in self.reads[position]:
                self.readers[buffer][position] = None
            for buffer in self.overwrites[position]:
                self.overwriters[buffer].append(position)

    def run(self) -> list[Step]:
        order = []
        for position, count in enumerate(self.waits_for):
            if not count:
                self._offer(position)
        while self.ready:
            priority, position = heapq.heappop(self.ready)
            if self.priority.get(position) == priority:
                del self.priority[position]
                order.append(self.steps[position])
                self._finish(position)
        return order

    def _finish(self, position: int) -> None:
        affected: list[int] = []
        for buffer in self.reads[position]:
            readers = self.readers[buffer]
            del readers[position]
            if len(readers) <= _FEW_READERS:
                affected += [*readers, *self.overwriters.get(buffer, ())]
        for other in dict.fromkeys(affected):
            if other in self.priority:
                self._offer(other)
        for follower in self.followers.get(self.steps[position], ()):
            self.waits_for[follower] -= 1
            if not self.waits_for[follower]:
                self._offer(follower)

    def _offer(self, position: int) -> None:
        priority = self._priority(position)
        if self.priority.get(position) != priority:
            self.priority[position] = priority
            heapq.heappush(self.ready, (priority, position))

    def _priority(self, position: int) -> int:
        step, readers = self.steps[position], self.readers
        if step.blocks:
            return _IN_TURN  # what it allocates inside is not counted here
        if any(len(readers[buffer]) > (position in readers[buffer]) for buffer in self.overwrites[position]):
            return _IN_TURN
        freed = sum(
            buffer.nbytes / len(readers[buffer])
            for buffer in self.reads[position]
            if buffer in self.temporaries and len(readers[buffer]) <= _FEW_READERS
        )
        allocated = sum(array.buffer.nbytes for array in step.outputs if array.buffer in self.temporaries)
        return _EARLY if freed and freed >= allocated else _IN_TURN


def _overwritten(step: Step, results: Mapping[LogicalBuffer, LogicalBuffer | None]) -> list[LogicalBuffer]:
    replaced = [buffer for array in step.outputs if (buffer := results.get(array.buffer))]
    return replaced if step.is_copy else replaced + [buffer for buffer, _ in updates(step)]
