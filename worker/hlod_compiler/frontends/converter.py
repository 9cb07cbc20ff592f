"""Runs the front ends in a process of their own, since some damaged files crash jaxlib or make it loop.

The process is kept for the next source, and ends when its standard input closes.
"""

import atexit
import os
import pickle
import resource
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from importlib import import_module
from importlib.util import find_spec

from hlod_compiler.frontends.table import FRONT_ENDS, FrontEnd
from hlod_compiler.frontends.translation import Request, Translation, refusal
from hlod_ir.diagnostics import InvalidModule

# Limits on the processor's time for one source. Sound ones take up to 3 s for each MB.
_SECONDS, _SECONDS_PER_MB = 20, 10
_INSTALL = "Where the compiler runs, do this in hlod's source folder: pip install '.[stablehlo]'"

_lock = threading.Lock()
_process: subprocess.Popen[bytes] | None = None


def translate(language: str, request: Request) -> Translation:
    """Converts a source in one of the languages of FRONT_ENDS, or raises InvalidModule."""
    front_end = FRONT_ENDS[language]
    if missing := [package for package in front_end.needs if not find_spec(package)]:
        raise refusal(f"reading this {front_end.name} needs {', '.join(missing)}. {_INSTALL}")
    with _lock:
        answer = _ask(front_end, request)
    if isinstance(answer, InvalidModule):
        raise answer
    return answer


def serve() -> None:
    """Answers the requests on standard input. This is the converter's process."""
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # so that nothing that a library prints is taken for an answer
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(EOFError):
        while True:
            pickle.dump(_convert(*pickle.load(sys.stdin.buffer)), answers)
            answers.flush()


def _convert(front_end: FrontEnd, request: Request) -> Translation | InvalidModule:
    try:
        module = import_module(f"{__package__}.{front_end.module}")
    except Exception as error:
        return refusal(f"the installed {', '.join(front_end.needs)} cannot be used. {_INSTALL}. {error!r}")
    signal.setitimer(signal.ITIMER_PROF, _SECONDS + _SECONDS_PER_MB * len(request.data) / 1e6)
    try:
        return module.convert(request)  # type: ignore[no-any-return]
    except InvalidModule as error:
        return error
    except Exception as error:
        return refusal(f"this {front_end.name} cannot be read, and may be damaged: {error!r}")
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


def _ask(front_end: FrontEnd, request: Request) -> Translation | InvalidModule:
    process = _running()
    assert process.stdin and process.stdout
    try:
        pickle.dump((front_end, request), process.stdin)
        process.stdin.flush()
        return pickle.load(process.stdout)  # type: ignore[no-any-return]
    except (BrokenPipeError, EOFError, pickle.UnpicklingError):
        _stop()
    except BaseException:  # or the next request would get this one's answer
        _stop()
        raise
    if process.returncode == -signal.SIGKILL:
        raise MemoryError(f"the process that was reading this {front_end.name} was killed, most likely for its memory")
    if process.returncode >= 0:
        raise RuntimeError(f"the process that reads a {front_end.name} ended with the status {process.returncode}")
    how = "did not finish" if process.returncode == -signal.SIGPROF else "crashed in"
    return refusal(f"jaxlib {how} reading this {front_end.name}, which is most likely damaged or malformed")


def _running() -> subprocess.Popen[bytes]:
    global _process
    if _process is None or _process.poll() is not None:
        _stop()
        _process = subprocess.Popen(
            [sys.executable, "-P", "-c", f"import {__name__} as converter; converter.serve()"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,  # XLA logs a stack trace for each fault that it also reports
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path)), "JAX_PLATFORMS": "cpu"},
        )
    return _process


@atexit.register
def _stop() -> None:
    global _process
    process, _process = _process, None
    if process:
        with suppress(BrokenPipeError), process:
            process.kill()
        process.wait()
