"""Where the replicas of a run meet. It knows who waits for whom, so a run that cannot go on fails and never hangs."""

import threading
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

from hlod_runtime.errors import BadInputs


class Abandoned(Exception):
    """Another replica has failed, or the run was stopped."""


class Rendezvous:
    def __init__(self, replicas: int) -> None:
        self.failure: BaseException | None = None  # the first one
        self._running = replicas
        self._mail: defaultdict[Hashable, deque[Any]] = defaultdict(deque)
        self._waiting: dict[int, Counter[Hashable]] = {}
        self._changed = threading.Condition()
        self._listeners: list[Callable[[], object]] = []

    def exchange(self, replica: int, letters: Iterable[tuple[Hashable, Any]], boxes: Sequence[Hashable]) -> list[Any]:
        """Posts each letter to its box, then waits for the next letter in each of `boxes`."""
        with self._changed:
            for box, letter in letters:
                self._mail[box].append(letter)
            wanted = self._waiting[replica] = Counter(boxes)
            self._look_for_deadlock()
            self._changed.wait_for(lambda: self.failure is not None or self._has(wanted))
            del self._waiting[replica]
            self.check()
            return [self._mail[box].popleft() for box in boxes]

    def leave(self, failure: BaseException | None = None) -> None:
        with self._changed:
            if failure:
                self.fail(failure)
            self._running -= 1
            self._look_for_deadlock()

    def fail(self, failure: BaseException) -> None:
        """Ends the run for every replica. Any thread may call it."""
        with self._changed:
            self.failure = self.failure or failure
            for listener in self._listeners:
                listener()
            self._changed.notify_all()

    def on_failure(self, listener: Callable[[], object]) -> None:
        """Has the listener called when the run fails, or now if it already has."""
        with self._changed:
            self._listeners.append(listener)
            if self.failure:
                listener()

    def remove_listener(self, listener: Callable[[], object]) -> None:
        """Once this returns, the listener is not running and will not be called."""
        with self._changed:
            self._listeners.remove(listener)

    def check(self) -> None:
        if self.failure:
            raise Abandoned

    def _has(self, wanted: Counter[Hashable]) -> bool:
        return all(len(self._mail[box]) >= count for box, count in wanted.items())

    def _look_for_deadlock(self) -> None:
        if 0 < len(self._waiting) == self._running and not any(map(self._has, self._waiting.values())):
            stuck = ", ".join(map(str, sorted(self._waiting)))
            message = f"the replicas took different paths: {stuck} would wait for ever in a collective"
            self.failure = self.failure or BadInputs(message)
        self._changed.notify_all()
