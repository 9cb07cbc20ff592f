"""Sees an HLO convolution as one of cuDNN's three, whose window is always that of the forward one.

Arrays here have their dimensions in the order (N, C, spatial), or (O, I, spatial) for a filter.
"""

from collections.abc import Sequence
from typing import NamedTuple

from hlod_compiler.hlo import build
from hlod_compiler.hlo.attributes import Padding, Window, WindowDimension
from hlod_compiler.hlo.custom_calls import CONV_BACKWARD_FILTER, CONV_BACKWARD_INPUT, CONV_FORWARD
from hlod_compiler.hlo.graph import Instruction
from hlod_compiler.hlo.shapes import pick


class Ordered(NamedTuple):
    """An array, and where in it the dimensions N, C and so on are. Reordering them makes no instruction."""

    array: Instruction
    order: tuple[int, ...]

    @property
    def dims(self) -> tuple[int, ...]:
        return pick(self.array.dims, self.order)

    @property
    def swapped(self) -> "Ordered":
        return Ordered(self.array, swap_leading(self.order))

    def stored_as(self, order: Sequence[int]) -> Instruction:
        return build.transpose(self.array, pick(self.order, order))

    def padded(self, paddings: Sequence[Padding]) -> "Ordered":
        by_dimension = dict(zip(self.order[2:], paddings, strict=True))
        return Ordered(build.pad(self.array, build.constant(self.array.dtype, 0), by_dimension), self.order)

    def reversed(self, flags: Sequence[bool]) -> "Ordered":
        """Reverses the flagged spatial dimensions. A reversal that is already there cancels."""
        array, dimensions = self.array, {d for d, flag in zip(self.order[2:], flags, strict=True) if flag}
        if dimensions and array.opcode == "reverse":
            array, dimensions = array.operands[0], dimensions ^ set(array.attrs["dimensions"])
        moved = tuple(sorted(d for d in dimensions if array.dims[d] > 1))
        return Ordered(build.op("reverse", array, dimensions=moved) if moved else array, self.order)

    def regrouped(self, groups: int) -> "Ordered":
        """Moves the groups from the first dimension to the second: (G a, b, ...) becomes (a, G b, ...)."""
        if groups == 1:
            return self
        (first, second), dims = self.order[:2], list(self.array.dims)
        split = build.reshape(self.array, [*dims[:first], groups, dims[first] // groups, *dims[first + 1 :]])
        order = [d for d in range(len(dims) + 1) if d != first]
        order.insert(second, first)
        dims[first], dims[second] = dims[first] // groups, dims[second] * groups
        return Ordered(build.reshape(build.transpose(split, order), dims), self.order)


class Form(NamedTuple):
    target: str
    operands: tuple[Ordered, Ordered]
    dims: tuple[int, ...]  # of what the call writes
    order: tuple[int, ...]  # where those dimensions are in the HLO convolution's result
    window: Window
    groups: int
    trim: tuple[Padding, ...] = ()  # what makes the call's result the convolution's


def swap_leading(order: Sequence[int]) -> tuple[int, ...]:
    return (order[1], order[0], *order[2:])


def recognise(convolution: Instruction, lhs: Instruction, rhs: Instruction) -> Form:
    """Chooses the cuDNN form for a convolution.

    Every form is right for every convolution that reaches it. The choice only avoids copies and wasted work.
    """
    attrs = convolution.attrs
    labels, window = attrs["dim_labels"], attrs["window"]
    groups, batch_groups = attrs["feature_group_count"], attrs["batch_group_count"]
    input_order, kernel_order, order = labels.orders()
    image, kernel = Ordered(lhs, input_order), Ordered(rhs, kernel_order).reversed([part.reversed for part in window])
    dims, dilated = pick(convolution.dims, order), any(part.base_dilation > 1 for part in window)
    sums_over_a_batch = labels.input[0] == "f" and labels.kernel[0] == "i"
    if groups == 1 and not dilated and (batch_groups > 1 or sums_over_a_batch):
        return _backward_filter(
            image.swapped, kernel.swapped, swap_leading(dims), swap_leading(order), window, batch_groups
        )
    image, groups = image.regrouped(batch_groups), groups * batch_groups
    if all(part.stride == 1 for part in window) and (dilated or kernel.array.opcode == "reverse"):
        return _backward_input(image, kernel, dims, order, window, groups)
    image, window = _padded_alike(image, window, dims[2:])
    return Form(CONV_FORWARD, (image, kernel), dims, order, window, groups)


def _backward_filter(
    x: Ordered, dy: Ordered, dims: tuple[int, ...], order: tuple[int, ...], window: Window, groups: int
) -> Form:
    """Sees a convolution as a filter's gradient.

    The gradient slides dy over x: it steps by the forward dilation, and is dilated by the forward stride.
    """
    forward = tuple(
        WindowDimension(taps, part.dilation, part.low, part.high, dilation=part.stride)
        for part, taps in zip(window, dims[2:], strict=True)
    )
    x, forward = _padded_alike(x, forward, dy.dims[2:])
    return Form(CONV_BACKWARD_FILTER, (x, dy), dims, order, forward, groups)


def _backward_input(
    dy: Ordered, kernel: Ordered, dims: tuple[int, ...], order: tuple[int, ...], window: Window, groups: int
) -> Form:
    """Sees a convolution as an input's gradient.

    The result is a stretch of the full correlation. cuDNN cuts both ends alike, and `trim` does the rest.
    """
    forward, sizes, trim = [], [], []
    for part, given, wanted in zip(window, dy.dims[2:], dims[2:], strict=True):
        full, start = (given - 1) * part.base_dilation + part.extent, part.extent - 1 - part.low
        cut, size = start, wanted
        if not 0 <= start < part.extent or not 0 <= wanted + 2 * start - full < part.base_dilation:
            cut = max(0, min(start, full - start - wanted, part.extent - 1))
            size = full - 2 * cut
        forward.append(WindowDimension(part.size, part.base_dilation, cut, cut, dilation=part.dilation))
        sizes.append(size)
        trim.append(Padding(cut - start, wanted - size - cut + start))
    w = kernel.reversed([True] * len(window)).regrouped(groups).swapped
    return Form(CONV_BACKWARD_INPUT, (dy, w), (*dims[:2], *sizes), order, tuple(forward), groups, tuple(trim))


def _padded_alike(x: Ordered, window: Window, positions: Sequence[int]) -> tuple[Ordered, Window]:
    """Returns the input and a window that cuDNN accepts.

    cuDNN pads both ends alike and dilates no input, so a `pad` op does the rest.
    """
    parts, paddings = [], []
    for part, size, count in zip(window, x.dims[2:], positions, strict=True):
        dilated = (size - 1) * part.base_dilation + 1
        low = high = part.low
        if part._replace(high=low).positions(size) != count:
            high = (count - 1) * part.stride + part.extent - dilated - low
        shared = max(0, min(low, high, part.extent - 1, (dilated + low + high - 1) // 2))
        parts.append(WindowDimension(part.size, part.stride, shared, shared, dilation=part.dilation))
        paddings.append(Padding(low - shared, high - shared, part.base_dilation - 1))
    return x.padded(paddings), tuple(parts)
