"""Lets a loop carry an array in the order in which it arrives or leaves, so that only its windows are transposed."""

from functools import partial

from hlod_compiler.hlo import build
from hlod_compiler.hlo.graph import Instruction
from hlod_compiler.hlo.shapes import inverse
from hlod_compiler.passes.fusion.spaces import transposition_of
from hlod_compiler.passes.simplify.constants import splat_value
from hlod_compiler.passes.simplify.loops.open_loop import OpenLoop, is_resident
from hlod_compiler.passes.simplify.loops.windows import Users
from hlod_compiler.passes.simplify.slices import slice_first
from hlod_compiler.passes.simplify.updates import update_before_transpose


def carry_untransposed(loop: OpenLoop) -> None:
    orders = {slot: order for slot in loop.carried if (order := _wanted_order(loop, slot))}
    for slot, order in orders.items():
        users = loop.users()
        if _is_updated_in_windows(loop, slot, users):
            _untranspose(loop, slot, order, users)


def _wanted_order(loop: OpenLoop, slot: Instruction) -> tuple[int, ...] | None:
    """Returns the transpose that would make the slot from the array that is better carried, if there is one."""
    initial, readers = loop.initial[slot], loop.readers_after.get(slot, [])
    if initial.opcode == "transpose":
        pays = is_resident(initial.operands[0]) or not transposition_of(initial)
        return initial.attrs["dimensions"] if pays else None
    if splat_value(initial) is None or not readers or any(reader.opcode != "transpose" for reader in readers):
        return None
    order, *others = {reader.attrs["dimensions"] for reader in readers}
    # If the minor dimension changed, each window would be written element by element.
    return inverse(order) if not others and order[-1] == len(order) - 1 else None


def _is_updated_in_windows(loop: OpenLoop, slot: Instruction, users: Users) -> bool:
    """Says whether a slot's next value is itself, changed by updates and inner loops and never used whole."""
    x = loop.next[slot]
    while x is not slot:
        if x.opcode == "dynamic-update-slice":
            x = x.operands[0]
        elif x.opcode == "get-tuple-element" and x.operands[0].opcode == "while":
            if not loop.windows.is_read_in_windows(x, users, may_update=True):
                return False
            x = build.element(x.operands[0].operands[0], x.attrs["index"])
        else:
            return False
    return loop.windows.is_read_in_windows(slot, users, may_update=True)


def _untranspose(loop: OpenLoop, slot: Instruction, order: tuple[int, ...], users: Users) -> None:
    back, following = inverse(order), loop.next[slot]
    carried = loop.add_slot(_transposed(loop.initial[slot], back))
    if loop.initial[slot] in loop.expendable:
        loop.expendable.add(loop.initial[carried])
    loop.replace_slot(slot, carried, partial(build.transpose, order=order))
    transposes = [slot]
    for transpose in transposes:
        slice_first(transpose, users[transpose], transpose.operands)
        for user in users[transpose]:
            if user.opcode == "dynamic-update-slice":
                update_before_transpose(user)
                transposes.append(user)
    loop.next[carried] = _transposed(following, back)


def _transposed(x: Instruction, order: tuple[int, ...]) -> Instruction:
    if x.opcode == "transpose" and x.attrs["dimensions"] == inverse(order):
        return x.operands[0]
    return build.transpose(x, order)
