"""Finds when each buffer holds a value that will be read.

Each step is one moment, and blocks follow one another as they are printed. A buffer is live in several spans where it
is not needed in between: a loop's state in the middle of the body, or an operand in a branch that does not read it.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from hlod_compiler.lowering.memory.steps import Array, Block, LogicalBuffer, Step

Span = tuple[int, int]  # the first moment and the last


class Liveness(NamedTuple):
    spans: dict[LogicalBuffer, list[Span]]
    moments: dict[Step, int]


def liveness(body: Block) -> Liveness:
    walk = _BackwardWalk()
    walk.block(body)
    walk.close(list(walk.needed_until))
    return Liveness(walk.spans, walk.moments)


class _BackwardWalk:
    """Visits the steps from the last to the first, so moments count down from zero."""

    def __init__(self) -> None:
        self.now = 0
        self.needed_until: dict[LogicalBuffer, int] = {}
        self.spans: dict[LogicalBuffer, list[Span]] = defaultdict(list)
        self.moments: dict[Step, int] = {}

    def block(self, block: Block) -> None:
        self.now -= 1
        self.read(block.kept)
        for step in reversed(block.steps):
            self.step(step)
        self.now -= 1

    def step(self, step: Step) -> None:
        self.now -= 1
        self.moments[step] = self.now
        if not step.blocks:
            self.close([array.buffer for array in step.outputs])
        elif step.instruction.opcode == "while":
            self.loop(step)
        else:
            self.branches(step)
        self.read(step.inputs)

    def loop(self, step: Step) -> None:
        for block in reversed(step.blocks):
            self.block(block)
        self.close([step.outputs[0].buffer])  # the condition's flag

    def branches(self, step: Step) -> None:
        dying = [array.buffer for array in step.inputs if array.buffer not in self.needed_until]
        for block in reversed(step.blocks):
            self.block(block)
            self.close(buffer for buffer in dying if buffer in self.needed_until)
        self.now -= 1

    def read(self, arrays: Iterable[Array]) -> None:
        for array in arrays:
            self.needed_until.setdefault(array.buffer, self.now)

    def close(self, buffers: Iterable[LogicalBuffer]) -> None:
        """Records a span for each buffer, from this moment to its last read."""
        for buffer in buffers:
            self.spans[buffer].append((self.now, self.needed_until.pop(buffer, self.now)))
