"""Rewrites a stable sort as one in which nothing ties, since the sorting network is not stable."""

from collections.abc import Sequence

from hlod_compiler.hlo import build
from hlod_compiler.hlo.graph import Computation, Instruction
from hlod_compiler.hlo.shapes import Shape


def without_ties(op: Instruction) -> Instruction:
    """Gives a sort that has this one's results without being stable. It may take the positions as one more operand."""
    (dimension,), comparator, operands = op.attrs["dimensions"], op.attrs["to_apply"], list(op.operands)
    if _ties_are_identical(comparator):
        return op.copy(operands, is_stable=False)
    position = next((at for at, operand in enumerate(operands) if _is_position(operand, dimension)), len(operands))
    if position == len(operands):
        operands.append(_positions(operands[0], dimension))
    comparator = _with_ties_broken(comparator, operands, position)
    return build.op("sort", *operands, dimensions=(dimension,), to_apply=comparator)


def _ties_are_identical(comparator: Computation) -> bool:
    if comparator.lone_opcode != "compare":
        return False
    root, kind = comparator.root, comparator.parameters[0].shape.kind
    return kind != "complex" and (kind != "float" or root.attrs["order"] == "TOTAL")


def _is_position(x: Instruction, dimension: int) -> bool:
    if x.opcode == "broadcast" and dimension in x.attrs["dimensions"]:
        x, dimension = x.operands[0], x.attrs["dimensions"].index(dimension)
    return x.opcode == "iota" and x.attrs["iota_dimension"] == dimension and x.dtype == _positions(x, dimension).dtype


def _positions(x: Instruction, dimension: int) -> Instruction:
    return build.iota("s32" if x.dims[dimension] < 1 << 31 else "s64", x.dims, dimension)


def _with_ties_broken(comparator: Computation, operands: Sequence[Instruction], position: int) -> Computation:
    def is_before(*pairs: Instruction) -> Instruction:
        given = pairs[: len(comparator.parameters)]
        forward, _ = comparator.cloned_onto(given)
        backward, _ = comparator.cloned_onto([given[at ^ 1] for at in range(len(given))])
        is_earlier = build.compare(pairs[2 * position], "LT", pairs[2 * position + 1])
        return build.op("select", build.compare(forward, "EQ", backward), is_earlier, forward)

    return build.computation(comparator.name, [Shape(x.dtype) for x in operands for _ in "lr"], is_before)
