"""Bounds the values that an op takes over a whole tile, by interval arithmetic in the kernel itself.

For the causal mask `row >= column` and the tile of rows 64 to 127 and columns 128 to 191, the comparison is false at
all four corners, so it is false throughout. Bounds may depend on the program's data, such as each sequence's length.
"""

import itertools
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import NamedTuple

from hlod_compiler.hlo.graph import Instruction
from hlod_compiler.hlo.ops import ELEMENTWISE
from hlod_compiler.kernels import elementwise
from hlod_compiler.kernels.conversions import convert_number
from hlod_compiler.kernels.emitter import Emitter
from hlod_compiler.kernels.indices import ZERO, Index, Variable, coordinates, variable
from hlod_compiler.kernels.movement import OPERAND_POSITIONS
from hlod_compiler.kernels.numbers import Element, Number, numbers_in
from hlod_compiler.kernels.positions import fold
from hlod_compiler.passes.simplify.constants import splat_value
from hlod_ir.core import Value
from hlod_ir.types import INDEX

Locate = Callable[[Index, Index], Index]  # from a row and a column of the tile to a position in some array

_MOVES = frozenset(OPERAND_POSITIONS) - {"gather"}
_MAY_WRAP = frozenset(("add", "subtract", "multiply", "negate", "convert"))
# These rise or fall with each operand while the others are fixed, so their extremes lie at the operands' extremes.
_MONOTONIC = _MAY_WRAP | {"minimum", "maximum", "select", "compare"}


class Interval(NamedTuple):
    """The bounds of a value over a tile.

    For a predicate, `low` says that it holds everywhere, and `high` that it may hold somewhere.
    """

    low: Number
    high: Number


class Intervals:
    def __init__(self, emitter: Emitter, sizes: tuple[int, int], locate: Locate) -> None:
        self.emitter, self.sizes, self.locate = emitter, sizes, locate
        self._unbounded = 0  # how often a predicate has had no better bounds than false and true
        self._is_sound = Number.of(emitter.builder, True, "pred")  # whether no bound has wrapped, or is NaN
        self._placeholders = [Value(INDEX), Value(INDEX)]
        self._offsets = [variable(value, size) for value, size in zip(self._placeholders, sizes, strict=True)]

    def of_predicate(self, op: Instruction) -> Interval:
        interval = self._of(op, self.locate)
        assert interval
        return Interval(interval.low & self._is_sound, interval.high | ~self._is_sound)

    def is_bounded(self, predicate: Instruction) -> bool:
        """Says whether the bounds can show that a predicate holds everywhere.

        Those of a stored mask of the tile's size cannot.
        """
        fresh = Intervals(self.emitter, self.sizes, self.locate)
        fresh.of_predicate(predicate)
        return not fresh._unbounded

    def _of(self, op: Instruction, locate: Locate) -> Interval | None:
        if op.shape.kind == "complex":
            return None
        key, known = (self, op, locate(*self._offsets)), self.emitter.builder.known
        if key not in known:
            known[key] = interval = self._bound(op, locate)
            for bound in interval if interval and op.shape.kind == "float" else ():
                self._is_sound &= _apply("is-finite", bound)
        found: Interval | None = known[key]
        if found or op.dtype != "pred":
            return found
        self._unbounded += 1
        return Interval(self._is_sound.like(False), self._is_sound.like(True))

    def _bound(self, op: Instruction, locate: Locate) -> Interval | None:
        axes = self._axes(op, locate(*self._offsets))
        if not axes or self._is_linear(op, locate(*self._offsets)):
            ends = [(ZERO, ZERO + (size - 1)) if axis in axes else (ZERO,) for axis, size in enumerate(self.sizes)]
            return _hull([self.emitter.number(op, locate(*corner)) for corner in itertools.product(*ends)])
        if op.opcode in _MOVES:
            return self._of(op.operands[0], lambda *at: OPERAND_POSITIONS[op.opcode](self.emitter, op, locate(*at)))
        if _is_monotonic(op):
            operands = [self._of(x, locate) for x in op.operands]
            if all(operands):
                return self._at_corners(op, list(filter(None, operands)))
        return self._scanned(op, locate, *axes) if len(axes) == 1 else None

    def _at_corners(self, op: Instruction, operands: Sequence[Interval]) -> Interval:
        corners = list(itertools.product(*operands))
        results = numbers_in(elementwise.evaluate(op, corner) for corner in corners)
        for corner, result in zip(corners, results, strict=True):
            if op.opcode in _MAY_WRAP and result.kind in ("signed", "unsigned"):
                wide = [convert_number(x, "f64") for x in corner]
                exact = wide[0] if op.opcode == "convert" else _apply(op.opcode, *wide)
                self._is_sound &= convert_number(result, "f64").eq(exact)
        low, high = _hull(results)
        if op.attrs.get("direction") not in ("EQ", "NE"):
            return Interval(low, high)
        (x_low, x_high), (y_low, y_high) = ([convert_number(end, "f64") for end in each] for each in operands)
        overlap = (x_low <= y_high) & (y_low <= x_high)
        return Interval(low, overlap) if op.attrs["direction"] == "EQ" else Interval(~overlap, high)

    def _scanned(self, op: Instruction, locate: Locate, axis: int) -> Interval:
        """Looks at every element along the one axis on which it depends, as for a padding mask or segment numbers."""

        def at(offset: Index) -> Number:
            return self.emitter.number(op, locate(*((ZERO, offset) if axis else (offset, ZERO))))

        def step(offset: Index, so_far: list[Element]) -> Interval:
            (low, high), x = numbers_in(so_far), at(offset)
            return Interval(_apply("minimum", low, x), _apply("maximum", high, x))

        return Interval(*numbers_in(fold(self.emitter.builder, self.sizes[axis], [at(ZERO)] * 2, step)))

    def _axes(self, op: Instruction, position: Index) -> frozenset[int]:
        """Says which of the tile's two axes the element at a position depends on."""
        key, known = (self, "axes", op, position), self.emitter.builder.known
        if key not in known:
            if op.opcode in _MOVES:
                known[key] = self._axes(op.operands[0], OPERAND_POSITIONS[op.opcode](self.emitter, op, position))
            elif op.opcode in ELEMENTWISE:
                known[key] = frozenset().union(*(self._axes(x, position) for x in op.operands))
            else:
                known[key] = self._axes_in(_counted(op, position) if op.opcode == "iota" else position)
        axes: frozenset[int] = known[key]
        return axes

    def _axes_in(self, index: Index) -> frozenset[int]:
        values = [atom.value for atom, _ in index.terms if isinstance(atom, Variable)]
        nested = [self._axes_in(atom.base) for atom, _ in index.terms if not isinstance(atom, Variable)]
        return frozenset(axis for axis, value in enumerate(self._placeholders) if value in values).union(*nested)

    def _is_linear(self, op: Instruction, position: Index) -> bool:
        """Says whether the op is an iota that rises or falls steadily along both of the tile's axes."""
        if op.opcode != "iota" or op.dtype not in ("s32", "s64", "u32", "u64", "f32"):
            return False
        atoms = [atom for atom, _ in _counted(op, position).terms if not isinstance(atom, Variable)]
        return not any(self._axes_in(atom.base) for atom in atoms)


def _counted(iota: Instruction, position: Index) -> Index:
    return coordinates(position, iota.dims)[int(iota.attrs["iota_dimension"])]


def _is_monotonic(op: Instruction) -> bool:
    if op.dtype == "pred" and op.opcode != "compare":
        return op.opcode in ("and", "or", "not", "select")
    return op.opcode in _MONOTONIC or (op.opcode == "divide" and (splat_value(op.operands[1]) or 0) > 0)


def _apply(opcode: str, *operands: Number) -> Number:
    return numbers_in([elementwise.apply(opcode, *operands)])[0]


def _hull(values: Sequence[Number]) -> Interval:
    distinct = list({value.value: value for value in values}.values())
    return Interval(*(reduce(partial(_apply, opcode), distinct) for opcode in ("minimum", "maximum")))
