"""Finds the slip behind a syntax error: a bracket that was left out, or a misspelt word.

The parser stops where the text first makes no sense, which can be lines after the slip.
"""

import re
from collections.abc import Collection
from difflib import get_close_matches
from typing import NamedTuple

from hlod_compiler.hlo.ops import OPS, REQUIRED
from hlod_ir.scanner import STRING

_KEYWORDS = {"HLOMODULE": "HloModule", "ENTRY": "ENTRY", "ROOT": "ROOT"}
_WORD_BEFORE_A_NAME = re.compile(r"[ \t]*+([A-Za-z]{2,12})[ \t]++[%\w]")
_CLOSING = {"(": ")", "[": "]", "{": "}"}
_PIECE = re.compile(rf'{STRING}|["()\[\]{{}}]|(?P<own_line>\n[ \t]*+\}}(?=[ \t\r]*+(?:\n|\Z)))')
_END_OF_LINE = re.compile(r"[ \t\r]*+\n")
_LOOK_AHEAD = 1 << 20  # characters past the error, so that a huge text is still refused quickly


class Typo(NamedTuple):
    position: int
    message: str
    is_keyword: bool = False  # a keyword comes before its instruction, and a bracket lies within one


def find_typo(text: str, start: int, error: int) -> Typo | None:
    """Looks for the slip that stopped the parser at `error`. At `start`, no bracket is open."""
    end_of_line = text.find("\n", error) % (len(text) + 1)
    bracket = _unpaired_bracket(text, start, error)
    keyword = _misspelt_keyword(text, text.rfind("\n", 0, error) + 1, error)
    return keyword or (bracket if bracket and bracket.position <= end_of_line else None)


def closest_op(word: str, operands: int, attributes: Collection[str]) -> str | None:
    """Returns the op that was likely meant. Of those spelt alike, it prefers one that fits the rest of the line."""

    def misfits(name: str) -> tuple[int, bool]:
        op = OPS[name]
        missing = sum(default is REQUIRED and key not in attributes for key, default in op.attrs.items())
        given = sum(key in op.attrs for key in attributes)
        return missing + (operands not in op.operands) - given, not name.startswith(word)

    return min(get_close_matches(word, OPS, 5, 0.8), key=misfits, default=None)


def _misspelt_keyword(text: str, line: int, error: int) -> Typo | None:
    found = _WORD_BEFORE_A_NAME.match(text, line)
    if not found or error >= found.end() or found[1] in _KEYWORDS.values():
        return None
    if not (close := get_close_matches(found[1].upper(), _KEYWORDS, 1, 0.7)):
        return None
    return Typo(found.start(1), f"{found[1]} is not a keyword; did you mean {_KEYWORDS[close[0]]}?", is_keyword=True)


def _unpaired_bracket(text: str, start: int, error: int) -> Typo | None:
    opened: list[int] = []
    # A brace in an instruction that took a `}` with a line to itself, which is how a computation ends.
    suspect: int | None = None
    for piece in _PIECE.finditer(text, start):
        position = piece.end() - 1
        character = text[position]
        if piece[0] == '"':
            return Typo(position, "this '\"' has no closing '\"' on its line")
        if position > error + _LOOK_AHEAD:
            return None if suspect is None else _unclosed(text, suspect)
        if character in _CLOSING:
            opened.append(position)
        elif character != '"':
            if not opened or _CLOSING[text[opened[-1]]] != character:
                if any(_CLOSING[text[each]] == character for each in opened):
                    return _unclosed(text, opened[-1])
                return Typo(position, f"this '{character}' closes no bracket")
            opening = opened.pop()
            if suspect is None and opened and piece["own_line"] and not _END_OF_LINE.match(text, opening + 1):
                suspect = opening
            if not opened and position > error:
                return None
    if not opened:
        return None
    return _unclosed(text, suspect if suspect is not None and suspect > opened[-1] else opened[-1])


def _unclosed(text: str, position: int) -> Typo:
    return Typo(position, f"this '{text[position]}' has no closing '{_CLOSING[text[position]]}'")
