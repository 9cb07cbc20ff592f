"""Takes a dynamic window before the ops that make its array, so that they work on the window alone."""

from collections.abc import Container, Iterable, Sequence

from hlod_compiler.hlo import build
from hlod_compiler.hlo.graph import Instruction
from hlod_compiler.hlo.ops import ELEMENTWISE
from hlod_compiler.hlo.shapes import Shape, inverse, pick, reshape_groups

Starts = tuple[Instruction, ...]


def slice_first(x: Instruction, users: Iterable[Instruction], inputs: Container[Instruction]) -> None:
    """Changes those of the users of `x` that are dynamic slices of it. They move up as far as the `inputs`."""
    for user in users:
        if user.opcode == "dynamic-slice" and user.operands[0] is x:
            user.become(_Window(user, inputs).of(x, user.operands[1:], user.dims))


def dynamic_slice(x: Instruction, starts: Iterable[Instruction], sizes: Sequence[int]) -> Instruction:
    return build.op("dynamic-slice", x, *starts, dynamic_slice_sizes=tuple(sizes))


def permuted(starts: Sequence[Instruction], order: Iterable[int]) -> Starts:
    return tuple(starts[d] for d in order)


class _Window:
    def __init__(self, original: Instruction, inputs: Container[Instruction]) -> None:
        self._location, self._inputs = original.location, inputs
        self._zero = build.constant(original.operands[1].dtype, 0)
        self._made: dict[tuple[Instruction, Starts, tuple[int, ...]], Instruction] = {}

    def of(self, x: Instruction, starts: Starts, sizes: tuple[int, ...]) -> Instruction:
        if sizes == x.dims:
            return x
        if (x, starts, sizes) not in self._made:
            moved = None if x in self._inputs else self._moved_up(x, starts, sizes)
            made = self._made[x, starts, sizes] = moved or dynamic_slice(x, starts, sizes)
            made.location = x.location if moved else self._location
        return self._made[x, starts, sizes]

    def _moved_up(self, x: Instruction, starts: Starts, sizes: tuple[int, ...]) -> Instruction | None:
        shape = Shape(x.dtype, sizes)
        if x.opcode in ELEMENTWISE or x.opcode == "copy":
            return x.copy([self.of(operand, starts, sizes) for operand in x.operands], shape)
        if x.opcode in ("transpose", "broadcast"):
            kept = inverse(x.attrs["dimensions"]) if x.opcode == "transpose" else x.attrs["dimensions"]
            return x.copy([self.of(x.operands[0], permuted(starts, kept), pick(sizes, kept))], shape)
        if x.opcode == "reshape" and (window := self._before_reshape(x, starts, sizes)):
            return x.copy([self.of(x.operands[0], *window)], shape)
        return None

    def _before_reshape(
        self, x: Instruction, starts: Starts, sizes: tuple[int, ...]
    ) -> tuple[Starts, tuple[int, ...]] | None:
        """Returns the same window in a reshape's operand, unless a dimension that it cuts is split or merged."""
        old_starts, old_sizes = [self._zero] * x.operands[0].shape.rank, list(x.operands[0].dims)
        for old, new in reshape_groups(x.operands[0].dims, x.dims):
            if any(sizes[d] != x.dims[d] for d in new):
                if len(old) != 1 or len(new) != 1:
                    return None
                old_starts[old[0]], old_sizes[old[0]] = starts[new[0]], sizes[new[0]]
        return tuple(old_starts), tuple(old_sizes)
