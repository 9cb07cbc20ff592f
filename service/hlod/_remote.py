"""Calls a service over HTTP."""

import gzip
import os
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

import httpx
from pydantic import BaseModel, ValidationError

from hlod._errors import NotFound, ServiceError, Unreachable, error_of
from hlod._inputs import Uploaded
from hlod._retries import TryAgain, retrying
from hlod._service import PLANS_IN_A_PAGE, Payload, Progress
from hlod_schemas import problems, tensor_files
from hlod_schemas.executables import CompileOptions, Executable, LowerOptions, Stage
from hlod_schemas.jobs import Job, Workers
from hlod_schemas.plans import Plan, PlanFilter, PlanImport, PlanLookup, PlanPage, PlansImported
from hlod_schemas.problems import ErrorCode, Problem
from hlod_schemas.runs import RunOptions
from hlod_schemas.tensors import DTYPE_NAMES, PartialUpload, raw_bytes

Model = TypeVar("Model", bound=BaseModel)

_CONNECT_SECONDS = 10
_READ_TIMEOUT_SECONDS = 3600  # where the caller sets no time limit. The server's own ends a job long before
_YEAR_SECONDS = 365 * 86400  # a socket cannot wait for any number of seconds
_MIN_COMPRESSED_BYTES = 2**16
_PIECE_BYTES = 32 << 20
_LEAST_PIECE_BYTES = 1 << 10
_MOST_UPLOAD_ROUNDS = 3  # a piece may be evicted before the last one arrives
_TRANSIENT_STATUSES = (429, 502, 503)  # a proxy says 502 when it loses its own connection
_LOST_CONNECTION = (httpx.NetworkError, httpx.RemoteProtocolError, httpx.ConnectTimeout)
_JSON = {"Content-Type": "application/json"}
_TENSORS = {"Content-Type": tensor_files.MEDIA_TYPE}


class RemoteService:
    def __init__(
        self, url: str, api_key: str | None, timeout: float | None, retries: int, progress: Progress | None
    ) -> None:
        api_key = (api_key or os.environ.get("HLOD_API_KEY", "")).strip()
        if not (api_key.isascii() and api_key.isprintable()):
            raise error_of(ErrorCode.INVALID_REQUEST.problem("the API key must be one line of ASCII"))
        base_url = _parsed(url)
        self._name = str(base_url.copy_with(userinfo=b"")).rstrip("/")
        self._timeout, self.retries, self._progress = timeout, retries, progress
        self._piece_bytes = _PIECE_BYTES
        self._http = httpx.Client(
            base_url=base_url,
            headers={"Authorization": f"Bearer {api_key}"} if api_key else {},
            timeout=httpx.Timeout(_READ_TIMEOUT_SECONDS + min(timeout or 0, _YEAR_SECONDS), connect=_CONNECT_SECONDS),
        )

    def compile(self, source: bytes, options: CompileOptions) -> Executable:
        return self.read(Executable, self._request_job("/v1/compile", options, *_compressed(source)))

    def lower(self, source: bytes, options: LowerOptions) -> str:
        return self._request_job("/v1/lower", options, *_compressed(source)).text

    def bundle(self, executable_id: str) -> bytes:
        return self.request("GET", f"/v1/executables/{executable_id}/bundle").content

    def stage(self, executable_id: str, stage: Stage) -> str:
        return self.request("GET", f"/v1/executables/{executable_id}/ir/{stage}").text

    def run(self, executable_id: str, payload: Payload, options: RunOptions) -> bytes:
        headers = (_JSON if payload.format == "json" else _TENSORS) | {"Accept": tensor_files.MEDIA_TYPE}
        return self._request_job(f"/v1/executables/{executable_id}/run", options, payload.data, headers).content

    def has_tensor(self, ref: str) -> bool:
        """Says whether the tensor is stored. An answer to HEAD has no body, so the upload reports any error."""
        with suppress(httpx.HTTPError):
            return self._http.head(f"/v1/tensors/{ref}").is_success
        return False

    def upload(self, tensor: Uploaded, on_sent: Callable[[int], object]) -> None:
        while True:
            try:
                if tensor.array.nbytes > self._piece_bytes:
                    return self._upload_pieces(tensor, on_sent)
                file = tensor_files.dump_tensors({"0": tensor.array})
                self.request("POST", "/v1/tensors", content=file, headers=_TENSORS)
                return None
            except ServiceError as error:
                size = min(self._piece_bytes, tensor.array.nbytes)
                if "HLOD_MAX_TENSOR_BYTES" not in error.problem.detail or size <= _LEAST_PIECE_BYTES:
                    raise
                self._piece_bytes = size // 2

    def try_once(self, method: str, path: str, **request: Any) -> None:
        """Sends a request that is not worth a wait, as when a context is closed and would otherwise expire."""
        try:
            self._send(method, path, **request)
        except (httpx.HTTPError, RuntimeError, TryAgain) as fault:  # a client that is closed raises RuntimeError
            raise Unreachable(f"cannot reach {self._name}: {fault}") from None

    def plan_page(self, wanted: PlanFilter, cursor: str | None) -> PlanPage:
        paging = {"limit": PLANS_IN_A_PAGE} | ({"cursor": cursor} if cursor else {})
        query = wanted.model_dump(exclude_defaults=True) | paging
        return self.read(PlanPage, self.request("GET", "/v1/plans", params=query))

    def look_up_plan(self, request: PlanLookup) -> Plan:
        response = self.request("POST", "/v1/plans/lookup", content=request.model_dump_json(), headers=_JSON)
        return self.read(Plan, response)

    def import_plans(self, request: PlanImport) -> PlansImported:
        response = self.request("POST", "/v1/plans/import", content=request.model_dump_json(), headers=_JSON)
        return self.read(PlansImported, response)

    def workers(self) -> Workers:
        return self.read(Workers, self.request("GET", "/v1/workers"))

    def close(self) -> None:
        self._http.close()

    def _upload_pieces(self, tensor: Uploaded, on_sent: Callable[[int], object]) -> None:
        """Sends the pieces that the server lacks, so an upload that was cut short is resumed."""
        data, shape = raw_bytes(tensor.array), ",".join(map(str, tensor.shape))

        def put(span: str, piece: bytes) -> list[tuple[int, int]]:
            query, headers = (
                {"dtype": DTYPE_NAMES[tensor.dtype], "shape": shape},
                {"Content-Range": f"bytes {span}/{data.size}"},
            )
            response = self.request("PUT", f"/v1/tensors/{tensor.ref}", params=query, headers=headers, content=piece)
            return self.read(PartialUpload, response).missing if response.status_code == 202 else []

        missing = put("*", b"")
        for _ in range(_MOST_UPLOAD_ROUNDS):
            for first, last in missing[:]:
                for start in range(first, last + 1, self._piece_bytes):
                    piece = data[start : min(start + self._piece_bytes, last + 1)].tobytes()
                    missing = put(f"{start}-{start + len(piece) - 1}", piece)
                    on_sent(len(piece))
            if not missing:
                return
        raise error_of(ErrorCode.UNAVAILABLE.problem("the service keeps losing the pieces of an upload"))

    def request(self, method: str, path: str, **request: Any) -> httpx.Response:
        return self._with_retries(partial(self._send, method, path, **request))

    def _request_job(self, path: str, options: BaseModel, body: bytes, headers: dict[str, str]) -> httpx.Response:
        """Sends a request that needs a worker. With a `progress` callback it asks for a job, and follows its stages."""
        query = options.model_dump(exclude_defaults=True) | ({"timeout": self._timeout} if self._timeout else {})
        submit = partial(self._send, "POST", path, params=query, content=body)
        if (progress := self._progress) is None:
            return self._with_retries(lambda: submit(headers=headers))
        standing: list[str] = []  # the paths of the attempts that were accepted, and have not been withdrawn

        def attempt() -> httpx.Response:
            accepted = submit(headers=headers | {"Prefer": "respond-async"})
            standing.append(f"/v1/jobs/{self.read(Job, accepted).id}")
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

    def _follow(self, path: str, progress: Progress) -> httpx.Response:
        job = self._watch(path, progress)
        if job is None or job.state in ("queued", "running"):
            raise TryAgain(Unreachable(f"lost {self._name} before the job ended"))
        if job.error is None:
            with suppress(NotFound):
                result = self._send("GET", f"{path}/result")
                self._withdraw(path)  # it frees the result's bytes, which would expire anyway
                return result
            raise TryAgain(Unreachable(f"{self._name} has forgotten the job"))
        raise _exception_for(job.error)

    def _watch(self, path: str, progress: Progress) -> Job | None:
        """Reports the job's stages until its stream of events ends, and returns the last state that was seen."""
        job, reported = None, 0
        with self._http.stream("GET", f"{path}/events") as events:
            for line in events.iter_lines():
                with suppress(ValidationError):  # not every line is a job
                    job = Job.model_validate_json(line.removeprefix("data:"))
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
                raise TryAgain(error) if isinstance(fault, _LOST_CONNECTION) else error from None

        return retrying(attempt, self.retries, lambda: self._progress("retry") if self._progress else None)

    def _send(self, method: str, path: str, *, stream: bool = False, **request: Any) -> httpx.Response:
        response = self._http.send(self._http.build_request(method, path, **request), stream=stream)
        if response.is_success:
            return response
        response.read()
        retry_after = response.headers.get("retry-after", "")
        if response.headers.get("content-type", "").startswith(problems.MEDIA_TYPE):
            raise _exception_for(self.read(Problem, response), retry_after)
        error = self._unexpected_response(response)
        raise TryAgain(error, retry_after) if response.status_code in _TRANSIENT_STATUSES else error

    def read(self, model: type[Model], response: httpx.Response) -> Model:
        try:
            return model.model_validate_json(response.content)
        except ValidationError:
            raise self._unexpected_response(response) from None

    def _unexpected_response(self, response: httpx.Response) -> Unreachable:
        return Unreachable(
            f"{self._name} answered {response.status_code} {response.reason_phrase}, and not as hlod does"
        )


def _exception_for(problem: Problem, retry_after: str = "") -> Exception:
    error = error_of(problem)
    return TryAgain(error, retry_after) if problem.status in _TRANSIENT_STATUSES else error


def _parsed(url: str) -> httpx.URL:
    """Parses the server's URL. As curl does, it takes `host:port` for HTTP."""
    with suppress(httpx.InvalidURL, UnicodeError):
        parsed = httpx.URL(url if "://" in url else f"http://{url}")
        if parsed.scheme in ("http", "https") and parsed.host and (parsed.port or 0) < 2**16:
            return parsed
    raise error_of(ErrorCode.INVALID_REQUEST.problem("the server's URL must be like http://127.0.0.1:8470"))


def _compressed(source: bytes) -> tuple[bytes, dict[str, str]]:
    if len(source) < _MIN_COMPRESSED_BYTES:
        return source, {"Content-Type": "text/plain"}
    return gzip.compress(source, compresslevel=1), {"Content-Type": "text/plain", "Content-Encoding": "gzip"}
