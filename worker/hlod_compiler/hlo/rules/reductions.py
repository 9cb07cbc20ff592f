"""The shape rules of reductions, contractions and sorting."""

from collections.abc import Sequence

from hlod_compiler.hlo.attributes import DimLabels, DotDimensions, Window
from hlod_compiler.hlo.rules.checks import (
    check_call,
    check_combiner,
    check_dimensions,
    check_integers,
    check_same,
    only_dimension,
    same,
    shapes,
)
from hlod_compiler.hlo.rules.protocols import InstructionLike
from hlod_compiler.hlo.shapes import (
    Shape,
    one_or_tuple,
    other_dimensions,
    pick,
    tuple_of,
)
from hlod_ir.diagnostics import Fault, require

_DOT_ATTRS = [f"{name}_dims" for name in DotDimensions._fields]


def _reduced_inputs(op: InstructionLike) -> list[Shape]:
    found, count = shapes(op), len(op.operands) // 2
    require(len(found) == 2 * count, f"{op.opcode} takes one initial value an operand")
    check_same("the operands' dimensions", found[:count], dims_only=True)
    for operand, initial in zip(found[:count], found[count:], strict=True):
        check_same("the initial value and the operand's elements", [initial, Shape(operand.dtype)])
    check_combiner(op.attrs["to_apply"], (operand.dtype for operand in found[:count]))
    return found[:count]


def reduce(op: InstructionLike) -> Shape:
    inputs = _reduced_inputs(op)
    check_dimensions("the dimensions", op.attrs["dimensions"], inputs[0].rank)
    dims = pick(inputs[0].dims, other_dimensions(inputs[0].rank, op.attrs["dimensions"]))
    return one_or_tuple([Shape(operand.dtype, dims) for operand in inputs])


def window_positions(window: Window, dims: Sequence[int]) -> tuple[int, ...]:
    require(len(window) == len(dims), f"the window must have {len(dims)} dimensions, but has {len(window)}")
    sound = all(min(part.size + 1, part.stride, part.base_dilation, part.dilation) >= 1 for part in window)
    require(sound, "a window's sizes, strides and dilations must be positive")
    return tuple(part.positions(size) for part, size in zip(window, dims, strict=True))


def reduce_window(op: InstructionLike) -> Shape:
    inputs = _reduced_inputs(op)
    dims = window_positions(op.attrs["window"], inputs[0].dims)
    return one_or_tuple([Shape(operand.dtype, dims) for operand in inputs])


def select_and_scatter(op: InstructionLike) -> Shape:
    operand, source, initial = shapes(op)
    scalar, window = Shape(operand.dtype), op.attrs["window"]
    check_same("the source and the windows", [source, Shape(operand.dtype, window_positions(window, operand.dims))])
    check_same("the initial value and the operand's elements", [initial, scalar])
    require(all(part.dilation == part.base_dilation == 1 for part in window), "select-and-scatter has no dilation")
    check_call("selector", op.attrs["select"], [scalar, scalar], Shape("pred"))
    check_combiner(op.attrs["scatter"], [operand.dtype])
    return operand


def dot_dimensions(op: InstructionLike) -> DotDimensions:
    return DotDimensions(*map(op.attrs.__getitem__, _DOT_ATTRS))


def dot_result(lhs: Sequence[int], rhs: Sequence[int], numbers: DotDimensions) -> tuple[int, ...]:
    left, right = numbers.lhs_batch + numbers.lhs_contracting, numbers.rhs_batch + numbers.rhs_contracting
    check_dimensions("the left operand's batch and contracting dimensions", left, len(lhs))
    check_dimensions("the right operand's batch and contracting dimensions", right, len(rhs))
    if len(numbers.lhs_batch) != len(numbers.rhs_batch) or pick(lhs, left) != pick(rhs, right):
        raise Fault(f"the batch and contracting sizes disagree: {list(pick(lhs, left))} and {list(pick(rhs, right))}")
    free = pick(lhs, other_dimensions(len(lhs), left)) + pick(rhs, other_dimensions(len(rhs), right))
    return pick(lhs, numbers.lhs_batch) + free


def dot(op: InstructionLike) -> Shape:
    lhs, rhs = shapes(op)
    return Shape((op.shape if op.shape.is_array else lhs).dtype, dot_result(lhs.dims, rhs.dims, dot_dimensions(op)))


def ragged_dot(op: InstructionLike) -> Shape:
    (lhs, rhs, sizes), numbers = shapes(op), dot_dimensions(op)
    ragged, grouped = op.attrs["lhs_ragged_dims"], op.attrs["rhs_group_dims"]
    check_integers("the group sizes", sizes)
    require(len(ragged) == 1 and sizes.rank, "ragged-dot takes one ragged dimension, and a vector of group sizes")
    check_dimensions("lhs_ragged_dims", ragged, lhs.rank)
    check_dimensions("the left operand's batch dimensions", numbers.lhs_batch, lhs.rank)
    check_dimensions("the left operand's contracting dimensions", numbers.lhs_contracting, lhs.rank)
    outer, groups = pick(lhs.dims, outside_ragged(numbers, lhs.rank, ragged[0])), sizes.dims[-1:]
    require(sizes.dims[:-1] in ((), outer), f"the group sizes must be one vector, or one for each of {list(outer)}")
    dtype = (op.shape if op.shape.is_array else lhs).dtype
    if ragged[0] in numbers.lhs_batch + numbers.lhs_contracting:
        require(not grouped, "rhs_group_dims are for a ragged dimension that is neither batch nor contracting")
        return Shape(dtype, groups * (ragged[0] in numbers.lhs_contracting) + dot_result(lhs.dims, rhs.dims, numbers))
    return Shape(dtype, dot_result(lhs.dims + groups, rhs.dims, over_groups(numbers, lhs.rank, grouped)))


def outside_ragged(numbers: DotDimensions, rank: int, ragged: int) -> tuple[int, ...]:
    """Gives the left operand's dimensions along which a ragged-dot's group sizes may vary."""
    batch, contracting = numbers.lhs_batch, numbers.lhs_contracting
    same_kind = contracting if ragged in contracting else other_dimensions(rank, batch, contracting)
    ordered = (*batch, *same_kind)
    return ordered[: ordered.index(ragged)]


def over_groups(numbers: DotDimensions, lhs_group: int, rhs_group: tuple[int, ...]) -> DotDimensions:
    contracting = (*numbers.lhs_contracting, lhs_group), numbers.rhs_contracting + rhs_group
    return DotDimensions(numbers.lhs_batch, numbers.rhs_batch, *contracting)


def check_labels(labels: DimLabels, ranks: Sequence[int]) -> None:
    spatial = "0123456789"[: max(len(labels.input) - 2, 0)]
    for text, leading, rank in zip(labels, ("bf", "oi", "bf"), ranks, strict=True):
        if sorted(text) != sorted(leading + spatial) or len(text) != rank:
            raise Fault(f"the labels {text} must name each of {rank} dimensions once, with {leading + spatial}")


def convolution_result(
    lhs: Sequence[int], rhs: Sequence[int], labels: DimLabels, window: Window, groups: int, batch_groups: int
) -> tuple[int, ...]:
    check_labels(labels, (len(lhs), len(rhs), len(lhs)))
    input_order, kernel_order, output_order = labels.orders()
    (batch, features, *image), (outputs, inputs, *taps) = pick(lhs, input_order), pick(rhs, kernel_order)
    require(min(groups, batch_groups) == 1, "group counts must be positive, and only one of them may exceed 1")
    require(features == inputs * groups, f"the input has {features} features, but the filter takes {inputs * groups}")
    if outputs % (groups * batch_groups) or batch % batch_groups:
        raise Fault(f"{outputs} output features and a batch of {batch} do not divide into the groups")
    positions = window_positions(window, image)
    if taps != [part.size for part in window]:
        raise Fault(f"the window has the sizes {[part.size for part in window]}, but the filter {taps}")
    result = dict(zip(output_order, (batch // batch_groups, outputs, *positions), strict=True))
    return tuple(result[d] for d in range(len(lhs)))


def convolution(op: InstructionLike) -> Shape:
    (lhs, rhs), attrs = shapes(op), op.attrs
    groups = attrs["feature_group_count"], attrs["batch_group_count"]
    dims = convolution_result(lhs.dims, rhs.dims, attrs["dim_labels"], attrs["window"], *groups)
    return Shape((op.shape if op.shape.is_array else lhs).dtype, dims)


def sort(op: InstructionLike) -> Shape:
    operands = shapes(op)
    check_same("the operands' dimensions", operands, dims_only=True)
    only_dimension(op, operands[0].rank)
    check_call("comparator", op.attrs["to_apply"], (Shape(s.dtype) for s in operands for _ in "lr"), Shape("pred"))
    return one_or_tuple(operands)


def top(operand: Shape, k: int) -> Shape:
    require(operand.dims and 0 <= k <= operand.dims[-1], f"{operand} has no {k} elements in its last dimension")
    return tuple_of(Shape(dtype, (*operand.dims[:-1], k)) for dtype in (operand.dtype, "s32"))


def topk(op: InstructionLike) -> Shape:
    return top(same(op), op.attrs["k"])


def scan(op: InstructionLike) -> Shape:
    found, carried = shapes(op), op.attrs["num_carries"]
    require(0 <= carried < len(found), "scan takes at least one input, and then one initial value a carry")
    inputs, carries = found[: len(found) - carried], found[len(found) - carried :]
    d = only_dimension(op, min(operand.rank for operand in inputs))
    length = inputs[0].dims[d]
    require(all(operand.dims[d] == length for operand in inputs), f"the inputs must agree in dimension {d}")
    slices = [Shape(operand.dtype, operand.dims[:d] + operand.dims[d + 1 :]) for operand in inputs]
    result = check_call("body", op.attrs["to_apply"], slices + carries)
    given = list(result.elements) if result.is_tuple else [result]
    outputs = given[: max(len(given) - carried, 0)]
    require(given[len(outputs) :] == carries, f"the body must end its results with the carries, {tuple_of(carries)}")
    require(all(s.is_array and s.rank >= d for s in outputs), f"the body's outputs must be arrays of rank {d} or more")
    return one_or_tuple([Shape(s.dtype, (*s.dims[:d], length, *s.dims[d:])) for s in outputs] + carries)
