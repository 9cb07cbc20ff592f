"""The service's work, done in this process. It shares its store with an `hlod serve` on the same machine."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import TYPE_CHECKING

from hlod._checks import as_client_errors
from hlod._errors import NoDevice, error_of
from hlod._service import PLANS_IN_A_PAGE, Payload, Progress
from hlod_schemas.executables import CompileOptions, Executable, LowerOptions, Stage, Target
from hlod_schemas.jobs import CompileTask, LowerTask, RunTask, StageTask
from hlod_schemas.plans import Plan, PlanFilter, PlanImport, PlanLookup, PlanPage, PlansImported
from hlod_schemas.problems import Trouble
from hlod_schemas.runs import RunOptions
from hlod_schemas.settings import Settings
from hlod_schemas.tensor_files import load_tensors
from hlod_store import Store

if TYPE_CHECKING:
    from hlod_worker.workbench import Workbench


class Local:
    def __init__(self, progress: Progress | None) -> None:
        with as_client_errors():
            self._settings = Settings.read()
            self._store = Store(self._settings)
        self._progress = progress or (lambda _: None)
        self._turn = threading.Lock()

    def compile(self, source: bytes, options: CompileOptions) -> Executable:
        with one_job(self._turn):
            task = CompileTask(options=options.resolved(self._gpu))
            return Executable.model_validate_json(self._bench.answer(task, source))

    def lower(self, source: bytes, options: LowerOptions) -> str:
        with one_job(self._turn):
            resolved = options.resolved(self._gpu, needs_gpu=options.needs_gpu)
            task = LowerTask(options=resolved, stage=options.stage, verify=options.verify, after=options.after)
            return self._bench.answer(task, source).decode()

    def stage(self, executable_id: str, stage: Stage) -> str:
        with one_job(self._turn):
            text = self._store.executables.stage_text(executable_id, stage)
            return (text or self._bench.answer(StageTask(executable_id=executable_id, stage=stage), b"")).decode()

    def run(self, executable_id: str, payload: Payload, options: RunOptions) -> bytes:
        task = RunTask(
            program=executable_id, options=options, payload_format=payload.format, result_format="safetensors"
        )
        with one_run(self._turn):
            return self._bench.answer(task, payload.data)

    @as_client_errors()
    def bundle(self, executable_id: str) -> bytes:
        return self._store.executables.bundle(executable_id)

    @as_client_errors()
    def has_tensor(self, ref: str) -> bool:
        return self._store.tensors.has(ref)

    @as_client_errors()
    def upload(self, tensors: bytes) -> None:
        for array in load_tensors(tensors).arrays.values():
            self._store.tensors.add(array)

    @as_client_errors()
    def plan_page(self, wanted: PlanFilter, cursor: str | None) -> PlanPage:
        return self._store.plans.page(cursor or "", PLANS_IN_A_PAGE, wanted)

    @as_client_errors()
    def look_up_plan(self, asked: PlanLookup) -> Plan:
        return self._store.plans.look_up(asked)

    @as_client_errors()
    def import_plans(self, asked: PlanImport) -> PlansImported:
        return self._store.plans.import_all(asked.items, asked.keep)

    def close(self) -> None:
        self._store.close()

    @cached_property
    def _bench(self) -> "Workbench":
        from hlod_worker.workbench import Workbench  # the compiler, which plans and bundles do without

        return Workbench(self._settings, self._progress)

    @cached_property
    def _gpu(self) -> Target | None:
        return self._bench.abilities.gpu


@contextmanager
def one_job(turn: threading.Lock) -> Iterator[None]:
    """As in a worker: one job at a time, and whatever goes wrong is a problem."""
    from hlod_worker.problems import problem_of

    with turn:
        try:
            yield
        except Exception as fault:
            raise error_of(problem_of(fault)) from None


@contextmanager
def one_run(turn: threading.Lock) -> Iterator[None]:
    try:
        with one_job(turn):
            yield
    except NoDevice as error:
        raise error_of(Trouble.NO_DEVICE.problem(f"{error}. With `emulate`, any GPU target runs on the CPU")) from None
