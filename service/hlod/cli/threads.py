"""Maps a function over items in threads that Ctrl-C does not wait for, as it would for a `ThreadPoolExecutor`'s."""

import threading
from collections import deque
from collections.abc import Callable, Collection, Generator
from queue import SimpleQueue
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


def map_unordered(function: Callable[[Item], Result], items: Collection[Item], threads: int) -> Generator[Result]:
    """Yields the results as they come. With one thread, the caller's own does the work."""
    if threads == 1:
        yield from map(function, items)
        return
    waiting = deque(items)
    finished: SimpleQueue[Result | Exception] = SimpleQueue()

    def work() -> None:
        while True:
            try:
                item = waiting.popleft()
            except IndexError:
                return
            try:
                finished.put(function(item))
            except Exception as error:
                finished.put(error)

    try:
        for _ in range(min(threads, len(items))):
            threading.Thread(target=work, daemon=True).start()
        for _ in items:
            if isinstance(result := finished.get(), Exception):
                raise result
            yield result
    finally:
        waiting.clear()
