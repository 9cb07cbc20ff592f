"""Moves ops into the body of a fusion."""

from collections.abc import Container, Sequence

from hlod_compiler.hlo import build
from hlod_compiler.hlo.graph import Computation, Instruction
from hlod_compiler.hlo.ops import ELEMENTWISE
from hlod_compiler.passes.fusion.in_place import UPDATERS, updated_count

_HAVE_THEIR_OWN_OP = ELEMENTWISE | {"iota", "reduce", "scatter", "select-and-scatter"}


def outline(
    parts: Sequence[Sequence[Instruction]], inside: Sequence[Instruction], results: Container[Instruction]
) -> list[tuple[Instruction, Instruction]]:
    """Makes a fusion of the ops in `inside`, and pairs each result of the parts with what replaces it.

    `inside` has operands before their users.
    """
    if len(inside) == 1 and inside[0].opcode in _HAVE_THEIR_OWN_OP:
        return []
    roots = [root for part in parts for root in part if root in results]
    parameters: dict[Instruction, Instruction] = {}
    copies: dict[Instruction, Instruction] = {}

    def parameter_for(operand: Instruction) -> Instruction:
        if operand not in parameters:
            parameters[operand] = build.parameter(len(parameters), operand.shape)
        return parameters[operand]

    kind = "kLoop"
    for op in inside:
        operands: list[Instruction] = []
        updated = updated_count(op) if op.opcode in UPDATERS else 0  # what it updates always comes from a buffer
        for x in op.operands:
            operands.append(copies[x] if x in copies and len(operands) >= updated else parameter_for(x))
        copies[op] = Instruction(op.opcode, op.shape, tuple(operands), op.attrs, op.location, op.name)
        if op.opcode in ("reduce", "scatter"):
            kind = "kInput"
    root = build.one_or_tuple([leaf for root in roots for leaf in build.leaves(copies[root])])
    counts = [sum([len(root.shape.elements) or 1 for root in part if root in results]) for part in parts]
    fusion = build.op(
        "fusion",
        *parameters,
        shape=root.shape,
        kind=kind,
        calls=Computation("fused", list(parameters.values()), root),
        parts=tuple(counts) if len(counts) > 1 else (),
    )
    fusion.location = roots[0].location
    if len(roots) == 1:
        return [(roots[0], fusion)]
    leaves = iter(build.leaves(fusion))
    return [(root, build.assemble(root.shape, leaves)) for root in roots]
