"""Recognises x/2 (1 + tanh(√(2/π) (x + 0.044715 x³))), however its products are ordered and grouped."""

import math

from hlod_compiler.hlo.graph import Instruction
from hlod_compiler.passes.library_calls.editor import Editor
from hlod_compiler.passes.library_calls.views import uniform_value

_MOST_USES = 5  # of x: three in the cube, one in the sum and one in the last product
_MOST_FACTORS = 4
_ROUNDING = {"bf16": 2**-8, "f16": 2**-11, "f32": 1e-6}  # how far a constant of the type may be from the real one


def gelu_of(editor: Editor, x: Instruction) -> Instruction | None:
    """Returns the op that is the GELU of `x`, if nothing else reads `x` or a step on the way."""
    users = editor.users(x)
    for user in users if len(users) <= _MOST_USES else ():
        for candidate in filter(None, (user, editor.sole_user(user))):
            match = _Match(x)
            if match.gelu(candidate) and all(
                _read_only_by(editor, step, match.steps) for step in [x, *match.steps[1:]]
            ):
                return candidate
    return None


def _read_only_by(editor: Editor, x: Instruction, readers: list[Instruction]) -> bool:
    users = editor.users(x)
    return bool(users) and all(user in readers for user in users)


class _Match:
    def __init__(self, x: Instruction) -> None:
        self.x = x
        self.steps: list[Instruction] = []  # the last one first
        self._tolerance = _ROUNDING[x.dtype]

    def gelu(self, result: Instruction) -> bool:
        tanh = self._other_term(self._other_factor(result, 0.5, powers_of_x=1), 1)
        if tanh is None or tanh.opcode != "tanh":
            return False
        self.steps.append(tanh)
        cubic = self._other_term(self._other_factor(tanh.operands[0], math.sqrt(2 / math.pi), powers_of_x=0), self.x)
        return cubic is not None and self._factors(cubic, 0.044715) == [self.x] * 3

    def _other_factor(self, product: Instruction, coefficient: float, powers_of_x: int) -> Instruction | None:
        factors = self._factors(product, coefficient)
        others = [factor for factor in factors if factor is not self.x]
        return others[0] if len(others) == 1 and len(factors) == 1 + powers_of_x else None

    def _other_term(self, total: Instruction | None, term: Instruction | float) -> Instruction | None:
        if total and total.opcode == "add":
            self.steps.append(total)
            for one, other in (total.operands, total.operands[::-1]):
                if one is term or uniform_value(one) == term:
                    return other
        return None

    def _factors(self, product: Instruction, coefficient: float) -> list[Instruction]:
        """Returns the factors that are not constant, if the constant ones multiply to `coefficient`."""
        found, factors, pending = 1.0, [], [product]
        for _ in range(2 * _MOST_FACTORS):
            factor = pending.pop()
            if (number := uniform_value(factor)) is not None:
                found *= number
            elif factor is not self.x and (parts := _as_product(factor)):
                self.steps.append(factor)
                pending += parts
            else:
                factors.append(factor)
            if not pending:
                return factors if math.isclose(found, coefficient, rel_tol=self._tolerance) else []
        return []


def _as_product(x: Instruction) -> tuple[Instruction, ...]:
    if x.opcode == "power" and uniform_value(x.operands[1]) == 3:
        return x.operands[:1] * 3
    return x.operands if x.opcode == "multiply" else ()
