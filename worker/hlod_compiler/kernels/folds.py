"""Computes the ops whose every element is a loop over other elements, which one thread runs."""

import math
from collections.abc import Callable, Sequence

from hlod_compiler.hlo.attributes import Window
from hlod_compiler.hlo.graph import Instruction
from hlod_compiler.hlo.rules.reductions import dot_dimensions
from hlod_compiler.hlo.shapes import NARROW_FLOATS, inverse, other_dimensions, pick
from hlod_compiler.kernels.builder import Builder
from hlod_compiler.kernels.conversions import convert
from hlod_compiler.kernels.elementwise import apply
from hlod_compiler.kernels.emitter import Emitter, Rules
from hlod_compiler.kernels.indices import ZERO, Index, coordinates, position_of
from hlod_compiler.kernels.movement import undilated
from hlod_compiler.kernels.numbers import Element, Number, choose, constant, numbers_in, select
from hlod_compiler.kernels.positions import fold, lies_in, number_of


def inputs_and_initial(emitter: Emitter, op: Instruction) -> tuple[Sequence[Instruction], list[Element]]:
    count = len(op.operands) // 2
    return op.operands[:count], [emitter.element(value, ZERO) for value in op.operands[count:]]


def _placed(values: Sequence[Index], dimensions: Sequence[int]) -> list[Index]:
    """Returns the values, each moved to the dimension that it belongs to."""
    return [values[n] for n in inverse(dimensions)]


def _under_window(
    builder: Builder, window: Window, dims: Sequence[int], at: Sequence[Index], taps: Sequence[Index]
) -> tuple[list[Index], Number]:
    """Returns the coordinates under one tap of the window at a place, and whether they are inside the array."""
    source, inside = [], Number.of(builder, True, "pred")
    for part, size, place, tap in zip(window, dims, at, taps, strict=True):
        spread = place * part.stride + tap * part.dilation - part.low
        coordinate, there = undilated(builder, spread, size, part.base_dilation)
        source.append(coordinate)
        inside &= there
    return source, inside


def _reduce(emitter: Emitter, op: Instruction, position: Index) -> list[Element]:
    inputs, initial = inputs_and_initial(emitter, op)
    dims, reduced = inputs[0].dims, tuple(sorted(op.attrs["dimensions"]))
    kept = other_dimensions(len(dims), reduced)

    def step(n: Index, so_far: list[Element]) -> list[Element]:
        at = _placed(coordinates(position, pick(dims, kept)) + coordinates(n, pick(dims, reduced)), kept + reduced)
        return emitter.call(op.attrs["to_apply"], so_far + [emitter.at(x, at) for x in inputs])

    return fold(emitter.builder, math.prod(pick(dims, reduced)), initial, step, emitter.lanes_at(position))


def _reduce_window(emitter: Emitter, op: Instruction, position: Index) -> list[Element]:
    (inputs, initial), window = inputs_and_initial(emitter, op), op.attrs["window"]
    at, sizes = coordinates(position, next(op.shape.leaves()).dims), [part.size for part in window]

    def step(n: Index, so_far: list[Element]) -> list[Element]:
        source, inside = _under_window(emitter.builder, window, inputs[0].dims, at, coordinates(n, sizes))
        return choose(
            inside, emitter.call(op.attrs["to_apply"], so_far + [emitter.at(x, source) for x in inputs]), so_far
        )

    return fold(emitter.builder, math.prod(sizes), initial, step, emitter.lanes_at(position))


def _select_and_scatter(emitter: Emitter, op: Instruction, position: Index) -> list[Element]:
    """Has each element ask the windows that cover it which one they select, so no two threads write one place."""
    builder, (_, source, initial), window = emitter.builder, op.operands, op.attrs["window"]
    at, covering = coordinates(position, op.dims), [-(-part.size // part.stride) for part in window]

    def step(n: Index, so_far: list[Element]) -> list[Element]:
        place, exists = [], Number.of(builder, True, "pred")
        for part, size, own, back in zip(window, source.dims, at, coordinates(n, covering), strict=True):
            lead = -(-max(-part.low, 0) // part.stride)  # whole strides that keep the dividend from being negative
            last = (own + part.low + lead * part.stride) // part.stride - lead
            place.append((last - back).confined(size))
            exists &= lies_in(builder, last - back, size)
        chosen = _selected_position(emitter, op, place, emitter.lanes_at(position)).eq(number_of(builder, position))
        return choose(exists & chosen, emitter.call(op.attrs["scatter"], [*so_far, emitter.at(source, place)]), so_far)

    count = math.prod(covering) if source.shape.size else 0
    return fold(builder, count, [emitter.element(initial, ZERO)], step, emitter.lanes_at(position), unrolled=1)


def _selected_position(emitter: Emitter, op: Instruction, place: Sequence[Index], lanes: int) -> Number:
    """Returns the position of the element that a window selects, or -1 if it covers nothing but padding."""
    builder, operand, window = emitter.builder, op.operands[0], op.attrs["window"]
    sizes = [part.size for part in window]

    def step(n: Index, best: list[Element]) -> list[Element]:
        at, inside = _under_window(builder, window, operand.dims, place, coordinates(n, sizes))
        candidate = emitter.at(operand, at)
        stays, so_far = numbers_in([*emitter.call(op.attrs["select"], [best[1], candidate]), best[0]])
        return choose(inside & ((so_far < 0) | ~stays), [number_of(builder, position_of(at, op.dims)), candidate], best)

    nothing = [Number.of(builder, -1, "index"), constant(builder, 0, op.dtype)]
    return numbers_in(fold(builder, math.prod(sizes), nothing, step, lanes))[0]


def _sum_of_products(
    emitter: Emitter,
    op: Instruction,
    position: Index,
    count: int,
    factors: Callable[[Index], tuple[Element, Element, Number]],
) -> Element:
    """Adds up `count` products. For each term, `factors` gives its two factors and whether it counts."""
    dtype = "f32" if op.dtype in NARROW_FLOATS else op.dtype

    def step(n: Index, so_far: list[Element]) -> list[Element]:
        left, right, counts = factors(n)
        product = apply("multiply", convert(left, dtype), convert(right, dtype))
        return [select(counts, apply("add", so_far[0], product), so_far[0])]

    zero = constant(emitter.builder, 0, dtype)
    return convert(fold(emitter.builder, count, [zero], step, emitter.lanes_at(position))[0], op.dtype)


def _dot(emitter: Emitter, op: Instruction, position: Index) -> Element:
    (lhs, rhs), numbers, at = op.operands, dot_dimensions(op), coordinates(position, op.dims)
    left, right = numbers.lhs_batch + numbers.lhs_contracting, numbers.rhs_batch + numbers.rhs_contracting
    left_free, right_free = other_dimensions(len(lhs.dims), left), other_dimensions(len(rhs.dims), right)
    batch, free = at[: len(numbers.lhs_batch)], at[len(numbers.lhs_batch) :]
    contracted = pick(lhs.dims, numbers.lhs_contracting)

    def factors(n: Index) -> tuple[Element, Element, Number]:
        shared = batch + coordinates(n, contracted)
        return (
            emitter.at(lhs, _placed(shared + free[: len(left_free)], left + left_free)),
            emitter.at(rhs, _placed(shared + free[len(left_free) :], right + right_free)),
            Number.of(emitter.builder, True, "pred"),
        )

    return _sum_of_products(emitter, op, position, math.prod(contracted), factors)


def _convolution(emitter: Emitter, op: Instruction, position: Index) -> Element:
    (image, kernel), attrs, at = op.operands, op.attrs, coordinates(position, op.dims)
    input_order, kernel_order, output_order = attrs["dim_labels"].orders()
    sample, feature, *place = [at[d] for d in output_order]
    features, *summed = pick(kernel.dims, kernel_order)
    first_channel = feature // (features // attrs["feature_group_count"]) * summed[0]
    sample += feature // (features // attrs["batch_group_count"]) * op.dims[output_order[0]]

    def factors(n: Index) -> tuple[Element, Element, Number]:
        channel, *taps = coordinates(n, summed)
        source, inside = _under_window(emitter.builder, attrs["window"], pick(image.dims, input_order[2:]), place, taps)
        taps = [
            tap * -1 + (part.size - 1) if part.reversed else tap
            for tap, part in zip(taps, attrs["window"], strict=True)
        ]
        pixel = emitter.at(image, _placed([sample, first_channel + channel, *source], input_order))
        return pixel, emitter.at(kernel, _placed([feature, channel, *taps], kernel_order)), inside

    return _sum_of_products(emitter, op, position, math.prod(summed), factors)


RULES: Rules = {
    "reduce": _reduce,
    "reduce-window": _reduce_window,
    "select-and-scatter": _select_and_scatter,
    "dot": _dot,
    "convolution": _convolution,
}
