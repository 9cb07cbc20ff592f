"""Finds what the arena holds at the moment when it holds the most, which explains a large arena."""

from collections import Counter
from collections.abc import Iterator
from itertools import accumulate

from hlod_compiler.hlo.graph import Instruction
from hlod_compiler.hlo.shapes import Shape
from hlod_compiler.lowering.memory.plan import MemoryPlan
from hlod_compiler.lowering.memory.steps import LogicalBuffer, Step
from hlod_compiler.passes.fusion.in_place import results_of
from hlod_runtime.bundle import Peak, PeakBuffer

MOST_LISTED = 20


def peak_of(plan: MemoryPlan) -> Peak:
    buffers = sorted(_live_at_peak(plan), key=lambda buffer: -buffer.nbytes)
    writers: dict[LogicalBuffer, tuple[Step, int]] = {}
    for step, _ in plan.program.body.walk():
        for position, array in enumerate(() if step.blocks else step.outputs):
            writers.setdefault(array.buffer, (step, position))
    listed = tuple(_described(buffer, writers) for buffer in buffers[:MOST_LISTED])
    return Peak(sum(buffer.nbytes for buffer in buffers), len(buffers), listed)


def _live_at_peak(plan: MemoryPlan) -> Iterator[LogicalBuffer]:
    groups = [group for group in plan.groups if plan.places[group.owner].root is plan.arena and group.owner.nbytes > 1]
    changes = Counter[int]()
    for group in groups:
        for start, end in group.spans:
            changes[start] += group.owner.nbytes
            changes[end + 1] -= group.owner.nbytes
    moments = sorted(changes)
    _, peak = max(zip(accumulate(changes[moment] for moment in moments), moments, strict=True), default=(0, 0))
    for group in groups:
        yield from [buffer for start, end, buffer in group.live_ranges if start <= peak <= end][-1:]


def _described(buffer: LogicalBuffer, writers: dict[LogicalBuffer, tuple[Step, int]]) -> PeakBuffer:
    """Describes a buffer by the op that writes it.

    A copy, such as a loop's state, is listed under the op that made its first value.
    """
    step, position = writers[buffer]
    shape, seen = step.outputs[position].shape, {buffer}
    while step.is_copy and (source := step.inputs[0].buffer) in writers and source not in seen:
        seen.add(source)
        step, position = writers[source]
    producer = step.instruction if step.is_copy else _producer(step.instruction, position)
    op = "copy" if step.is_copy else producer.attrs.get("custom_call_target", producer.opcode)
    path = producer.location.path or step.instruction.location.path
    return PeakBuffer(buffer.nbytes, str(Shape(shape.dtype, shape.dims)), op, path)


def _producer(op: Instruction, position: int) -> Instruction:
    """Returns the op in a fusion that computes one of its results."""
    results = results_of(op.attrs["calls"]) if op.opcode == "fusion" else [op]
    producer = results[position] if position < len(results) else results[0]
    while producer.opcode in ("get-tuple-element", "reshape") and producer.operands[0].opcode != "parameter":
        producer = producer.operands[0]
    return producer
