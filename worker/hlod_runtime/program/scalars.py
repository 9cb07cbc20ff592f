"""Integers on the host that are known only during a run. Calling one reads it."""

from collections.abc import Callable
from typing import NamedTuple

Reader = Callable[[], int]


class Variable:
    """An integer that a step sets during a run."""

    def __init__(self) -> None:
        self.value = 0

    def __call__(self) -> int:
        return self.value


class Expression(NamedTuple):
    function: Callable[[int, int], int]
    lhs: int | Reader
    rhs: int | Reader

    def __call__(self) -> int:
        function, lhs, rhs = self
        return function(lhs() if callable(lhs) else lhs, rhs() if callable(rhs) else rhs)


def reader(scalar: int | Reader) -> Reader:
    return scalar if callable(scalar) else lambda: scalar
