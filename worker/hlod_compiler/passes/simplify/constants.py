"""Folds constants: one repeated value becomes a broadcast scalar, and arithmetic on scalars is done now.

Only what IEEE 754 defines exactly is folded, so a result does not depend on whether its operands were constants.
"""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hlod_compiler.hlo import build
from hlod_compiler.hlo.combiners import extremes
from hlod_compiler.hlo.graph import Instruction
from hlod_compiler.hlo.literals import array_of
from hlod_compiler.hlo.shapes import ELEMENT_TYPES, Shape
from hlod_compiler.passes.rewrite import Rule
from hlod_runtime.dtypes import DTYPES

_LARGEST_COPIED = 1 << 12  # bytes; a larger constant is stored once, and rearranged when the program runs

_EXACT: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in ("add", "subtract", "multiply", "maximum", "minimum", "sqrt", "abs")},
    **{name: getattr(np, f"bitwise_{name}") for name in ("and", "or", "xor", "not")},
    "divide": np.true_divide,
    "negate": np.negative,
}
_ON_INTEGERS: dict[str, Callable[..., Any]] = {
    **{name: _EXACT[name] for name in ("add", "subtract", "multiply", "maximum", "minimum", "negate")},
    "select": np.where,
    "convert": np.asarray,
}
_DIRECTIONS = {
    "EQ": np.equal,
    "NE": np.not_equal,
    "LT": np.less,
    "LE": np.less_equal,
    "GT": np.greater,
    "GE": np.greater_equal,
}
_MOVES: dict[str, Callable[[Instruction, Any], Any]] = {
    "reshape": lambda _, values: values,
    "transpose": lambda op, values: values.transpose(op.attrs["dimensions"]),
    "reverse": lambda op, values: np.flip(values, op.attrs["dimensions"]),
    "slice": lambda op, values: values[tuple(slice(*part) for part in op.attrs["slice"])],
}


def splat_value(x: Instruction) -> Any:
    """Returns the Python number in every element of `x`, or None if there is no such constant."""
    scalar = x.operands[0] if x.opcode == "broadcast" else x
    if scalar.opcode != "constant" or scalar.shape.dims:
        return None
    return np.frombuffer(scalar.attrs["literal"], DTYPES[scalar.shape.dtype]).item()


def evaluate_integers(
    ops: Iterable[Instruction], known: Mapping[Instruction, NDArray[Any]]
) -> dict[Instruction, NDArray[Any]]:
    """Extends `known` to those of the ops that are plain arithmetic on scalar integers. A value may be many at once."""
    values = dict(known)
    for op in ops:
        if op.dims or op.dtype not in ("pred", "s32", "s64", "u32") or not all(x in values for x in op.operands):
            continue
        operands = [values[x] for x in op.operands]
        if op.opcode == "constant":
            values[op] = array_of(op.attrs["literal"], op.shape)
        elif op.opcode == "compare":
            values[op] = _DIRECTIONS[op.attrs["direction"]](*operands)
        elif op.opcode in _ON_INTEGERS:
            with np.errstate(all="ignore"):
                values[op] = np.asarray(_ON_INTEGERS[op.opcode](*operands)).astype(DTYPES[op.dtype])
    return values


def _repeated_value(op: Instruction) -> Instruction | None:
    if not op.dims or not op.shape.size:
        return None
    literal, width = op.attrs["literal"], ELEMENT_TYPES[op.dtype].nbytes
    if literal[-width:] != literal[:width] or literal != literal[:width] * op.shape.size:
        return None
    return build.broadcast(op.copy((), Shape(op.dtype), literal=literal[:width]), op.dims)


def _rearranged(op: Instruction) -> Instruction | None:
    (x,) = op.operands
    if x.opcode != "constant" or not x.dims or op.shape.nbytes > _LARGEST_COPIED:
        return None
    return x.copy((), op.shape, literal=_MOVES[op.opcode](op, array_of(x.attrs["literal"], x.shape)).tobytes())


def _scalars(op: Instruction) -> list[Any] | None:
    """Returns the operands' values, if all are real, finite scalar constants of a type that NumPy computes in."""
    if any(x.opcode != "constant" or x.shape.kind == "complex" for x in op.operands):
        return None
    values = [array_of(x.attrs["literal"], x.shape) for x in op.operands]
    is_plain = all(ELEMENT_TYPES[x.dtype].bits not in (2, 4) for x in op.operands)
    return values if is_plain and all(math.isfinite(value.item()) for value in values) else None


def _arithmetic(op: Instruction) -> Instruction | None:
    if op.shape.dims or not (values := _scalars(op)):
        return None
    is_float = op.shape.kind == "float"
    if not any(values) and op.opcode in ("maximum", "minimum") if is_float else op.opcode == "divide":
        return None  # NumPy does not order the two zeros, nor divide integers as HLO does
    with np.errstate(all="ignore"):
        return _folded(op, _EXACT[op.opcode](*values))


def _comparison(op: Instruction) -> Instruction | None:
    values = _scalars(op) if not op.shape.dims and op.attrs["order"] == "PARTIAL" else None
    return _folded(op, _DIRECTIONS[op.attrs["direction"]](*values)) if values else None


def _conversion(op: Instruction) -> Instruction | None:
    """Folds a conversion that keeps its value, or rounds once to f32 or f64."""
    if op.shape.dims or not (values := _scalars(op)) or op.shape.kind == "complex":
        return None
    value, (lowest, highest) = values[0].item(), extremes(op.dtype)
    if not lowest <= value <= highest:
        return None
    converted = build.constant(op.dtype, value if op.shape.kind == "float" else int(value))
    rounds_once = op.dtype in ("f32", "f64") and abs(value) <= 1 << 53
    return converted if rounds_once or splat_value(converted) == value else None


def _folded(op: Instruction, result: Any) -> Instruction | None:
    return None if result != result else build.constant(op.dtype, result)  # a NaN's bits depend on the machine


RULES: dict[str, Rule] = {
    "constant": _repeated_value,
    " ".join(_MOVES): _rearranged,
    " ".join(_EXACT): _arithmetic,
    "compare": _comparison,
    "convert": _conversion,
    "iota": lambda op: build.full(op.dtype, op.dims, 0) if op.dims[op.attrs["iota_dimension"]] == 1 else None,
}
