"""Finds the conditions under which a score is ruled out, or a weight is zero, so that a kernel can skip whole tiles."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from hlod_compiler.hlo.graph import Instruction
from hlod_compiler.passes.attention.axes import Order, source_of
from hlod_compiler.passes.library_calls.element_types import HALVES
from hlod_compiler.passes.simplify.constants import splat_value
from hlod_runtime.dtypes import DTYPES

_LOW_ENOUGH = -1e3  # for a score to count as a mask; its weight is exactly 0 beside any score above half of it
_LOW_ENOUGH_TO_ADD = -1e8  # an added mask must also outweigh the score that it is added to
_DEEPEST = 12
_DEEPEST_BIAS = 4
_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "convert": np.asarray,
    "add": np.add,
    "subtract": np.subtract,
    "multiply": np.multiply,
    "divide": np.divide,
    "negate": np.negative,
    "log": np.log,
    "select": np.where,
}


class Condition(NamedTuple):
    """Says that an element counts only where the predicate has this value."""

    predicate: Instruction
    value: bool


class Mask(NamedTuple):
    condition: Condition
    score: float  # where the condition fails


class Choice(NamedTuple):
    """Describes an array that has one of two values, as a mask does that is added to the scores."""

    predicate: Instruction
    order: Order  # of the predicate
    values: tuple[float, ...]  # where it holds, and where it does not


def constant_in(x: Instruction) -> Any:
    """Gives the number in every element of `x`, or None. `where(mask, bf16 scores, -1e9)` rounds its constant late."""
    while x.opcode == "broadcast":
        x = x.operands[0]
    if x.opcode == "convert" and x.operands[0].dtype == "f32" and x.dtype in HALVES:
        value = constant_in(x.operands[0])
        with np.errstate(over="ignore"):
            return None if value is None else np.float32(value).astype(DTYPES[x.dtype]).item()
    return splat_value(x)


def choice_in(x: Instruction, order: Order, depth: int = _DEEPEST) -> Choice | None:
    """Sees through spellings such as `where(mask, 0, -1e9)` and `(1 - mask) * -1e9`."""
    x, order = source_of(x, order)
    if x.dtype == "pred":
        return Choice(x, order, (1, 0))
    constants = [constant_in(operand) for operand in x.operands]
    if x.opcode not in _ARITHMETIC or constants.count(None) != 1 or x.shape.kind != "float" or not depth:
        return None
    if not (inner := choice_in(x.operands[constants.index(None)], order, depth - 1)):
        return None
    with np.errstate(all="ignore"):
        operands = (np.array(inner.values) if value is None else value for value in constants)
        values = _ARITHMETIC[x.opcode](*operands).astype(DTYPES[x.dtype])
    return inner._replace(values=tuple(values.tolist()))


def has_mask(bias: Instruction, order: Order, depth: int = _DEEPEST_BIAS) -> bool:
    """Says whether an array is a sum or a selection with a mask in it, as `bias + where(mask, 0, -1e9)` is."""
    x, order = source_of(bias, order)
    if x.dtype not in (*HALVES, "f32") or not depth:
        return False
    if choice := choice_in(x, order):
        return min(choice.values) <= _LOW_ENOUGH_TO_ADD
    if x.opcode == "select" and any((constant_in(side) or 0) <= _LOW_ENOUGH_TO_ADD for side in x.operands[1:]):
        return True
    return x.opcode in ("add", "convert") and any(has_mask(operand, order, depth - 1) for operand in x.operands)


def masks_of(scores: Instruction, depth: int = _DEEPEST) -> list[Mask]:
    """Gives the conditions under which a score is replaced by a very low one."""
    if not depth:
        return []
    if scores.opcode == "select":
        predicate, *sides = scores.operands
        for value, (kept, other) in ((True, sides), (False, sides[::-1])):
            if (score := splat_value(other)) is not None and score <= _LOW_ENOUGH:
                return [Mask(Condition(predicate, value), score), *masks_of(kept, depth - 1)]
    if scores.opcode == "add":
        return [
            mask
            for x, other in (scores.operands, scores.operands[::-1])
            for mask in masks_of(x, depth - 1)
            if mask.score <= _LOW_ENOUGH_TO_ADD or mask.condition in nonzero_only_if(other, {})
        ]
    if scores.opcode == "minimum":
        return [mask for x in scores.operands for mask in masks_of(x, depth - 1)]
    if scores.opcode == "maximum":
        for x, floor in (scores.operands, scores.operands[::-1]):
            if (lowest := splat_value(floor)) is not None and lowest <= _LOW_ENOUGH:
                return [mask._replace(score=max(mask.score, lowest)) for mask in masks_of(x, depth - 1)]
    if scores.opcode == "multiply":
        for x, factor in (scores.operands, scores.operands[::-1]):
            if (scale := splat_value(factor)) is not None:
                scaled = [mask._replace(score=mask.score * scale) for mask in masks_of(x, depth - 1)]
                return [mask for mask in scaled if mask.score <= _LOW_ENOUGH]
    return []


def lowest_safe_maximum(masks: list[Mask]) -> float:
    """Gives the maximum at or below which a row may be masked whole. Its masked keys then do have weight."""
    return max(max(mask.score for mask in masks) / 2, -1e38)


def nonzero_only_if(x: Instruction, known: dict[Instruction, list[Condition]]) -> list[Condition]:
    """Gives the conditions that must all hold for an element of `x` to be other than zero."""
    if x not in known:
        known[x] = []
        if x.opcode == "select":
            predicate, *sides = x.operands
            for value, (kept, other) in ((True, sides), (False, sides[::-1])):
                if splat_value(other) == 0:
                    known[x] = [Condition(predicate, value), *nonzero_only_if(kept, known)]
        elif x.opcode in ("multiply", "negate", "convert"):
            known[x] = list(dict.fromkeys(each for operand in x.operands for each in nonzero_only_if(operand, known)))
        elif x.opcode in ("add", "subtract"):
            left, right = (nonzero_only_if(operand, known) for operand in x.operands)
            known[x] = [condition for condition in left if condition in right]
    return known[x]
