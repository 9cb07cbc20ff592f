"""Reads a fusion's scores as cuDNN's: scale * Q Kᵀ + bias, under masks of causality, of a window and of lengths."""

from collections.abc import Iterator
from typing import NamedTuple

from hlod_compiler.hlo.graph import Instruction, postorder
from hlod_compiler.kernels.cudnn_attention.views import Moved, View
from hlod_compiler.passes.attention.axes import MOVES, Mismatch
from hlod_compiler.passes.attention.masks import Condition, masks_of
from hlod_compiler.passes.simplify.constants import splat_value

_DEEPEST = 8  # of the `and`s, `not`s and the like around a comparison
_MOST_POSITION_OPS, _LARGEST_POSITION = 12, 1 << 19  # sums within these limits cannot wrap
_NEGATIONS = {"GE": "LT", "GT": "LE", "LE": "GT", "LT": "GE"}


class Length(NamedTuple):
    """A sequence has as many queries or keys as the view's value plus the addend."""

    view: View
    addend: int


class Scores:
    """The scale, bias and masks of some scores.

    Making one raises Mismatch if they hold anything else. Whether the positions are those of the queries is left to the
    caller.
    """

    def __init__(self, scores: Instruction) -> None:
        self.scale, self.causal, self.window = 1.0, False, 0
        self.bias: View | None = None
        self.lengths: dict[str, Length] = {}  # as "q_lengths" and "kv_lengths"
        self.positions: list[View] = []  # all that the masks compare as a query's position
        masks = masks_of(scores)
        self.highest_mask = max((mask.score for mask in masks), default=float("-inf"))
        self._conditions = [mask.condition for mask in masks]
        for condition in self._conditions:
            for comparison, holds in _comparisons(Moved.of(condition.predicate), condition.value, _DEEPEST):
                self._read_mask(*_as_sum(comparison, holds))
        while scores.opcode != "dot":
            scores = self._read_step(scores)
        self.product = scores
        self.q, self.k = (self._unscaled(Moved.of(x)).view() for x in scores.operands)

    def _read_step(self, x: Instruction) -> Instruction:
        """Takes in one op on the way from the scores back to their product, and gives the next."""
        inner = [operand for operand in x.operands if any(op.opcode == "dot" for op in postorder([operand]))]
        if len(inner) != 1 or x.opcode not in ("select", "multiply", "add"):
            raise Mismatch
        other = x.operands[-1] if x.operands[-1] is not inner[0] else x.operands[-2]
        if x.opcode == "multiply" and (factor := splat_value(other)) is not None and factor > 0:
            self.scale *= factor
        elif x.opcode == "add" and not self._is_added_mask(other):
            self._read_bias(Moved.of(other))
        elif x.opcode == "multiply" or (x.opcode == "select" and not self._masks(x, inner[0])):
            raise Mismatch
        return inner[0]

    def _masks(self, select: Instruction, kept: Instruction) -> bool:
        """Says whether a select gives `kept` under one of the masks' conditions, and otherwise a mask's score."""
        own = masks_of(select, depth=1)
        is_known = bool(own) and own[0].condition in self._conditions and own[0].score * self.scale <= self.highest_mask
        return is_known and own[0].condition == Condition(select.operands[0], select.operands[1] is kept)

    def _is_added_mask(self, x: Instruction) -> bool:
        zeros = [side for side in x.operands[1:] if splat_value(side) == 0] if x.opcode == "select" else []
        return bool(zeros) and self._masks(x, zeros[0])

    def _read_bias(self, bias: Moved) -> None:
        if self.bias or self.scale != 1:
            raise Mismatch
        self.bias = (bias.operand(0) if bias.op.opcode == "convert" else bias).view()

    def _unscaled(self, x: Moved) -> Moved:
        """Moves a constant factor of the queries or the keys into the scale, which spares them one rounding."""
        factors = [splat_value(operand) for operand in x.op.operands] if x.op.opcode == "multiply" else []
        if factors.count(None) != 1:
            return x
        self.scale *= factors[factors[0] is None]
        return x.operand(factors.index(None))

    def _read_mask(self, constant: int, terms: list[tuple[int, View]]) -> None:
        """Takes in the condition that the constant and the signed terms add up to at least 0."""
        if sorted(sign for sign, _ in terms) != [-1, 1]:
            raise Mismatch
        (_, lower), (_, upper) = sorted(terms, key=lambda term: term[0])
        constant += sum(sign * view.offset for sign, view in terms if view.source.opcode == "iota")
        self.positions += [view for view in (lower, upper) if _kind(view) == "query"]
        match _kind(lower), _kind(upper):
            case "key", "query" if constant == 0:
                self.causal = True
            case "query", "key" if constant >= 0 and not self.window:
                self.window = constant + 1
            case "key", "length" if "kv_lengths" not in self.lengths:
                self.lengths["kv_lengths"] = Length(upper, constant + 1)
            case "query", "length" if "q_lengths" not in self.lengths:
                self.lengths["q_lengths"] = Length(upper, constant + 1)
            case _:
                raise Mismatch


def _kind(view: View) -> str:
    is_position = view.source.opcode == "iota"
    if view.last_stride == 0:
        return "query" if is_position else "length"
    if not is_position or view.last_stride != 1 or any(axis.stride for part in view.parts[:2] for axis in part):
        raise Mismatch
    return "key"


def _comparisons(x: Moved, holds: bool, depth: int) -> Iterator[tuple[Moved, bool]]:
    """Gives the comparisons of integers, with their values, that together give a predicate the value `holds`."""
    op, constants = x.op, [splat_value(operand) for operand in x.op.operands]
    if not depth:
        raise Mismatch
    if op.opcode == "compare" and op.operands[0].dtype in ("s32", "s64"):
        yield x, holds
    elif op.opcode == ("and" if holds else "or"):
        for side in (0, 1):
            yield from _comparisons(x.operand(side), holds, depth - 1)
    elif op.opcode == "not" or (op.opcode == "select" and constants[1:] == [True, False]):
        yield from _comparisons(x.operand(0), holds != (op.opcode == "not"), depth - 1)
    elif op.opcode == "compare" and op.attrs["direction"] in ("NE", "GT") and constants[1] == 0:  # as Flax writes it
        number = x.operand(0)
        if number.op.opcode != "convert" or number.op.operands[0].dtype != "pred":
            raise Mismatch
        yield from _comparisons(number.operand(0), holds, depth - 1)
    else:
        raise Mismatch


def _as_sum(comparison: Moved, holds: bool) -> tuple[int, list[tuple[int, View]]]:
    """Gives a constant and signed terms whose sum is at least 0 just where the comparison has the value `holds`."""
    direction = comparison.op.attrs["direction"]
    if direction not in _NEGATIONS:
        raise Mismatch
    direction = direction if holds else _NEGATIONS[direction]
    sign = 1 if direction.startswith("G") else -1
    constant, terms = -direction.endswith("T"), []
    pending = [(sign, comparison.operand(0)), (-sign, comparison.operand(1))]
    for sign, x in pending:
        if (value := splat_value(x.op)) is not None:
            constant += sign * value
        elif x.op.opcode in ("add", "subtract") and _cannot_wrap(x.op):
            pending += [(sign, x.operand(0)), (sign if x.op.opcode == "add" else -sign, x.operand(1))]
        else:
            terms.append((sign, x.view()))
    return constant, terms


def _cannot_wrap(x: Instruction) -> bool:
    """Says whether it only adds and subtracts a few positions and small constants."""

    def is_small(op: Instruction) -> bool:
        if op.opcode == "iota":
            return max(op.dims) <= _LARGEST_POSITION
        if op.opcode == "constant":
            return not op.dims and abs(splat_value(op)) <= _LARGEST_POSITION
        return op.opcode in (*MOVES, "broadcast", "add", "subtract")

    ops = postorder([x])
    return len(ops) <= _MOST_POSITION_OPS and all(map(is_small, ops))
