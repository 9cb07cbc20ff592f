"""Reads tokens from a text with compiled patterns. The MLIR parser and the HLO parser are both built on it."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NoReturn, TypeVar

from hlod_ir.diagnostics import Fault, Location

T = TypeVar("T")

STRING = r'"[^"\\\n]*+(?:\\.[^"\\\n]*+)*+"'
_COMMENT = re.compile(rf"{STRING}|//[^\n]*|/\*(?s:.*?)(?:\*/|\Z)")
_NOT_NEWLINE = re.compile(r"[^\n]")
_SPACE = re.compile(r"\s*")
_NEXT_WORD = re.compile(r"[\w%.\-]{1,40}|.")


class UnexpectedToken(Fault):
    """The next token is wrong. Any other Fault is about what the scanner has just read."""


def token(pattern: str) -> re.Pattern[str]:
    """Compiles a pattern for `Scanner.match`, which also takes the white space after the token."""
    return re.compile(rf"(?:{pattern})\s*", re.ASCII)


def _blanked(found: re.Match[str]) -> str:
    text = found[0]
    if text[0] == '"':
        return text
    return _NOT_NEWLINE.sub(" ", text) if "\n" in text else " " * len(text)


class Scanner:
    """A position in a text, always at the start of a token. A syntax error is a Fault at `location()`."""

    def __init__(self, text: str, max_depth: int) -> None:
        if "//" in text or "/*" in text:
            # Comments become spaces, so that lines and columns stay true.
            text = _COMMENT.sub(_blanked, text)
        self.text = text
        self.max_depth = max_depth
        self.position = self._depth = self._counted_to = self._line_start = 0
        self._line = 1
        self.skip(0)

    @property
    def at_end(self) -> bool:
        return self.position >= len(self.text)

    def skip(self, characters: int) -> None:
        self.position = _SPACE.match(self.text, self.position + characters).end()  # type: ignore[union-attr]

    def peek(self, literal: str | tuple[str, ...]) -> bool:
        return self.text.startswith(literal, self.position)

    def accept(self, literal: str) -> bool:
        if not self.text.startswith(literal, self.position):
            return False
        self.position = _SPACE.match(self.text, self.position + len(literal)).end()  # type: ignore[union-attr]
        return True

    def expect(self, literal: str) -> None:
        if not self.accept(literal):
            self.fail(f"'{literal}'")

    def match(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        found = pattern.match(self.text, self.position)
        if found:
            self.position = found.end()
        return found

    def take(self, pattern: re.Pattern[str], what: str) -> re.Match[str]:
        return self.match(pattern) or self.fail(what)

    def delimited(self, opening: str, item: Callable[[], T], closing: str) -> list[T]:
        self.expect(opening)
        items: list[T] = []
        self._descend()
        try:
            while not self.accept(closing):
                if items and not self.accept(","):
                    self.fail(f"',' or '{closing}'")
                items.append(item())
        finally:
            self._depth -= 1
        return items

    @contextmanager
    def nested(self) -> Iterator[None]:
        self._descend()
        try:
            yield
        finally:
            self._depth -= 1

    def _descend(self) -> None:
        if self._depth >= self.max_depth:
            raise Fault(f"nesting is deeper than the limit of {self.max_depth}")
        self._depth += 1

    def fail(self, expected: str) -> NoReturn:
        found = _NEXT_WORD.match(self.text, self.position)
        raise UnexpectedToken(f"expected {expected}, " + (f"found {found[0]!r}" if found else "but the text ends"))

    def location(self, instruction: str | None = None, position: int | None = None) -> Location:
        return Location(*self.line_and_column(self.position if position is None else position), instruction)

    def line_and_column(self, position: int) -> tuple[int, int]:
        """Finds where a position is. Calls in the order of the text take linear time in all."""
        if position < self._counted_to:
            self._line, self._counted_to, self._line_start = 1, 0, 0
        if newlines := self.text.count("\n", self._counted_to, position):
            self._line += newlines
            self._line_start = self.text.rfind("\n", self._counted_to, position) + 1
        self._counted_to = position
        return self._line, position - self._line_start + 1
