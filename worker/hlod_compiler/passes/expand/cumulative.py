"""Writes running totals along one dimension as the `reduce-window` that the scan schedule computes."""

from collections.abc import Sequence
from typing import NamedTuple

from hlod_compiler.hlo import build
from hlod_compiler.hlo.attributes import WindowDimension
from hlod_compiler.hlo.combiners import combiner
from hlod_compiler.hlo.graph import Computation, Instruction
from hlod_compiler.hlo.shapes import NARROW_FLOATS


class Cumulation(NamedTuple):
    combiner: Computation
    identities: Sequence[Instruction]
    dimension: int
    reverse: bool

    def of(self, inputs: Sequence[Instruction]) -> list[Instruction]:
        dtype, root = inputs[0].dtype, self.combiner.root
        if dtype in NARROW_FLOATS and self.combiner.lone_opcode in ("add", "multiply"):
            wide = Cumulation(combiner(root.opcode, "f32"), [build.convert(self.identities[0], "f32")], *self[2:])
            return [build.convert(wide.of([build.convert(inputs[0], "f32")])[0], dtype)]
        window = window_of(inputs[0].dims, self.dimension, self.reverse)
        return build.leaves(build.op("reduce-window", *inputs, *self.identities, window=window, to_apply=self.combiner))


def window_of(dims: Sequence[int], dimension: int, reverse: bool) -> tuple[WindowDimension, ...]:
    """Returns the window with which a `reduce-window` gives running totals."""
    length = dims[dimension]
    running = WindowDimension(length, high=length - 1) if reverse else WindowDimension(length, low=length - 1)
    return tuple(running if d == dimension else WindowDimension() for d in range(len(dims)))
