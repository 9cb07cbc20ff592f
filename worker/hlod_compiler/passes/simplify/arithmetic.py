"""Applies identities that hold for every value: for infinities, NaN, both zeros, and integers that wrap."""

import math
from functools import cache

from hlod_compiler.hlo import build
from hlod_compiler.hlo.combiners import identity
from hlod_compiler.hlo.graph import Instruction
from hlod_compiler.passes.rewrite import Rule
from hlod_compiler.passes.simplify.constants import splat_value

_SHIFTS = ("shift-left", "shift-right-logical", "shift-right-arithmetic")
_NEUTRAL_ON_THE_RIGHT = {"subtract": 0, "divide": 1, "power": 1, **dict.fromkeys(_SHIFTS, 0)}
_ABSORBING = {"multiply": "add", "and": "or", "or": "and"}  # each op's zero is the other's identity
_MAY_BE_CONSTANT = ("broadcast", "constant")
_NORMAL_EXPONENTS = {"f16": 14, "bf16": 126, "f32": 126, "f64": 1022}


@cache
def _identity_literal(opcode: str, dtype: str) -> bytes | None:
    if dtype == "f8e8m0fnu" and opcode in ("add", "subtract"):  # it has no zero
        return None
    neutral = _NEUTRAL_ON_THE_RIGHT[opcode] if opcode in _NEUTRAL_ON_THE_RIGHT else identity(opcode, dtype)
    return bytes(build.constant(dtype, neutral).attrs["literal"])


def _is_identity(x: Instruction, opcode: str) -> bool:
    """Says whether `x` is the op's identity. It compares bits, since -0 is the identity of addition and +0 is not."""
    scalar = x.operands[0] if x.opcode == "broadcast" else x
    if scalar.opcode != "constant" or scalar.shape.kind == "complex":
        return False
    return bool(scalar.attrs["literal"] == _identity_literal(opcode, scalar.dtype))


def _without_identity(op: Instruction) -> Instruction | None:
    lhs, rhs = op.operands
    if rhs.opcode in _MAY_BE_CONSTANT and _is_identity(rhs, op.opcode):
        return lhs
    may_be_neutral = lhs.opcode in _MAY_BE_CONSTANT and op.opcode not in _NEUTRAL_ON_THE_RIGHT
    return rhs if may_be_neutral and _is_identity(lhs, op.opcode) else None


def _absorbing_operand(op: Instruction) -> Instruction | None:
    if op.shape.kind in ("float", "complex"):
        return None
    return next((x for x in op.operands if _is_identity(x, _ABSORBING[op.opcode])), None)


def _by_power_of_two(op: Instruction) -> Instruction | None:
    if op.dtype not in _NORMAL_EXPONENTS or (divisor := splat_value(op.operands[1])) is None:
        return None
    fraction, exponent = math.frexp(divisor)
    is_exact = abs(fraction) == 0.5 and abs(exponent - 1) <= _NORMAL_EXPONENTS[op.dtype]
    return build.apply("multiply", op.operands[0], 1 / divisor) if is_exact else None


def _square(op: Instruction) -> Instruction | None:
    base, exponent = op.operands
    return build.op("multiply", base, base) if op.shape.kind == "float" and splat_value(exponent) == 2 else None


def _select(op: Instruction) -> Instruction | None:
    condition, chosen, other = op.operands
    if chosen is other or (known := splat_value(condition)):
        return chosen
    if condition.opcode == "not":
        return op.copy([condition.operands[0], other, chosen])
    return None if known is None else other


def _self_comparison(op: Instruction) -> Instruction | None:
    lhs, rhs = op.operands
    if lhs is not rhs or lhs.shape.kind in ("float", "complex"):
        return None
    return build.full("pred", op.dims, op.attrs["direction"] in ("EQ", "LE", "GE"))


def _comparison_of_iota(op: Instruction) -> Instruction | None:
    """Folds `iota < 0` and `iota >= 0`.

    JAX writes these to wrap negative indices around, even those that count up from 0.
    """
    x, bound = op.operands
    counter = x.operands[0] if x.opcode in ("broadcast", "reshape") else x
    if counter.opcode != "iota" or counter.dtype not in ("s32", "s64") or counter.shape.size >= 1 << 31:
        return None
    if op.attrs["direction"] not in ("LT", "GE") or splat_value(bound) != 0:
        return None
    return build.full("pred", op.dims, op.attrs["direction"] == "GE")


def _double_negation(op: Instruction) -> Instruction | None:
    (inner,) = op.operands
    return inner.operands[0] if inner.opcode == op.opcode else None


def _part_of_complex(op: Instruction) -> Instruction | None:
    (x,) = op.operands
    return x.operands[op.opcode == "imag"] if x.opcode == "complex" else None


RULES: dict[str, Rule] = {
    " ".join(("add multiply maximum minimum and or xor", *_NEUTRAL_ON_THE_RIGHT)): _without_identity,
    " ".join(_ABSORBING): _absorbing_operand,
    "maximum minimum and or": lambda op: op.operands[0] if op.operands[0] is op.operands[1] else None,
    "divide": _by_power_of_two,
    "power": _square,
    "select": _select,
    "compare": lambda op: _self_comparison(op) or _comparison_of_iota(op),
    "negate not": _double_negation,
    "real imag": _part_of_complex,
    "convert bitcast-convert": lambda op: op.operands[0] if op.operands[0].dtype == op.dtype else None,
}
