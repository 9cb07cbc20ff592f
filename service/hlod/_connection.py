"""Sends requests to a service, with its key and with retries, and follows its jobs.

`hlod compile` needs no more of the client than this. So the API's models, which take longer to import than a cached
compile takes, are imported only once there is an error to describe.
"""

import gzip
import json
import os
import ssl
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, Self, TypeVar

import httpx

from hlod._errors import Error, NotFound, Unreachable, error_of
from hlod._retries import TryAgain, retrying

T = TypeVar("T")

_CONNECT_SECONDS = 10
_READ_TIMEOUT_SECONDS = 3600  # where the caller sets no time limit. The server's own ends a job long before
_YEAR_SECONDS = 365 * 86400  # a socket cannot wait for any number of seconds
_MIN_COMPRESSED_BYTES = 2**16
_TRANSIENT_STATUSES = (429, 502, 503)  # a proxy says 502 when it loses its own connection
_LOST_CONNECTION = (httpx.NetworkError, httpx.RemoteProtocolError, httpx.ConnectTimeout)
_NO_CONNECTION = (httpx.ConnectError, httpx.ConnectTimeout)
_MALFORMED = (ValueError, KeyError, TypeError)  # what reading JSON of another shape raises


class _Job(NamedTuple):
    """The fields of the API's job that following one needs."""

    id: str
    state: str
    stages: list[str]
    error: Exception | None

    @classmethod
    def from_json(cls, text: str | bytes) -> Self:
        fields = json.loads(text)
        job = cls(fields["id"], fields["state"], fields["stages"], None)
        return job._replace(error=_exception_for(json.dumps(fields["error"]))) if fields.get("error") else job


class Connection:
    """Threads may share a connection. Whatever fails raises an `hlod.Error`."""

    def __init__(
        self, url: str, api_key: str | None, timeout: float | None, retries: int, progress: Callable[[str], None] | None
    ) -> None:
        api_key = (api_key or os.environ.get("HLOD_API_KEY", "")).strip()
        if not (api_key.isascii() and api_key.isprintable()):
            raise _invalid_request("the API key must be one line of ASCII")
        base_url = _parsed(url)
        self._name = str(base_url.copy_with(userinfo=b"")).rstrip("/")
        self._timeout, self.retries, self._progress = timeout, retries, progress
        self._http = httpx.Client(
            base_url=base_url,
            headers={"Authorization": f"Bearer {api_key}"} if api_key else {},
            timeout=httpx.Timeout(_READ_TIMEOUT_SECONDS + min(timeout or 0, _YEAR_SECONDS), connect=_CONNECT_SECONDS),
            # Certificates are slow to load, so plain HTTP gets a context that trusts none.
            verify=True if base_url.scheme == "https" else ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT),
        )

    def request(self, method: str, path: str, **request: Any) -> httpx.Response:
        return self._with_retries(partial(self._send, method, path, **request))

    def try_once(self, method: str, path: str, **request: Any) -> None:
        """Sends a request that is not worth a wait, as when a context is closed and would otherwise expire."""
        try:
            self._send(method, path, **request)
        except (httpx.HTTPError, RuntimeError, TryAgain) as fault:  # a client that is closed raises RuntimeError
            raise Unreachable(f"cannot reach {self._name}: {fault}") from None

    def post_module(self, path: str, options: Mapping[str, Any], source: bytes) -> httpx.Response:
        headers = {"Content-Type": "text/plain"}
        if len(source) >= _MIN_COMPRESSED_BYTES:
            headers["Content-Encoding"], source = "gzip", gzip.compress(source, compresslevel=1)
        return self.request_job(path, options, source, headers)

    def bundle(self, executable_id: str) -> bytes:
        return self.request("GET", f"/v1/executables/{executable_id}/bundle").content

    def parse(self, from_json: Callable[[bytes], T], response: httpx.Response) -> T:
        try:
            return from_json(response.content)
        except _MALFORMED:
            raise self._unexpected_response(response) from None

    def close(self) -> None:
        self._http.close()

    def request_job(
        self, path: str, options: Mapping[str, Any], body: bytes, headers: dict[str, str]
    ) -> httpx.Response:
        """Sends a request that needs a worker. With a `progress` callback it asks for a job, and follows its stages."""
        query = dict(options) | ({"timeout": self._timeout} if self._timeout else {})
        submit = partial(self._send, "POST", path, params=query, content=body)
        if (progress := self._progress) is None:
            return self._with_retries(lambda: submit(headers=headers))
        standing: list[str] = []  # the paths of the attempts that were accepted, and have not been withdrawn

        def attempt() -> httpx.Response:
            accepted = submit(headers=headers | {"Prefer": "respond-async"})
            standing.append(f"/v1/jobs/{self.parse(_Job.from_json, accepted).id}")
            if len(standing) > 1:  # only now, since the job would be cancelled if this attempt had not joined it
                self._withdraw(standing.pop(0))
            return self._follow(standing[0], progress)

        try:
            return self._with_retries(attempt)
        except KeyboardInterrupt:
            for job_path in standing:
                self._withdraw(job_path)
            raise

    def _withdraw(self, path: str) -> None:
        with suppress(httpx.HTTPError):
            self._http.delete(path, timeout=_CONNECT_SECONDS)

    def _follow(self, path: str, progress: Callable[[str], None]) -> httpx.Response:
        job = self._watch(path, progress)
        if job is None or job.state in ("queued", "running"):
            raise TryAgain(Unreachable(f"lost {self._name} before the job ended"))
        if job.error is None:
            with suppress(NotFound):
                result = self._send("GET", f"{path}/result")
                self._withdraw(path)  # it frees the result's bytes, which would expire anyway
                return result
            raise TryAgain(Unreachable(f"{self._name} has forgotten the job"))
        raise job.error

    def _watch(self, path: str, progress: Callable[[str], None]) -> _Job | None:
        """Reports the job's stages until its stream of events ends, and returns the last state that was seen."""
        job, reported = None, 0
        with self._http.stream("GET", f"{path}/events") as events:
            for line in events.iter_lines():
                with suppress(*_MALFORMED):  # not every line is a job
                    job = _Job.from_json(line.removeprefix("data:"))
                for stage in job.stages[reported:] if job else ():
                    progress(stage)
                    reported += 1
        return job

    def _with_retries(self, exchange: Callable[[], httpx.Response]) -> httpx.Response:
        def attempt() -> httpx.Response:
            try:
                return exchange()
            except httpx.HTTPError as fault:
                error = Unreachable(f"cannot reach {self._name}: {str(fault) or type(fault).__name__}")
                error._could_connect = not isinstance(fault, _NO_CONNECTION)
                raise TryAgain(error) if isinstance(fault, _LOST_CONNECTION) else error from None

        return retrying(attempt, self.retries, lambda: self._progress("retry") if self._progress else None)

    def _send(self, method: str, path: str, *, stream: bool = False, **request: Any) -> httpx.Response:
        response = self._http.send(self._http.build_request(method, path, **request), stream=stream)
        if response.is_success:
            return response
        from hlod_schemas.problems import MEDIA_TYPE

        response.read()
        retry_after = response.headers.get("retry-after", "")
        if response.headers.get("content-type", "").startswith(MEDIA_TYPE):
            raise self.parse(partial(_exception_for, retry_after=retry_after), response)
        error = self._unexpected_response(response)
        raise TryAgain(error, retry_after) if response.status_code in _TRANSIENT_STATUSES else error

    def _unexpected_response(self, response: httpx.Response) -> Unreachable:
        return Unreachable(
            f"{self._name} answered {response.status_code} {response.reason_phrase}, and not as hlod does"
        )


def _exception_for(problem_json: str | bytes, retry_after: str = "") -> Exception:
    from hlod_schemas.problems import Problem

    error = error_of(Problem.model_validate_json(problem_json))
    return TryAgain(error, retry_after) if error.problem.status in _TRANSIENT_STATUSES else error


def _parsed(url: str) -> httpx.URL:
    """Parses the server's URL. As curl does, it takes `host:port` for HTTP."""
    with suppress(httpx.InvalidURL, UnicodeError):
        parsed = httpx.URL(url if "://" in url else f"http://{url}")
        if parsed.scheme in ("http", "https") and parsed.host and (parsed.port or 0) < 2**16:
            return parsed
    raise _invalid_request("the server's URL must be like http://127.0.0.1:8470")


def _invalid_request(detail: str) -> Error:
    from hlod_schemas.problems import ErrorCode

    return error_of(ErrorCode.INVALID_REQUEST.problem(detail))
