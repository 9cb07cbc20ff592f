"""Compiles into the store, unless the executable is there already."""

import hashlib
import json
import logging
import time
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial

import hlod_compiler as compiler
from hlod_ir.garbage import without_garbage_collection
from hlod_runtime.bundle import Bundle, Manifest
from hlod_schemas.executables import CompileOptions, Executable, Origin, SourceNotes, Stage
from hlod_schemas.jobs import Counts
from hlod_schemas.problems import Diagnostic, Failure
from hlod_schemas.settings import Settings
from hlod_schemas.text import decode_text
from hlod_store import Store
from hlod_store.artifacts import Artifacts
from hlod_store.executables import RawRequest
from hlod_worker.devices import Devices
from hlod_worker.memory import run_bytes
from hlod_worker.sources import Source, read_source
from hlod_worker.tuning import Configs, ModuleTuner, configs_of

_KERNELS = "kernels/"  # the start of their names in the store

log = logging.getLogger(__name__)


@cache
def compiler_for(target: str) -> str:
    """Returns one hash of all that an executable's id takes from this installation."""
    return hashlib.sha256(json.dumps(compiler.fingerprint(target), sort_keys=True).encode()).hexdigest()


class CachingCompiler:
    def __init__(
        self, settings: Settings, store: Store, devices: Devices, counts: Counts, on_stage: Callable[[str], None]
    ) -> None:
        self._limits = compiler.Limits(nesting=settings.max_nesting, instructions=settings.max_instructions)
        self._memory_limit = partial(run_bytes, settings)
        self._tuning_seconds = settings.tuning_seconds
        self._executables, self._kernels = store.executables, _KernelCache(store.artifacts, counts)
        self._devices, self._counts, self._on_stage = devices, counts, on_stage

    def compile(self, source: bytes, options: CompileOptions) -> Executable:
        if options.autotune:
            return self._tuned(self.compile(source, options.model_copy(update={"autotune": False})), source, options)
        request, this_compiler = RawRequest(source, options), compiler_for(options.target)
        if known := self._executables.cached_response(request, [this_compiler]):
            executable = Executable.model_validate_json(known)
        else:
            with without_garbage_collection():  # until the compile's objects are all garbage, and are walked once
                executable = self._from_source(source, options)
            self._executables.cache_response(request, this_compiler, executable)
        self._counts["compiles/hit" if executable.cached else "compiles/miss"] += 1
        return executable

    def lower(self, source: bytes, options: CompileOptions, stage: Stage, *, verify: bool, after: str | None) -> bytes:
        if options.autotune and stage == "tfrt_gpu" and after is None:  # only a compiled program can be tuned
            return self._executables.program(self.compile(source, options).id)
        self._on_stage(stage)
        module, options = read_source(source, options, self._limits)
        return compiler.lower(module, stage, _options(options, verify), self._limits, after=after).encode()

    def print_stage(self, executable_id: str, stage: Stage) -> bytes:
        self._on_stage(stage)
        executable = self._executables.describe(executable_id)
        source, options = decode_text(self._executables.source(executable_id)), _options(executable.options)
        configs = configs_of(self._bundle(executable_id)) if "plans" in executable.key else {}
        text = compiler.lower(source, stage, options, self._limits, canonical=True, configs=configs).encode()
        self._executables.add_stage_text(executable_id, stage, text)
        return text

    def _from_source(self, data: bytes, options: CompileOptions) -> Executable:
        self._on_stage("parse")
        source = read_source(data, options, self._limits)
        prepared = compiler.prepare(source.module, _options(source.options), self._limits)
        executable = self._executables.find(prepared.id) or self._built(prepared, source)
        return executable.with_notes(_notes(prepared, executable))

    def _built(self, prepared: compiler.Prepared, source: Source) -> Executable:
        compiled = compiler.build(prepared, self._kernels, self._on_stage)
        for stage, ms in compiled.timings_ms.items():
            self._counts[f"stage_seconds/{stage}"] += ms / 1000
            self._counts[f"stage_runs/{stage}"] += 1
        return self._add(compiled.bundle, source, compiled.timings_ms)

    def _tuned(self, untuned: Executable, data: bytes, options: CompileOptions) -> Executable:
        """Returns the same module with its plans written in, which has an id of its own."""
        if not untuned.problems:
            return untuned
        device = self._devices.for_target(options.target)
        if options.target not in device.targets and not untuned.convolutions:
            message = f"nothing was tuned, since there is no device for {options.target} here"
            return untuned.model_copy(update={"warnings": [*untuned.warnings, Diagnostic(message=message)]})
        self._on_stage("tune")
        started = time.perf_counter()
        self._devices.refresh_plans()
        tuner = ModuleTuner(
            [each.model_dump() for each in untuned.problems], device, self._devices.plans, self._kernels
        )
        source = cache(partial(read_source, data, options, self._limits))

        def build(configs: Configs) -> compiler.Compiled:
            prepared = compiler.prepare(source().module, _options(source().options), self._limits)
            return compiler.build(prepared, self._kernels, None, configs)

        if not (tuned := self._executables.find(tuner.id_with_known_plans(untuned.key))):
            bundle = tuner.tune(self._bundle(untuned.id), build, self._tuning_seconds, self._memory_limit(device))
            timings_ms = untuned.timings_ms | {"tune": (time.perf_counter() - started) * 1000}
            tuned = self._executables.find(bundle.manifest.id) or self._add(bundle, source(), timings_ms)
        return tuned.with_notes(untuned.source_notes())

    def _bundle(self, executable_id: str) -> Bundle:
        return Bundle.from_bytes(self._executables.bundle(executable_id))

    def _add(self, bundle: Bundle, source: Source, timings_ms: dict[str, float]) -> Executable:
        executable = _describe(bundle.manifest, source.options, timings_ms)
        self._executables.add(executable, bundle.to_bytes(), source.data)
        return executable


class _KernelCache:
    """Keeps compiled kernels in the store. If the store fails, a kernel is compiled again and the request goes on."""

    def __init__(self, artifacts: Artifacts, counts: Counts) -> None:
        self._artifacts, self._counts = artifacts, counts

    def get_many(self, keys: Sequence[str]) -> dict[str, bytes]:
        try:
            found = self._artifacts.get_many([_KERNELS + key for key in keys])
        except Failure as failure:
            log.warning("the kernel cache cannot be read", extra={"reason": str(failure)})
            found = {}
        self._counts["kernels/hit"] += len(found)
        self._counts["kernels/miss"] += len(keys) - len(found)
        return {name.removeprefix(_KERNELS): kernel for name, kernel in found.items()}

    def put_many(self, kernels: Mapping[str, bytes]) -> None:
        try:
            self._artifacts.put_many({_KERNELS + key: kernel for key, kernel in kernels.items()})
        except Failure as failure:
            log.warning("the kernel cache cannot be written", extra={"reason": str(failure)})


def _options(options: CompileOptions, verify: bool = True) -> compiler.Options:
    return compiler.Options(**options.model_dump(exclude={"autotune"}), verify=verify)


def _notes(prepared: compiler.Prepared, executable: Executable) -> SourceNotes:
    largest = executable.peak.largest if executable.peak else []
    return SourceNotes(
        warnings=[Diagnostic(**where._asdict(), message=message) for where, message in prepared.warnings],
        origins=[Origin(**prepared.locate(buffer.path)._asdict()) for buffer in largest],
        names=prepared.source_map.parameter_names if prepared.source_map else [],
    )


def _describe(manifest: Manifest, options: CompileOptions, timings_ms: dict[str, float]) -> Executable:
    return Executable.model_validate(
        manifest.for_callers()
        | {
            "id": manifest.id,
            "cached": False,
            "timings_ms": {stage: round(ms, 3) for stage, ms in timings_ms.items()},
            "options": options,
            "compiler": compiler_for(options.target),
        }
    )
