"""Makes a worker's processes end with it, even if it is killed. The fork server follows it, and the forks follow."""

import ctypes
import os
import signal

_PR_SET_PDEATHSIG = 1

_fork_server: int | None = None  # its pid, in itself and in its forks


def become_fork_server() -> None:
    global _fork_server
    follow_worker(os.getppid())  # if the worker has died already, multiprocessing ends the server
    _fork_server = os.getpid()


def has_fork_server() -> bool:
    return _fork_server is not None


def follow_worker(worker: int) -> None:
    """Makes this process end with its parent, and ignore the signals that are sent to the worker's group."""
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # pebble's handler would never run inside native code
    os.setsid()  # a signal to the worker's group means "drain", and must not end the jobs
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != (_fork_server or worker):  # it died before that took effect
        os._exit(1)
