"""Retries requests. Any request of the client's may be repeated, since equal requests have equal effects."""

import random
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from time import sleep
from typing import TypeVar

from hlod._errors import Error

T = TypeVar("T")

_FIRST_PAUSE_SECONDS = 0.25
_LONGEST_PAUSE_SECONDS = 30
_LONGEST_RETRY_AFTER_SECONDS = 600


class TryAgain(Exception):
    """An attempt failed, and is worth repeating. `error` is what the caller gets if it was the last."""

    def __init__(self, error: Error, retry_after: str = "") -> None:
        self.error, self.least_pause = error, _seconds_of(retry_after)


def retrying(attempt: Callable[[], T], retries: int, on_retry: Callable[[], None]) -> T:
    pause = _FIRST_PAUSE_SECONDS
    while True:
        try:
            return attempt()
        except TryAgain as failure:
            if retries <= 0 or failure.least_pause > _LONGEST_RETRY_AFTER_SECONDS:
                raise failure.error from None
            on_retry()
            # The jitter keeps the jobs of a parallel build from all coming back at once.
            sleep(failure.least_pause + pause * random.uniform(0.5, 1))
        retries, pause = retries - 1, min(2 * pause, _LONGEST_PAUSE_SECONDS)


def _seconds_of(retry_after: str) -> float:
    """Returns the seconds that a Retry-After header asks for. It may hold a number or a date."""
    if retry_after.isdecimal():
        return int(retry_after)
    with suppress(TypeError, ValueError):
        return max(0, (parsedate_to_datetime(retry_after) - datetime.now(UTC)).total_seconds())
    return 0
