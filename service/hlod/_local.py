"""Does the service's work in this process. It shares its store with an `hlod serve` on the same machine."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import TYPE_CHECKING

from hlod._error_mapping import as_client_errors
from hlod._errors import NoDevice, error_of
from hlod._inputs import Uploaded
from hlod._local_contexts import LocalContexts, as_a_service_would, local_settings
from hlod._service import PLANS_IN_A_PAGE, Payload, Progress
from hlod_schemas.executables import CompileOptions, Executable, LowerOptions, Stage, Target
from hlod_schemas.jobs import CompileTask, LowerTask, RunTask, StageTask
from hlod_schemas.plans import Plan, PlanFilter, PlanImport, PlanLookup, PlanPage, PlansImported
from hlod_schemas.problems import ErrorCode
from hlod_schemas.runs import RunOptions
from hlod_store import Store

if TYPE_CHECKING:
    from hlod_worker.handler import JobHandler


class LocalService:
    def __init__(self, progress: Progress | None) -> None:
        with as_client_errors():
            self._settings = local_settings()
            self._store = Store(self._settings)
        self._progress = progress or (lambda _: None)
        self._lock = threading.Lock()
        self.contexts = LocalContexts(self._store, lambda: self._handler.contexts)

    def compile(self, source: bytes, options: CompileOptions) -> Executable:
        self._check_size(source)
        with locked_job(self._lock):
            task = CompileTask(options=options.resolved(self._gpu))
            return Executable.model_validate_json(self._handler.respond(task, source))

    def lower(self, source: bytes, options: LowerOptions) -> str:
        self._check_size(source)
        with locked_job(self._lock):
            resolved = options.resolved(self._gpu, needs_gpu=options.needs_gpu)
            task = LowerTask(options=resolved, stage=options.stage, verify=options.verify, after=options.after)
            return self._handler.respond(task, source).decode()

    def stage(self, executable_id: str, stage: Stage) -> str:
        with locked_job(self._lock):
            text = self._store.executables.stage_text(executable_id, stage)
            return (text or self._handler.respond(StageTask(executable_id=executable_id, stage=stage), b"")).decode()

    def run(self, executable_id: str, payload: Payload, options: RunOptions) -> bytes:
        task = RunTask(
            program=executable_id, options=options, payload_format=payload.format, result_format="safetensors"
        )
        with locked_run(self._lock):
            return self._handler.respond(task, payload.data)

    @as_client_errors()
    def bundle(self, executable_id: str) -> bytes:
        return self._store.executables.bundle(executable_id)

    @as_client_errors()
    def has_tensor(self, ref: str) -> bool:
        return self._store.tensors.has(ref)

    @as_client_errors()
    def upload(self, tensor: Uploaded, on_sent: Callable[[int], object]) -> None:
        self._store.tensors.add(tensor.array)

    @as_client_errors()
    def plan_page(self, wanted: PlanFilter, cursor: str | None) -> PlanPage:
        return self._store.plans.page(cursor or "", PLANS_IN_A_PAGE, wanted)

    @as_client_errors()
    def look_up_plan(self, request: PlanLookup) -> Plan:
        return self._store.plans.look_up(request)

    @as_client_errors()
    def import_plans(self, request: PlanImport) -> PlansImported:
        return self._store.plans.import_all(request.items, request.keep)

    def close(self) -> None:
        self._store.close()

    def _check_size(self, source: bytes) -> None:
        if len(source) > (limit := self._settings.max_text_bytes):
            detail = f"the module is over the limit of {limit} bytes (HLOD_MAX_TEXT_BYTES)"
            raise error_of(ErrorCode.TOO_LARGE.problem(detail))

    @cached_property
    def _handler(self) -> "JobHandler":
        from hlod_worker.handler import JobHandler  # the compiler, which plans and bundles do without

        return JobHandler(self._settings, self._progress)

    @cached_property
    def _gpu(self) -> Target | None:
        return self._handler.capabilities.gpu


@contextmanager
def locked_job(lock: threading.Lock) -> Iterator[None]:
    """Lets one job run at a time, as a worker does, and turns any exception into one of the client's."""
    with lock, as_a_service_would():
        yield


@contextmanager
def locked_run(lock: threading.Lock) -> Iterator[None]:
    try:
        with locked_job(lock):
            yield
    except NoDevice as error:
        raise error_of(
            ErrorCode.NO_DEVICE.problem(f"{error}. With `emulate`, any GPU target runs on the CPU")
        ) from None
