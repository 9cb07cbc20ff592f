"""Does each kind of job in a child process, and holds all that the child keeps between jobs."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

from hlod_compiler import warm_up
from hlod_compiler.backends import host_features
from hlod_runtime import DeviceFailure, OutOfMemory, Stopped
from hlod_schemas.executables import CompileOptions, Executable
from hlod_schemas.jobs import Capabilities, CompileTask, Counts, JobRecord, LowerTask, RunTask, StageTask, Task
from hlod_schemas.problems import ErrorCode, Failure
from hlod_schemas.runs import TensorSet
from hlod_schemas.settings import Settings
from hlod_schemas.sources import source_of
from hlod_schemas.tensors import TensorRef
from hlod_schemas.text import decode_object
from hlod_store import Store
from hlod_store.jobs import OUTAGE_SECONDS
from hlod_targets import TARGETS
from hlod_worker.compiling import CachingCompiler, compiler_for
from hlod_worker.contexts import Contexts
from hlod_worker.devices import Devices
from hlod_worker.errors import problem_of
from hlod_worker.inputs import Given, InputFetcher, from_file, from_json
from hlod_worker.memory import hot_tensor_bytes
from hlod_worker.outcome import Outcome, Part
from hlod_worker.runner import ExecutableRunner
from hlod_worker.self_check import Environment
from hlod_worker.self_check.environment import environment_of
from hlod_worker.steps import Control

T = TypeVar("T")


class _NotStored(Exception):
    """The job's module would have to be compiled, and this child is not to do that."""


class JobHandler:
    def __init__(self, settings: Settings, on_stage: Callable[[str], None]) -> None:
        self._on_stage, self._may_compile = on_stage, True
        self._control: Control | None = None  # of the job in hand
        self._counts: Counts = defaultdict(float)
        self._store = store = Store(settings, retry_seconds=OUTAGE_SECONDS)
        self._devices = devices = Devices(settings.device, store.plans)
        self._compiler = CachingCompiler(settings, store, devices, self._counts, self._before_compiler_stage)
        self._runner = ExecutableRunner(settings, store.executables.bundle, devices, self._counts, on_stage)
        self._inputs = InputFetcher(store.tensors, hot_tensor_bytes(settings, owns_gpu=devices.gpu is not None))
        self.contexts = Contexts(settings, store, devices)
        warm_up()

    @property
    def capabilities(self) -> Capabilities:
        device, gpu = self._devices.gpu or self._devices.host, self._devices.gpu
        return Capabilities.model_validate(
            {
                "device": device.name,
                "plan_device": device.plan_device,
                "gpu": gpu and gpu.target,
                "gpu_targets": gpu.targets if gpu else [],
                "gpu_count": device.peer_count(),
                "compilers": {target: compiler_for(target) for target in TARGETS},
                "cpu_features": host_features(),
            }
        )

    def environment(self) -> Environment:
        return environment_of(self._devices.gpu or self._devices.host)

    def perform(self, job: JobRecord, part: Part, compiled: Executable | None, control: Control) -> Outcome:
        """Does a job, or a part of it. The payload is read from the store, and the result is left there."""
        self._control = control
        self._counts.clear()
        self._may_compile = part != "all but compiling"
        try:
            outcome = self._perform(job, part, compiled)
        except _NotStored:
            outcome = Outcome(None, {}, needs_compiling=True)
        except Exception as fault:
            outcome = Outcome(problem_of(fault), {}, is_healthy=not isinstance(fault, DeviceFailure | MemoryError))
        return replace(outcome, counts=dict(self._counts) | self._devices.take_counts())

    def respond(self, task: Task, payload: bytes, compiled: Executable | None = None) -> bytes:
        """Does a task, and returns the body of the API's response.

        `compiled` is the payload's module, if another child has just compiled it.
        """
        match task:
            case CompileTask():
                return self._compile(payload, task.options, compiled).model_dump_json().encode()
            case LowerTask():
                return self._compiler.lower(payload, task.options, task.stage, verify=task.verify, after=task.after)
            case StageTask():
                return self._compiler.print_stage(task.executable_id, task.stage)
            case RunTask():
                return self._run(task, payload, compiled)

    def _perform(self, job: JobRecord, part: Part, compiled: Executable | None) -> Outcome:
        if (payload := self._store.artifacts.get(job.payload_name)) is None:
            detail = "the request is not in the worker's store. APIs and workers must share --data, or HLOD_S3"
            raise Failure.of(ErrorCode.UNAVAILABLE, detail)
        if part == "compiling":
            return Outcome(None, {}, compiled=self._compile_untuned(job.task, payload))
        self._store.results.add(job.result_name, self.respond(job.task, payload, compiled))
        return Outcome(None, {})

    def _compile_untuned(self, task: Task, payload: bytes) -> Executable | None:
        match task:
            case CompileTask(options=options) | LowerTask(options=options):
                source = payload
            case RunTask(program=CompileOptions() as options):
                source = source_of(decode_object(payload))
            case _:
                return None
        return self._compiler.compile(source, options.model_copy(update={"autotune": False}))

    def _compile(self, source: bytes, options: CompileOptions, compiled: Executable | None) -> Executable:
        """Compiles the source, but returns `compiled` where it can, since the store would report that one as cached."""
        if compiled and not options.autotune:
            return compiled
        executable = self._compiler.compile(source, options)
        return compiled if compiled and compiled.id == executable.id else executable

    def _run(self, task: RunTask, payload: bytes, compiled: Executable | None) -> bytes:
        fields = decode_object(payload) if task.payload_format == "json" else {}
        inputs = from_json(fields) if task.payload_format == "json" else from_file(payload)
        if isinstance(task.program, str):
            return self._execute(self._store.executables.describe(task.program), inputs, task)
        source, options = source_of(fields), task.program
        try:
            return self._execute(self._compile(source, options, compiled), inputs, task)
        except Failure as failure:
            if not failure.has_code(ErrorCode.NOT_FOUND):
                raise
        return self._execute(self._compiler.compile(source, options), inputs, task)  # its bundle was damaged

    def _execute(self, executable: Executable, given: TensorSet[Given], task: RunTask) -> bytes:
        """Runs an executable. Its uploaded tensors stay on the device, unless the run takes several devices."""
        if executable.devices == 1 and any(isinstance(each, TensorRef) for each in given.plain):
            self._on_stage("run")
            answer, has_bound = _making_room(
                lambda: self.contexts.run_once(executable, given, task, self._control_of_run()), self._runner.unload
            )
            self._counts["loads/miss" if has_bound else "loads/hit"] += 1
            return answer
        inputs = self._inputs.arrays(given)
        return _making_room(lambda: self._runner.run(executable, inputs, task, self._control), self.contexts.unload)

    def _control_of_run(self) -> Control:
        """Returns a control that stops with the job's. A failed run uses its own up, and may be tried again."""
        control = Control()
        if job := self._control:
            job.rendezvous.on_failure(lambda: control.rendezvous.fail(job.rendezvous.failure or Stopped()))
        return control

    def _before_compiler_stage(self, stage: str) -> None:
        """Reports a stage, or stops a job that this child must not compile.

        A module is parsed only if the store does not know it, so that is where a GPU's owner hands it on.
        """
        if stage == "parse" and not self._may_compile:
            raise _NotStored
        self._on_stage(stage)


def _making_room(run: Callable[[], T], unload: Callable[[], bool]) -> T:
    """Does a run, and once more if it was out of memory and `unload` has freed some."""
    try:
        return run()
    except OutOfMemory:
        if not unload():
            raise
    return run()
