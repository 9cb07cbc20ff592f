"""Finds the ops before and after a product that its kernel can compute too."""

import heapq
from collections.abc import Callable, Collection, Iterable
from functools import cached_property

from hlod_compiler.hlo.graph import Computation, Instruction
from hlod_compiler.hlo.ops import ELEMENTWISE, OPS
from hlod_compiler.passes.fusion.costs import Costs, is_fusible, weight
from hlod_compiler.passes.fusion.spaces import keeps_order
from hlod_targets import Target

_MOST_WEIGHT = 64  # of the ops on one side of a product
_REPEATING = frozenset(("broadcast", "reshape", "iota", "constant"))  # every reader computes these for itself
_MOVES = frozenset(name for name, op in OPS.items() if op.family == "movement") - {"dynamic-update-slice"}

Test = Callable[[Instruction], bool]


def is_per_element(op: Instruction) -> bool:
    """Says whether an element of the op takes just a few elements of its operands."""
    return (op.opcode in ELEMENTWISE or op.opcode in _MOVES) and is_fusible(op) and op.shape.is_array


class Neighbours:
    """Finds the neighbours of products, in a computation that does not change meanwhile."""

    def __init__(self, computation: Computation, target: Target) -> None:
        walk = computation.walk()
        self.order, self.users = walk.order, walk.users()
        self._root, self._target = computation.root, target
        self._place = {op: number for number, op in enumerate(self.order)}
        self._claimed: set[Instruction] = set()

    @cached_property
    def costs(self) -> Costs:
        return Costs(self.order, self._target)

    def is_read_beyond(self, op: Instruction, inside: Collection[Instruction]) -> bool:
        return op is self._root or any(user not in inside for user in self.users[op])

    def producers(
        self, values: Iterable[Instruction], inside: Collection[Instruction], takes: Test, repeats: Test | None = None
    ) -> set[Instruction]:
        """Gives the ops behind `values` that `takes` allows, nearest first, for a kernel that has `inside`.

        An op that is also read elsewhere is stored anyway. It is taken only if it costs nothing, or `repeats` says so.
        """
        known, room = set(inside), _MOST_WEIGHT
        pending = sorted({-self._place[x] for x in values})
        while pending:
            op = self.order[-heapq.heappop(pending)]
            if op in known or op in self._claimed or not takes(op) or weight(op) > room:
                continue
            if op.opcode in _REPEATING or not self.is_read_beyond(op, known) or (repeats and repeats(op)):
                known.add(op)
                room -= weight(op)
                for operand in op.operands:
                    heapq.heappush(pending, -self._place[operand])
        return known.difference(inside)

    def claim_epilogue(self, products: Collection[Instruction], is_ready: Test) -> list[Instruction]:
        """Gives the products and the elementwise ops after them, in order. No other kernel will take those.

        `is_ready` says whether a value can be computed before the products are.
        """
        taken, room = dict.fromkeys(products), _MOST_WEIGHT
        pending = sorted({self._place[user] for op in products for user in self.users[op]})
        while pending:
            op = self.order[heapq.heappop(pending)]
            if op in taken or not keeps_order(op) or weight(op) > room:
                continue
            if all(x.shape.size == op.shape.size if x in taken else is_ready(x) for x in op.operands):
                taken[op] = None
                room -= weight(op)
                for user in self.users[op]:
                    heapq.heappush(pending, self._place[user])
        for op in reversed(list(taken)):
            if op not in products and self._is_better_left(op, taken):
                del taken[op]
        self._claimed.update(taken)
        return sorted(taken, key=self._place.__getitem__)

    def _is_better_left(self, op: Instruction, taken: Collection[Instruction]) -> bool:
        """Says whether an op at the end of an epilogue only adds to what is stored, and its readers can compute it."""
        users, operands = self.users[op], [x for x in op.operands if x in taken]
        if op is self._root or any(user in taken or not is_fusible(user) for user in users):
            return False
        if op.opcode == "reshape":
            return True
        if any(user.opcode in ("dot", "convolution") for user in users):
            return False
        is_widening = op.opcode == "convert" and op.shape.nbytes > op.operands[0].shape.nbytes
        return is_widening or all(self.is_read_beyond(x, taken) for x in operands)
