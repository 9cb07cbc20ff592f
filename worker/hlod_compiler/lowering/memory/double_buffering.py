"""Gives a second set of buffers to a loop that cannot compute its next state over its last.

A stencil reads the neighbours of the element that it writes, so a turn `u = f(u)` needs a second buffer and a copy:

    repeat 51:  b = f(a); a = copy(b)

With two turns in the body, the buffers swap roles and nothing is copied. An odd turn goes ahead of the loop:

    a = f(initial)
    repeat 25:  b = f(a); a = f(b)

Both turns launch the same kernels. Whether a loop copies is known only from a plan, so such a module is planned again.
"""

from collections.abc import Iterator

from hlod_compiler.hlo.graph import Instruction, Module
from hlod_compiler.lowering.memory.plan import MemoryPlan, plan_memory
from hlod_compiler.lowering.memory.steps import Block, Step

# The program grows by up to two bodies, which is not worth it where the copies are a small part of a turn.
_STEPS_PER_COPY = 32
_MOST_STEPS = 256
# The arena may grow by a sixteenth, and by some bytes for the second copies of small arrays.
_GROWTH, _SPARE_BYTES = 17 / 16, 1 << 12


def plan_with_double_buffers(module: Module) -> MemoryPlan:
    """Returns a plan in which the loops are unrolled that then copy less, unless that takes much more memory."""
    plain = plan_memory(module)
    copied = {loop.instruction: _copied_bytes(plain, loop) for loop in _candidates(plain, plain.program.body)}
    while copied:
        plan = plan_memory(module, unrolled=copied)
        loops = [step for step, _ in plan.program.body.walk() if step.instruction in copied and step.blocks]
        failed = {loop.instruction for loop in loops if _copied_bytes(plan, loop) > copied[loop.instruction]}
        if not failed:
            return plan if plan.arena.nbytes <= plain.arena.nbytes * _GROWTH + _SPARE_BYTES else plain
        copied = {op: nbytes for op, nbytes in copied.items() if op not in failed}
    return plain


def _candidates(plan: MemoryPlan, block: Block) -> Iterator[Step]:
    """Yields the loops to unroll. None lies in another, so the program's length does not grow exponentially."""
    for step in block.steps:
        inner = [loop for each in step.blocks for loop in _candidates(plan, each)]
        yield from inner
        if not inner and step.blocks and step.instruction.opcode == "while" and _is_worth_unrolling(plan, step):
            yield step


def _is_worth_unrolling(plan: MemoryPlan, loop: Step) -> bool:
    op: Instruction = loop.instruction
    # Without a trip count, the condition is tested once more than the module says, so it must have no effect.
    can_unroll = not op.attrs["condition"].effects if loop.trip_count is None else loop.trip_count > 1
    copies = [copy for copy in _copies(plan, loop) if copy.instruction is op.attrs["body"].root]  # those of its state
    if not can_unroll or not copies:
        return False
    steps = sum(not step.is_copy for block in loop.blocks for step, _ in block.walk())
    return steps <= min(_STEPS_PER_COPY * len(copies), _MOST_STEPS)


def _copied_bytes(plan: MemoryPlan, loop: Step) -> int:
    return sum(copy.outputs[0].buffer.nbytes for copy in _copies(plan, loop))


def _copies(plan: MemoryPlan, loop: Step) -> list[Step]:
    """Returns the copies that move an array, other than a scalar, in each pass through a loop's body."""
    steps = loop.blocks[1].steps
    if steps and steps[-1].blocks:  # a turn ends in copies, so this is the choice of a second turn
        steps = [*steps, *steps[-1].blocks[0].steps]
    return [
        step
        for step in steps
        if step.is_copy
        and step.outputs[0].shape.size > 1
        and plan.places[step.inputs[0].buffer] != plan.places[step.outputs[0].buffer]
    ]
