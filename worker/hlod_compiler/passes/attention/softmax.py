"""Sees which of a region's sums can be taken before its maximum is known.

With weights e = exp(s - max s), a sum of terms that are proportional to e can be kept against the largest score so far,
and scaled down whenever that rises (Milakov and Gimelshein, 2018). Factors that are the same for all of a query's keys,
such as 1 / sum e, are applied afterwards.
"""

from collections.abc import Container
from functools import reduce
from typing import NamedTuple

import numpy as np

from hlod_compiler.hlo import build
from hlod_compiler.hlo.combiners import combiner
from hlod_compiler.hlo.graph import Instruction, postorder
from hlod_compiler.passes.attention.canonical import Canonical, by_row, row_values, times
from hlod_compiler.passes.attention.region import Sink
from hlod_compiler.passes.simplify.constants import splat_value

LOWEST = float(np.finfo(np.float32).min)
_MOST_FACTORS = 16


class Factors(NamedTuple):
    """Describes an array of scores as a product. Only the terms differ from one of a query's keys to the next."""

    constant: float
    rows: list[Instruction]
    terms: list[Instruction]
    offset: Instruction | None  # set where exp(scores - offset) is one more factor


def offset_of(x: Instruction, scores: Instruction) -> Instruction | None:
    """Gives the value for each query, if `x` is exp(scores - that value)."""
    if x.opcode != "exponential" or x.operands[0].opcode != "subtract":
        return None
    minuend, subtrahend = x.operands[0].operands
    return row_values(subtrahend) if minuend is scores else None


def factorised(x: Instruction, scores: Instruction, inputs: Container[Instruction]) -> Factors:
    constant, rows, terms, offset, pending = 1.0, [], [], None, [x]
    for op in pending:
        if (value := splat_value(op)) is not None:
            constant *= value
        elif op in inputs or len(pending) > _MOST_FACTORS:
            terms.append(op)
        elif values := row_values(op):
            rows.append(values)
        elif not offset and (offset := offset_of(op, scores)):
            continue
        elif op.opcode in ("multiply", "negate"):
            constant *= -1 if op.opcode == "negate" else 1
            pending += op.operands
        elif op.opcode == "select" and splat_value(op.operands[2]) == 0:  # as dropout is written
            terms.append(build.convert(op.operands[0], "f32"))
            pending.append(op.operands[1])
        else:
            terms.append(op)
    return Factors(constant, rows, terms, offset)


def row_maximum(x: Instruction, dimension: int) -> Instruction:
    lowest = build.constant("f32", float("-inf"))
    return build.op("reduce", x, lowest, dimensions=(dimension,), to_apply=combiner("maximum", "f32"))


def finite(maximum: Instruction) -> Instruction:
    """Gives what is subtracted from the scores, so that keys whose scores are all -inf weigh 0, and not NaN."""
    return build.apply("maximum", maximum, LOWEST)


def scaled(x: Instruction, rows: list[Instruction], constant: float = 1) -> Instruction:
    """Multiplies by a constant, and by values for each query."""
    for factor in rows:
        x = build.op("multiply", x, factor if factor.dims == x.dims else by_row(factor, x.dims))
    return times(x, constant)


class Softmax:
    """Parts a region's sinks into those that the first pass over the keys can give and those that must come later."""

    def __init__(self, canonical: Canonical) -> None:
        self.canonical, region = canonical, canonical.region
        self.first = region.sinks[region.maximum]
        self.scores = canonical.scores(self.first.scores)
        sinks = [sink for sink in region.sinks.values() if sink is not self.first]
        self.factors = {
            sink: factorised(times(canonical.scores(sink.scores), sink.scale), self.scores, canonical.inputs)
            for sink in sinks
        }
        self.early = [sink for sink in sinks if self._is_early(sink)]
        self.late = [sink for sink in sinks if sink not in self.early]

        # The first pass, whatever offset the program subtracts from its scores.
        self.maximum = row_maximum(self.scores, 2)
        difference = build.op("subtract", self.scores, by_row(finite(self.maximum), canonical.dims))
        self.weights = build.op("exponential", difference)
        self.total = build.total(self.weights, [2])

    def is_mean(self, sink: Sink) -> bool:
        """Says whether the sink is a product whose weights are divided by their own sum."""
        _, rows, _, offset = self.factors[sink]
        totals = [self.canonical.total(each) for each in self.early if self.factors[each] == (1, [], [], offset)]
        is_reciprocal = len(rows) == 1 and rows[0].opcode == "divide" and rows[0] not in self.canonical.inputs
        return bool(sink.values) and is_reciprocal and rows[0].operands[1] in totals

    def early_sum(self, sink: Sink) -> Instruction:
        """Gives the sink's sum of the weights times its terms, without the factors that can wait."""
        terms = self.factors[sink].terms
        if not terms and not sink.values:
            return self.total
        return self.canonical.summed(sink, reduce(lambda x, term: build.op("multiply", x, term), terms, self.weights))

    def _is_early(self, sink: Sink) -> bool:
        """Says whether the sink sums the weights times terms that need no sum, and no product but the scores' own."""
        factors, inputs = self.factors[sink], self.canonical.inputs
        needed = postorder(factors.terms, inputs | set(postorder([self.scores], inputs)))
        is_independent = not any(op.opcode == "dot" or row_values(op) for op in needed)
        return sink.over_keys and factors.offset is not None and is_independent
