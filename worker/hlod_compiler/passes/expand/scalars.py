"""Unrolls a reducer, comparator or mapped computation into scalar ops, which a kernel can run for each element.

A small array in one becomes a NumPy array of scalar instructions, so that NumPy does the data movement.
"""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np

from hlod_compiler.hlo import build
from hlod_compiler.hlo.combiners import is_pointwise
from hlod_compiler.hlo.graph import Computation, Instruction, postorder
from hlod_compiler.hlo.literals import array_of
from hlod_compiler.hlo.ops import ELEMENTWISE
from hlod_compiler.hlo.shapes import Shape, inverse, other_dimensions
from hlod_compiler.options import Limits
from hlod_ir.diagnostics import NOWHERE, Fault, require

Value = Any  # a NumPy array of scalar instructions, or a list of values for a tuple
_MOST_ELEMENTS = 256


def scalarized(computation: Computation, limits: Limits) -> Computation:
    if all(_is_scalar(op) or (op is computation.root and op.opcode == "tuple") for op in computation.instructions()):
        return computation
    parameters = [parameter.copy(()) for parameter in computation.parameters]
    results = _Unroller(limits.instructions).call(computation, [np.array(parameter) for parameter in parameters])
    root = build.assemble(computation.root.shape, (leaf.item() for leaf in _leaves(results)))
    for op in postorder([root]):
        op.location = computation.root.location if op.location is NOWHERE else op.location
    return Computation(computation.name, parameters, root)


def _is_scalar(op: Instruction) -> bool:
    return not op.dims and (op.opcode in ("parameter", "constant") or (is_pointwise(op) and op.opcode != "copy"))


def _leaves(value: Value) -> list[Value]:
    return [leaf for part in value for leaf in _leaves(part)] if isinstance(value, list) else [value]


def _each(make: Callable[..., Instruction], *arrays: Value) -> Value:
    return np.asarray(np.frompyfunc(make, len(arrays), 1)(*arrays), object)


def _select(condition: Value, chosen: Value, other: Value) -> Value:
    if isinstance(chosen, list):
        return [_select(condition, *pair) for pair in zip(chosen, other, strict=True)]
    return _each(lambda *operands: build.op("select", *operands), condition, chosen, other)


def _pick(index: Instruction, choices: Sequence[Value]) -> Value:
    """Returns the choice at `index`, which is clamped."""
    wide = build.convert(index, "s64" if index.shape.kind == "signed" else "u64")
    picked = choices[0]
    for number, choice in enumerate(choices[1:], 1):
        picked = _select(np.array(build.compare(wide, "GE", number)), choice, picked)
    return picked


def _constant(op: Instruction) -> Value:
    values = array_of(op.attrs["literal"], op.shape)
    scalars = [op.copy((), Shape(op.dtype), literal=value.tobytes()) for value in values.flat]
    return np.array(scalars, object).reshape(op.dims)


def _broadcast(op: Instruction, x: Value) -> Value:
    dimensions = op.attrs["dimensions"]
    ordered = x.transpose(inverse(dimensions))
    return np.broadcast_to(np.expand_dims(ordered, other_dimensions(op.shape.rank, dimensions)), op.dims)


def _dynamic_slice(op: Instruction, x: Value, *starts: Value) -> Value:
    for d, (start, size) in enumerate(zip((s for part in starts for s in part.flat), op.dims, strict=True)):
        x = _pick(start, [x.take(range(first, first + size), d) for first in range(x.shape[d] - size + 1)])
    return x


_MOVES: dict[str, Callable[..., Value]] = {
    "constant": _constant,
    "iota": lambda op: _each(lambda i: build.constant(op.dtype, i), np.indices(op.dims)[op.attrs["iota_dimension"]]),
    "tuple": lambda _, *parts: list(parts),
    "get-tuple-element": lambda op, parts: parts[op.attrs["index"]],
    **dict.fromkeys(("copy", "opt-barrier", "domain"), lambda _, x: x),
    "reshape": lambda op, x: x.reshape(op.dims),
    "broadcast": _broadcast,
    "transpose": lambda op, x: x.transpose(op.attrs["dimensions"]),
    "reverse": lambda op, x: np.asarray(np.flip(x, op.attrs["dimensions"])),
    "slice": lambda op, x: x[(*(slice(*part) for part in op.attrs["slice"]), ...)],
    "concatenate": lambda op, *parts: np.concatenate(parts, op.attrs["dimensions"][0]),
    "dynamic-slice": _dynamic_slice,
}


class _Unroller:
    def __init__(self, budget: int) -> None:
        self.budget = budget

    def call(self, computation: Computation, arguments: Sequence[Value]) -> Value:
        values = dict(zip(computation.parameters, arguments, strict=True))
        for op in computation.instructions()[len(values) :]:
            self.budget -= op.shape.size * sum(operand.shape.size for operand in op.operands[:1])
            is_small = op.shape.size <= _MOST_ELEMENTS and self.budget > 0
            require(is_small, f"a reducer or comparator runs for each element, and {op.shape} is too large for that")
            values[op] = self.value(op, [values[operand] for operand in op.operands])
        return values[computation.root]

    def value(self, op: Instruction, operands: list[Value]) -> Value:
        if op.opcode in _MOVES:
            return _MOVES[op.opcode](op, *operands)
        if op.opcode in ELEMENTWISE or is_pointwise(op):
            return _each(lambda *scalars: op.copy(scalars, Shape(op.dtype)), *operands)
        if op.opcode == "conditional":
            return self.conditional(op, *operands)
        if op.opcode == "reduce" and op.shape.is_array:
            return self.reduce(op, *operands)
        raise Fault(f"a reducer or comparator cannot hold a {op.opcode}: use elementwise ops")

    def conditional(self, op: Instruction, index: Value, *arguments: Value) -> Value:
        """Computes every branch and selects one result, which is safe since no op traps."""
        results = [self.call(branch, [argument]) for branch, argument in zip(op.callees, arguments, strict=True)]
        if op.operands[0].dtype == "pred":
            return _select(index, *results)
        return _pick(build.convert(index.item(), "u32"), results)  # a negative index takes the last branch

    def reduce(self, op: Instruction, x: Value, initial: Value) -> Value:
        def combine(total: Value, scalar: Instruction) -> Value:
            return self.call(op.attrs["to_apply"], [total, np.array(scalar)])

        rows = x.transpose(other_dimensions(x.ndim, op.attrs["dimensions"]) + op.attrs["dimensions"])
        totals = [reduce(combine, rows[(*index, ...)].flat, initial).item() for index in np.ndindex(op.dims)]
        return np.array(totals, object).reshape(op.dims)
