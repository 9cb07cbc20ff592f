"""What a client needs done. `_remote` asks a server for it, and `_local` does it in this process."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from hlod_schemas.executables import CompileOptions, Executable, LowerOptions, Stage
from hlod_schemas.jobs import TensorFormat
from hlod_schemas.plans import Plan, PlanFilter, PlanImport, PlanLookup, PlanPage, PlansImported
from hlod_schemas.runs import RunOptions

Progress = Callable[[str], None]  # is told the name of each stage as it starts

PLANS_IN_A_PAGE = 1000


class Payload(NamedTuple):
    """A run's inputs."""

    format: TensorFormat
    data: bytes


class Service(Protocol):
    """Uploads, and the results of runs, are safetensors files. Whatever fails raises an `hlod.Error`."""

    def compile(self, source: bytes, options: CompileOptions) -> Executable: ...

    def lower(self, source: bytes, options: LowerOptions) -> str: ...

    def bundle(self, executable_id: str) -> bytes: ...

    def stage(self, executable_id: str, stage: Stage) -> str: ...

    def run(self, executable_id: str, payload: Payload, options: RunOptions) -> bytes: ...

    def has_tensor(self, ref: str) -> bool: ...

    def upload(self, tensors: bytes) -> None: ...

    def plan_page(self, wanted: PlanFilter, cursor: str | None) -> PlanPage: ...

    def look_up_plan(self, asked: PlanLookup) -> Plan: ...

    def import_plans(self, asked: PlanImport) -> PlansImported: ...

    def close(self) -> None: ...
