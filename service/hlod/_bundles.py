"""Runs a bundle in this process, with no service and no compiler."""

import os
import threading
from collections import defaultdict
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import numpy as np

from hlod._contexts import Context
from hlod._error_mapping import as_client_errors
from hlod._errors import error_of
from hlod._executable import Executable, Inputs
from hlod._files import decompressed
from hlod._missing_packages import advice_on_missing_packages
from hlod._service import ContextService
from hlod._source_notes import SOURCE_NOTES
from hlod_runtime.bundle import BadBundle, Bundle, Manifest
from hlod_schemas import executables
from hlod_schemas.executables import Stage
from hlod_schemas.file_kinds import mistaken_for_program
from hlod_schemas.jobs import RunTask
from hlod_schemas.problems import ErrorCode
from hlod_schemas.runs import RunOptions

if TYPE_CHECKING:
    from hlod_worker.runner import ExecutableRunner

T = TypeVar("T")


class LoadedExecutable(Executable):
    """An executable that was loaded from a bundle."""

    @advice_on_missing_packages()
    def context(self, *, emulate: bool = False, max_bytes: int | None = None) -> Context:
        """Opens a context in this process, in which this and other loaded executables can run."""
        from hlod._local_contexts import LocalContexts, local_settings
        from hlod_store import Store
        from hlod_worker.contexts import Contexts
        from hlod_worker.devices import Devices

        with as_client_errors():
            store = Store(settings := local_settings())
        service = LocalContexts(store, lambda: Contexts(settings, store, Devices(settings.device, store.plans)))
        return Context(service, {"target": self.target, "emulate": emulate, "max_bytes": max_bytes})


def load(bundle: bytes | str | os.PathLike[str]) -> LoadedExecutable:
    """Opens a bundle, from its bytes or its path. A bundle holds machine code: load only those that you trust."""
    handle = _LoadedBundle(decompressed(bundle if isinstance(bundle, bytes) else Path(bundle).read_bytes()))
    return LoadedExecutable._of(handle.description, handle)


class _LoadedBundle:
    """The handle of an executable that was loaded from a bundle."""

    def __init__(self, data: bytes) -> None:
        if kind := mistaken_for_program(data):
            raise error_of(ErrorCode.INVALID_MODULE.problem(f"this is not a bundle: it is {kind}"))
        try:
            bundle = Bundle.from_bytes(data)
            notes = executables.SourceNotes.model_validate_json(bundle.files.get(SOURCE_NOTES, "{}"))
            self.description = _describe(bundle.manifest).with_notes(notes)
        except (BadBundle, KeyError, ValueError) as error:
            raise error_of(ErrorCode.INVALID_MODULE.problem(str(error))) from None
        self._data, self._program, self._lock = data, bundle.program, threading.Lock()

    @advice_on_missing_packages()
    def run(self, inputs: Inputs, options: RunOptions) -> bytes:
        from hlod._local import locked_run

        task = RunTask(program=self.description.id, options=options, result_format="safetensors")
        with as_client_errors():
            runner = self._runner
        with locked_run(self._lock):
            return runner.run(self.description, inputs.map(lambda _, tensor: np.asarray(tensor)), task)

    def use_in(self, contexts: ContextService, use: Callable[[str], T]) -> T:
        contexts.add_bundle(self.description.id, self._data)
        return use(self.description.id)

    def bundle(self) -> bytes:
        return self._data

    def stage(self, stage: Stage) -> str:
        if stage != "tfrt_gpu":
            raise error_of(ErrorCode.NOT_FOUND.problem(f"a bundle keeps the stage tfrt_gpu, and not {stage}"))
        return self._program

    @cached_property
    def _runner(self) -> "ExecutableRunner":
        """Makes the runner at first use. It shares this machine's plan store, so a convolution is tuned once."""
        from hlod_schemas.settings import Settings
        from hlod_store import Store
        from hlod_worker.devices import Devices
        from hlod_worker.runner import ExecutableRunner

        settings = Settings.read()
        devices = Devices(settings.device, Store(settings).plans)
        return ExecutableRunner(settings, lambda _: self._data, devices, defaultdict(float), lambda _: None)


def _describe(manifest: Manifest) -> executables.Executable:
    key = manifest.key
    options = {name: key[name] for name in ("target", "language", "optimize", "precision")}
    options["elided_constants"] = key.get("elided_constants", "refuse")
    options_used = options | {"entry": key["entry"] or None, "autotune": manifest.plan_device is not None}
    known = {"id": manifest.id, "cached": True, "timings_ms": {}, "options": options_used, "compiler": key["compiler"]}
    return executables.Executable.model_validate(manifest.for_callers() | known)
