"""Defines what each elementwise op means for one element."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

from hlod_compiler.hlo.graph import Instruction
from hlod_compiler.hlo.shapes import NARROW_FLOATS
from hlod_compiler.kernels import complex_math
from hlod_compiler.kernels.conversions import (
    convert,
    convert_number,
    in_total_order,
    reduce_precision,
    to_bits,
    wrapped,
)
from hlod_compiler.kernels.numbers import Complex, Element, Number, loop, numbers_in, select, where, widest

Emitters = dict[str, Callable[..., Any]]


def evaluate(op: Instruction, operands: Sequence[Element]) -> Element:
    if op.opcode in _WITH_ATTRIBUTES:
        return _WITH_ATTRIBUTES[op.opcode](op, *operands)
    return apply(op.opcode, *operands)


def apply(opcode: str, *operands: Any) -> Element:
    first: Element = operands[0]
    result: Element
    if isinstance(first, Complex):
        result = complex_math.EMITTERS[opcode](*operands)
    elif first.dtype in NARROW_FLOATS and opcode not in _WITHOUT_WIDENING:
        wide = _FLOAT[opcode](*[convert_number(x, "f32") for x in operands])
        result = wide if wide.kind == "pred" else convert_number(wide, first.dtype)
    elif first.kind == "float":
        result = _FLOAT[opcode](*operands)
    else:
        result = wrapped((_PRED if first.kind == "pred" else _INTEGER)[opcode](*operands), first.dtype)
    return result


def _compare(op: Instruction, x: Element, y: Element) -> Number:
    direction = op.attrs["direction"]
    if isinstance(x, Complex) and isinstance(y, Complex):
        return complex_math.compare(x, _RELATIONS[direction], y)
    x, y = numbers_in([x, y])
    if x.kind == "float" and op.attrs["order"] == "TOTAL":
        x, y = in_total_order(x), in_total_order(y)
    elif x.dtype in NARROW_FLOATS:
        x, y = convert_number(x, "f32"), convert_number(y, "f32")
    return _RELATIONS[direction](x, y)


def _guarded_divisor(x: Number, y: Number) -> Number:
    """Returns the divisor, or 1 in place of one on which the machine would trap."""
    if y.constant not in (None, 0, -1):
        return y
    traps = y.eq(0) | x.eq(-(1 << x.bits - 1)) & y.eq(-1) if x.kind == "signed" else y.eq(0)
    return where(traps, 1, y)


def _shifted(shift: Callable[[Number, Number], Number], x: Number, amount: Number) -> Number:
    """Shifts as HLO does, where a shift by the type's width or more gives zero."""
    if amount.constant is not None and 0 <= amount.constant < x.bits:
        return shift(x, amount)
    return where(to_bits(amount) < x.bits, shift(x, amount & x.bits - 1), 0)


def _shift_right_arithmetic(x: Number, amount: Number) -> Number:
    signed = wrapped(x.reinterpreted(f"s{x.bits}"), f"s{x.bits}")
    is_short = amount.constant is not None and 0 <= amount.constant < x.bits
    return (signed >> (amount if is_short else to_bits(amount).min(x.bits - 1))).reinterpreted(x.dtype)


def _high_half_of_product(x: Number, y: Number) -> Number:
    double = f"{x.dtype[0]}{max(2 * x.bits, 8)}"
    return (x.resized(double) * y.resized(double) >> x.bits).resized(x.dtype)


def _integer_power(x: Number, exponent: Number) -> Number:
    def square(_: Number, carried: list[Element]) -> list[Element]:
        product, base, rest = numbers_in(carried)
        return [where((rest & 1).ne(0), product * base, product), base * base, rest >> 1]

    steps, start = Number.of(x.builder, x.bits, "index"), [x.like(1), x, to_bits(exponent)]
    power = numbers_in(loop(steps, start, square, widest(start)))[0]
    return where((exponent < 0) & abs(x).ne(1), 0, power) if x.kind == "signed" else power


def _library(function: str) -> Callable[..., Number]:
    return lambda x, *others: x.math(function, *others)


_RELATIONS: dict[str, Callable[[Number, Number], Number]] = {
    "EQ": Number.eq,
    "NE": Number.ne,
    "LT": Number.__lt__,
    "LE": Number.__le__,
    "GT": Number.__gt__,
    "GE": Number.__ge__,
}
_WITH_ATTRIBUTES: dict[str, Callable[..., Element]] = {
    "compare": _compare,
    "convert": lambda op, x: convert(x, op.dtype),
    "reduce-precision": lambda op, x: reduce_precision(x, op.attrs["exponent_bits"], op.attrs["mantissa_bits"]),
    "select": lambda _, condition, then, otherwise: select(condition, then, otherwise),
    "clamp": lambda _, low, x, high: apply("minimum", apply("maximum", low, x), high),
}
# GPUs do these on pairs of f16 or bf16, to the same bits as by way of f32.
_WITHOUT_WIDENING = ("add", "subtract", "multiply", "maximum", "minimum")
_ORDERED: Emitters = {"maximum": Number.max, "minimum": Number.min}
_ARITHMETIC: Emitters = {
    **_ORDERED,
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "negate": operator.neg,
    "abs": abs,
}
_LOGIC: Emitters = {"and": operator.and_, "or": operator.or_, "xor": operator.xor, "not": operator.invert}
_PRED: Emitters = {**_ORDERED, **_LOGIC, "add": operator.or_, "multiply": operator.and_}
_INTEGER: Emitters = {
    **_ARITHMETIC,
    **_LOGIC,
    "divide": lambda x, y: where(y.eq(0), -1, x / _guarded_divisor(x, y)),
    "remainder": lambda x, y: where(y.eq(0), x, x % _guarded_divisor(x, y)),
    "power": _integer_power,
    "fma": lambda x, y, z: x * y + z,
    "mulhi": _high_half_of_product,
    "sign": lambda x: (x.max(-1) if x.kind == "signed" else x).min(1),
    "shift-left": lambda x, amount: _shifted(operator.lshift, x, amount),
    "shift-right-logical": lambda x, amount: _shifted(operator.rshift, to_bits(x), amount).reinterpreted(x.dtype),
    "shift-right-arithmetic": _shift_right_arithmetic,
    "popcnt": lambda x: to_bits(x).math("ctpop").reinterpreted(x.dtype),
    "count-leading-zeros": lambda x: (to_bits(x).math("ctlz") - max(8 - x.bits, 0)).reinterpreted(x.dtype),
}
_SAME_NAME = (
    "ceil floor sqrt rsqrt cbrt exp2 log log2 erf fma atan2 tan asin acos atan sinh cosh tanh asinh acosh atanh"
)
_FLOAT: Emitters = {
    **_ARITHMETIC,
    **{name: _library(name) for name in _SAME_NAME.split()},
    "divide": operator.truediv,
    "remainder": operator.mod,
    "power": _library("powf"),
    "exponential": _library("exp"),
    "exponential-minus-one": _library("expm1"),
    "log-plus-one": _library("log1p"),
    "sine": _library("sin"),
    "cosine": _library("cos"),
    "round-nearest-afz": _library("round"),
    "round-nearest-even": _library("roundeven"),
    "logistic": lambda x: 1 / (1 + (-x).math("exp")),
    "sign": lambda x: where(abs(x) > 0, x.like(1).math("copysign", x), x),
    "is-finite": lambda x: abs(x) < math.inf,
    "real": lambda x: x,
    "imag": lambda x: x.like(0),
    "complex": Complex,
}
