"""A bundle, run in this process by the runtime alone: with no service, and no compiler."""

import os
import threading
from collections import defaultdict
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from hlod._checks import as_client_errors
from hlod._errors import error_of
from hlod._executable import SOURCE_NOTES, Executable, Inputs
from hlod._files import unpacked
from hlod_runtime.bundle import BadBundle, Bundle, Manifest
from hlod_schemas import executables
from hlod_schemas.executables import Stage
from hlod_schemas.jobs import RunTask
from hlod_schemas.problems import Trouble
from hlod_schemas.runs import RunOptions

if TYPE_CHECKING:
    from hlod_worker.running import Running


def load(bundle: bytes | str | os.PathLike[str]) -> Executable:
    """Opens a bundle, from its bytes or its path. A bundle holds machine code: load only those that you trust."""
    program = _LoadedProgram(unpacked(bundle if isinstance(bundle, bytes) else Path(bundle).read_bytes()))
    return Executable._of(program.description, program)


class _LoadedProgram:
    def __init__(self, data: bytes) -> None:
        try:
            bundle = Bundle.from_bytes(data)
            notes = executables.SourceNotes.model_validate_json(bundle.files.get(SOURCE_NOTES, "{}"))
            self.description = _describe(bundle.manifest).with_notes(notes)
        except (BadBundle, KeyError, ValueError) as error:
            raise error_of(Trouble.INVALID_MODULE.problem(str(error))) from None
        self._data, self._program, self._turn = data, bundle.program, threading.Lock()

    def run(self, inputs: Inputs, options: RunOptions) -> bytes:
        from hlod._local import one_run

        task = RunTask(program=self.description.id, options=options, result_format="safetensors")
        with as_client_errors():
            running = self._running
        with one_run(self._turn):
            return running.run(self.description, inputs.map(lambda _, tensor: np.asarray(tensor)), task)

    def bundle(self) -> bytes:
        return self._data

    def stage(self, stage: Stage) -> str:
        if stage != "tfrt_gpu":
            raise error_of(Trouble.NOT_FOUND.problem(f"a bundle keeps the stage tfrt_gpu, and not {stage}"))
        return self._program

    @cached_property
    def _running(self) -> "Running":
        """Plans come from this machine's store and go to it, so a convolution is tuned once."""
        from hlod_schemas.settings import Settings
        from hlod_store import Store
        from hlod_worker.devices import Devices
        from hlod_worker.running import Running

        settings = Settings.read()
        devices = Devices(settings.device, Store(settings).plans)
        return Running(settings, lambda _: self._data, devices, defaultdict(float), lambda _: None)


def _describe(manifest: Manifest) -> executables.Executable:
    key = manifest.key
    options = {name: key[name] for name in ("target", "language", "optimize", "precision")}
    options["elided_constants"] = key.get("elided_constants", "refuse")
    options_used = options | {"entry": key["entry"] or None, "autotune": manifest.plan_device is not None}
    known = {"id": manifest.id, "cached": True, "timings_ms": {}, "options": options_used, "compiler": key["compiler"]}
    return executables.Executable.model_validate(asdict(manifest) | known)
