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

from hlod_worker.self_check.report import CheckResult, Environment, NoSuchDevice, Report

TIMEOUT_SECONDS = 120.0  # for one program, which may be the first to load a large library from a slow disk
MAX_PROCESSES = 5  # a device that fails everything would otherwise cost a new process for each program

_OPENING = "opening the device"


class NoSuchProgram(Exception):
    """No program's name has the text that was asked for."""


class _ProcessLost(Exception):
    """The process gave no answer, and the message says why."""


def check(device: str = "auto", only: str = "", show: Callable[[str], object] | None = None) -> Report:
    """Runs the programs whose names have the text `only`. `show` gets each line as soon as it is known."""
    started, say = time.monotonic(), show or (lambda _: None)
    environment: Environment | None = None
    results: list[CheckResult] = []
    pending: dict[str, bool] = {}  # whether each program is essential, by name

    def note(result: CheckResult) -> None:
        pending.pop(result.name, None)
        results.append(result)
        say(result.line())

    for _ in range(MAX_PROCESSES):
        with closing(_Process(environment.device if environment else device)) as process:
            try:
                opened = process.answer()
            except _ProcessLost as loss:
                note(CheckResult(_OPENING, "FAILED", str(loss)))
                break
            if isinstance(opened, NoSuchDevice) and environment is None:
                raise opened
            if isinstance(opened, Exception):
                note(CheckResult(_OPENING, "FAILED", str(opened)))
                break
            if environment is None:
                environment, programs = opened
                pending |= {name: essential for name, essential in programs.items() if only.lower() in name.lower()}
                if not pending:
                    raise NoSuchProgram(f"no program of the self-check has {only!r} in its name")
                for line in environment.lines():
                    say(line)
            for name, essential in list(pending.items()):
                try:
                    result, is_healthy = process.run(name)
                except _ProcessLost as loss:
                    result, is_healthy = CheckResult(name, "FAILED", str(loss), essential), False
                note(result)
                if not is_healthy:
                    break
        if not pending:
            break
    for name, essential in list(pending.items()):
        note(CheckResult(name, "skipped", "the check gave up after the failures above", essential))
    report = Report(environment, results, time.monotonic() - started, datetime.now(UTC).isoformat(timespec="seconds"))
    say(report.summary())
    return report


class _Process:
    def __init__(self, device: str) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, other_end = context.Pipe()
        self._process = context.Process(target=_serve, args=(device, other_end), daemon=True)
        self._process.start()
        other_end.close()

    def run(self, name: str) -> tuple[CheckResult, bool]:
        try:
            self._pipe.send(name)
        except OSError:
            raise self._death() from None
        result, is_healthy = self.answer()
        return result, is_healthy

    def answer(self) -> Any:
        try:
            if self._pipe.poll(TIMEOUT_SECONDS):
                return self._pipe.recv()
        except (EOFError, OSError):
            raise self._death() from None
        raise _ProcessLost(f"it did not end within {TIMEOUT_SECONDS:.0f} s")

    def close(self) -> None:
        self._process.kill()
        self._process.join()
        self._pipe.close()

    def _death(self) -> _ProcessLost:
        self._process.join(TIMEOUT_SECONDS)
        code = self._process.exitcode or 0
        how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with {code}"
        return _ProcessLost(f"its process {how}")


def _serve(device: str, pipe: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the supervisor, which then ends this process
    os.dup2(2, 1)  # NCCL and others log to standard output, where the report goes
    from hlod_worker.self_check.runner import serve

    serve(device, pipe)
