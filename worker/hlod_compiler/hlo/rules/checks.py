"""Holds the checks that many shape rules share."""

from collections.abc import Iterable, Sequence

from hlod_compiler.hlo.rules.protocols import ComputationLike, InstructionLike
from hlod_compiler.hlo.shapes import (
    Shape,
    one_or_tuple,
    tuple_of,
)
from hlod_ir.diagnostics import Fault, require


def shapes(op: InstructionLike) -> list[Shape]:
    return [operand.shape.plain for operand in op.operands]


def array_operands(op: InstructionLike, *counts: int) -> list[Shape]:
    target, operands = op.attrs["custom_call_target"], shapes(op)
    require(len(operands) in counts, f"{target} takes {' or '.join(map(str, counts))} operands, not {len(operands)}")
    require(all(operand.is_array for operand in operands), f"{target} takes arrays")
    return operands


def declared(op: InstructionLike) -> Shape:
    require(op.shape.dtype != "unknown", f"{op.opcode} needs its result's shape written out")
    return op.shape.plain


def declared_array(op: InstructionLike) -> Shape:
    require(op.shape.is_array, f"{op.opcode} needs an array's shape for its result")
    return op.shape.plain


def check_same(what: str, found: Sequence[Shape], dims_only: bool = False) -> None:
    for other in found[1:]:
        if other.dims != found[0].dims if dims_only else other != found[0]:
            raise Fault(f"{what} must agree, but they are {found[0]} and {other}")


def check_dimensions(what: str, dimensions: Sequence[int], rank: int) -> None:
    if len(set(dimensions)) != len(dimensions) or not all(0 <= d < rank for d in dimensions):
        raise Fault(f"{what} {list(dimensions)} must be distinct dimensions of an array of rank {rank}")


def check_rank(what: str, values: Sequence[object], shape: Shape) -> None:
    if len(values) != shape.rank:
        raise Fault(f"{what} must have {shape.rank} entries, one for each dimension of {shape}, but has {len(values)}")


def check_call(role: str, callee: ComputationLike, arguments: Iterable[Shape], result: Shape | None = None) -> Shape:
    takes, given = [parameter.shape.plain for parameter in callee.parameters], list(arguments)
    gives = callee.root.shape.plain
    if takes != given:
        raise Fault(f"the {role} {callee.name} takes {tuple_of(takes)}, but is given {tuple_of(given)}")
    if result is not None and gives != result:
        raise Fault(f"the {role} {callee.name} must give {result}, but gives {gives}")
    return gives


def check_combiner(callee: ComputationLike, dtypes: Iterable[str]) -> None:
    scalars = [Shape(dtype) for dtype in dtypes]
    check_call("combiner", callee, scalars * 2, one_or_tuple(scalars))


def check_integers(what: str, shape: Shape) -> None:
    if shape.kind not in ("signed", "unsigned"):
        raise Fault(f"{what} must be integers, not {shape}")


def same(op: InstructionLike) -> Shape:
    found = shapes(op)
    check_same("the operands", found)
    return found[0]


def only_dimension(op: InstructionLike, rank: int) -> int:
    require(len(op.attrs["dimensions"]) == 1, f"{op.opcode} takes exactly one dimension")
    check_dimensions("the dimensions", op.attrs["dimensions"], rank)
    return int(op.attrs["dimensions"][0])


def resized(shape: Shape, dimension: int, size: int) -> Shape:
    return Shape(shape.dtype, (*shape.dims[:dimension], size, *shape.dims[dimension + 1 :]))
