"""Uses a server's contexts over HTTP."""

import gzip
from collections.abc import Generator, Iterator
from contextlib import closing, suppress
from typing import Any

import httpx

from hlod._errors import Unreachable, error_of
from hlod._inputs import Uploaded
from hlod._remote import RemoteService
from hlod._service import ContextRun
from hlod._stored import ensure_stored
from hlod_schemas import tensor_files
from hlod_schemas.contexts import EVENT_STREAM, Context, ContextOptions, Frame, Kind, Release
from hlod_schemas.problems import Problem

_JSON = {"Content-Type": "application/json"}
_COMPRESSED_BYTES = range(2**13, 2**17)  # such a body is mostly references, which halve
_CLOSE_SECONDS = 10


class RemoteContexts:
    def __init__(self, remote: RemoteService, timeout: float | None) -> None:
        self._remote, self._query = remote, {"timeout": timeout} if timeout else {}

    def open(self, options: ContextOptions) -> Context:
        return self._describe("POST", "/v1/contexts", content=options.model_dump_json(), headers=_JSON)

    def describe(self, context_id: str) -> Context:
        return self._describe("GET", f"/v1/contexts/{context_id}")

    def close(self, context_id: str) -> None:
        self._remote.try_once("DELETE", f"/v1/contexts/{context_id}", timeout=_CLOSE_SECONDS)

    def run(self, run: ContextRun) -> bytes:
        return self._remote.request("POST", **self._request(run, tensor_files.MEDIA_TYPE)).content

    def stream(self, run: ContextRun) -> Generator[Frame]:
        """Yields a stream's frames. After a lost connection the server repeats them, and those seen are skipped."""
        request, seen = self._request(run, EVENT_STREAM), 0
        for attempts_left in range(self._remote.retries, -1, -1):
            with closing(self._remote.request("POST", **request, stream=True)) as response:
                for number, frame in enumerate(_frames(response)):
                    if frame.kind is Kind.PROBLEM:
                        problem = Problem.model_validate_json(frame.data)
                        if problem.status == 503 and attempts_left:
                            break
                        raise error_of(problem)
                    if number == seen:
                        seen += 1
                        yield frame
                    if frame.kind is Kind.ANSWER:
                        return
        raise Unreachable("the connection was lost before the stream ended")

    def fetch(self, context_id: str, handle: str) -> bytes:
        path = f"/v1/contexts/{context_id}/tensors/{handle}"
        return self._remote.request("GET", path, headers={"Accept": tensor_files.MEDIA_TYPE}).content

    def release(self, context_id: str, handles: list[str]) -> None:
        body = Release(handles=handles).model_dump_json()
        self._remote.try_once("POST", f"/v1/contexts/{context_id}/release", content=body, headers=_JSON)

    def ensure_stored(self, tensor: Uploaded) -> None:
        ensure_stored(self._remote, tensor)

    def add_bundle(self, executable_id: str, bundle: bytes) -> None:
        """Does nothing. A server runs only what it has compiled, and may have this executable under the same id."""

    def _describe(self, method: str, path: str, **request: Any) -> Context:
        return self._remote.read(Context, self._remote.request(method, path, **request))

    def _request(self, run: ContextRun, accepted: str) -> dict[str, Any]:
        headers, body = {"Content-Type": tensor_files.MEDIA_TYPE, "Accept": accepted}, run.payload
        if len(body) in _COMPRESSED_BYTES and 2 * int.from_bytes(body[:8], "little") > len(body):
            headers["Content-Encoding"], body = "gzip", gzip.compress(body, compresslevel=1)
        return {
            "path": f"/v1/executables/{run.executable_id}/run",
            "params": {"context": run.context_id, **self._query},
            "headers": headers | {"Idempotency-Key": run.key},
            "content": body,
        }


def _frames(response: httpx.Response) -> Iterator[Frame]:
    """Yields the events that arrive whole, until the stream ends or its connection is lost."""
    name = data = ""
    with suppress(httpx.HTTPError):
        for line in response.iter_lines():
            if line.startswith("event: "):
                name = line.removeprefix("event: ").upper()
            elif line.startswith("data: "):
                data = line.removeprefix("data: ")
            elif not line and name in Kind.__members__:
                yield Frame(Kind[name], data.encode())
                name = ""
