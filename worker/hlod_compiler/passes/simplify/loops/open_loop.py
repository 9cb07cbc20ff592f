"""Puts a loop in a form that is easy to edit, and turns that back into a `while` that carries only what it needs."""

from collections import defaultdict
from collections.abc import Callable, Collection, Container
from typing import NamedTuple

from hlod_compiler.hlo import build
from hlod_compiler.hlo.graph import Computation, Instruction, Walk, postorder
from hlod_compiler.passes.simplify.loops.windows import Users, WindowAnalysis


class Surroundings(NamedTuple):
    """What the computation around a loop does with the elements of its state, by their positions."""

    readers: dict[int, list[Instruction]]  # of those that are read after the loop
    expendable: set[int]  # those whose initial value nothing else reads, and which may be overwritten

    @classmethod
    def of(
        cls, computation: Computation, loops: Collection[Instruction], writable: Container[Instruction]
    ) -> dict[Instruction, "Surroundings"]:
        users = computation.users()
        return {loop: cls(_readers(computation, loop, users), _expendable(loop, users, writable)) for loop in loops}


def _readers(computation: Computation, loop: Instruction, users: Users) -> dict[int, list[Instruction]]:
    readers: dict[int, list[Instruction]] = defaultdict(list)
    for user in [*users[loop], *[loop] * (loop is computation.root)]:
        if user.opcode == "get-tuple-element":
            readers[user.attrs["index"]] += users[user] or [user]
        else:
            for position in range(len(loop.shape.elements)):
                readers[position].append(user)
    return readers


def _expendable(loop: Instruction, users: Users, writable: Container[Instruction]) -> set[int]:
    def is_expendable(x: Instruction) -> bool:
        while len(users[x]) == 1 and x.opcode in ("bitcast", "reshape", "transpose"):
            x = x.operands[0]
        return len(users[x]) == 1 and (x in writable or not is_resident(x))

    (start,) = loop.operands
    return {at for at, x in enumerate(start.operands) if is_expendable(x)} if start.opcode == "tuple" else set()


def is_resident(x: Instruction) -> bool:
    """Says whether a value lies in memory whatever its computation does, as a parameter or a constant does."""
    while x.opcode in ("get-tuple-element", "bitcast"):
        x = x.operands[0]
    return x.opcode in ("parameter", "constant")


class OpenLoop:
    """A loop whose condition and body are copied over placeholders, or slots: one for each element of its state."""

    def __init__(self, op: Instruction, surroundings: Surroundings) -> None:
        self.op = op
        self._slots = [build.parameter(at, shape) for at, shape in enumerate(op.shape.elements)]
        self.initial = dict(zip(self._slots, build.elements(op.operands[0]), strict=True))
        self.readers_after = {self._slots[at]: readers for at, readers in surroundings.readers.items()}
        self.expendable = {self.initial[self._slots[at]] for at in surroundings.expendable}
        state = build.make_tuple(self._slots)
        self._test, self._test_effects = op.attrs["condition"].cloned_onto([state])
        result, self._effects = op.attrs["body"].cloned_onto([state])
        self.next = dict(zip(self._slots, build.elements(result), strict=True))
        self._unchanging = {slot: self.initial[slot] for slot in self.invariants}
        self._successors: dict[Instruction, tuple[Instruction, Callable[[Instruction], Instruction]]] = {}
        self._slot_of = {value: slot for slot, value in self._unchanging.items()}
        self._turn_walk = self._body_walk = Walk([])  # the latest ones, with the condition and without
        self.is_edited = False
        self.windows = WindowAnalysis()

    @property
    def invariants(self) -> list[Instruction]:
        return [slot for slot, following in self.next.items() if following is slot]

    @property
    def carried(self) -> list[Instruction]:
        return [slot for slot, following in self.next.items() if following is not slot]

    def body(self) -> list[Instruction]:
        """Returns the instructions of one turn, without the slots."""
        self._body_walk = self._body_walk.renewed([*self._effects, *self.next.values()])
        return [op for op in self._body_walk.order if op not in self.next]

    def users(self) -> Users:
        """Maps each value to its users in the body and the condition.

        A carried slot counts as a user of its next value.
        """
        roots = [self._test, *self._test_effects, *self._effects, *self.next.values()]
        self._turn_walk = self._turn_walk.renewed(roots)
        users = self._turn_walk.users().copy()
        for slot in self.carried:
            users[self.next[slot]] = [*users[self.next[slot]], slot]
        return users

    def add_slot(self, initial: Instruction, placeholder: Instruction | None = None) -> Instruction:
        """Adds an invariant slot. An instruction of the body that is given as `placeholder` turns into it."""
        slot = placeholder or build.parameter(0, initial.shape)
        slot.become(build.parameter(len(self.initial), initial.shape))
        self.initial[slot], self.next[slot], self.is_edited = initial, slot, True
        return slot

    def slot_for(self, value: Instruction) -> Instruction:
        """Returns the invariant slot that brings a value in from outside."""
        if self._slot_of.get(value) not in self.next:
            self._slot_of[value] = self.add_slot(value)
        return self._slot_of[value]

    def compute_inside(self, slot: Instruction, value: Instruction) -> None:
        """Stops carrying a slot. What read it now reads `value`, which must be a new instruction."""
        slot.become(value)
        slot.location = value.location
        del self.next[slot]
        self.is_edited = True

    def replace_slot(self, old: Instruction, new: Instruction, restore: Callable[[Instruction], Instruction]) -> None:
        """Carries `new` in place of `old`. `restore` makes the old slot's value from the new one's."""
        self._successors[old] = new, restore
        self.compute_inside(old, restore(new))

    def closed(self) -> Instruction | None:
        """Builds the edited loop and returns what replaces the old one's result, or None if the loop is as it was."""
        read = [slot for slot in self.readers_after if slot not in self._unchanging]
        wanted = [self._successors[slot][0] if slot in self._successors else slot for slot in read]
        kept = self._needed_by([self._test, *self._test_effects, *self._effects, *wanted])
        if kept == self._slots and len(read) == len(self.readers_after) and not self.is_edited:
            return None
        final = dict(zip(kept, build.elements(self._carrying(kept)), strict=True))
        final |= {old: restore(final[new]) for old, (new, restore) in self._successors.items() if new in final}
        final |= self._unchanging
        return build.make_tuple(final.get(slot) or self.initial[slot] for slot in self._slots)

    def _needed_by(self, roots: list[Instruction]) -> list[Instruction]:
        seen: set[Instruction] = set()
        while roots:
            found = postorder(roots, seen)
            seen.update(found)
            roots = [self.next[op] for op in found if op in self.next]
        return [slot for slot in self.next if slot in seen]

    def _carrying(self, slots: list[Instruction]) -> Instruction:
        start = build.make_tuple(self.initial[slot] for slot in slots)

        def closed(role: str, root: Instruction, effects: list[Instruction]) -> Computation:
            name, state = self.op.attrs[role].name, build.parameter(0, start.shape)
            copy = Computation(name, slots, root, effects).cloned_onto(build.elements(state))
            return Computation(name, [state], *copy)

        body = closed("body", build.make_tuple(self.next[slot] for slot in slots), self._effects)
        condition = closed("condition", self._test, self._test_effects)
        return self.op.copy([start], start.shape, condition=condition, body=body)
