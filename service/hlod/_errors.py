"""Defines the exceptions that the client raises.

Error
├── Unreachable         no answer came, or not from an hlod service
└── ServiceError        the answer was a problem
    ├── InvalidModule
    ├── InvalidInputs
    ├── InvalidRequest
    ├── Unauthorized
    ├── NotFound
    ├── NoDevice
    ├── ContextLost
    ├── Unavailable
    └── TimedOut
"""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from hlod_schemas.problems import Diagnostic, Problem


class Error(Exception):
    """The base of all the exceptions that the client raises."""

    __module__ = "hlod"  # tracebacks give the name that a caller imports

    def __init_subclass__(cls) -> None:
        if cls.__module__ == __name__:
            cls.__module__ = Error.__module__


class Unreachable(Error):
    """No answer came from an hlod service, even after the retries."""

    _could_connect = True  # if not, another request would fare no better


class ServiceError(Error):
    """The service, or the compiler in this process, refused the request. `problem` is its RFC 9457 document."""

    def __init__(self, problem: "Problem") -> None:
        super().__init__(problem)
        self.problem = problem

    @property
    def diagnostics(self) -> "list[Diagnostic]":
        """Lists each fault, with its `message` and, in a module, its `line`, `column` and `instruction`."""
        return self.problem.diagnostics

    def __str__(self) -> str:
        faults = (f"line {each.line}: {each.message}" if each.line else each.message for each in self.diagnostics)
        return "\n".join(faults) or self.problem.detail


class InvalidModule(ServiceError):
    """The module cannot be compiled."""


class InvalidInputs(ServiceError):
    """The inputs do not fit the executable."""


class InvalidRequest(ServiceError):
    """An option is unknown or has a bad value, or a file is not what it should be."""


class Unauthorized(ServiceError):
    """The API key is missing or wrong."""


class NotFound(ServiceError):
    """No such executable or plan is stored."""


class NoDevice(ServiceError):
    """Nothing at hand can run this target."""


class ContextLost(ServiceError):
    """The context was closed, was idle for too long, or its process has ended. Its arrays are gone."""


class Unavailable(ServiceError):
    """The service was still too busy, or still lacked its store or its workers, after the retries."""


class TimedOut(ServiceError):
    """The job ran past its time limit."""


_BY_TYPE: dict[str, type[ServiceError]] = {
    "invalid-module": InvalidModule,
    "invalid-inputs": InvalidInputs,
    "unknown-tensor": InvalidInputs,
    "invalid-request": InvalidRequest,
    "bad-request": InvalidRequest,
    "unauthorized": Unauthorized,
    "not-found": NotFound,
    "no-device": NoDevice,
    "context-lost": ContextLost,
    "queue-full": Unavailable,
    "unavailable": Unavailable,
    "timed-out": TimedOut,
}


def error_of(problem: "Problem") -> ServiceError:
    return _BY_TYPE.get(problem.type.rpartition(":")[2], ServiceError)(problem)
