"""Defines what a client needs of a service. `_remote` asks a server for it, and `_local` does it in process."""

from collections.abc import Callable, Generator
from typing import NamedTuple, Protocol

from hlod._inputs import Uploaded
from hlod_schemas.contexts import Context, ContextOptions, Frame
from hlod_schemas.executables import CompileOptions, Executable, LowerOptions, Stage
from hlod_schemas.jobs import TensorFormat
from hlod_schemas.plans import Plan, PlanFilter, PlanImport, PlanLookup, PlanPage, PlansImported
from hlod_schemas.runs import RunOptions

Progress = Callable[[str], None]  # is told the name of each stage as it starts

PLANS_IN_A_PAGE = 1000


class Payload(NamedTuple):
    """A run's inputs, encoded for sending."""

    format: TensorFormat
    data: bytes


class ContextRun(NamedTuple):
    context_id: str
    executable_id: str
    payload: bytes  # a safetensors file, with the run's fields in its metadata
    key: str  # the same in each attempt, so that a retry does not step twice


class ContextService(Protocol):
    """The calls on contexts. Whatever fails raises an `hlod.Error`."""

    def open(self, options: ContextOptions) -> Context: ...

    def describe(self, context_id: str) -> Context: ...

    def close(self, context_id: str) -> None: ...

    def run(self, run: ContextRun) -> bytes: ...

    def stream(self, run: ContextRun) -> Generator[Frame]: ...

    def fetch(self, context_id: str, handle: str) -> bytes: ...

    def release(self, context_id: str, handles: list[str]) -> None: ...

    def ensure_stored(self, tensor: Uploaded) -> None: ...

    def add_bundle(self, executable_id: str, bundle: bytes) -> None:
        """Makes an executable that was loaded from a file known, where that can be done."""


class Service(Protocol):
    """The calls that a client makes, whether a server or this process answers them.

    Uploads, and the results of runs, are safetensors files. Whatever fails raises an `hlod.Error`.
    """

    def compile(self, source: bytes, options: CompileOptions) -> Executable: ...

    def lower(self, source: bytes, options: LowerOptions) -> str: ...

    def bundle(self, executable_id: str) -> bytes: ...

    def stage(self, executable_id: str, stage: Stage) -> str: ...

    def run(self, executable_id: str, payload: Payload, options: RunOptions) -> bytes: ...

    def has_tensor(self, ref: str) -> bool: ...

    def upload(self, tensor: Uploaded, on_sent: Callable[[int], object]) -> None:
        """Stores a tensor. `on_sent` is told the size of each piece of a large one."""

    def plan_page(self, wanted: PlanFilter, cursor: str | None) -> PlanPage: ...

    def look_up_plan(self, request: PlanLookup) -> Plan: ...

    def import_plans(self, request: PlanImport) -> PlansImported: ...

    def close(self) -> None: ...
