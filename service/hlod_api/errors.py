"""Turns every error into a response with a problem document."""

import logging

from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from hlod_schemas.problems import MEDIA_TYPE, ErrorCode, Failure, Problem

_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}, 503: {"Retry-After": "1"}}
_BY_STATUS = {404: ErrorCode.NOT_FOUND, 405: ErrorCode.METHOD_NOT_ALLOWED}
_IDS = [("path", name) for name in ("id", "key", "ref")]

log = logging.getLogger(__name__)


def problem_response(problem: Problem) -> Response:
    return Response(problem.model_dump_json(), problem.status, _HEADERS.get(problem.status), MEDIA_TYPE)


def problem_of(error: Exception) -> Problem:
    match error:
        case Failure():
            return error.problem
        case RequestValidationError() if any(tuple(fault["loc"]) in _IDS for fault in error.errors()):
            return ErrorCode.NOT_FOUND.problem(
                "nothing has such an id: an id is 64 lower-case hex digits, or a job's 32"
            )
        case RequestValidationError():
            return Failure.from_validation_errors(fault | {"loc": fault["loc"][1:]} for fault in error.errors()).problem
        case ClientDisconnect():
            return ErrorCode.BAD_REQUEST.problem("the caller has gone")
    log.error("a request failed unexpectedly", exc_info=error)
    return ErrorCode.INTERNAL.problem(f"{type(error).__name__}; the server's log has the rest, under this X-Request-Id")


async def handle_error(request: Request, error: Exception) -> Response:
    if not isinstance(error, HTTPException):
        return problem_response(problem_of(error))
    detail = f"no route takes {request.method} {request.scope['path']:.200}. /docs lists them"
    response = problem_response(_BY_STATUS.get(error.status_code, ErrorCode.BAD_REQUEST).problem(detail))
    response.headers.update(error.headers or {})
    return response
