"""Represents positions in arrays symbolically, as sums of multiples of atoms. An atom lies between 0 and its `high`.

Taking a position apart into coordinates and putting it together again gives the same sum. That is how a kernel learns
that neighbouring lanes read neighbouring elements, and that two readers of a value want the same element.
"""

import math
from collections.abc import Iterable, Sequence
from functools import cache
from typing import NamedTuple

from hlod_ir.core import Value
from hlod_ir.types import strides_of


class Variable(NamedTuple):
    value: Value | None  # None for the number of the lane
    high: int
    lanes: int  # 1 if it is the same in every lane


class Digit(NamedTuple):
    """An atom that stands for `base // divisor % modulus`."""

    base: "Index"
    divisor: int
    modulus: int | None
    high: int
    lanes: int


class Confined(NamedTuple):
    """An atom that stands for its base, or for the nearer of 0 and `high` where the base lies outside them."""

    base: "Index"
    high: int
    lanes: int


Atom = Variable | Digit | Confined
Term = tuple[Atom, int]


class Index:
    __slots__ = ("_hash", "constant", "high", "lanes", "low", "terms")

    def __init__(self, terms: Sequence[Term] = (), constant: int = 0) -> None:
        """Makes the sum of the terms and the constant. The terms must come in falling order of their factors' sizes."""
        low, high, lanes = constant, constant, 1
        for atom, factor in terms:
            if factor > 0:
                high += atom.high * factor
            else:
                low += atom.high * factor
            if atom.lanes > 1:
                lanes = atom.lanes
        self.terms, self.constant, self.low, self.high, self.lanes = tuple(terms), constant, low, high, lanes
        self._hash = 0

    def __hash__(self) -> int:
        self._hash = self._hash or hash((self.terms, self.constant))
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Index) and self.constant == other.constant and self.terms == other.terms

    def __add__(self, other: "Index | int") -> "Index":
        if isinstance(other, int):
            return Index(self.terms, self.constant + other) if other else self
        if not other.terms or not self.terms:
            return other + self.constant if other.terms else self + other.constant
        return weighted_sum([(self, 1), (other, 1)])

    def __sub__(self, other: "Index | int") -> "Index":
        return self + other * -1

    def __mul__(self, factor: int) -> "Index":
        if factor in (0, 1):
            return self if factor else ZERO
        return Index([(atom, own * factor) for atom, own in self.terms], self.constant * factor)

    def __floordiv__(self, divisor: int) -> "Index":
        return divmod(self, divisor)[0]

    def __mod__(self, divisor: int) -> "Index":
        return divmod(self, divisor)[1]

    def __divmod__(self, divisor: int) -> tuple["Index", "Index"]:
        """Divides an index that is a position, and so is never negative."""
        if divisor == 1:
            return self, ZERO
        if self.low >= 0 and self.high < divisor:
            return ZERO, self
        whole = Index([(atom, n // divisor) for atom, n in self.terms if n % divisor == 0], self.constant // divisor)
        rest = Index([term for term in self.terms if term[1] % divisor], self.constant % divisor)
        if rest.low < 0:
            return _digit(self, divisor, None), _digit(self, 1, divisor)
        if rest.high < divisor:
            return whole, rest
        # Small terms that cannot carry into the large ones, the lane above all, stay out of the division.
        unit = divisor
        for count, (_, factor) in enumerate(rest.terms, 1):
            unit = math.gcd(unit, factor)
            small = Index(rest.terms[count:], rest.constant % unit)
            if small.low >= 0 and small.high < unit:
                break
        large = Index([(atom, factor // unit) for atom, factor in rest.terms[:count]], rest.constant // unit)
        return whole + _digit(large, divisor // unit, None), _digit(large, 1, divisor // unit) * unit + small

    def first_lane(self) -> "Index | None":
        """Returns the position of lane 0, if the other lanes follow it one by one."""
        if self.lanes == 1:
            return None
        uniform = [term for term in self.terms if term[0].lanes == 1]
        follows = len(uniform) == len(self.terms) - 1 and lane(self.lanes).terms[0] in self.terms
        return Index(uniform, self.constant) if follows else None

    def chunk(self) -> "Index | None":
        """Returns the n for which the lanes are at n * lanes, n * lanes + 1 and so on, if there is one."""
        first, lanes = self.first_lane(), self.lanes
        if first is None or first.constant % lanes or any(factor % lanes for _, factor in first.terms):
            return None
        return Index([(atom, factor // lanes) for atom, factor in first.terms], first.constant // lanes)

    def confined(self, size: int) -> "Index":
        """Returns an index that equals this one wherever this lies in [0, size), and that always lies there."""
        if self.low >= 0 and self.high < size:
            return self
        if size <= 1 or self.high <= 0 or self.low >= size:
            return ZERO
        if size % self.lanes == 0 and (chunk := self.chunk()):
            return chunk.confined(size // self.lanes) * self.lanes + lane(self.lanes)
        return _index_of_atom(Confined(self, min(size - 1, self.high), self.lanes))


ZERO = Index()


@cache
def lane(lanes: int) -> Index:
    return _index_of_atom(Variable(None, lanes - 1, lanes))


def variable(value: Value, size: int) -> Index:
    """Makes the index of a value that is known to lie in [0, size)."""
    return _index_of_atom(Variable(value, size - 1, value.type.size))


def coordinates(position: Index, dims: Sequence[int]) -> list[Index]:
    """Splits a row-major position into one coordinate for each dimension."""
    found = []
    for size in dims[:0:-1]:
        position, coordinate = divmod(position, size)
        found.append(coordinate)
    return [position if dims[0] > 1 else ZERO, *found[::-1]] if dims else []


def position_of(at: Iterable[Index], dims: Sequence[int]) -> Index:
    return weighted_sum(zip(at, strides_of(dims), strict=True))


def weighted_sum(parts: Iterable[tuple[Index, int]]) -> Index:
    factors: dict[Atom, int] = {}
    constant = 0
    for index, weight in parts:
        constant += index.constant * weight
        for atom, factor in index.terms:
            factors[atom] = factors.get(atom, 0) + factor * weight
    terms = [term for term in factors.items() if term[1]]
    digits = {(atom.base, atom.divisor, n): atom for atom, n in terms if type(atom) is Digit} if len(terms) > 1 else {}
    for (base, divisor, factor), low in digits.items():
        if low.modulus and (high := digits.get((base, divisor * low.modulus, factor * low.modulus))):
            del factors[low], factors[high]
            joined = _digit(base, divisor, high.modulus and high.modulus * low.modulus)
            return weighted_sum([(Index(list(factors.items()), constant), 1), (joined, factor)])
    return Index(sorted(terms, key=lambda term: -abs(term[1])), constant)


def _index_of_atom(atom: Atom) -> Index:
    return Index([(atom, 1)]) if atom.high > 0 else ZERO


def _digit(base: Index, divisor: int, modulus: int | None) -> Index:
    inner = base.terms[0][0] if len(base.terms) == 1 and base.terms[0][1] == 1 and not base.constant else None
    if isinstance(inner, Digit) and (inner.modulus or 0) % (divisor * (modulus or 1)) == 0:
        modulus = modulus or (inner.modulus and inner.modulus // divisor)
        base, divisor = inner.base, inner.divisor * divisor
    high = base.high // divisor
    if modulus and high >= modulus:
        return _index_of_atom(Digit(base, divisor, modulus, modulus - 1, base.lanes))
    return base if divisor == 1 else _index_of_atom(Digit(base, divisor, None, high, base.lanes))
