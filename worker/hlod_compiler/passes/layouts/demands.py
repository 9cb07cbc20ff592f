"""The layouts that library calls and collectives need. Each keeps the ones it has, if it can work with them."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from hlod_compiler.hlo import custom_calls
from hlod_compiler.hlo.graph import Instruction
from hlod_compiler.hlo.rules.checks import check_dimensions
from hlod_compiler.hlo.rules.custom_calls import SOLVERS
from hlod_compiler.hlo.rules.reductions import check_labels
from hlod_compiler.hlo.shapes import Shape, tuple_of
from hlod_compiler.hlo.strided import Grouping, Strided, column_major, dot_groupings, has_layout, row_major
from hlod_targets import HOST


class Demand(NamedTuple):
    operands: list[Shape]
    result: Shape


def _given(op: Instruction) -> list[Shape]:
    return [operand.shape for operand in op.operands]


def each_leaf(shape: Shape, change: Callable[[Shape], Shape]) -> Shape:
    return tuple_of(each_leaf(inner, change) for inner in shape.elements) if shape.is_tuple else change(shape)


def _first_result(op: Instruction) -> Shape:
    return next(op.shape.leaves())


def _with_first_result(op: Instruction, first: Shape) -> Shape:
    return tuple_of((first, *op.shape.elements[1:])) if op.shape.is_tuple else first


def _like(shape: Shape, model: Shape) -> Shape:
    return shape.with_layout(model.layout) if shape.rank == model.rank else shape


def _gemm(op: Instruction) -> Demand:
    (lhs, rhs, *rest), config, output = _given(op), op.attrs["backend_config"], _first_result(op)
    numbers = config.dimensions
    check_dimensions("lhs's batch and contracting dimensions", numbers.lhs_batch + numbers.lhs_contracting, lhs.rank)
    check_dimensions("rhs's batch and contracting dimensions", numbers.rhs_batch + numbers.rhs_contracting, rhs.rank)
    lhs, rhs, output = map(_as_matrices, (lhs, rhs, output), dot_groupings(numbers, lhs.rank, rhs.rank))
    if config.epilogue != "DEFAULT":
        output = output.with_layout(None)
    if config.beta:
        rest[0] = _like(rest[0], output)
    return Demand([lhs, rhs, *rest], _with_first_result(op, output))


def _as_matrices(shape: Shape, grouping: Grouping) -> Shape:
    order = [d for group in grouping for d in group]
    return shape if len(order) != shape.rank or Strided.of(shape).matrices(grouping) else shape.with_layout(order[::-1])


def _host_convolution(op: Instruction) -> Demand:
    """The host takes any layouts, but reads the side input as it writes the result."""
    given = _given(op)
    return Demand([*given[:3], *(_like(side, _first_result(op)) for side in given[3:])], op.shape)


def _convolution(op: Instruction) -> Demand:
    """cuDNN wants the channels of all three arrays first, or last."""
    (first, second, *rest), labels = _given(op), op.attrs["dim_labels"]
    arrays = [first, second, _first_result(op)]
    roles = {custom_calls.CONV_BACKWARD_INPUT: (2, 1, 0), custom_calls.CONV_BACKWARD_FILTER: (0, 2, 1)}.get(
        op.attrs["custom_call_target"], (0, 1, 2)
    )  # where x, w and y are among the arrays, and the other way round
    check_labels(labels, [arrays[position].rank for position in roles])
    orders = [labels.orders()[role] for role in roles]
    channels_first = [order[::-1] for order in orders]
    channels_last = [(order[1], *order[:1:-1], order[0]) for order in orders]
    layouts = max(channels_last, channels_first, key=lambda layouts: sum(map(has_layout, arrays, layouts)))
    first, second, output = map(Shape.with_layout, arrays, layouts)
    return Demand(
        [first, second, *rest[:1], *(_like(side, output) for side in rest[1:])], _with_first_result(op, output)
    )


def _stacks(op: Instruction, layout: Callable[[int], Sequence[int]]) -> Demand:
    """The arrays of matrices get that layout, and the vectors beside them are row-major."""
    rank = op.operands[0].shape.rank

    def laid(shape: Shape) -> Shape:
        return shape.with_layout(layout(rank) if shape.rank == rank else None)

    return Demand([*map(laid, _given(op))], each_leaf(op.shape, laid))


def _either_order(op: Instruction) -> Demand:
    result = _first_result(op)
    return _stacks(op, column_major if result.layout == column_major(result.rank) else row_major)


def _split_or_joined(op: Instruction) -> Demand:
    """NCCL moves flat chunks, so the dimension along which they lie must be the major one."""
    major = op.attrs.get("dimensions", ())
    models = _given(op)[:1] * len(op.operands) if op.opcode == "all-to-all" and not major else _given(op)
    layouts = [(*(d for d in model.minor_to_major if d not in major), *major) for model in models]
    results = [*map(Shape.with_layout, op.shape.leaves(), layouts)]
    return Demand(
        [*map(Shape.with_layout, _given(op), layouts)], tuple_of(results) if op.shape.is_tuple else results[0]
    )


def _as_its_operands(op: Instruction) -> Demand:
    given = _given(op)
    return Demand(given, given[0] if len(given) == 1 else tuple_of(given))


def _slice_to_dynamic(op: Instruction) -> Demand:
    data, *sizes = _given(op)
    return Demand([_like(data, op.shape), *sizes], op.shape)


def _pad_to_static(op: Instruction) -> Demand:
    return Demand(_given(op), _with_first_result(op, _like(_first_result(op), op.operands[0].shape)))


# By opcode, or by a custom call's target.
_DEMANDS: dict[str, Callable[[Instruction], Demand]] = {
    **dict.fromkeys((custom_calls.GEMM, custom_calls.GEMM_EPILOGUE), _gemm),
    **dict.fromkeys(custom_calls.CONVOLUTIONS, _convolution),
    **dict.fromkeys(SOLVERS, lambda op: _stacks(op, column_major)),
    **dict.fromkeys((custom_calls.CHOLESKY, "cusolver_potrf_ffi", "triangular-solve"), _either_order),
    "fft": lambda op: _stacks(op, row_major),
    **dict.fromkeys(("all-gather", "reduce-scatter", "all-to-all"), _split_or_joined),
    **dict.fromkeys(("all-reduce", "all-reduce-start", "all-reduce-done", "collective-permute"), _as_its_operands),
    "SliceToDynamic": _slice_to_dynamic,
    "PadToStatic": _pad_to_static,
}


def demand_of(op: Instruction, target: str) -> Demand | None:
    rule = _DEMANDS.get(op.attrs["custom_call_target"] if op.opcode == "custom-call" else op.opcode)
    if rule is _convolution and target == HOST:
        return _host_convolution(op)
    return rule(op) if rule else None
