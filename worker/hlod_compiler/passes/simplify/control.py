"""Simplifies tuples, and branches that are decided already."""

from hlod_compiler.hlo.graph import Instruction
from hlod_compiler.passes.expand.forms import element_of_tuple
from hlod_compiler.passes.rewrite import Rule
from hlod_compiler.passes.simplify.constants import splat_value


def _known_branch(op: Instruction) -> Instruction | None:
    index, *arguments = op.operands
    if (value := splat_value(index)) is None or op.has_effect:
        return None
    taken = int(not value) if index.dtype == "pred" else value if 0 <= value < len(arguments) else -1
    return op.callees[taken].cloned_onto([arguments[taken]])[0]


RULES: dict[str, Rule] = {"get-tuple-element": element_of_tuple, "conditional": _known_branch}
