"""Serves a worker's contexts to the APIs, in a process of its own, with a thread for each connection.

No job runs here, so no job's end can take a context with it. A run that must end is stopped, and never killed.
"""

import hmac
import logging
import os
import select
import signal
import socket
import threading
import time
from collections.abc import Callable
from contextlib import closing, suppress
from typing import NoReturn

from hlod_runtime import DeviceFailure
from hlod_schemas.contexts import CALL_HEADER, FRAME_HEADER, Call, Frame, Kind
from hlod_schemas.jobs import Endpoint
from hlod_schemas.logs import request_id, start_logging
from hlod_schemas.problems import ErrorCode, Failure
from hlod_schemas.settings import Settings
from hlod_store import Store
from hlod_store.jobs import OUTAGE_SECONDS
from hlod_store.sockets import detect_dead_peer
from hlod_worker.contexts import Contexts
from hlod_worker.devices import Devices
from hlod_worker.errors import problem_of
from hlod_worker.steps import Control, timed_out

_WATCH_SECONDS = 0.05
_GRACE_SECONDS = 0.5  # past a deadline, for a step to end by itself and so leave its handles whole
_SECRET_SECONDS = 5
_LEAST_SEND_SECONDS = 5

log = logging.getLogger(__name__)


def serve(listener: socket.socket, endpoint: Endpoint, settings: Settings) -> NoReturn:
    start_logging(settings.log_level)
    _Server(endpoint, settings).serve(listener)


class _Server:
    def __init__(self, endpoint: Endpoint, settings: Settings) -> None:
        self._secret, self._lease = endpoint.secret.encode(), settings.lease_seconds
        self._calls: dict[socket.socket, tuple[Call, Control]] = {}  # those under way
        self._is_draining = False
        self._contexts: Contexts | Failure
        try:
            store = Store(settings, retry_seconds=OUTAGE_SECONDS)
            self._contexts = Contexts(settings, store, Devices(settings.device, store.plans), endpoint.id)
        except Exception as error:  # as on a GPU that allows only one process
            self._contexts = Failure.of(ErrorCode.NO_DEVICE, f"this worker cannot hold contexts: {error}")

    def serve(self, listener: socket.socket) -> NoReturn:
        signal.signal(signal.SIGTERM, lambda *_: setattr(self, "_is_draining", True))
        listener.setblocking(True)
        _start(self._accept, listener)
        if isinstance(self._contexts, Contexts):
            _start(self._keep_house, self._contexts)
        while self._calls or not self._is_draining:
            time.sleep(_WATCH_SECONDS)
            self._stop_unwanted_runs()
        os._exit(0)

    def _accept(self, listener: socket.socket) -> None:
        while True:
            try:
                _start(self._converse, listener.accept()[0])
            except (OSError, RuntimeError) as error:  # out of descriptors or of threads, which passes
                log.warning("a connection cannot be taken", extra={"reason": str(error)})
                time.sleep(_WATCH_SECONDS)

    def _keep_house(self, contexts: Contexts) -> None:
        while True:
            time.sleep(0.25)
            try:
                contexts.close_idle()
                contexts.hold_tensors()
            except Exception:  # without this thread, no idle context would ever be freed
                log.exception("the contexts cannot be tended")

    def _stop_unwanted_runs(self) -> None:
        for connection, (call, control) in list(self._calls.items()):
            if control.seconds_left < -_GRACE_SECONDS:
                control.stop(timed_out())
            elif not (call.stream or (call.context and call.idempotency_key)) and _has_hung_up(connection):
                control.stop(Failure.of(ErrorCode.BAD_REQUEST, "the caller has gone"))

    def _converse(self, connection: socket.socket) -> None:
        with connection, suppress(OSError), connection.makefile("rb") as reader:
            detect_dead_peer(connection, self._lease)
            connection.settimeout(_SECRET_SECONDS)
            if not hmac.compare_digest(reader.read(len(self._secret)), self._secret):
                return
            connection.settimeout(None)
            while len(header := reader.read(CALL_HEADER.size)) == CALL_HEADER.size:
                text_size, body_size = CALL_HEADER.unpack(header)
                text, body = reader.read(text_size), reader.read(body_size)
                if (len(text), len(body)) != (text_size, body_size):
                    return
                self._answer(connection, text, body)

    def _answer(self, connection: socket.socket, text: bytes, body: bytes) -> None:
        control = Control()
        try:
            call = Call.model_validate_json(text)
            request_id.set(call.request_id)
            if isinstance(self._contexts, Failure):
                self._is_draining = True  # the next caller gets a new process, which tries again
                raise self._contexts
            if self._is_draining and (call.verb == "open" or call.context is None):
                raise Failure.of(ErrorCode.UNAVAILABLE, "this worker is shutting down; send the request again")
            control.deadline = None if call.seconds is None else time.monotonic() + call.seconds
            if call.stream or not call.idempotency_key:  # otherwise the caller's retry will want the whole answer
                control.has_hung_up = lambda: _has_hung_up(connection)
            self._calls[connection] = call, control
            with closing(self._contexts.respond(call, body, control)) as reply:
                for frame in reply:
                    _send(connection, frame, control)
        except _CannotSend:
            raise
        except Exception as fault:
            try:
                _send(connection, Frame(Kind.PROBLEM, problem_of(fault).model_dump_json().encode()), control)
            finally:
                if isinstance(fault, DeviceFailure):  # nothing on the device can be trusted, so every context is lost
                    os._exit(1)
        finally:
            self._calls.pop(connection, None)


class _CannotSend(OSError):
    """The API has hung up, or its caller has read nothing until the run's deadline."""


def _send(connection: socket.socket, frame: Frame, control: Control) -> None:
    data = FRAME_HEADER.pack(frame.kind, len(frame.data)) + frame.data
    try:
        with suppress(BlockingIOError):
            data = data[connection.send(data, socket.MSG_DONTWAIT) :]
        if data:
            connection.settimeout(None if control.deadline is None else max(control.seconds_left, _LEAST_SEND_SECONDS))
            connection.sendall(data)
            connection.settimeout(None)
    except OSError as error:
        raise _CannotSend from error


def _has_hung_up(connection: socket.socket) -> bool:
    with suppress(ValueError):  # it has just been closed
        poll = select.poll()
        poll.register(connection, select.POLLRDHUP)
        return bool(poll.poll(0))
    return True


def _start(work: Callable[..., None], *arguments: object) -> None:
    threading.Thread(target=work, args=arguments, daemon=True).start()
