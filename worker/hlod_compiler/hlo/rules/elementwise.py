"""The shape rules of elementwise ops."""

from hlod_compiler.hlo.rules.checks import check_call, check_same, declared_array, same, shapes
from hlod_compiler.hlo.rules.protocols import InstructionLike
from hlod_compiler.hlo.shapes import (
    COMPLEX_OF,
    ELEMENT_TYPES,
    REAL_PART,
    Shape,
)
from hlod_ir.diagnostics import Fault, require


def predicate(op: InstructionLike) -> Shape:
    return Shape("pred", same(op).dims)


def compare(op: InstructionLike) -> Shape:
    direction = op.attrs["direction"]
    require(direction in ("EQ", "NE", "LT", "LE", "GT", "GE"), f"unknown direction {direction}")
    return predicate(op)


def real_part(op: InstructionLike) -> Shape:
    operand = same(op)
    return Shape(REAL_PART.get(operand.dtype, operand.dtype), operand.dims)


def complex_pair(op: InstructionLike) -> Shape:
    operand = same(op)
    require(operand.dtype in COMPLEX_OF, f"a complex number is made of f32 or f64, not {operand.dtype}")
    return Shape(COMPLEX_OF[operand.dtype], operand.dims)


def convert(op: InstructionLike) -> Shape:
    return Shape(declared_array(op).dtype, op.operands[0].dims)


def select(op: InstructionLike) -> Shape:
    condition, *choices = shapes(op)
    check_same("the choices", choices)
    if condition.dtype != "pred" or condition.dims not in ((), choices[0].dims):
        raise Fault(f"the condition must be {Shape('pred', choices[0].dims)}, not {condition}")
    return choices[0]


def clamp(op: InstructionLike) -> Shape:
    low, operand, high = shapes(op)
    check_same("the operand and its bounds", [operand, *(b for b in (low, high) if b != Shape(operand.dtype))])
    return operand


def reduce_precision(op: InstructionLike) -> Shape:
    require(op.attrs["exponent_bits"] >= 1 and op.attrs["mantissa_bits"] >= 0, "too few bits of exponent or mantissa")
    return same(op)


def bitcast_convert(op: InstructionLike) -> Shape:
    operand, dtype = same(op), declared_array(op).dtype
    require((operand.dtype == "pred") == (dtype == "pred"), "pred has no bits to convert")
    source, target = ELEMENT_TYPES[operand.dtype].bits, ELEMENT_TYPES[dtype].bits
    require(max(source, target) % min(source, target) == 0, f"the bits of {operand.dtype} do not divide into {dtype}")
    if source >= target:
        return Shape(dtype, operand.dims + (source // target,) * (source > target))
    require(operand.dims[-1:] == (target // source,), f"the last dimension of {operand} must be {target // source}")
    return Shape(dtype, operand.dims[:-1])


def elementwise_map(op: InstructionLike) -> Shape:
    operands = shapes(op)
    check_same("the operands' dimensions", operands, dims_only=True)
    result = check_call("mapped computation", op.attrs["to_apply"], (Shape(operand.dtype) for operand in operands))
    require(result.is_array and not result.dims, f"the mapped computation must give a scalar, not {result}")
    return Shape(result.dtype, operands[0].dims)
