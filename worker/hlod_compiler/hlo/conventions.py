"""Says how each library call needs its arrays in memory: their layouts, and which result overwrites which operand.

The layout pass and buffer assignment meet these conventions, and the LMHLO verifier holds a module to them.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from hlod_compiler.hlo import custom_calls
from hlod_compiler.hlo.graph import Instruction
from hlod_compiler.hlo.rules.checks import check_dimensions
from hlod_compiler.hlo.rules.reductions import check_labels
from hlod_compiler.hlo.shapes import Shape, tuple_of
from hlod_compiler.hlo.strided import Grouping, Strided, column_major, dot_groupings, has_layout, row_major
from hlod_ir.diagnostics import Fault
from hlod_ir.library.calls import LIBRARY_CALLS, POTRF
from hlod_ir.library.record import LibraryCall
from hlod_targets import HOST

Order = Callable[[int], tuple[int, ...]]  # gives the layout of a packed stack of matrices of some rank
_ORDER_NAMES: dict[Order, str] = {column_major: "column-major", row_major: "row-major"}


class Demand(NamedTuple):
    """The layouts that an op needs for its operands and its result. It keeps its own where it can work with them."""

    operands: list[Shape]
    result: Shape


@dataclass(frozen=True)
class Convention:
    """The layouts that a library call accepts, and the operands that it overwrites.

    A call either takes packed stacks of matrices in one of `orders`, or takes strides and has a `rule`.

    `overwrites` and `may_overwrite` map the number of a result to the number of an operand, in HLO's order.
    """

    orders: tuple[Order, ...] = ()  # all its matrices are in one of these. Its vectors are row-major
    first_operand_dims: int = 2  # how many follow the batch dimensions
    rule: Callable[[Instruction, str], Demand] | None = None  # it also takes the target
    overwrites: Mapping[int, int] = field(default_factory=dict)  # in place, so two buffers cost a copy
    may_overwrite: Mapping[int, int] = field(default_factory=dict)  # allowed in LMHLO, but it saves no copy

    def demand(self, op: Instruction, target: str) -> Demand:
        if self.rule:
            return self.rule(op, target)
        rank, result = self._matrix_rank(op.operands[0].shape), first_result(op)
        order = next((order for order in self.orders if result.layout == order(rank)), self.orders[-1])

        def laid(shape: Shape) -> Shape:
            return shape.with_layout(order(rank) if shape.rank == rank else None)

        return Demand([*map(laid, operand_shapes(op))], op.shape.map_leaves(laid))

    def order_of(self, shapes: Sequence[Shape]) -> Order:
        """Returns the order in which a call's operands and results lie. Raises a Fault if it is not one of `orders`."""
        rank = self._matrix_rank(shapes[0])
        for shape in shapes:
            if shape.rank != rank and not has_layout(shape, row_major(shape.rank)):
                raise Fault(f"{shape.text()} must be laid out as {shape.plain.text()}")
        matrices = [shape for shape in shapes if shape.rank == rank]
        for order in self.orders:
            if all(has_layout(shape, order(rank)) for shape in matrices):
                return order
        listed = " and ".join(shape.text() for shape in matrices)
        allowed = ", or all of ".join(f"{_ORDER_NAMES[order]} matrices" for order in self.orders)
        raise Fault(f"{listed} must all be stacks of {allowed}")

    def _matrix_rank(self, first_operand: Shape) -> int:
        return first_operand.rank - self.first_operand_dims + 2


def operand_shapes(op: Instruction) -> list[Shape]:
    return [operand.shape for operand in op.operands]


def first_result(op: Instruction) -> Shape:
    return next(op.shape.leaves())


def with_first_result(op: Instruction, first: Shape) -> Shape:
    return tuple_of((first, *op.shape.elements[1:])) if op.shape.is_tuple else first


def laid_like(shape: Shape, model: Shape) -> Shape:
    return shape.with_layout(model.layout) if shape.rank == model.rank else shape


def _gemm(op: Instruction, target: str) -> Demand:
    """Chooses a GEMM's layouts.

    BLAS takes any array that strides can describe as matrices. An epilogue needs a row-major result.
    """
    (lhs, rhs, *rest), config, output = operand_shapes(op), op.attrs["backend_config"], first_result(op)
    numbers = config.dimensions
    check_dimensions("lhs's batch and contracting dimensions", numbers.lhs_batch + numbers.lhs_contracting, lhs.rank)
    check_dimensions("rhs's batch and contracting dimensions", numbers.rhs_batch + numbers.rhs_contracting, rhs.rank)
    lhs, rhs, output = map(_as_matrices, (lhs, rhs, output), dot_groupings(numbers, lhs.rank, rhs.rank))
    if config.epilogue != "DEFAULT":
        output = output.with_layout(None)
    if config.beta:
        rest[0] = laid_like(rest[0], output)
    return Demand([lhs, rhs, *rest], with_first_result(op, output))


def _as_matrices(shape: Shape, grouping: Grouping) -> Shape:
    order = [d for group in grouping for d in group]
    return shape if len(order) != shape.rank or Strided.of(shape).matrices(grouping) else shape.with_layout(order[::-1])


def _host_convolution(op: Instruction) -> Demand:
    """Chooses a convolution's layouts on the host. Any will do, but the side input must lie as the result does."""
    given = operand_shapes(op)
    return Demand([*given[:3], *(laid_like(side, first_result(op)) for side in given[3:])], op.shape)


def _convolution(op: Instruction, target: str) -> Demand:
    """Chooses a convolution's layouts. cuDNN wants the channels first in all three arrays, or last in all three."""
    if target == HOST:
        return _host_convolution(op)
    (first, second, *rest), labels = operand_shapes(op), op.attrs["dim_labels"]
    arrays = [first, second, first_result(op)]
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
        [first, second, *rest[:1], *(laid_like(side, output) for side in rest[1:])], with_first_result(op, output)
    )


GEMM = Convention(rule=_gemm)
GEMM_WITH_ADDEND = Convention(rule=_gemm, overwrites={0: 2})
CONVOLUTION = Convention(rule=_convolution, may_overwrite={0: 3})  # the side input, where there is one
TRIANGULAR_SOLVE = Convention((column_major, row_major), overwrites={0: 1})
FFT = Convention((row_major,), may_overwrite={0: 0})


def convention_of_record(call: LibraryCall) -> Convention:
    orders = (column_major, row_major) if call.transposed else (column_major,)
    return Convention(orders, len(call.operands[0].dims), overwrites=call.overwrites)


CHOLESKY = convention_of_record(POTRF)
_BY_OPCODE = {"triangular-solve": TRIANGULAR_SOLVE, "fft": FFT}
LIBRARY_OPCODES = ("custom-call", *_BY_OPCODE)
_BY_TARGET = {custom_calls.CHOLESKY: CHOLESKY, **dict.fromkeys(custom_calls.CONVOLUTIONS, CONVOLUTION)}


def convention_of(op: Instruction) -> Convention | None:
    """Returns the op's convention, or None if the op is not a library call."""
    if op.opcode != "custom-call":
        return _BY_OPCODE.get(op.opcode)
    target = op.attrs["custom_call_target"]
    if target in (custom_calls.GEMM, custom_calls.GEMM_EPILOGUE):
        return GEMM_WITH_ADDEND if op.attrs["backend_config"].beta else GEMM
    return convention_of_record(LIBRARY_CALLS[target]) if target in LIBRARY_CALLS else _BY_TARGET.get(target)
