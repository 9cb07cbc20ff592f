"""All that a child process keeps between jobs, and what it does with each kind of job."""

from collections import defaultdict
from collections.abc import Callable
from typing import get_args

import hlod_compiler as compiler
from hlod_compiler.backends import host_features
from hlod_runtime import DeviceFailure
from hlod_schemas.executables import Target
from hlod_schemas.jobs import Abilities, CompileTask, Counts, JobRecord, LowerTask, RunTask, StageTask, Task
from hlod_schemas.problems import Failure, Trouble
from hlod_schemas.settings import Settings
from hlod_schemas.text import decode_object
from hlod_store import Store
from hlod_store.jobs import OUTAGE_PATIENCE
from hlod_worker.compiling import Compiling, compiler_for
from hlod_worker.devices import Devices
from hlod_worker.entry import Outcome
from hlod_worker.inputs import Inputs
from hlod_worker.memory import hot_tensor_bytes
from hlod_worker.problems import problem_of
from hlod_worker.running import Running


class Workbench:
    def __init__(self, settings: Settings, on_stage: Callable[[str], None]) -> None:
        self._retention = settings.job_retention_seconds
        self._counts: Counts = defaultdict(float)
        self._store = store = Store(settings, patience=OUTAGE_PATIENCE)
        self._devices = devices = Devices(settings.device, store.plans)
        self._compiling = Compiling(settings, store, devices, self._counts, on_stage)
        self._running = Running(settings, store.executables.bundle, devices, self._counts, on_stage)
        self._inputs = Inputs(store.tensors, hot_tensor_bytes(settings, owns_gpu=devices.gpu is not None))
        compiler.warm_up()

    @property
    def abilities(self) -> Abilities:
        device, gpu = self._devices.gpu or self._devices.host, self._devices.gpu
        return Abilities.model_validate(
            {
                "device": device.name,
                "plan_device": device.plan_device,
                "gpu": gpu and gpu.target,
                "gpu_targets": gpu.targets if gpu else [],
                "compilers": {target: compiler_for(target) for target in get_args(Target) if target != "auto"},
                "cpu_features": host_features(),
            }
        )

    def perform(self, job: JobRecord) -> Outcome:
        """Reads the job's payload from the store, and leaves its result there."""
        self._counts.clear()
        error, is_sound = None, True
        try:
            if (payload := self._store.artifacts.get(job.payload_name)) is None:
                detail = "the request is not in the worker's store. APIs and workers must share --data, or HLOD_S3"
                raise Failure.of(Trouble.UNAVAILABLE, detail)
            self._store.artifacts.put(job.result_name, self.answer(job.task, payload), self._retention)
        except Exception as fault:
            error, is_sound = problem_of(fault), not isinstance(fault, DeviceFailure | MemoryError)
        return Outcome(error, dict(self._counts) | self._devices.take_counts(), is_sound)

    def answer(self, task: Task, payload: bytes) -> bytes:
        """The body of the API's answer."""
        match task:
            case CompileTask():
                return self._compiling.compile(payload, task.options).model_dump_json().encode()
            case LowerTask():
                return self._compiling.lower(payload, task.options, task.stage, verify=task.verify)
            case StageTask():
                return self._compiling.print_stage(task.executable_id, task.stage)
            case RunTask():
                return self._run(task, payload)

    def _run(self, task: RunTask, payload: bytes) -> bytes:
        fields = decode_object(payload) if task.payload_format == "json" else {}
        inputs = self._inputs.from_json(fields) if task.payload_format == "json" else self._inputs.from_file(payload)
        if isinstance(task.program, str):
            return self._running.run(self._store.executables.describe(task.program), inputs, task)
        source, options = fields["source"].encode(), task.program
        try:
            return self._running.run(self._compiling.compile(source, options), inputs, task)
        except Failure as failure:
            if not failure.is_a(Trouble.NOT_FOUND):
                raise
        return self._running.run(self._compiling.compile(source, options), inputs, task)  # its bundle was damaged
