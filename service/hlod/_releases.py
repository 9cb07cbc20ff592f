"""Tells a context which arrays have been collected.

The collector may run anywhere, even inside another request, so it only takes a note. The notes go with the next run or,
if none comes soon, from a thread.
"""

import atexit
import queue
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from hlod._errors import Error
from hlod._service import ContextService

_PAUSE_SECONDS = 0.2


class Releases:
    def __init__(self, service: ContextService, context_id: str) -> None:
        self.is_closed = False
        self._service, self._id = service, context_id
        self._handles: deque[str] = deque()
        self._wake: queue.SimpleQueue[bool] = queue.SimpleQueue()  # True asks for the context to be closed
        self._flushing = threading.Lock()
        threading.Thread(target=self._keep_flushing, name="hlod-releases", daemon=True).start()
        atexit.register(self.close)

    def add(self, handle: str) -> None:
        if not self.is_closed:
            self._handles.append(handle)
            self._wake.put(False)

    def close_soon(self) -> None:
        self._wake.put(True)

    @contextmanager
    def taken(self) -> Iterator[list[str]]:
        """Gives the handles that wait, for a request to carry. If the request fails, they wait again."""
        handles = []
        with suppress(IndexError):
            while True:
                handles.append(self._handles.popleft())
        try:
            yield handles
        except BaseException:
            self._handles.extend(handles)
            raise

    def flush(self) -> None:
        with self._flushing, self.taken() as handles:
            if handles:
                self._service.release(self._id, handles)

    def close(self) -> None:
        if not self.is_closed:
            self.is_closed = True
            atexit.unregister(self.close)
            self.close_soon()
            with suppress(Error):  # it is lost already, or will expire
                self._service.close(self._id)

    def _keep_flushing(self) -> None:
        while not self._wake.get():
            time.sleep(_PAUSE_SECONDS)
            if any([self._wake.get() for _ in range(self._wake.qsize())]):  # noqa: C419
                break
            with suppress(Error):
                self.flush()
        self.close()
