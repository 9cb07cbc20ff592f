"""Finds whether a loop touches an array only a window at a time, as a scan over stacked layers does."""

from collections import defaultdict

from hlod_compiler.hlo.graph import Computation, Instruction

Users = dict[Instruction, list[Instruction]]


class WindowAnalysis:
    """Follows an array's uses.

    It remembers what it has learnt of inner loops, so those must not change while it is in use.
    """

    def __init__(self) -> None:
        self._users: dict[Computation, Users] = {}
        self._elements: dict[Computation, dict[int, list[Instruction]] | None] = {}

    def is_read_in_windows(self, x: Instruction, users: Users, *, may_update: bool = False) -> bool:
        """Says whether every user takes at most half of `x`, or hands it to an inner loop that does no more.

        With `may_update`, a user may also write a window of it, and the updated array is then held to the same.
        """
        pending = [x]
        for array in pending:
            for user in users[array]:
                if user.opcode == "tuple":
                    if not all(self._holds_inside(caller, user, array, may_update) for caller in users[user]):
                        return False
                elif user.opcode == "parameter":  # a slot, whose next value this is
                    if not may_update:
                        return False
                elif array in user.operands[1:]:
                    return False
                elif user.opcode == ("dynamic-update-slice" if may_update else "reshape"):
                    pending.append(user)
                elif user.opcode not in ("dynamic-slice", "slice", "gather") or 2 * user.shape.size > array.shape.size:
                    return False
        return True

    def _holds_inside(self, caller: Instruction, state: Instruction, array: Instruction, may_update: bool) -> bool:
        if caller.opcode != "while":
            return False
        positions = [position for position, operand in enumerate(state.operands) if operand is array]
        return all(self._holds_in(callee, at, may_update) for callee in caller.callees for at in positions)

    def _holds_in(self, callee: Computation, position: int, may_update: bool) -> bool:
        if (elements := self._elements_of_state(callee)) is None:
            return False
        returned = callee.root.operands if callee.root.opcode == "tuple" else (callee.root,)
        for op in elements[position]:
            moves = op in returned and returned[position : position + 1] != (op,)
            if moves or not self.is_read_in_windows(op, self._users[callee], may_update=may_update):
                return False
        return True

    def _elements_of_state(self, callee: Computation) -> dict[int, list[Instruction]] | None:
        """Returns the elements of a callee's state by their positions, or None if the state is also used whole."""
        if callee not in self._elements:
            self._users[callee], (state,) = callee.users(), callee.parameters
            elements: dict[int, list[Instruction]] = defaultdict(list)
            for op in self._users[callee][state]:
                elements[op.attrs.get("index", -1)].append(op)
            self._elements[callee] = None if -1 in elements or callee.root is state else elements
        return self._elements[callee]
