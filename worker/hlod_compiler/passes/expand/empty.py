"""Rewrites ops on arrays with no elements, so that no kernel or library is given one to read."""

from hlod_compiler.hlo import build
from hlod_compiler.hlo.graph import Instruction
from hlod_compiler.hlo.ops import OPS
from hlod_compiler.hlo.shapes import Shape
from hlod_compiler.passes.rewrite import Rule, by_opcode

_COMPUTED = ("elementwise", "movement", "reduction", "contraction", "own kernel", "library")


def without_empty_arrays(op: Instruction) -> Instruction | None:
    if op.shape.size:
        for operand in op.operands:
            if not operand.shape.size:
                return _FROM_EMPTY_OPERAND(op)
        if op.opcode != "reduce-window" or not op.shape.is_tuple or op.shape.elements[0].size:
            return None
    if op.opcode in ("constant", "custom-call") or OPS[op.opcode].family not in _COMPUTED:
        return None
    return build.assemble(op.shape, map(_nothing, op.shape.leaves()))


def _nothing(shape: Shape) -> Instruction:
    return build.op("constant", shape=shape, literal=b"")


def _zeros(op: Instruction) -> Instruction:
    return build.full(op.dtype, op.dims, 0)


def _initial_values(op: Instruction) -> Instruction:
    shapes = list(op.shape.leaves())
    pairs = zip(op.operands[-len(shapes) :], shapes, strict=True)
    return build.assemble(op.shape, (build.broadcast(initial, shape.dims) for initial, shape in pairs))


def _unchanged(op: Instruction) -> Instruction:
    return build.assemble(op.shape, op.operands)


def _scatter(op: Instruction) -> Instruction | None:
    """Drops a scatter with an empty operand or no updates.

    Empty index vectors are no reason to: the updates then all go to the origin.
    """
    return _unchanged(op) if 0 in op.operands[0].dims or 0 in op.operands[-1].dims else None


_RULES: dict[str, Rule] = {
    "dot convolution fft": _zeros,
    "gather": lambda op: _zeros(op) if 0 in op.operands[0].dims else None,
    "reduce reduce-window select-and-scatter pad": _initial_values,
    "sort dynamic-update-slice": _unchanged,
    "scatter": _scatter,
    "concatenate": lambda op: op.copy(operand for operand in op.operands if operand.shape.size),
}
_FROM_EMPTY_OPERAND = by_opcode(_RULES)
