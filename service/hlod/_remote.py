"""Makes the client's calls over HTTP, and reads the answers into the API's models."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

import httpx
from pydantic import BaseModel

from hlod._connection import Connection
from hlod._errors import ServiceError, error_of
from hlod._inputs import Uploaded
from hlod._service import PLANS_IN_A_PAGE, Payload, Progress
from hlod_schemas import tensor_files
from hlod_schemas.executables import CompileOptions, Executable, LowerOptions, Stage
from hlod_schemas.jobs import Workers
from hlod_schemas.plans import Plan, PlanFilter, PlanImport, PlanLookup, PlanPage, PlansImported
from hlod_schemas.problems import ErrorCode
from hlod_schemas.runs import RunOptions
from hlod_schemas.tensors import DTYPE_NAMES, PartialUpload, raw_bytes

Model = TypeVar("Model", bound=BaseModel)

_PIECE_BYTES = 32 << 20
_LEAST_PIECE_BYTES = 1 << 10
_MOST_UPLOAD_ROUNDS = 3  # a piece may be evicted before the last one arrives
_JSON = {"Content-Type": "application/json"}
_TENSORS = {"Content-Type": tensor_files.MEDIA_TYPE}


class RemoteService(Connection):
    def __init__(
        self, url: str, api_key: str | None, timeout: float | None, retries: int, progress: Progress | None
    ) -> None:
        super().__init__(url, api_key, timeout, retries, progress)
        self._piece_bytes = _PIECE_BYTES

    def compile(self, source: bytes, options: CompileOptions) -> Executable:
        return self.read(Executable, self.post_module("/v1/compile", _query(options), source))

    def lower(self, source: bytes, options: LowerOptions) -> str:
        return self.post_module("/v1/lower", _query(options), source).text

    def stage(self, executable_id: str, stage: Stage) -> str:
        return self.request("GET", f"/v1/executables/{executable_id}/ir/{stage}").text

    def run(self, executable_id: str, payload: Payload, options: RunOptions) -> bytes:
        headers = (_JSON if payload.format == "json" else _TENSORS) | {"Accept": tensor_files.MEDIA_TYPE}
        return self.request_job(f"/v1/executables/{executable_id}/run", _query(options), payload.data, headers).content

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

    def read(self, model: type[Model], response: httpx.Response) -> Model:
        return self.parse(model.model_validate_json, response)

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


def _query(options: BaseModel) -> dict[str, Any]:
    """Leaves the defaults out, so that a service of a release without some option still takes the request."""
    return options.model_dump(exclude_defaults=True)
