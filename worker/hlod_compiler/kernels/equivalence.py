"""Tells when two computations can run the same code, on other buffers.

A kernel reads its arrays by row-major position. So it does not matter in which order the parameters come, nor what
dimensions a parameter or an elementwise op has: an optimiser's step for `f32[768,3072]` also serves `f32[3072,768]`.
"""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from hlod_compiler.hlo.graph import Instruction, postorder
from hlod_compiler.hlo.ops import ELEMENTWISE
from hlod_compiler.hlo.printer import Digests
from hlod_compiler.hlo.shapes import Shape
from hlod_compiler.passes.fusion.in_place import UPDATERS
from hlod_compiler.passes.fusion.spaces import Reduction, broadcast_space, merged_dimensions


class CanonicalForm(NamedTuple):
    key: Hashable  # equal for computations that give the same results, from the parameters in the order below
    parameters: list[int]  # the numbers of those that are read


def canonical_form(results: Sequence[Instruction]) -> CanonicalForm:
    """Describes how the results are computed, without the reshapes, and with the parameters in the order of reading."""
    rows: list[Hashable] = []
    row_of: dict[Instruction, int] = {}
    parameters, digests = [], Digests()
    for op in postorder(results):
        if op.opcode == "reshape" and op.operands[0].opcode not in UPDATERS:  # an update is in place only as a result
            row_of[op] = row_of[op.operands[0]]
            continue
        row_of[op], operands = len(rows), [row_of[operand] for operand in op.operands]
        if op.opcode == "parameter":
            parameters.append(op.attrs["number"])
            rows.append(flat_shape(op.shape))
        else:
            rows.append((op.opcode, flat_shape(op.shape), _details(op, digests), *operands))
    return CanonicalForm((*rows, tuple(row_of[result] for result in results)), parameters)


def _details(op: Instruction, digests: Digests) -> Hashable:
    """Says what an op does with its operands. Where it can, it merges the dimensions that stay side by side."""
    if op.opcode in ELEMENTWISE:
        return digests.of_attributes(op)
    if op.opcode == "broadcast" and (space := broadcast_space(op)):
        return space
    if op.opcode == "transpose":
        return merged_dimensions(op)
    if op.opcode == "reduce":
        return Reduction.of(op.operands[0].dims, op.attrs["dimensions"]), digests.of(op.attrs["to_apply"])
    return op.shape, digests.of_attributes(op), *[operand.shape for operand in op.operands]


def flat_shape(shape: Shape) -> Hashable:
    """Gives what code that takes an array by row-major position knows of its shape."""
    return shape if shape.layout else (shape.dtype, shape.size)
