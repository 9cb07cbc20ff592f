"""Takes apart a softmax over the scores and a few extra logits, such as the attention sinks of gpt-oss.

The extra logits only raise the maximum and add to the sum. Once they are computed apart, what is left is attention.
"""

from hlod_compiler.hlo import build
from hlod_compiler.hlo.attributes import Padding, Slice
from hlod_compiler.hlo.combiners import identity
from hlod_compiler.hlo.graph import Computation, Instruction, postorder
from hlod_compiler.hlo.ops import ELEMENTWISE
from hlod_compiler.passes.attention.region import Users, is_row_maximum
from hlod_compiler.passes.simplify.constants import splat_value

_MOST_EXTRA = 4
_DEEPEST = 40


def split_extra_logits(computation: Computation, maxima: list[Instruction]) -> bool:
    """Returns whether it changed anything."""
    inputs = [x.operands[0] if (x := op.operands[0]).opcode == "convert" else x for op in maxima]
    joined = [x for x in dict.fromkeys(inputs) if _has_extra_logits(x)]
    users, known = (computation.users(), set(computation.instructions())) if joined else ({}, set())
    changes = {op: new for x in joined for op, new in _Splitter(x).replacements(users, computation.root).items()}
    for op, replacement in changes.items():
        for made in postorder([replacement], known):
            made.location = op.location
        op.become(replacement)
    return bool(changes)


def _has_extra_logits(x: Instruction) -> bool:
    is_pair = x.opcode == "concatenate" and len(x.operands) == 2 and x.attrs["dimensions"] == (x.shape.rank - 1,)
    return is_pair and x.operands[1].dims[-1] <= _MOST_EXTRA < x.operands[0].dims[-1]


class _Splitter:
    def __init__(self, joined: Instruction) -> None:
        self.joined, self.axis = joined, joined.shape.rank - 1
        self.parts: dict[Instruction, list[Instruction]] = {joined: list(joined.operands)}

    def replacements(self, users: Users, root: Instruction) -> dict[Instruction, Instruction]:
        """Gives what the reduces and slices of the joined array are to become, or nothing if it has any other use."""
        found, reached = {}, [self.joined]
        for x in reached:
            for user in users[x]:
                if user.opcode in ELEMENTWISE:
                    reached += [] if user in reached else [user]
                elif self._is_sum_or_maximum(user):
                    totals = [user.copy([part, user.operands[1]]) for part in self._split(x)]
                    found[user] = build.op(user.attrs["to_apply"].lone_opcode, *totals)
                elif user.attrs.get("slice") in (slices := self._slices()):
                    part = self._split(x)[slices.index(user.attrs["slice"])]
                    found[user] = build.op("reshape", part, shape=part.shape)
                else:
                    return {}
            if x is root or len(reached) > _DEEPEST:
                return {}
        return found

    def _is_sum_or_maximum(self, op: Instruction) -> bool:
        if op.opcode != "reduce" or op.attrs["dimensions"] != (self.axis,) or op.shape.is_tuple:
            return False
        is_sum = op.attrs["to_apply"].lone_opcode == "add" and splat_value(op.operands[1]) == identity("add", op.dtype)
        return is_sum or is_row_maximum(op)

    def _slices(self) -> list[tuple[Slice, ...]]:
        *rows, length = self.joined.dims
        whole, keys = [Slice(0, size) for size in rows], self.joined.operands[0].dims[-1]
        return [(*whole, Slice(0, keys)), (*whole, Slice(keys, length))]

    def _split(self, x: Instruction, depth: int = _DEEPEST) -> list[Instruction]:
        if x not in self.parts:
            _, extra = shapes = [x.shape._replace(dims=part.dims) for part in self.joined.operands]
            if x.opcode in ELEMENTWISE and depth:
                sides = zip(*(self._split(operand, depth - 1) for operand in x.operands), strict=True)
                self.parts[x] = [x.copy(operands, shape) for operands, shape in zip(sides, shapes, strict=True)]
            elif x.opcode == "broadcast" and self.axis not in x.attrs["dimensions"]:
                self.parts[x] = [x.copy(x.operands, shape) for shape in shapes]
            elif x.attrs.get("padding") == (*[Padding()] * self.axis, Padding(0, extra.dims[-1])):  # a slice's gradient
                self.parts[x] = [x.operands[0], build.broadcast(x.operands[1], extra.dims)]
            else:
                self.parts[x] = [build.op("slice", x, slice=each) for each in self._slices()]
        return self.parts[x]
