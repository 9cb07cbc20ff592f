"""Says which layouts an op needs. A library call's come from its convention, and the other ops' are here."""

import math
from collections.abc import Callable
from dataclasses import replace

from hlod_compiler.hlo.backend_config import flag
from hlod_compiler.hlo.conventions import (
    CHOLESKY,
    LIBRARY_OPCODES,
    Convention,
    Demand,
    convention_of,
    first_result,
    laid_like,
    operand_shapes,
    with_first_result,
)
from hlod_compiler.hlo.graph import Instruction
from hlod_compiler.hlo.shapes import Shape, tuple_of
from hlod_compiler.hlo.strided import column_major, row_major
from hlod_ir.library.calls import POTRF
from hlod_targets import HOST


def _split_or_joined(op: Instruction) -> Demand:
    """Makes the dimension that a collective splits or joins the major one, since NCCL moves flat chunks."""
    major, given = op.attrs.get("dimensions", ()), operand_shapes(op)
    models = given[:1] * len(given) if op.opcode == "all-to-all" and not major else given
    layouts = [(*(d for d in model.minor_to_major if d not in major), *major) for model in models]
    results = [*map(Shape.with_layout, op.shape.leaves(), layouts)]
    return Demand([*map(Shape.with_layout, given, layouts)], tuple_of(results) if op.shape.is_tuple else results[0])


def _as_its_operands(op: Instruction) -> Demand:
    given = operand_shapes(op)
    return Demand(given, given[0] if len(given) == 1 else tuple_of(given))


def _slice_to_dynamic(op: Instruction) -> Demand:
    data, *sizes = operand_shapes(op)
    return Demand([laid_like(data, op.shape), *sizes], op.shape)


def _pad_to_static(op: Instruction) -> Demand:
    return Demand(operand_shapes(op), with_first_result(op, laid_like(first_result(op), op.operands[0].shape)))


# By opcode, or by a custom call's target.
_DEMANDS: dict[str, Callable[[Instruction], Demand]] = {
    **dict.fromkeys(("all-gather", "reduce-scatter", "all-to-all"), _split_or_joined),
    **dict.fromkeys(("all-reduce", "all-reduce-start", "all-reduce-done", "collective-permute"), _as_its_operands),
    "SliceToDynamic": _slice_to_dynamic,
    "PadToStatic": _pad_to_static,
}
MAY_DEMAND = frozenset((*_DEMANDS, *LIBRARY_OPCODES))  # the opcodes of which `demand_of` can give anything


def _with_lower_triangle(convention: Convention, op: Instruction) -> Convention:
    """Picks the order in which cuSOLVER sees a lower triangle.

    It factors a batch of upper ones by mirroring them there and back.
    """
    is_lower = flag(op.attrs["backend_config"], "lower", op.attrs["custom_call_target"] == POTRF.target)
    return replace(convention, orders=(column_major if is_lower else row_major,))


def demand_of(op: Instruction, target: str) -> Demand | None:
    if convention := convention_of(op):
        if convention == CHOLESKY and target != HOST and math.prod(op.operands[0].dims[:-2]) > 1:
            convention = _with_lower_triangle(convention, op)
        return convention.demand(op, target)
    rule = _DEMANDS.get(op.attrs["custom_call_target"] if op.opcode == "custom-call" else op.opcode)
    return rule(op) if rule else None
