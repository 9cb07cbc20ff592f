"""Hands the kernels' results back to the program, in the forms that it had for them."""

from hlod_compiler.hlo import build
from hlod_compiler.hlo.graph import Instruction
from hlod_compiler.hlo.shapes import inverse
from hlod_compiler.passes.attention.axes import MOVES, Order
from hlod_compiler.passes.attention.canonical import Canonical
from hlod_compiler.passes.attention.region import Sink, Users
from hlod_compiler.passes.library_calls.element_types import HALVES


class Replacements:
    def __init__(self, canonical: Canonical, users: Users, root: Instruction) -> None:
        self.found: dict[Instruction, Instruction] = {}  # what each op of the program is to become
        self._canonical, self._users, self._root = canonical, users, root

    def give(self, sink: Sink, result: Instruction, batch: Order | None = None) -> None:
        """Replaces a sink by a canonical result. `batch` is its first dimension, where that is not the usual one."""
        self.found[sink.op] = _alias(self._canonical.restored(sink, result, batch))
        if sink.over_keys and not sink.values and batch is None:
            self._canonical.total(sink).become(_alias(build.convert(result, "f32")))

    def as_stored(self, sink: Sink, result: Instruction) -> Instruction:
        """Appends the reshapes, transposes and roundings that alone read the sink, so that its kernel does them too."""
        x = result if self._canonical.is_partial(sink) else self._canonical.restored(sink, result)
        for move in self._moves_after(sink):
            x = move.copy([x])
        return x

    def give_stored(self, sink: Sink, root: Instruction, stored: Instruction) -> None:
        """Replaces a sink, given what `as_stored` made of it and the kernel's result for that."""
        self.give(sink, before_moves(root, stored))
        for last in self._moves_after(sink)[-1:]:
            self.found[last] = _alias(stored)

    def _moves_after(self, sink: Sink) -> list[Instruction]:
        chain = [sink.op]
        if self._canonical.is_partial(sink):
            return []
        while chain[-1] is not self._root and len(users := self._users[chain[-1]]) == 1:
            is_rounding = users[0].opcode == "convert" and users[0].dtype in HALVES and chain[-1].dtype == "f32"
            if users[0].opcode not in MOVES and not is_rounding:
                break
            chain.append(users[0])
        return chain[1:]


def before_moves(root: Instruction, stored: Instruction) -> Instruction:
    """Undoes the moves at the end of a kernel's root, on the array that the kernel has stored for it."""
    while root.opcode in (*MOVES, "convert"):
        if root.opcode == "transpose":
            stored = build.transpose(stored, inverse(root.attrs["dimensions"]))
        root = root.operands[0]
        stored = build.reshape(stored, root.dims)
    return stored


def _alias(x: Instruction) -> Instruction:
    """Gives an op that another may become without `x` being computed twice."""
    return build.op("reshape", x, shape=x.shape)
