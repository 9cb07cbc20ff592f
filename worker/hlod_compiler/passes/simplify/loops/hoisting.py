"""Does costly work on values that never change once, ahead of the loop."""

from hlod_compiler.hlo.graph import Instruction
from hlod_compiler.hlo.ops import ELEMENTAL
from hlod_compiler.passes.simplify.loops.open_loop import OpenLoop

# Only these are worth a buffer of their own. Cheaper ops fuse into what reads them.
_COMPUTING = frozenset(("dot", "convolution", "reduce", "reduce-window"))
# A hoisted value is live through all of the loop, so the memory that this may take is bounded.
_MOST_BYTES = 16 << 20


def hoist_invariant_work(loop: OpenLoop) -> None:
    before, users = {slot: loop.initial[slot] for slot in loop.invariants}, loop.users()
    room = _MOST_BYTES

    def is_costly(op: Instruction) -> bool:
        if op.opcode == "transpose":
            return any(user.opcode == "custom-call" for user in users[op])
        return op.opcode in _COMPUTING or (
            op.opcode == "concatenate" and not loop.windows.is_read_in_windows(op, users)
        )

    for op in loop.body():
        if op.opcode in ELEMENTAL and op.shape.is_array and all(map(before.__contains__, op.operands)):
            if not is_costly(op):
                before[op] = op.copy(before[operand] for operand in op.operands)
            elif op.shape.nbytes <= room:
                room -= op.shape.nbytes
                before[op] = op.copy(before[operand] for operand in op.operands)
                loop.add_slot(before[op], placeholder=op)
