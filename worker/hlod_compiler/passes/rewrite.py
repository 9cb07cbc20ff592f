"""Applies rewrite rules to a computation, in a single walk from operands to users."""

from collections.abc import Callable, Container, Mapping

from hlod_compiler.hlo.graph import Computation, Instruction, postorder
from hlod_compiler.hlo.rules.custom_calls import CUSTOM_CALLS
from hlod_ir.diagnostics import NOWHERE

Rule = Callable[[Instruction], Instruction | None]
_DEEPEST = 40  # rewrites of rewrites: a rule that climbs a long chain of operands is stopped here


def rewrite(computation: Computation, rule: Rule, opcodes: Container[str] | None = None) -> None:
    """Offers each instruction to `rule`, once its operands have been rewritten. Callees are not entered.

    The rule gives None, or what the instruction's users are to read instead: new instructions over ones that it has
    seen, which may include the instruction itself. New ones take the old one's location and its place among the
    effects, and are offered to the rule in their turn. A rule that is only for some `opcodes` is offered no others.
    """
    rewriter = _Rewriter(rule, opcodes, has_effects=bool(computation.effects))
    replaced = rewriter.over(computation.instructions())
    computation.root = replaced.get(computation.root, computation.root)
    computation.effects = rewriter.effects


def by_opcode(*tables: Mapping[str, Rule]) -> Rule:
    """Makes one rule that tries the tables' rules for an instruction's op, in the order of the tables.

    A key may name several ops, and names a custom call by its target as well as by `custom-call`.
    """
    rules = rules_by_opcode(*tables)

    def first_that_applies(instruction: Instruction) -> Instruction | None:
        candidates = rules.get(instruction.opcode, ())
        if instruction.opcode == "custom-call" and instruction.attrs["custom_call_target"] in CUSTOM_CALLS:
            candidates = rules.get(instruction.attrs["custom_call_target"], ()) + candidates
        for rule in candidates:
            if replacement := rule(instruction):
                return replacement
        return None

    return first_that_applies


def rules_by_opcode(*tables: Mapping[str, Rule]) -> dict[str, tuple[Rule, ...]]:
    rules: dict[str, tuple[Rule, ...]] = {}
    for table in tables:
        for opcodes, rule in table.items():
            for opcode in opcodes.split():
                rules[opcode] = (*rules.get(opcode, ()), rule)
    return rules


class _Rewriter:
    def __init__(self, rule: Rule, opcodes: Container[str] | None, has_effects: bool) -> None:
        self.rule, self.opcodes, self.has_effects = rule, opcodes, has_effects
        self.seen: set[Instruction] = set()
        self.effects: list[Instruction] = []

    def over(self, instructions: list[Instruction], depth: int = 0) -> dict[Instruction, Instruction]:
        rule, opcodes, seen = self.rule, self.opcodes if depth < _DEEPEST else (), self.seen
        replaced: dict[Instruction, Instruction] = {}
        for op in instructions:
            for operand in op.operands:
                if operand in replaced:
                    op.operands = tuple(map(replaced.get, op.operands, op.operands))
                    break
            seen.add(op)
            replacement = rule(op) if opcodes is None or op.opcode in opcodes else None
            if replacement is None or replacement is op:
                if self.has_effects and op.has_effect:
                    self.effects.append(op)
            elif replacement in seen:
                replaced[op] = replacement
            else:
                new = postorder([replacement], seen)
                if self.has_effects and op.has_effect and any(op in made.operands for made in new):
                    self.effects.append(op)
                for made in new:
                    if made.location is NOWHERE:
                        made.location = op.location
                replaced[op] = self.over(new, depth + 1).get(replacement, replacement)
        return replaced
