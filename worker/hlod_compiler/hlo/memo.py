"""Remembers the results of pure functions of shapes and attributes, which a model's layers ask for again and again."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, TypeVar, cast

F = TypeVar("F", bound=Callable[..., Any])

_MOST_RESULTS = 1 << 12  # of one function
_CLEARERS: list[Callable[[], None]] = []


def memoized(function: F) -> F:
    """Keeps a function's results until the next module is parsed. Callers must not change them.

    Arguments that compare equal share a result, so it does not suit floats or booleans among integers: 0 == -0.0.
    """
    cached = lru_cache(_MOST_RESULTS)(function)
    _CLEARERS.append(cached.cache_clear)
    return cast(F, cached)


def forget_results() -> None:
    """Empties every memo, so that a compile takes the same time and memory whatever came before it."""
    for clear in _CLEARERS:
        clear()
