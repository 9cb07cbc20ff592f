"""Reports the faults in a module, with their places in its text."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple


class Location(NamedTuple):
    line: int | None = None
    column: int | None = None
    instruction: str | None = None
    source: str | None = None  # `file:line` in the program that produced the module
    path: tuple[int, ...] = ()  # its place in the module's structure, which no renaming changes


NOWHERE = Location()


class Diagnostic(NamedTuple):
    location: Location
    message: str

    def __str__(self) -> str:
        line, column, instruction, *_ = self.location
        return f"{line}:{column}: {instruction}: {self.message}" if instruction else f"{line}:{column}: {self.message}"


class Fault(Exception):
    """One op is wrong, and the message says how. Whoever walks the ops adds the location, with `Faults.at`."""


class InvalidModule(Exception):
    """A module has faults. `diagnostics` lists all that were found, in the order of its lines."""

    def __init__(self, diagnostics: Iterable[Diagnostic]) -> None:
        # A line that was inlined in several places is reported once.
        distinct = dict.fromkeys(Diagnostic(location._replace(path=()), message) for location, message in diagnostics)
        self.diagnostics = sorted(distinct, key=lambda found: found.location.line or 0)
        super().__init__(self.diagnostics)

    def __str__(self) -> str:
        return "\n".join(map(str, self.diagnostics))


def require(condition: object, message: str) -> None:
    if not condition:
        raise Fault(message)


class Faults:
    """Gathers faults, so that a user learns of all of them at once."""

    MAX_COUNT = 100

    def __init__(self) -> None:
        self.found: list[Diagnostic] = []

    def add(self, location: Location, message: str) -> None:
        self.found.append(Diagnostic(location, f"{message} (from {location.source})" if location.source else message))
        if len(self.found) >= self.MAX_COUNT:
            self.raise_any()

    @contextmanager
    def at(self, location: Location) -> Iterator[None]:
        try:
            yield
        except Fault as fault:
            self.add(location, str(fault))

    def raise_any(self) -> None:
        if self.found:
            raise InvalidModule(self.found)
