"""Answers the calls on a process's contexts, and the runs that only need its uploaded tensors."""

import hashlib
import os
import threading
import time
from collections.abc import Generator, Iterator
from contextlib import contextmanager, suppress

from pydantic import ValidationError
from pydantic_core import to_json

from hlod_runtime import KeptArray, StepResult
from hlod_schemas import tensor_files
from hlod_schemas.contexts import (
    ENDPOINT_ID_DIGITS,
    Call,
    Context,
    ContextOptions,
    Frame,
    Kind,
    context_lost,
    new_context_id,
)
from hlod_schemas.executables import CompileOptions, Executable
from hlod_schemas.jobs import RunTask
from hlod_schemas.problems import ErrorCode, Failure
from hlod_schemas.runs import RunOptions, RunReport, StepOptions, TensorSet
from hlod_schemas.settings import Settings
from hlod_schemas.tensor_json import dump_json
from hlod_store import Store
from hlod_worker import memory, step_replies
from hlod_worker.devices import Devices
from hlod_worker.errors import problem_of
from hlod_worker.inputs import Given, decode_inputs
from hlod_worker.open_context import REMEMBERED_BYTES, OpenContext, Record
from hlod_worker.residents import Residents
from hlod_worker.runner import check_result_size, encode_result
from hlod_worker.steps import HOLD_SECONDS, Control, Sources, Steps

Reply = Generator[Frame]

_ONE_STEP = StepOptions()


class Contexts:
    """Any number of threads may call it. They take turns on each device, a step at a time."""

    def __init__(
        self,
        settings: Settings,
        store: Store,
        devices: Devices,
        endpoint_id: str = "0" * ENDPOINT_ID_DIGITS,
    ) -> None:
        self._settings, self._store, self._devices, self._endpoint_id = settings, store, devices, endpoint_id
        self.bundles: dict[str, bytes] = {}  # by id, those that were loaded from files and are not in the store
        self._open: dict[str, OpenContext] = {}
        self._controls: dict[OpenContext, Control] = {}  # of the calls that hold a context's lock
        self._residents: dict[str, Residents] = {}  # by the device's name
        self._lock = threading.Lock()
        self._held_at = time.monotonic()
        devices.when_plans_change(self._forget_plans)

    def respond(self, call: Call, body: bytes, control: Control) -> Reply:
        """Yields the reply's frames, or raises. Closing it early ends a run between two steps."""
        if call.verb == "open":
            assert call.options
            yield _answer(self._open_context(call.options, call.owner, control).describe().model_dump_json())
        elif call.context is None:
            assert call.task and isinstance(call.task.program, str)
            given = decode_inputs(body, call.task.payload_format)
            executable = self._store.executables.describe(call.task.program)
            answer, has_bound = self.run_once(executable, given, call.task, control)
            yield from self._counts(has_bound)
            yield Frame(Kind.ANSWER, answer)
        elif call.verb == "describe":
            yield _answer(self._find(call).describe().model_dump_json())
        elif call.verb == "close":
            self._close(self._find(call), "it was closed")
            yield _answer("")
        elif call.verb == "run":
            yield from self._run(call, body, control)
        else:
            with self._entered(call, control) as context:
                answer = self._fetch(context, call, control) if call.verb == "fetch" else _release(context, call)
            yield Frame(Kind.ANSWER, answer)

    def run_once(
        self, executable: Executable, given: TensorSet[Given], task: RunTask, control: Control
    ) -> tuple[bytes, bool]:
        """Does a run that is in no context. Returns its answer, and whether the program had to be bound."""
        residents = self._residents_for(executable.target, task.options.emulate)
        if any(problem.kind != "kernel" for problem in executable.problems):
            self._devices.refresh_plans()
        steps = Steps(residents, None, task.options, _ONE_STEP, control)
        with steps.prepared(executable.id, task.owner, given, self._sources):
            check_result_size(steps.fetched_results, task)
            result = steps.step()
        report = RunReport(
            executable=executable,
            device=residents.device.name,
            timings_ms={"execute": result.execute_ms},
            kernel_ms=result.kernel_ms if task.options.profile else None,
        )
        return encode_result(report, TensorSet([*result.fetched.values()], feed=result.outfeed), task), steps.has_bound

    def unload(self) -> bool:
        """Frees all that no context holds, and returns whether that was anything."""
        freed = 0
        for residents in list(self._residents.values()):
            with residents.turn():
                freed += residents.memory.used
                residents.unload(tensors_too=True)
                freed -= residents.memory.used
        return freed > 0

    def close_idle(self) -> None:
        for context in list(self._open.values()):
            if context.is_idle:
                self._close(context, "it was idle for too long")

    def hold_tensors(self) -> None:
        """Keeps the uploaded tensors that open contexts have used from being evicted from the store."""
        if time.monotonic() - self._held_at > HOLD_SECONDS / 4:
            with suppress(Failure):  # it is tried again shortly
                refs = {ref for context in list(self._open.values()) for ref in context.refs}
                self._store.tensors.missing(list(refs), HOLD_SECONDS)
                self._held_at = time.monotonic()

    @property
    def _sources(self) -> Sources:
        return Sources(lambda id: self.bundles.get(id) or self._store.executables.bundle(id), self._store.tensors)

    def _open_context(self, options: ContextOptions, owner: str, control: Control) -> OpenContext:
        gpu, settings = self._devices.gpu, self._settings
        own = gpu.target if gpu else None
        target = CompileOptions(target=options.target).resolved(own, needs_gpu=options.emulate).target
        RunOptions(emulate=options.emulate).check_target(target)
        residents = self._residents_for(target, options.emulate)
        device = residents.device
        if target not in device.targets:
            raise Failure.of(ErrorCode.NO_DEVICE, f"no device here runs {target}, except with `emulate`")
        if options.devices > 1:
            with residents.turn(control.deadline):
                residents.memory.memories(options.devices)  # which raises if there are too few
        most = settings.max_context_bytes or memory.run_bytes(settings, device)
        description = Context(
            id=new_context_id(self._endpoint_id, owner),
            device=device.name,
            target=target,
            emulate=options.emulate,
            bytes=0,
            max_bytes=most if options.max_bytes is None else min(most, options.max_bytes),
            idle_seconds=min(options.idle_seconds, settings.max_context_idle_seconds),
            pid=os.getpid(),
        )
        self._devices.refresh_plans()
        with self._lock:
            if len(self._open) >= settings.max_contexts:
                detail = f"this worker has {settings.max_contexts} open contexts (HLOD_MAX_CONTEXTS); close some"
                raise Failure.of(ErrorCode.QUEUE_FULL, detail)
            context = self._open[description.id] = OpenContext(description, owner, residents)
        return context

    def _residents_for(self, target: str, emulate: bool) -> Residents:
        with self._lock:
            device = self._devices.for_target(target, emulate=emulate)
            if device.name not in self._residents:
                limits = memory.run_bytes(self._settings, device), memory.hot_executable_bytes(self._settings, device)
                self._residents[device.name] = Residents(device, self._devices.plans, *limits)
            return self._residents[device.name]

    def _forget_plans(self) -> None:
        for residents in list(self._residents.values()):
            residents.later(lambda residents=residents: residents.unload(tensors_too=False))  # type: ignore[misc]

    def _find(self, call: Call) -> OpenContext:
        context = self._open.get(call.context or "")
        if context and context.is_idle:
            self._close(context, "it was idle for too long")
        if context is None or context.is_closed or context.owner != call.owner:
            raise context_lost()
        if call.verb != "describe":
            context.used_at = time.monotonic()
        return context

    @contextmanager
    def _entered(self, call: Call, control: Control) -> Iterator[OpenContext]:
        """Holds a context for one call. Its calls are done one at a time, so a retry waits for the first attempt."""
        context = self._find(call)
        if not context.lock.acquire(timeout=-1 if control.deadline is None else max(control.seconds_left, 0)):
            raise Failure.of(ErrorCode.TIMED_OUT, "the context was busy with another request until the time limit")
        try:
            self._controls[context] = control
            if context.is_closed:
                raise context_lost()
            yield context
        finally:
            del self._controls[context]
            context.used_at = time.monotonic()
            context.lock.release()
            _free_if_closed(context)

    def _close(self, context: OpenContext, why: str) -> None:
        context.is_closed = True
        self._open.pop(context.description.id, None)
        if control := self._controls.get(context):
            control.stop(context_lost(why))
        _free_if_closed(context)

    def _run(self, call: Call, body: bytes, control: Control) -> Reply:
        key = call.idempotency_key
        with self._entered(call, control) as context:
            digest = _digest(call, body) if key else b""
            frames = context.answers.find(key, digest) if key else None
            if frames is None:
                frames = yield from self._step(context, call, body, control, digest)
        yield from frames

    def _step(
        self, context: OpenContext, call: Call, body: bytes, control: Control, digest: bytes
    ) -> Generator[Frame, None, list[Frame]]:
        """Does a run's steps, and yields their events. Returns the frames that end the reply."""
        task, plan, key = call.task, _plan_of(call, body), call.idempotency_key
        assert task and isinstance(task.program, str)
        if task.options.emulate and not context.description.emulate:
            raise Failure.of(ErrorCode.INVALID_REQUEST, "emulate: the context was not opened with it")
        given = decode_inputs(body, task.payload_format)
        context.release(plan.release)
        steps = Steps(context.residents, context, task.options, plan, control)
        events: list[Frame] = []
        room, last, ending = REMEMBERED_BYTES, None, None
        try:
            with steps.prepared(task.program, call.owner, given, self._sources):
                check_result_size(steps.fetched_results, task)
                while steps.done < plan.steps and not (steps.done and control.has_hung_up()):
                    last = steps.step()
                    frames = step_replies.events(steps, last, task) if call.stream else []
                    # They are recorded before any is sent, so a retry gets every step that was done.
                    if key and (room := room - sum(len(frame.data) for frame in frames)) >= 0:
                        events += frames
                    yield from frames
            assert last
            if steps.done < plan.steps and not call.stream:
                steps.abandon()
            ending = self._final_frame(steps, last, context, call)
            return [*self._counts(steps.has_bound), ending]
        except GeneratorExit:
            assert last
            ending = self._final_frame(steps, last, context, call)
            raise
        except BaseException as fault:
            if not call.stream:
                steps.abandon()
            if key and steps.has_effects:
                ending = Frame(Kind.PROBLEM, _problem_json(fault))
            raise
        finally:
            if key and ending:
                context.answers.add(key, Record(digest, [*events, ending] if room >= 0 else None))

    def _final_frame(self, steps: Steps, last: StepResult[KeptArray], context: OpenContext, call: Call) -> Frame:
        assert call.task
        return Frame(Kind.ANSWER, step_replies.answer(steps, last, context.description.device, call.task))

    def _counts(self, has_bound: bool) -> list[Frame]:
        """Reports what binding has added to the metrics. A run that binds nothing writes nothing to Redis."""
        return [Frame(Kind.COUNTS, to_json(self._devices.take_counts() | {"loads/miss": 1}))] if has_bound else []

    def _fetch(self, context: OpenContext, call: Call, control: Control) -> bytes:
        _require_handles(context, call)
        residents, kept = context.residents, context.handles[call.handles[0]]
        memory.check_answer([kept.spec], call.encoding if call.format == "json" else "b64")
        with residents.turn(control.deadline):
            array = residents.memory.read(kept)
        if call.format == "safetensors":
            return tensor_files.dump_tensors({"0": array})
        return dump_json(array, call.encoding)


def _release(context: OpenContext, call: Call) -> bytes:
    if call.must_exist:
        _require_handles(context, call)
    context.release(call.handles)
    return b""


def _require_handles(context: OpenContext, call: Call) -> None:
    for handle in call.handles:
        if handle not in context.handles:
            detail = f"this context has no handle {handle!r:.80}. It may have been donated or released"
            raise Failure.of(ErrorCode.NOT_FOUND, detail)


def _free_if_closed(context: OpenContext) -> None:
    if context.is_closed and context.lock.acquire(blocking=False):  # or the call that holds it does this as it ends
        try:
            context.free()
        finally:
            context.lock.release()


def _plan_of(call: Call, body: bytes) -> StepOptions:
    assert call.task and call.steps
    is_file = call.task.payload_format == "safetensors"
    if not is_file or (fields := tensor_files.peek_metadata(body).get(tensor_files.FIELDS)) is None:
        return call.steps
    try:
        in_file = StepOptions.model_validate_json(str(fields))
    except ValidationError as error:
        raise Failure.from_validation_errors(error.errors(include_url=False, include_input=False)) from None
    return call.steps.model_copy(update={name: getattr(in_file, name) for name in in_file.model_fields_set})


def _digest(call: Call, body: bytes) -> bytes:
    digest = hashlib.sha256(call.model_dump_json(include={"task", "steps", "stream"}).encode())
    digest.update(body)
    return digest.digest()


def _problem_json(fault: BaseException) -> bytes:
    problem = problem_of(fault) if isinstance(fault, Exception) else ErrorCode.NO_RESULT.problem("it was interrupted")
    return problem.model_dump_json().encode()


def _answer(text: str) -> Frame:
    return Frame(Kind.ANSWER, text.encode())
