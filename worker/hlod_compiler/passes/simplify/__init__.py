"""Makes a module smaller, by rewrites that change no result: none assumes real numbers or drops a rounding."""

from hlod_compiler.hlo.graph import CONTROL_FLOW, Computation, Instruction, Module
from hlod_compiler.passes.cse import Combiners, Subexpressions
from hlod_compiler.passes.rewrite import rewrite, rules_by_opcode
from hlod_compiler.passes.simplify import arithmetic, constants, control, movement, scatters, sinking, updates
from hlod_compiler.passes.simplify.loops import LoopRewriter
from hlod_compiler.passes.simplify.raising import raise_transposes

_SIMPLER = rules_by_opcode(
    constants.RULES, arithmetic.RULES, movement.RULES, sinking.RULES, scatters.RULES, updates.RULES, control.RULES
)


def simplify(module: Module) -> None:
    """Goes from the entry inwards, so that a loop's body learns which of its values are constants."""
    combiners, pending = Combiners(), [module.entry]
    while pending:
        computation = pending.pop()
        _apply_rules(module, computation, combiners)
        if raise_transposes(computation):
            _apply_rules(module, computation, combiners)
        pending += [callee for op in computation.find(*CONTROL_FLOW) for callee in op.callees]


def _apply_rules(module: Module, computation: Computation, combiners: Combiners) -> None:
    first_alike, rewrite_loop = Subexpressions(combiners).first_alike, LoopRewriter(module, computation)

    def rule(op: Instruction) -> Instruction | None:
        for simpler in () if op.shape.layout else _SIMPLER.get(op.opcode, ()):
            if replacement := simpler(op):
                return replacement
        return (rewrite_loop(op) if op.opcode == "while" else None) or first_alike(op)

    rewrite(computation, rule)
