"""Does the elementwise work between attention's two products, and after the second, for the GPU and the host alike."""

import math
from collections.abc import Mapping, Sequence

from hlod_compiler.hlo.graph import Instruction
from hlod_compiler.kernels.conversions import convert
from hlod_compiler.kernels.emitter import Emitter
from hlod_compiler.kernels.indices import Index, coordinates, position_of
from hlod_compiler.kernels.numbers import Number, where
from hlod_compiler.kernels.positions import lies_in
from hlod_compiler.kernels.schedules.attention.form import Form, Result
from hlod_compiler.kernels.schedules.grid import Thread
from hlod_compiler.kernels.tiles import fast_exp2
from hlod_compiler.passes.attention.masks import Condition
from hlod_compiler.passes.attention.softmax import LOWEST

LOG2_E = math.log2(math.e)


def exp_of_difference(x: Number, maximum: Number) -> Number:
    return fast_exp2(exponent_of(x, maximum))


def exponent_of(x: Number, maximum: Number) -> Number:
    """Gives the power of two that is exp(x - maximum). A maximum of -inf counts as the lowest finite float.

    The subtraction must not join a product before it, or the highest score would differ from its own rounded value.
    """
    return x.apply("arith.subf", maximum.max(LOWEST)) * LOG2_E


class Scores:
    """Computes one vector of scores from what the sources are there. Its column may lie beyond the last."""

    def __init__(
        self,
        form: Form,
        emitter: Emitter,
        at: tuple[Index, Index, Index],
        sources: Sequence[Number],
        assumed: Sequence[Condition] = (),
    ) -> None:
        self.form, self.emitter, self.sources = form, emitter, sources
        self.exists = lies_in(emitter.builder, at[2], form.columns)
        self.position = position_of([x.confined(size) for x, size in zip(at, form.dims, strict=True)], form.dims)
        if self.exists.constant == 0:  # its position may be that of a column which does exist
            return
        for source, value in zip(form.sources, sources, strict=True):
            emitter.remember(source, self.position, [value])
        for predicate, holds in assumed:
            emitter.remember(predicate, self.position, [Number.of(emitter.builder, holds, "pred")])

    def for_maximum(self) -> Number:
        assert self.form.maximum
        return self._or_else(self.form.maximum.operands[0], -math.inf)

    def summands(self, weights: Number | None) -> list[Number]:
        """Gives what each of the form's sinks sums here."""
        form, emitter = self.form, self.emitter
        if self.exists.constant != 0:
            if form.weights and weights:
                emitter.remember(form.weights, self.position, [weights])
            for op in form.exponentials:
                emitter.remember(op, self.position, [fast_exp2(emitter.number(op.operands[0], self.position) * LOG2_E)])
        return [self._or_else(sink.operands[0], 0) for sink in form.sinks]

    def _or_else(self, op: Instruction, beyond_the_last: float) -> Number:
        if self.exists.constant == 0:
            return Number.of(self.emitter.builder, beyond_the_last, op.dtype)
        return where(self.exists, self.emitter.number(op, self.position), beyond_the_last)


def write_result(
    thread: Thread, number: int, result: Result, row: Index, feature: Index, sinks: Mapping[Instruction, Number]
) -> None:
    """Stores one vector of a result. `row` counts through the whole batch, and `sinks` has their totals there."""
    emitter = thread.emitter
    position = row * result.value.dims[2] + feature if result.products else row
    for sink, total in sinks.items():
        emitter.remember(sink, position if sink in result.products else row, [total])
    for op in result.spread:
        emitter.remember(op, position, [emitter.element(op.operands[0], row)])
    element = emitter.element(result.value, position)
    for move in result.moves:
        element = convert(element, move.dtype)
        if move.opcode == "transpose":
            at = coordinates(position, move.operands[0].dims)
            position = position_of([at[d] for d in move.attrs["dimensions"]], move.dims)
    thread.outputs[number].store(position, element)
