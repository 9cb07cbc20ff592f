"""Runs a stored executable. Those that ran lately stay loaded."""

import gc
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

from cachetools import LRUCache

import hlod_runtime as runtime
from hlod_runtime.bundle import Bundle, TensorSpec
from hlod_runtime.errors import TooMuchCode
from hlod_schemas.executables import Executable
from hlod_schemas.jobs import Counts, RunTask
from hlod_schemas.runs import RunOptions, RunReport, TensorSet
from hlod_schemas.settings import Settings
from hlod_schemas.tensor_files import REPORT, dump_tensors
from hlod_schemas.tensors import Array, check_values
from hlod_worker import memory
from hlod_worker.devices import Devices
from hlod_worker.steps import Control

_MAX_HOT = 256  # each holds code and Python objects too, however little memory its buffers take
_CACHE_UNITS = 1 << 32  # the cache counts in shares of this, since the room in bytes depends on an executable's device

# The executable's id, the device's name, how many replicas were given inputs, and the owner. A program may read what
# an earlier run left in its buffers, so owners share none.
_Key = tuple[str, str, int, str]


class ExecutableRunner:
    def __init__(
        self,
        settings: Settings,
        bundle_of: Callable[[str], bytes],
        devices: Devices,
        counts: Counts,
        on_stage: Callable[[str], None],
    ) -> None:
        self._bundle_of, self._devices, self._counts, self._on_stage = bundle_of, devices, counts, on_stage
        self._settings = settings
        self._hot: LRUCache[_Key, runtime.Executable] = LRUCache(_CACHE_UNITS, self._cache_units)
        devices.when_plans_change(self._hot.clear)

    def run(
        self, executable: Executable, inputs: TensorSet[Array], task: RunTask, control: Control | None = None
    ) -> bytes:
        device = self._devices.for_target(executable.target, emulate=task.options.emulate)
        if executable.convolutions or any(problem.kind != "kernel" for problem in executable.problems):
            self._devices.refresh_plans()
        key = executable.id, device.name, len(inputs.by_replica or ()), task.owner
        loaded = self._loaded(key, device)
        check_result_size(loaded.manifest.results, task)
        self._on_stage("run")
        try:
            with _stopped_by(control or Control(), loaded):
                results = self._run_making_room(key, loaded, inputs, task.options)
        finally:
            self._hot[key] = loaded  # only now is it known how much memory it holds
        report = RunReport(
            executable=executable,
            device=device.name,
            timings_ms={"execute": max(result.execute_ms for result in results)},
            kernel_ms=results[0].kernel_ms if task.options.profile else None,
        )
        outfeed = [array for result in results for array in result.outfeed]
        if inputs.by_replica is None and len(results) == 1:
            outputs = TensorSet(results[0].outputs, feed=outfeed)
        else:
            outputs = TensorSet(by_replica=[result.outputs for result in results], feed=outfeed)
        return encode_result(report, outputs, task)

    def unload(self) -> bool:
        """Unloads every executable, and returns whether there were any."""
        had_any = bool(self._hot)
        self._hot.clear()
        gc.collect()
        return had_any

    def _loaded(self, key: _Key, device: runtime.Device) -> runtime.Executable:
        loaded = self._hot.get(key)
        self._counts["loads/miss" if loaded is None else "loads/hit"] += 1
        if loaded is not None:
            return loaded
        self._on_stage("load")
        executable_id, _, replicas_given, _ = key
        bundle = Bundle.from_bytes(self._bundle_of(executable_id))
        limit = memory.run_bytes(self._settings, device, bundle.manifest.replicas or replicas_given or 1)
        loaded = runtime.Executable(bundle, device, self._devices.plans, limit, always_warm_up=False)
        self._hot[key] = loaded  # others make room before it allocates
        return loaded

    def _run_making_room(
        self, key: _Key, loaded: runtime.Executable, inputs: TensorSet[Array], options: RunOptions
    ) -> Sequence[runtime.RunResult]:
        """Runs the executable. If the GPU is full, or no more code loads, it unloads the others and tries once more."""
        try:
            return _execute(loaded, inputs, options)
        except runtime.OutOfMemory as error:
            if loaded.device is not self._devices.gpu and not isinstance(error, TooMuchCode):
                raise
        # Outside the handler, since the exception's frames hold the buffers of the attempt that failed.
        for other in [other for other in self._hot if other != key]:
            del self._hot[other]
        gc.collect()
        return _execute(loaded, inputs, options)

    def _cache_units(self, loaded: runtime.Executable) -> int:
        """Returns an executable's share of the cache. One that is too large takes all of it, so the last one stays."""
        room = max(memory.hot_executable_bytes(self._settings, loaded.device), 1)
        return min(_CACHE_UNITS, max(loaded.resident_bytes * _CACHE_UNITS // room, _CACHE_UNITS // _MAX_HOT))


def encode_result(report: RunReport, outputs: TensorSet[Array], task: RunTask) -> bytes:
    if task.result_format == "safetensors":
        return dump_tensors(dict(outputs.named("outfeed")), {REPORT: report.model_dump_json()})
    by_replica = [[*arrays] for arrays in outputs.by_replica or ()]
    tensors = {"outputs": by_replica[0] if by_replica else [*outputs.plain], "outfeed": [*outputs.feed]}
    replicas = {"replica_outputs": by_replica} if by_replica else {}
    return task.options.encode(report.model_dump(mode="json") | tensors | replicas)


def check_result_size(results: Iterable[TensorSpec], task: RunTask) -> None:
    """Refuses a run whose answer would be too large, before it starts. Dynamic sizes are known only afterwards."""
    if task.result_format == "json" and task.options.encoding == "values":
        check_values([(spec.dtype, spec.whole.shape) for spec in results if not spec.dynamic], task.options.preview)


@contextmanager
def _stopped_by(control: Control, loaded: runtime.Executable) -> Iterator[None]:
    """Lets `control.stop` end the executable's run. The block then raises the reason that was given."""
    control.check()
    control.rendezvous.on_failure(loaded.stop)
    try:
        yield
    except runtime.Stopped:
        control.check()
        raise
    finally:
        control.rendezvous.remove_listener(loaded.stop)


def _execute(loaded: runtime.Executable, inputs: TensorSet[Array], options: RunOptions) -> Sequence[runtime.RunResult]:
    if loaded.manifest.is_sharded:
        if inputs.by_replica is not None:
            raise runtime.BadInputs("a module from shard_map or pmap takes whole arrays, as inputs and not by replica")
        whole = runtime.random_inputs(loaded.manifest) if isinstance(inputs.plain, str) else inputs.plain
        return [loaded.run(whole, infeed=inputs.feed, repeat=options.repeat, profile=options.profile)]
    by_replica: Sequence[Sequence[Array]]
    if isinstance(inputs.plain, str):
        by_replica = [runtime.random_inputs(loaded.manifest, seed) for seed in range(loaded.manifest.replicas or 1)]
    else:
        # A file of tensors cannot list replicas that have no inputs.
        copies = 1 if loaded.manifest.parameters else loaded.manifest.replicas or 1
        by_replica = inputs.by_replica or [inputs.plain] * copies
    return loaded.run_replicas(by_replica, infeed=inputs.feed, repeat=options.repeat, profile=options.profile)
