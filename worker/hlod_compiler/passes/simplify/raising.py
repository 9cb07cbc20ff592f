"""Moves a transpose up through the elementwise ops that only it reads, where that leaves fewer transposes.

`transpose(transpose(x) + y)` becomes `x + transpose(y)`, which is one kernel and not two.
"""

from collections import Counter

from hlod_compiler.hlo.graph import Computation, Instruction, postorder
from hlod_compiler.hlo.ops import ELEMENTWISE
from hlod_compiler.hlo.shapes import Shape, inverse
from hlod_compiler.passes.simplify.updates import update_before_transpose

_MAY_LEAD_TO_A_TRANSPOSE = ELEMENTWISE | {"transpose"}


def raise_transposes(computation: Computation) -> bool:
    """Moves the transposes, and says whether it moved any. It leaves those that met for the other rules to cancel."""
    transposes = computation.find("transpose")
    if len(transposes) < 2:  # none can cancel
        return False
    reads = Counter([operand for op in computation.instructions() for operand in op.operands])
    moved = False
    for op in transposes:
        if updates := _updates_between_transposes(op, reads):
            for update in updates:
                update_before_transpose(update)
            moved = True
        elif op.operands[0].opcode in _MAY_LEAD_TO_A_TRANSPOSE:
            inputs = _inputs_above(op, reads)
            if _leaves_fewer_transposes(inputs, op.attrs["dimensions"]):
                op.become(_raised(op, inputs))
                moved = True
    return moved


def _updates_between_transposes(transpose: Instruction, reads: Counter[Instruction]) -> list[Instruction]:
    """Returns the updates, first to last, of an array that is transposed before them and back after them."""
    updates, x = list[Instruction](), transpose.operands[0]
    while x.opcode == "dynamic-update-slice" and (not updates or reads[x] == 1):
        updates.append(x)
        x = x.operands[0]
    cancels = x.opcode == "transpose" and x.attrs["dimensions"] == inverse(transpose.attrs["dimensions"])
    return updates[::-1] if cancels else []


def _inputs_above(transpose: Instruction, reads: Counter[Instruction]) -> list[Instruction]:
    """Returns the values that are read by `transpose` and by the elementwise ops that serve nothing else."""
    region, reads_inside = [transpose], dict[Instruction, int]()
    for op in region:
        for operand in op.operands:
            reads_inside[operand] = reads_inside.get(operand, 0) + 1
            if operand.opcode in ELEMENTWISE and reads_inside[operand] == reads[operand]:
                region.append(operand)
    inside = set(region)
    return [op for op in reads_inside if op not in inside]


def _leaves_fewer_transposes(inputs: list[Instruction], order: tuple[int, ...]) -> bool:
    cancelled = sum(x.opcode == "transpose" and x.attrs["dimensions"] == inverse(order) for x in inputs)
    added = sum(x.opcode not in ("transpose", "broadcast", "iota") for x in inputs)
    return cancelled > 0 and added <= cancelled


def _raised(transpose: Instruction, inputs: list[Instruction]) -> Instruction:
    copies = {x: transpose.copy([x], Shape(x.dtype, transpose.dims)) for x in inputs}
    for op in postorder(transpose.operands, copies):
        copies[op] = op.copy((copies[operand] for operand in op.operands), Shape(op.dtype, transpose.dims))
    return copies[transpose.operands[0]]
