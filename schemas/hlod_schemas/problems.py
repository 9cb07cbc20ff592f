"""Defines the service's errors, which are RFC 9457 problem documents."""

from collections.abc import Iterable, Mapping
from enum import Enum
from typing import Any

from pydantic import Field

from hlod_schemas.base import ResponseModel

MEDIA_TYPE = "application/problem+json"
_MAX_DIAGNOSTICS = 100
_MESSAGES_BY_ERROR_TYPE = {
    "extra_forbidden": "unknown option",
    "model_type": "must be a JSON object; /docs has its fields",
}


class ErrorCode(Enum):
    """Every way in which a request can fail. The name, in lower case, ends the problem's `type`."""

    BAD_REQUEST = 400, "The request cannot be read"
    UNAUTHORIZED = 401, "A valid API key is needed"
    FORBIDDEN = 403, "The request comes from a foreign site"
    NOT_FOUND = 404, "Not found"
    METHOD_NOT_ALLOWED = 405, "The route does not take this method"
    NO_DEVICE = 409, "No worker can do this"
    NO_RESULT = 409, "The job has no result"
    CONTEXT_LOST = 410, "The context no longer exists"
    TOO_LARGE = 413, "The request is too large"
    UNSUPPORTED_ENCODING = 415, "The body's encoding is not supported"
    INVALID_REQUEST = 422, "The request is not valid"
    INVALID_MODULE = 422, "The module is not valid"
    INVALID_INPUTS = 422, "The inputs do not fit the executable"
    UNKNOWN_TENSOR = 422, "A tensor passed by reference is not stored"
    OUT_OF_MEMORY = 422, "The job needs more memory than its worker has"
    QUEUE_FULL = 429, "The queue is full"
    INTERNAL = 500, "This is a bug in hlod"
    WORKER_CRASHED = 500, "The job crashed its worker"
    DEVICE_FAILED = 500, "The device failed"
    UNAVAILABLE = 503, "The service cannot do this just now"
    TIMED_OUT = 504, "The job ran past its time limit"
    DISK_FULL = 507, "The store's disk is full"

    @property
    def type(self) -> str:
        return "urn:hlod:problem:" + self.name.lower().replace("_", "-")

    def problem(self, detail: str, diagnostics: Iterable["Diagnostic"] = ()) -> "Problem":
        status, title = self.value
        listed = list(diagnostics)
        if status == 422 and not listed:  # so that a caller can always print the diagnostics of a 422
            listed = [Diagnostic(message=detail)]
        return Problem(type=self.type, title=title, status=status, detail=detail, diagnostics=listed)


class Diagnostic(ResponseModel):
    line: int | None = Field(default=None, description="In the caller's text, from 1")
    column: int | None = Field(default=None, description="From 1")
    instruction: str | None = Field(default=None, description="The name of the instruction on that line")
    message: str = Field(description="What is wrong")


class Problem(ResponseModel):
    type: str = Field(description="`urn:hlod:problem:` and the name of the error, which programs can rely on")
    title: str = Field(description="The same for every error of this type")
    status: int = Field(description="The HTTP status")
    detail: str = Field(description="What went wrong this time")
    diagnostics: list[Diagnostic] = Field(default=[], description="Each fault that was found. A 422 has at least one")


class Failure(Exception):
    """An error that reaches the caller as the problem document that it holds."""

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        self.problem = problem

    def __str__(self) -> str:
        return self.problem.detail

    @classmethod
    def of(cls, code: ErrorCode, detail: str) -> "Failure":
        return cls(code.problem(detail))

    @classmethod
    def from_diagnostics(cls, code: ErrorCode, diagnostics: list[Diagnostic]) -> "Failure":
        """Makes a failure that lists the diagnostics, and has the first of them as its detail."""
        first, more = diagnostics[0], len(diagnostics) - 1
        detail = f"line {first.line}: {first.message}" if first.line else first.message
        return cls(code.problem(f"{detail} (and {more} more)" if more else detail, diagnostics[:_MAX_DIAGNOSTICS]))

    @classmethod
    def from_validation_errors(cls, faults: Iterable[Mapping[str, Any]]) -> "Failure":
        """Makes a failure from pydantic's errors. It names each bad field, but not its value, which may be huge."""
        diagnostics = []
        for fault in faults:
            field = ".".join(str(part)[:100] for part in fault["loc"] if not str(part).startswith("<"))
            message = _MESSAGES_BY_ERROR_TYPE.get(fault["type"], fault["msg"]).removeprefix("Value error, ")
            diagnostics.append(Diagnostic(message=f"{field}: {message}" if field else message))
        return cls.from_diagnostics(ErrorCode.INVALID_REQUEST, diagnostics)

    def has_code(self, code: ErrorCode) -> bool:
        return self.problem.type == code.type
