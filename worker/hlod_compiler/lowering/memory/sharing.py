"""Says which outputs of a step may lie in the buffers of its inputs."""

from collections.abc import Mapping

from hlod_compiler.hlo.conventions import convention_of
from hlod_compiler.hlo.graph import Instruction
from hlod_compiler.lowering.memory.steps import LogicalBuffer, Step
from hlod_compiler.passes.fusion.in_place import reusable_operands, updated_operands

Pair = tuple[LogicalBuffer, LogicalBuffer]  # an input and an output


def updates(step: Step) -> list[Pair]:
    """Returns the pairs of an input and an output that cost a copy unless they are one buffer."""
    op = step.instruction
    if step.is_copy or op.opcode == "all-reduce-start":
        return _pairs(step, {position: [position] for position in range(len(step.outputs))})
    if step.blocks or not _takes_arrays(op):
        return []
    updated = updated_operands(op) or _overwritten_by_library(op)
    return _pairs(step, {output: [input] for output, input in updated.items()})


def reuses(step: Step) -> list[Pair]:
    """Returns the pairs of an input and an output that may be one buffer, only to save memory."""
    return (
        [] if step.is_copy or not _takes_arrays(step.instruction) else _pairs(step, reusable_operands(step.instruction))
    )


def _takes_arrays(op: Instruction) -> bool:
    """Says whether all operands are arrays, in which case they have the same positions as the step's inputs."""
    return all(operand.shape.is_array for operand in op.operands)


def _overwritten_by_library(op: Instruction) -> Mapping[int, int]:
    convention = convention_of(op)
    return convention.overwrites if convention else {}


def _pairs(step: Step, allowed: dict[int, list[int]]) -> list[Pair]:
    """Returns the pairs of buffers for the allowed positions.

    Two operands may be views of one buffer, and an output may then have it only if both allow that.
    """
    if not allowed:
        return []
    positions: dict[LogicalBuffer, list[int]] = {}
    for position, array in enumerate(step.inputs):
        positions.setdefault(array.buffer, []).append(position)
    pairs = []
    for output, inputs in allowed.items():
        target = step.outputs[output]
        for buffer, shape in (step.inputs[input] for input in inputs):
            alike = buffer.nbytes == target.buffer.nbytes and shape.layout == target.shape.layout
            if alike and buffer.role != "read-only" and all(position in inputs for position in positions[buffer]):
                pairs.append((buffer, target.buffer))
    return pairs
