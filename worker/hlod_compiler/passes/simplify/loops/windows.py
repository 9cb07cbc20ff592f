"""Whether a loop touches an array only a window at a time, as a scan over stacked layers does."""

from hlod_compiler.hlo.graph import Computation, Instruction
from hlod_compiler.passes.simplify.loops.open_loop import Users


def is_read_in_windows(x: Instruction, users: Users, *, may_update: bool = False) -> bool:
    """Whether every user takes at most half of it, or hands it to an inner loop that does no more.

    With `may_update`, a user may also write a window of it, and the updated array is then held to the same.
    """
    pending = [x]
    for array in pending:
        for user in users[array]:
            if user.opcode == "tuple":
                if not all(_holds_inside(caller, user, array, may_update) for caller in users[user]):
                    return False
            elif user.opcode == "parameter":  # a slot, whose next value this is
                if not may_update:
                    return False
            elif array in user.operands[1:]:
                return False
            elif (user.opcode == "dynamic-update-slice" and may_update) or (
                user.opcode == "reshape" and not may_update
            ):
                pending.append(user)
            elif user.opcode not in ("dynamic-slice", "slice", "gather") or 2 * user.shape.size > array.shape.size:
                return False
    return True


def _holds_inside(caller: Instruction, state: Instruction, array: Instruction, may_update: bool) -> bool:
    positions = {position for position, operand in enumerate(state.operands) if operand is array}
    return caller.opcode == "while" and all(_holds_in(callee, positions, may_update) for callee in caller.callees)


def _holds_in(callee: Computation, positions: set[int], may_update: bool) -> bool:
    users, root = callee.users(), callee.root
    elements = users[callee.parameters[0]]
    if root is callee.parameters[0] or any(op.opcode != "get-tuple-element" for op in elements):
        return False
    for op in elements:
        if op.attrs["index"] in positions:
            passes_on = root.opcode == "tuple" and (may_update or root.operands[op.attrs["index"]] is op)
            is_returned = op is root or (root.opcode == "tuple" and op in root.operands)
            if (is_returned and not passes_on) or not is_read_in_windows(op, users, may_update=may_update):
                return False
    return True
