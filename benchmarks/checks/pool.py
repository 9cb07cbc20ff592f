"""Child processes that are replaced when a job fails, since a GPU fault spoils its whole process."""

import pickle
import queue
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from benchmarks.checks.setup import Failed, Setup, child_environment
from benchmarks.corpus import Unavailable

T = TypeVar("T")
R = TypeVar("R")


class Pool:
    """Any number of threads may call it. A child starts when it is first needed."""

    def __init__(
        self, setup: Setup, size: int, python: Path | str = sys.executable, settings: Mapping[str, str] | None = None
    ) -> None:
        self._setup, self._command = setup, [python, "-m", "benchmarks.checks.worker"]
        self._environment = child_environment() | ({"OMP_NUM_THREADS": "1"} if size > 1 else {}) | dict(settings or {})
        self._children: list[subprocess.Popen[bytes]] = []
        self._idle: queue.LifoQueue[subprocess.Popen[bytes] | None] = queue.LifoQueue()
        for _ in range(size):
            self._idle.put(None)

    def __enter__(self) -> "Pool":
        return self

    def __exit__(self, *_: object) -> None:
        for child in self._children:
            _end(child)

    def call(self, job: str, *arguments: object) -> Any:
        """Runs `module:function` of this package in a child. Raises Unavailable as the job does, or Failed."""
        child, outcome = self._idle.get(), "FAILED"
        try:
            child = child or self._start()
            outcome, value = self._ask(child, f"{__package__}.{job}", arguments)
        finally:
            if child and outcome == "FAILED":
                _end(child)
            self._idle.put(None if outcome == "FAILED" else child)
        if outcome != "done":
            raise (Unavailable if outcome == "skipped" else Failed)(" ".join(value.split())[:300])
        return value

    def _start(self) -> subprocess.Popen[bytes]:
        with self._setup.journal.log.open("ab") as log:
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log}
            child = subprocess.Popen(self._command, env=self._environment, **pipes)
        self._children.append(child)
        return child

    def _ask(self, child: subprocess.Popen[bytes], job: str, arguments: tuple[object, ...]) -> tuple[str, Any]:
        assert child.stdin and child.stdout
        late = threading.Event()
        timer = threading.Timer(self._setup.timeout, lambda: (late.set(), child.kill()))
        timer.start()
        try:
            pickle.dump((job, arguments), child.stdin)
            child.stdin.flush()
            reply = pickle.load(child.stdout)
        except (EOFError, OSError, pickle.UnpicklingError):
            status = child.wait()
            cause = signal.strsignal(-status) if status < 0 else f"status {status}"
            reply = "FAILED", f"its process ended: {cause}"
        finally:
            timer.cancel()
        return ("FAILED", f"it took over {self._setup.timeout:g} s") if late.is_set() else reply


def in_threads(function: Callable[[T], R], items: Iterable[T], threads: int) -> Iterator[R]:
    """Starts the items in order, and yields each result as soon as it is there."""
    executor = ThreadPoolExecutor(threads)
    try:
        for future in as_completed([executor.submit(function, item) for item in items]):
            yield future.result()
    finally:
        executor.shutdown(wait=False, cancel_futures=True)


def _end(child: subprocess.Popen[bytes]) -> None:
    child.kill()
    with suppress(OSError), child:  # which closes its pipes and waits for it
        pass
