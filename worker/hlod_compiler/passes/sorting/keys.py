"""Reads a comparator as the list of keys that it sorts by, and writes such a list as a comparator.

A comparator is any function of two elements, and need not be an order at all. One that is known to compare keys is an
order, which merging and selecting rely on.
"""

import math
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from hlod_compiler.hlo import build
from hlod_compiler.hlo.combiners import extremes, is_pointwise
from hlod_compiler.hlo.graph import Computation, Instruction, postorder
from hlod_compiler.hlo.ops import INEXACT
from hlod_compiler.hlo.shapes import ELEMENT_TYPES, STORAGE_FLOATS, Shape
from hlod_compiler.passes.simplify.constants import splat_value

_MOST_KEYS = 8


class Key(NamedTuple):
    """A key is a function of one element of each operand. Later keys decide only where the earlier ones tie."""

    value: Instruction  # over the comparator's parameters of either side: 2n and 2n + 1 both stand for operand n
    descending: bool = False
    total: bool = False  # whether floats are in IEEE 754's total order; otherwise zeros tie, and NaNs are greatest

    @classmethod
    def of_operand(cls, number: int, dtype: str) -> "Key":
        return cls(build.parameter(2 * number, Shape(dtype)))

    @property
    def operands(self) -> set[int]:
        return {op.attrs["number"] // 2 for op in postorder([self.value]) if op.opcode == "parameter"}

    def reversed(self) -> "Key":
        return self._replace(descending=not self.descending)

    def applied_to(self, operands: Sequence[Instruction] | dict[int, Instruction], dims: Sequence[int]) -> Instruction:
        """Gives the key of each element of the operands, which are arrays of these dimensions."""
        copies: dict[Instruction, Instruction] = {}
        for op in postorder([self.value]):
            if op.opcode == "parameter":
                copies[op] = operands[op.attrs["number"] // 2]
            elif op.opcode == "constant":
                copies[op] = build.broadcast(op.copy(()), dims)
            else:
                copies[op] = op.copy([copies[x] for x in op.operands], Shape(op.dtype, tuple(dims)))
        return copies[self.value]

    def integral(self) -> "Key":
        """Gives a key that has the same order, and whose values are integers that ascend."""
        x = self.value
        if x.shape.kind == "float":
            x = _in_total_order(x if self.total else _canonical(x))
        return Key(build.op("not", x) if self.descending else x)

    def as_integers(self, operands: Sequence[Instruction]) -> Instruction:
        return self.integral().applied_to(operands, operands[0].dims)


def keys_of(comparator: Computation) -> list[Key] | None:
    """Gives the keys of a comparator that compares one key, or several in turn, and None for any other."""
    order = comparator.instructions()
    if not all(not op.dims and (op.opcode in ("parameter", "constant") or is_pointwise(op)) for op in order):
        return None
    return _Reader(order).keys(comparator.root, _MOST_KEYS)


def comparator_of(keys: Sequence[Key], dtypes: dict[int, str]) -> Computation:
    """Gives a strict order by the keys, for a sort of those operands whose numbers and types are in `dtypes`."""

    def compare(*pairs: Instruction) -> Instruction:
        left, right = (dict(zip(dtypes, pairs[side::2], strict=True)) for side in (0, 1))
        return is_before(keys, left, right)

    return build.computation("compare", [Shape(dtype) for dtype in dtypes.values() for _ in "lr"], compare)


def is_before(keys: Sequence[Key], left: dict[int, Instruction], right: dict[int, Instruction]) -> Instruction:
    """Says whether one element goes before another. Each has a scalar for each operand that the keys read."""
    key, *rest = keys
    a, b = (key.applied_to(side, ()) for side in ((right, left) if key.descending else (left, right)))
    if a.shape.kind == "float" and not key.total:
        less, may_tie = _is_less_with_nans_last(a, b), build.op("not", _is_less_with_nans_last(b, a))
    else:
        order = "TOTAL" if key.total else "PARTIAL"
        less, may_tie = (build.op("compare", a, b, direction=direction, order=order) for direction in ("LT", "EQ"))
    return build.op("or", less, build.op("and", may_tie, is_before(rest, left, right))) if rest else less


def _is_less_with_nans_last(a: Instruction, b: Instruction) -> Instruction:
    return build.op("and", build.op("not", build.compare(a, "GE", b)), build.compare(a, "EQ", a))


def _canonical(x: Instruction) -> Instruction:
    one_zero = build.apply("select", build.compare(x, "EQ", 0), 0, x)
    return build.apply("select", build.compare(x, "NE", x), math.nan, one_zero)


def _in_total_order(x: Instruction) -> Instruction:
    x = build.convert(x, "bf16") if x.dtype in STORAGE_FLOATS else x
    bits = build.op("bitcast-convert", x, shape=Shape(f"s{ELEMENT_TYPES[x.dtype].bits}", x.dims))
    return build.op("select", build.compare(bits, "LT", 0), build.apply("xor", bits, extremes(bits.dtype)[1]), bits)


class _Reader:
    """Gives each op a number that it shares with its mirror image, which does the same to the other element."""

    def __init__(self, order: Sequence[Instruction]) -> None:
        self.forms: dict[Instruction, int] = {}
        self.sides: dict[Instruction, set[int]] = {}
        known: dict[Hashable, int] = {}
        for op in order:
            if op.opcode == "parameter":
                form, self.sides[op] = op.attrs["number"] // 2, {op.attrs["number"] % 2}
            else:
                form = (op.opcode, op.dtype, *op.attrs.values(), *[self.forms[x] for x in op.operands])
                self.sides[op] = {side for x in op.operands for side in self.sides[x]}
            self.forms[op] = known.setdefault(form, len(known))

    def keys(self, op: Instruction, most: int) -> list[Key] | None:
        if key := self._key(op, ("LT", "GT", "LE", "GE")):
            return [key]
        for first, test, direction, rest in _choices(op) if most > 1 else ():
            key, tie = self._key(first, ("LT", "GT")), self._key(test, (direction,))
            if key and tie and (self.forms[key.value], key.total) == (self.forms[tie.value], tie.total):
                others = self.keys(rest, most - 1)
                return others and [key, *others]
        return None

    def _key(self, op: Instruction, directions: Sequence[str]) -> Key | None:
        if op.opcode != "compare" or op.attrs["direction"] not in directions:
            return None
        x, y = op.operands
        is_mirrored = self.forms[x] == self.forms[y] and [self.sides[x], self.sides[y]] in ([{0}, {1}], [{1}, {0}])
        if not is_mirrored or x.shape.kind == "complex" or _may_contract(x):
            return None
        descending = op.attrs["direction"].startswith("G") == (self.sides[x] == {0})
        total = x.shape.kind == "float" and op.attrs["order"] == "TOTAL"
        plain = _before_canonical(x) if total else None
        return Key(plain, descending) if plain else Key(x, descending, total)


def _may_contract(value: Instruction) -> bool:
    """Says whether a key may have two values, as its product and sum become one FMA in one place and not in another."""
    inexact = [op for op in postorder([value]) if op.shape.kind in INEXACT]
    opcodes = {op.opcode for op in inexact}
    has_complex_arithmetic = any(op.shape.kind == "complex" and op.operands for op in inexact)
    return has_complex_arithmetic or ("multiply" in opcodes and not opcodes.isdisjoint(("add", "subtract")))


def _choices(op: Instruction) -> list[tuple[Instruction, Instruction, str, Instruction]]:
    """Lists the ways to read an op as a comparison, a test for a tie with its direction, and what breaks the tie."""
    if op.opcode == "select":
        test, then, otherwise = op.operands
        return [(otherwise, test, "EQ", then), (then, test, "NE", otherwise)]
    return [
        (first, test, "EQ", rest)
        for first, second in (op.operands, op.operands[::-1]) * (op.opcode == "or")
        for test, rest in (second.operands, second.operands[::-1]) * (second.opcode == "and")
    ]


def _before_canonical(op: Instruction) -> Instruction | None:
    """Gives x if the op is x with one positive NaN for all NaNs and one zero for both, which is how JAX sorts."""
    if op.opcode != "select" or op.operands[2].opcode != "select":
        return None
    (is_nan, nan, _), (is_zero, zero, x) = op.operands, op.operands[2].operands
    tests = [(test.attrs.get("direction"), test.attrs.get("order"), *test.operands) for test in (is_nan, is_zero)]
    if tests != [("NE", "PARTIAL", x, x), ("EQ", "PARTIAL", x, zero)] or splat_value(zero) != 0:
        return None
    value = splat_value(nan)
    return x if value is not None and math.isnan(value) and math.copysign(1, value) > 0 else None
