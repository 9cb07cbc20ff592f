"""Handles one command's files, progress, errors and exit code. `hlod compile` needs it, so it imports no Typer."""

import json
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from enum import IntEnum
from pathlib import Path
from typing import TYPE_CHECKING, Any

import hlod
from hlod._files import decompressed, write_atomically
from hlod._missing_packages import ADVICE

if TYPE_CHECKING:
    from rich.status import Status

    from hlod_schemas.problems import Diagnostic

STANDARD_STREAM = "-"

_BOLD, _RED, _GREEN, _YELLOW = 1, 31, 32, 33  # ANSI's codes
_EXCERPT_WIDTH = 160
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0a-\x1f\x7f-\x9f]")
_STAGE_LABELS = {"retry": "waiting to try again", "load": "loading", "run": "running", "tune": "tuning"}


class ExitCode(IntEnum):
    BAD_MODULE = 1  # or bad inputs: the same command will fail again
    USAGE = 2
    UNAVAILABLE = 3  # the same command may work later
    REFUSED = 4
    BUG = 5


class UsageError(Exception):
    pass


REPORTED_ERRORS = (hlod.Error, OSError, UsageError, ModuleNotFoundError)  # any other is a bug, and gets a traceback


class Session:
    def __init__(self, cleanup: ExitStack) -> None:
        self._cleanup = cleanup
        self._status: Status | None = None
        self.file_name, self.file_data = "hlod", b""  # what diagnostics point into

    @property
    def progress(self) -> Callable[[str], None] | None:
        """Gives a client's `progress` callback. With none, a client does not follow its jobs."""
        return self.show_progress if sys.stderr.isatty() else None

    def client(self, server: str | None, retries: int, timeout: float | None = None) -> "hlod.Client":
        client = hlod.Client(server, timeout=timeout, retries=retries, progress=self.progress)
        return self._cleanup.enter_context(client)

    def read(self, name: str) -> bytes:
        """Reads the command's main file, and keeps it so that diagnostics can quote its lines."""
        self.file_name = "<stdin>" if name == STANDARD_STREAM else name
        self.file_data = read_file(name)
        return self.file_data

    def write(self, name: str, data: bytes) -> None:
        self.end_progress()
        if name == STANDARD_STREAM:
            sys.stdout.buffer.write(data)
            sys.stdout.buffer.flush()
        else:
            write_atomically(Path(name), data)

    def print_json(self, answer: Any) -> None:
        self.end_progress()
        print(json.dumps(answer, indent=2), flush=True)

    def print_status(self, text: str) -> None:
        """Prints a line for a person at a terminal. A build's log gets nothing."""
        self.end_progress()
        if sys.stderr.isatty():
            print(printable(text), file=sys.stderr, flush=True)

    def warn(self, warnings: Iterable[Mapping[str, Any]]) -> None:
        self.end_progress()
        for warning in warnings:
            print(
                _heading(_place(self.file_name, warning), warning["message"], "warning:", _YELLOW),
                file=sys.stderr,
                flush=True,
            )

    def print_error(self, error: Exception, about: str = "hlod") -> None:
        """Prints an error. `about` heads it, unless the fault is in the module."""
        self.end_progress()
        print("\n".join(_error_lines(error, self, about)), file=sys.stderr, flush=True)

    def show_progress(self, stage: str, about: str | None = None) -> None:
        if not sys.stderr.isatty():
            return
        from rich.console import Console
        from rich.text import Text

        text = Text(printable(f"{about or self.file_name}: {_STAGE_LABELS.get(stage, stage)}"))
        self._status = self._status or Console(stderr=True).status(text)
        self._status.update(text)
        self._status.start()

    def end_progress(self) -> None:
        if self._status:
            self._status.stop()


@contextmanager
def open_session(as_json: bool = False) -> Iterator[Session]:
    with ExitStack() as cleanup:
        session = Session(cleanup)
        try:
            try:
                yield session
            finally:
                session.end_progress()
        except BrokenPipeError:  # the reader has had enough, and the command leaves quietly
            raise
        except REPORTED_ERRORS as error:
            if as_json:
                session.print_json(as_problem(error))
            else:
                session.print_error(error)
            raise SystemExit(exit_code(error)) from None


def read_file(name: str) -> bytes:
    data = sys.stdin.buffer.read() if name == STANDARD_STREAM else Path(name).read_bytes()
    try:
        return decompressed(data)
    except OSError as error:
        raise UsageError(f"{name}: {error}") from None


def printable(text: str) -> str:
    """Replaces control characters, so that text from a module cannot steer the terminal."""
    return _CONTROL_CHARACTERS.sub("\ufffd", text)


def exit_code(error: Exception) -> ExitCode:
    match error:
        case hlod.InvalidModule() | hlod.InvalidInputs():
            return ExitCode.BAD_MODULE
        case hlod.InvalidRequest():  # with a line, it is about a module that is not even text
            return ExitCode.BAD_MODULE if any(each.line for each in error.diagnostics) else ExitCode.USAGE
        case hlod.Unreachable() | hlod.Unavailable():
            return ExitCode.UNAVAILABLE
        case hlod.ServiceError():
            return ExitCode.BUG if error.problem.status == 500 else ExitCode.REFUSED
    return ExitCode.USAGE


def as_problem(error: Exception) -> dict[str, Any]:
    if isinstance(error, hlod.ServiceError):
        return error.problem.model_dump()
    kind = "unreachable" if isinstance(error, hlod.Unreachable) else "usage"
    return {"type": f"urn:hlod:problem:{kind}", "detail": _message(error), "diagnostics": []}


def _message(error: Exception) -> str:
    match error:
        case OSError(filename=str()):
            return f"{error.filename}: {error.strerror}"
        case ModuleNotFoundError():
            return f"{error}. {ADVICE}"
        case hlod.Unauthorized():
            return "the service wants a valid API key: set HLOD_API_KEY"
    return str(error)


def _error_lines(error: Exception, session: Session, about: str) -> Iterator[str]:
    whose = session.file_name if isinstance(error, hlod.InvalidModule) else about
    if not isinstance(error, hlod.ServiceError) or not error.diagnostics:
        yield _heading(whose, _message(error))
        return
    from hlod_schemas.text import with_line_feeds

    lines = with_line_feeds(session.file_data).decode("utf-8-sig", errors="replace").split("\n")
    for fault in error.diagnostics:
        yield _heading(_place(session.file_name, dict(fault)) if fault.line else whose, fault.message)
        if fault.line and fault.line <= len(lines):
            yield from _excerpt(lines[fault.line - 1].rstrip(), fault)


def _place(file_name: str, diagnostic: Mapping[str, Any]) -> str:
    return ":".join(str(part) for part in (file_name, diagnostic.get("line"), diagnostic.get("column")) if part)


def _heading(place: str, message: str, kind: str = "error:", colour: int = _RED) -> str:
    return f"{_styled(printable(place) + ':', _BOLD)} {_styled(kind, colour, _BOLD)} {printable(message)}"


def _styled(text: str, *codes: int) -> str:
    return "".join(f"\x1b[{code}m" for code in codes) + f"{text}\x1b[0m" if sys.stderr.isatty() else text


def _excerpt(line: str, fault: "Diagnostic") -> Iterator[str]:
    """Yields the line and a marker under the fault. A long line, such as a constant's, is cut to that part."""
    column = (fault.column or 1) - 1
    start = max(0, min(column - _EXCERPT_WIDTH // 2, len(line) - _EXCERPT_WIDTH))
    before, after = "..." * (start > 0), "..." * (start + _EXCERPT_WIDTH < len(line))
    shown = printable(line[start : start + _EXCERPT_WIDTH]).replace("\t", " ")
    yield f" {fault.line:4} | {before}{shown}{after}"
    yield f" {' ' * len(f'{fault.line:4}')} | {' ' * (len(before) + column - start)}{_styled('^', _GREEN)}"
