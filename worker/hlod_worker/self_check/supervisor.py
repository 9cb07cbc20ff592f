"""Has the programs run in another process, and starts a new one after a program has crashed, hung or broken it."""

import multiprocessing
import os
import signal
import time
from collections.abc import Callable
from contextlib import closing
from datetime import UTC, datetime
from multiprocessing.connection import Connection
from typing import Any

from hlod_worker.self_check.report import NoSuchDevice, Report, Result, Subject

PATIENCE_SECONDS = 120.0  # for one program, which may be the first to load a large library from a slow disk
MOST_PROCESSES = 5  # a device that fails everything would otherwise cost a new process for each program

_OPENING = "opening the device"


class NoSuchProgram(Exception):
    """No program's name has the text that was asked for."""


class _Lost(Exception):
    """The process gave no answer, and the message says why."""


def check(device: str = "auto", only: str = "", show: Callable[[str], object] | None = None) -> Report:
    """Runs the programs whose names have the text `only`. `show` gets each line as soon as it is known."""
    started, say = time.monotonic(), show or (lambda _: None)
    subject: Subject | None = None
    results: list[Result] = []
    pending: dict[str, bool] = {}  # whether each program is essential, by name

    def note(result: Result) -> None:
        pending.pop(result.name, None)
        results.append(result)
        say(result.line())

    for _ in range(MOST_PROCESSES):
        with closing(_Process(subject.device if subject else device)) as process:
            try:
                opened = process.answer()
            except _Lost as loss:
                note(Result(_OPENING, "FAILED", str(loss)))
                break
            if isinstance(opened, NoSuchDevice) and subject is None:
                raise opened
            if isinstance(opened, Exception):
                note(Result(_OPENING, "FAILED", str(opened)))
                break
            if subject is None:
                subject, programs = opened
                pending |= {name: essential for name, essential in programs.items() if only.lower() in name.lower()}
                if not pending:
                    raise NoSuchProgram(f"no program of the self-check has {only!r} in its name")
                for line in subject.lines():
                    say(line)
            for name, essential in list(pending.items()):
                try:
                    result, is_sound = process.run(name)
                except _Lost as loss:
                    result, is_sound = Result(name, "FAILED", str(loss), essential), False
                note(result)
                if not is_sound:
                    break
        if not pending:
            break
    for name, essential in list(pending.items()):
        note(Result(name, "skipped", "the check gave up after the failures above", essential))
    report = Report(subject, results, time.monotonic() - started, datetime.now(UTC).isoformat(timespec="seconds"))
    say(report.summary())
    return report


class _Process:
    def __init__(self, device: str) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, other_end = context.Pipe()
        self._process = context.Process(target=_serve, args=(device, other_end), daemon=True)
        self._process.start()
        other_end.close()

    def run(self, name: str) -> tuple[Result, bool]:
        try:
            self._pipe.send(name)
        except OSError:
            raise self._death() from None
        result, is_sound = self.answer()
        return result, is_sound

    def answer(self) -> Any:
        try:
            if self._pipe.poll(PATIENCE_SECONDS):
                return self._pipe.recv()
        except (EOFError, OSError):
            raise self._death() from None
        raise _Lost(f"it did not end within {PATIENCE_SECONDS:.0f} s")

    def close(self) -> None:
        self._process.kill()
        self._process.join()
        self._pipe.close()

    def _death(self) -> _Lost:
        self._process.join(PATIENCE_SECONDS)
        code = self._process.exitcode or 0
        how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with {code}"
        return _Lost(f"its process {how}")


def _serve(device: str, pipe: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the supervisor, which then ends this process
    os.dup2(2, 1)  # NCCL and others log to standard output, where the report goes
    from hlod_worker.self_check.runner import serve

    serve(device, pipe)
