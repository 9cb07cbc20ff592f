"""Aborts communicators."""

import threading
from collections.abc import Iterable
from typing import Protocol


class Abortable(Protocol):
    def abort(self) -> None: ...


def abort_together(communicators: Iterable[Abortable]) -> None:
    """Aborts each on a thread of its own.

    An abort frees memory, and so waits for all work on its GPU, which may be a transfer that only another abort ends.
    """
    threads = [threading.Thread(target=communicator.abort, daemon=True) for communicator in communicators]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
