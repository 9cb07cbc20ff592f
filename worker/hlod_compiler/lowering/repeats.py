"""Writes a kernel's LMHLO once, however many of a model's layers have that kernel.

Each later one is a `REPEAT` op, which has its own buffers and points to the first. The stage gpu replaces both by the
same launches, so it reads each distinct kernel once. A repeat has no text: LMHLO that is to be printed has none.
"""

from collections.abc import Hashable, Sequence
from typing import Any

from hlod_compiler.hlo.graph import Computation, Instruction
from hlod_compiler.lowering.write_kernels import kernel_op
from hlod_ir.core import Op, Value

REPEAT = "hlod.repeat"  # its operands are the inputs and then the outputs, and its attribute `of` is the first op


class Repeats:
    def __init__(self) -> None:
        self._firsts: dict[Hashable, Op] = {}
        self._structures: dict[Hashable, int] = {}
        self._numbers: dict[Computation, int] = {}  # equal computations have the same number

    def kernel_op(self, op: Instruction, inputs: Sequence[Value], outputs: Sequence[Value]) -> Op:
        buffers = [*inputs, *outputs]
        key = op.opcode, op.shape, self._attributes(op), *[buffer.type for buffer in buffers]
        if first := self._firsts.get(key):
            return Op(REPEAT, buffers, attrs={"of": first}, location=op.location)
        return self._firsts.setdefault(key, kernel_op(op, inputs, outputs))

    def _attributes(self, op: Instruction) -> tuple[Any, ...]:
        return tuple([(key, self._number(x) if type(x) is Computation else x) for key, x in op.attrs.items()])

    def _number(self, computation: Computation) -> int:
        if computation not in self._numbers:
            order = computation.walk().order
            position = dict(zip(order, range(len(order)), strict=True)).__getitem__
            rows = [
                (op.opcode, op.shape, self._attributes(op) if op.attrs else (), *map(position, op.operands))
                for op in order
            ]
            structure = position(computation.root), *rows
            self._numbers[computation] = self._structures.setdefault(structure, len(self._structures))
        return self._numbers[computation]
