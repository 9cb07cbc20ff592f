"""Analyses the scalar computations that ops such as `reduce` apply, and lifts them to whole arrays."""

import math
from collections.abc import Sequence

from hlod_compiler.hlo import build
from hlod_compiler.hlo.graph import Computation, Instruction
from hlod_compiler.hlo.ops import ELEMENTWISE
from hlod_compiler.hlo.shapes import ELEMENT_TYPES, NARROW_FLOATS, Shape

MONOIDS = ("add", "multiply", "maximum", "minimum", "and", "or", "xor")


def identity(opcode: str, dtype: str) -> float:
    kind = ELEMENT_TYPES[dtype].kind
    if opcode in ("add", "or", "xor", "multiply"):
        return 1 if opcode == "multiply" else -0.0 if kind == "float" else 0
    lowest, highest = extremes(dtype)
    return {"maximum": lowest, "minimum": highest, "and": -1 if kind == "signed" else highest}[opcode]


def extremes(dtype: str) -> tuple[float, float]:
    if ELEMENT_TYPES[dtype].kind not in ("float", "complex"):
        return ELEMENT_TYPES[dtype].integer_limits
    if (narrow := NARROW_FLOATS.get(dtype)) and not narrow.has_infinity:
        highest = narrow.decode(narrow.overflow - 1)
        return -highest if narrow.sign else narrow.decode(0), highest
    return -math.inf, math.inf


def combiner(opcode: str, dtype: str) -> Computation:
    return build.computation(opcode, [Shape(dtype)] * 2, lambda a, b: build.op(opcode, a, b))


def is_pointwise(op: Instruction) -> bool:
    """Says whether each element of the op's result comes from the same element of each operand."""
    is_candidate = op.opcode in ELEMENTWISE or op.opcode in ("bitcast-convert", "copy")
    return is_candidate and op.shape.is_array and all(operand.dims == op.dims for operand in op.operands)


def can_lift(computation: Computation) -> bool:
    varying = set(computation.parameters)
    for op in computation.instructions():
        if op.opcode in ("while", "conditional"):
            return False
        if not varying.isdisjoint(op.operands):
            if not is_pointwise(op) and not (op is computation.root and op.opcode == "tuple"):
                return False
            varying.add(op)
    shapes = [*(parameter.shape for parameter in computation.parameters), *computation.root.shape.leaves()]
    return not computation.effects and len({shape.dims for shape in shapes}) == 1


def lift(computation: Computation, arguments: Sequence[Instruction], kept: Sequence[int] = ()) -> list[Instruction]:
    """Applies a computation at each position of larger arguments, and returns its results.

    `kept` says where the computation's own dimensions are among those of the arguments.
    """
    dims = arguments[0].dims
    varying = dict(zip(computation.parameters, arguments, strict=True))
    fixed: dict[Instruction, Instruction] = {}

    def lifted(op: Instruction) -> Instruction:
        return varying.get(op) or build.broadcast(fixed[op], dims, kept)

    for op in computation.instructions()[len(varying) :]:
        if op is computation.root and op.opcode == "tuple":
            return [lifted(operand) for operand in op.operands]
        if any(operand in varying for operand in op.operands):
            varying[op] = op.copy(map(lifted, op.operands), Shape(op.dtype, dims))
        else:
            fixed[op] = op.copy(fixed[operand] for operand in op.operands)
    return [lifted(computation.root)]
