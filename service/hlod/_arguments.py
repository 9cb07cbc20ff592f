"""Reads the options of `hlod.jit` that choose arguments by position or by name."""

import inspect
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Any, NamedTuple, Self


class Chosen(NamedTuple):
    """Some of a function's parameters, each by its position and by its name where it can be given either way."""

    numbers: frozenset[int]
    names: frozenset[str]

    @classmethod
    def of(
        cls, function: Callable[..., Any], option: str, argnums: int | Collection[int], argnames: str | Collection[str]
    ) -> Self:
        numbers = {argnums} if isinstance(argnums, int) else set(argnums or ())
        names = {argnames} if isinstance(argnames, str) else set(argnames or ())
        if (parameters := _parameters_of(function)) is None:
            return cls(frozenset(numbers), frozenset(names))
        kinds = {each.kind for each in parameters}
        positional = [each for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
        if inspect.Parameter.VAR_KEYWORD not in kinds and (unknown := names - {each.name for each in parameters}):
            raise TypeError(f"{option}_argnames: the function has no parameter {min(unknown)!r}")
        if inspect.Parameter.VAR_POSITIONAL not in kinds:
            if outside := numbers - set(range(-len(positional), len(positional))):
                raise ValueError(f"{option}_argnums: the function has no positional parameter {min(outside)}")
            numbers = {number % len(positional) for number in numbers}
        for number, each in enumerate(positional):
            if number in numbers or each.name in names:
                numbers.add(number)
                names = names | {each.name} if each.kind is each.POSITIONAL_OR_KEYWORD else names - {each.name}
        return cls(frozenset(numbers), frozenset(names))

    def map(self, change: Callable[[Any], Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Returns a call's arguments, with the chosen ones changed."""
        chosen = self.numbers | {number + len(args) for number in self.numbers if number < 0}
        return (
            tuple(change(value) if number in chosen else value for number, value in enumerate(args)),
            {name: change(value) if name in self.names else value for name, value in kwargs.items()},
        )


def _parameters_of(function: Callable[..., Any]) -> list[inspect.Parameter] | None:
    with suppress(TypeError, ValueError):  # as for some built-in functions
        return list(inspect.signature(function).parameters.values())
    return None
