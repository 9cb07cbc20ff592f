"""The service behind a URL."""

import gzip
import os
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

import httpx
from pydantic import BaseModel, ValidationError

from hlod._errors import NotFound, Unreachable, error_of
from hlod._retries import TryAgain, retrying
from hlod._service import PLANS_IN_A_PAGE, Payload, Progress
from hlod_schemas import problems, tensor_files
from hlod_schemas.executables import CompileOptions, Executable, LowerOptions, Stage
from hlod_schemas.jobs import Job, Workers
from hlod_schemas.plans import Plan, PlanFilter, PlanImport, PlanLookup, PlanPage, PlansImported
from hlod_schemas.problems import Problem, Trouble
from hlod_schemas.runs import RunOptions

Model = TypeVar("Model", bound=BaseModel)

_CONNECT_SECONDS = 10
_SILENCE_SECONDS = 3600  # where the caller sets no time limit. The server's own ends a job long before
_YEAR_SECONDS = 365 * 86400  # a socket cannot wait for any number of seconds
_WORTH_PACKING_BYTES = 2**16
_PASSING_STATUSES = (429, 502, 503)  # a proxy says 502 when it loses its own connection
_LOST_CONNECTION = (httpx.NetworkError, httpx.RemoteProtocolError, httpx.ConnectTimeout)
_JSON = {"Content-Type": "application/json"}
_TENSORS = {"Content-Type": tensor_files.MEDIA_TYPE}


class Remote:
    def __init__(
        self, url: str, api_key: str | None, timeout: float | None, retries: int, progress: Progress | None
    ) -> None:
        api_key = (api_key or os.environ.get("HLOD_API_KEY", "")).strip()
        if not (api_key.isascii() and api_key.isprintable()):
            raise error_of(Trouble.INVALID_REQUEST.problem("the API key must be one line of ASCII"))
        base_url = _parsed(url)
        self._name = str(base_url.copy_with(userinfo=b"")).rstrip("/")
        self._timeout, self._retries, self._progress = timeout, retries, progress
        self._http = httpx.Client(
            base_url=base_url,
            headers={"Authorization": f"Bearer {api_key}"} if api_key else {},
            timeout=httpx.Timeout(_SILENCE_SECONDS + min(timeout or 0, _YEAR_SECONDS), connect=_CONNECT_SECONDS),
        )

    def compile(self, source: bytes, options: CompileOptions) -> Executable:
        return self._read(Executable, self._work("/v1/compile", options, *_packed(source)))

    def lower(self, source: bytes, options: LowerOptions) -> str:
        return self._work("/v1/lower", options, *_packed(source)).text

    def bundle(self, executable_id: str) -> bytes:
        return self._ask("GET", f"/v1/executables/{executable_id}/bundle").content

    def stage(self, executable_id: str, stage: Stage) -> str:
        return self._ask("GET", f"/v1/executables/{executable_id}/ir/{stage}").text

    def run(self, executable_id: str, payload: Payload, options: RunOptions) -> bytes:
        headers = (_JSON if payload.format == "json" else _TENSORS) | {"Accept": tensor_files.MEDIA_TYPE}
        return self._work(f"/v1/executables/{executable_id}/run", options, payload.data, headers).content

    def has_tensor(self, ref: str) -> bool:
        """An answer to HEAD has no body to say what went wrong, so any fault is left for the upload to meet."""
        with suppress(httpx.HTTPError):
            return self._http.head(f"/v1/tensors/{ref}").is_success
        return False

    def upload(self, tensors: bytes) -> None:
        self._ask("POST", "/v1/tensors", content=tensors, headers=_TENSORS)

    def plan_page(self, wanted: PlanFilter, cursor: str | None) -> PlanPage:
        paging = {"limit": PLANS_IN_A_PAGE} | ({"cursor": cursor} if cursor else {})
        query = wanted.model_dump(exclude_defaults=True) | paging
        return self._read(PlanPage, self._ask("GET", "/v1/plans", params=query))

    def look_up_plan(self, asked: PlanLookup) -> Plan:
        return self._read(Plan, self._ask("POST", "/v1/plans/lookup", content=asked.model_dump_json(), headers=_JSON))

    def import_plans(self, asked: PlanImport) -> PlansImported:
        answer = self._ask("POST", "/v1/plans/import", content=asked.model_dump_json(), headers=_JSON)
        return self._read(PlansImported, answer)

    def workers(self) -> Workers:
        return self._read(Workers, self._ask("GET", "/v1/workers"))

    def close(self) -> None:
        self._http.close()

    def _ask(self, method: str, path: str, **request: Any) -> httpx.Response:
        return self._persist(partial(self._send, method, path, **request))

    def _work(self, path: str, options: BaseModel, body: bytes, headers: dict[str, str]) -> httpx.Response:
        """A request for a worker. Where somebody is watching, it is sent as a job, whose stages can be followed."""
        query = options.model_dump(exclude_defaults=True) | ({"timeout": self._timeout} if self._timeout else {})
        submit = partial(self._send, "POST", path, params=query, content=body)
        if (progress := self._progress) is None:
            return self._persist(lambda: submit(headers=headers))
        return self._persist(lambda: self._follow(submit(headers=headers | {"Prefer": "respond-async"}), progress))

    def _follow(self, accepted: httpx.Response, progress: Progress) -> httpx.Response:
        path = f"/v1/jobs/{self._read(Job, accepted).id}"
        try:
            job = self._watch(path, progress)
        except KeyboardInterrupt:
            with suppress(httpx.HTTPError):
                self._http.delete(path, timeout=_CONNECT_SECONDS)
            raise
        if job is None or job.state in ("queued", "running"):
            raise TryAgain(Unreachable(f"lost {self._name} before the job ended"))
        if job.error is None:
            with suppress(NotFound):
                return self._send("GET", f"{path}/result")
            raise TryAgain(Unreachable(f"{self._name} has forgotten the job"))
        raise _raised_for(job.error)

    def _watch(self, path: str, progress: Progress) -> Job | None:
        """The job as it was last heard of."""
        job, told = None, 0
        with self._http.stream("GET", f"{path}/events") as events:
            for line in events.iter_lines():
                with suppress(ValidationError):  # not every line is a job
                    job = Job.model_validate_json(line.removeprefix("data:"))
                for stage in job.stages[told:] if job else ():
                    progress(stage)
                    told += 1
        return job

    def _persist(self, exchange: Callable[[], httpx.Response]) -> httpx.Response:
        def attempt() -> httpx.Response:
            try:
                return exchange()
            except httpx.HTTPError as fault:
                error = Unreachable(f"cannot reach {self._name}: {str(fault) or type(fault).__name__}")
                raise TryAgain(error) if isinstance(fault, _LOST_CONNECTION) else error from None

        return retrying(attempt, self._retries, lambda: self._progress("retry") if self._progress else None)

    def _send(self, method: str, path: str, **request: Any) -> httpx.Response:
        response = self._http.request(method, path, **request)
        if response.is_success:
            return response
        retry_after = response.headers.get("retry-after", "")
        if response.headers.get("content-type", "").startswith(problems.MEDIA_TYPE):
            raise _raised_for(self._read(Problem, response), retry_after)
        error = self._stranger(response)
        raise TryAgain(error, retry_after) if response.status_code in _PASSING_STATUSES else error

    def _read(self, model: type[Model], response: httpx.Response) -> Model:
        try:
            return model.model_validate_json(response.content)
        except ValidationError:
            raise self._stranger(response) from None

    def _stranger(self, response: httpx.Response) -> Unreachable:
        return Unreachable(
            f"{self._name} answered {response.status_code} {response.reason_phrase}, and not as hlod does"
        )


def _raised_for(problem: Problem, retry_after: str = "") -> Exception:
    error = error_of(problem)
    return TryAgain(error, retry_after) if problem.status in _PASSING_STATUSES else error


def _parsed(url: str) -> httpx.URL:
    """As curl does, it takes `host:port` for HTTP."""
    with suppress(httpx.InvalidURL, UnicodeError):
        parsed = httpx.URL(url if "://" in url else f"http://{url}")
        if parsed.scheme in ("http", "https") and parsed.host and (parsed.port or 0) < 2**16:
            return parsed
    raise error_of(Trouble.INVALID_REQUEST.problem("the server's URL must be like http://127.0.0.1:8470"))


def _packed(source: bytes) -> tuple[bytes, dict[str, str]]:
    if len(source) < _WORTH_PACKING_BYTES:
        return source, {"Content-Type": "text/plain"}
    return gzip.compress(source, compresslevel=1), {"Content-Type": "text/plain", "Content-Encoding": "gzip"}
