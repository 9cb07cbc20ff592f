"""Moves ops into the body of a fusion."""

from collections.abc import Container, Sequence

from hlod_compiler.hlo import build
from hlod_compiler.hlo.graph import Computation, Instruction
from hlod_compiler.hlo.ops import ELEMENTWISE
from hlod_compiler.passes.fusion.in_place import updated_count

_HAVE_THEIR_OWN_OP = ELEMENTWISE | {"iota", "reduce", "scatter", "select-and-scatter"}


def outline(
    parts: Sequence[Sequence[Instruction]], inside: Sequence[Instruction], results: Container[Instruction]
) -> list[tuple[Instruction, Instruction]]:
    """Makes a fusion of the ops in `inside`, and pairs each result of the parts with what replaces it.

    `inside` has operands before their users.
    """
    roots = [root for part in parts for root in part if root in results]
    if len(inside) == 1 and inside[0].opcode in _HAVE_THEIR_OWN_OP:
        return []
    parameters: dict[Instruction, Instruction] = {}
    copies: dict[Instruction, Instruction] = {}

    def parameter_for(operand: Instruction) -> Instruction:
        if operand not in parameters:
            parameters[operand] = build.parameter(len(parameters), operand.shape)
        return parameters[operand]

    for op in inside:
        updated = updated_count(op)
        copies[op] = op.copy(
            [copies[x] if n >= updated and x in copies else parameter_for(x) for n, x in enumerate(op.operands)]
        )
    root = build.one_or_tuple([leaf for root in roots for leaf in build.leaves(copies[root])])
    counts = [sum(len(root.shape.elements) or 1 for root in part if root in results) for part in parts]
    fusion = build.op(
        "fusion",
        *parameters,
        shape=root.shape,
        kind="kInput" if any(op.opcode in ("reduce", "scatter") for op in inside) else "kLoop",
        calls=Computation("fused", list(parameters.values()), root),
        parts=tuple(counts) if len(counts) > 1 else (),
    )
    fusion.location = roots[0].location
    if len(roots) == 1:
        return [(roots[0], fusion)]
    leaves = iter(build.leaves(fusion))
    return [(root, build.assemble(root.shape, leaves)) for root in roots]
