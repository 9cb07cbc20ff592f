"""Holds the arguments of `hlod compile`, and reads them without Typer where they are well formed.

Typer's declaration, `modules.compile_modules`, has the last word: it gets any command line that this cannot read, and
so prints the help and every complaint.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from hlod._options import DEFAULTS, Options, without_defaults


class CompileArguments(NamedTuple):
    files: list[str]
    options: Options  # those that differ from their defaults
    output: str | None = None
    as_json: bool = False
    server: str | None = None
    retries: int = 6
    timeout: float | None = None
    jobs: int = 8


_SWITCHES = {
    "--json": ("as_json", True),
    "--optimize": ("optimize", True),
    "--no-optimize": ("optimize", False),
    "--autotune": ("autotune", True),
}
_TAKE_VALUES = {"-o": "output", "-j": "jobs"} | {
    f"--{name.replace('_', '-')}": name
    for name in (*DEFAULTS, "output", "server", "retries", "timeout", "jobs")
    if not isinstance(DEFAULTS.get(name), bool)
}
_VARIABLES = {"server": "HLOD_SERVER", "retries": "HLOD_RETRIES"}
_NUMBERS: dict[str, tuple[str, Callable[[str], float]]] = {
    "retries": ("[0-9]{1,9}", int),
    "jobs": ("[1-9][0-9]{0,8}", int),
    "timeout": (r"[0-9]+(\.[0-9]+)?", float),
}


def parse(words: Sequence[str], environment: Mapping[str, str]) -> CompileArguments | None:
    """Reads the words after `hlod compile`, or returns None to leave them to Typer."""
    given: dict[str, Any] = {name: environment[each] for name, each in _VARIABLES.items() if environment.get(each)}
    files, rest = [], iter(words)
    for word in rest:
        flag, value = _split(word)
        if word == "-" or not word.startswith("-"):
            files.append(word)
        elif word in _SWITCHES:
            given.update([_SWITCHES[word]])
        elif flag in _TAKE_VALUES and (value := next(rest, None) if value is None else value):
            given[_TAKE_VALUES[flag]] = value
        else:
            return None
    for name in given.keys() & _NUMBERS:
        pattern, convert = _NUMBERS[name]
        if not re.fullmatch(pattern, given[name]):
            return None
        given[name] = convert(given[name])
    others = {name: value for name, value in given.items() if name not in DEFAULTS}
    return CompileArguments(files, without_defaults(given), **others) if files else None


def _split(word: str) -> tuple[str, str | None]:
    """Splits `--jobs=4` or `-j4` into the flag and its value. A flag alone has no value."""
    if not word.startswith("--"):
        return word[:2], word[2:] or None
    flag, equals, value = word.partition("=")
    return flag, value if equals else None
