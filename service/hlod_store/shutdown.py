"""Coordinates a graceful shutdown, and the waits that it may cut short."""

import asyncio
import signal
from collections.abc import Awaitable
from typing import TypeVar

T = TypeVar("T")


class Shutdown:
    """The state of a shutdown. Once it has `begun`, no new work is taken, and work may go on until it is `overdue`."""

    def __init__(self, drain_seconds: float) -> None:
        self.begun, self.overdue = asyncio.Event(), asyncio.Event()
        self._drain_seconds = drain_seconds

    def on_signals(self) -> "Shutdown":
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, self._on_signal)
        return self

    def begin(self) -> None:
        self.begun.set()
        asyncio.get_running_loop().call_later(self._drain_seconds, self.overdue.set)

    def _on_signal(self) -> None:
        if self.begun.is_set():  # whoever asks twice will not wait
            self.overdue.set()
        self.begin()


async def wait_or_cancel(wanted: Awaitable[T], *interruptions: Awaitable[object]) -> T | None:
    """Returns the result of `wanted`, or None if an interruption ends first. Whatever has not ended is cancelled."""
    first, others = asyncio.ensure_future(wanted), [asyncio.ensure_future(other) for other in interruptions]
    try:
        done, _ = await asyncio.wait([first, *others], return_when=asyncio.FIRST_COMPLETED)
        if first in done:
            return first.result()
        done.pop().result()  # an interruption may be an exception
        return None
    finally:
        for future in (first, *others):
            future.cancel()
