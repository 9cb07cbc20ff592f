"""Applies rewrite rules to a computation, in a single walk from operands to users."""

from collections.abc import Callable, Mapping

from hlod_compiler.hlo.graph import Computation, Instruction, postorder
from hlod_compiler.hlo.rules.custom_calls import CUSTOM_CALLS
from hlod_ir.diagnostics import NOWHERE

Rule = Callable[[Instruction], Instruction | None]
_DEEPEST = 40  # rewrites of rewrites: a rule that climbs a long chain of operands is stopped here


def rewrite(computation: Computation, rule: Rule) -> None:
    """Offers each instruction to `rule`, once its operands have been rewritten. Callees are not entered.

    The rule gives None, or what the instruction's users are to read instead: new instructions over ones that it has
    seen, which may include the instruction itself. New ones take the old one's location and its place among the
    effects, and are offered to the rule in their turn.
    """
    walk = _Walk(rule, has_effects=bool(computation.effects))
    replaced = walk.over(computation.instructions())
    computation.root = replaced.get(computation.root, computation.root)
    computation.effects = walk.effects


def by_opcode(*tables: Mapping[str, Rule]) -> Rule:
    """Makes one rule that tries the tables' rules for an instruction's op, in the order of the tables.

    A key may name several ops, and names a custom call by its target as well as by `custom-call`.
    """
    rules: dict[str, list[Rule]] = {}
    for table in tables:
        for opcodes, rule in table.items():
            for opcode in opcodes.split():
                rules.setdefault(opcode, []).append(rule)

    def first_that_applies(instruction: Instruction) -> Instruction | None:
        candidates = rules.get(instruction.opcode, [])
        if instruction.opcode == "custom-call" and instruction.attrs["custom_call_target"] in CUSTOM_CALLS:
            candidates = rules.get(instruction.attrs["custom_call_target"], []) + candidates
        for rule in candidates:
            if replacement := rule(instruction):
                return replacement
        return None

    return first_that_applies


class _Walk:
    def __init__(self, rule: Rule, has_effects: bool) -> None:
        self.rule, self.has_effects = rule, has_effects
        self.seen: set[Instruction] = set()
        self.effects: list[Instruction] = []

    def over(self, instructions: list[Instruction], depth: int = 0) -> dict[Instruction, Instruction]:
        replaced: dict[Instruction, Instruction] = {}
        for instruction in instructions:
            if replaced and instruction.operands:
                instruction.operands = tuple([replaced.get(operand, operand) for operand in instruction.operands])
            self.seen.add(instruction)
            replacement = (self.rule(instruction) if depth < _DEEPEST else None) or instruction
            new = [] if replacement in self.seen else postorder([replacement], self.seen)
            if self.has_effects and instruction.has_effect and _survives(instruction, replacement, new):
                self.effects.append(instruction)
            if replacement is not instruction:
                for made in new:
                    if made.location is NOWHERE:
                        made.location = instruction.location
                replaced[instruction] = self.over(new, depth + 1).get(replacement, replacement)
        return replaced


def _survives(instruction: Instruction, replacement: Instruction, new: list[Instruction]) -> bool:
    return replacement is instruction or any(instruction in made.operands for made in new)
