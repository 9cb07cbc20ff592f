"""Does the steps of one run on arrays that stay on the device."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from hlod_runtime import BadInputs, DeviceFailure, GroupExecutable, KeptArray, StepResult, random_inputs
from hlod_runtime.bundle import TensorSpec
from hlod_runtime.devices.budget import Budget
from hlod_runtime.rendezvous import Rendezvous
from hlod_runtime.resident_group import GroupInput
from hlod_schemas.problems import Diagnostic, ErrorCode, Failure
from hlod_schemas.runs import RunOptions, StepOptions, TensorSet
from hlod_schemas.tensors import Array, TensorHandle, TensorRef
from hlod_worker.inputs import Given
from hlod_worker.memory import check_answer
from hlod_worker.open_context import OpenContext
from hlod_worker.residents import Resident, Residents

HOLD_SECONDS = 120  # for which an open context's use keeps a tensor in the store. It is renewed long before


class UploadedTensors(Protocol):
    def missing(self, refs: Sequence[str], hold: float = 0) -> set[str]: ...

    def array(self, ref: str) -> Array | None: ...


class Sources(NamedTuple):
    """Where a run finds what is not on the device yet."""

    bundle_of: Callable[[str], bytes]
    tensors: UploadedTensors


@dataclass
class Control:
    """Lets other threads end a call. `deadline` is on the monotonic clock."""

    deadline: float | None = None
    has_hung_up: Callable[[], bool] = lambda: False
    rendezvous: Rendezvous = field(default_factory=lambda: Rendezvous(1))

    @property
    def seconds_left(self) -> float:
        return math.inf if self.deadline is None else self.deadline - time.monotonic()

    def stop(self, why: Failure) -> None:
        """Ends the step that is under way, if it is in a loop, and forbids any more."""
        self.rendezvous.fail(why)

    def check(self) -> None:
        if self.rendezvous.failure:
            raise self.rendezvous.failure
        if self.seconds_left < 0:
            raise timed_out()


def timed_out() -> Failure:
    detail = "the run reached its time limit and was stopped. The option `timeout` and HLOD_MAX_JOB_SECONDS set it"
    return Failure.of(ErrorCode.TIMED_OUT, detail)


class Steps:
    """One request's steps. Between any two, `handles` name the kept results of the last that finished."""

    def __init__(
        self,
        residents: Residents,
        context: OpenContext | None,
        options: RunOptions,
        plan: StepOptions,
        control: Control,
    ) -> None:
        self._residents, self._context, self._control = residents, context, control
        self._options, self._plan = options, plan
        self.done, self.execute_ms = 0, 0.0
        self.has_effects = False  # whether it has changed the context
        self.has_bound = False  # whether the program had to be bound, and so may have been tuned
        self.handles: dict[int, str] = {}  # by the result's number
        self.consumed: dict[int, str] = {}  # by the parameter's number
        self._pinned: list[Resident] = []
        self._given: list[KeptArray] = []  # of the consumed handles
        self._results: dict[int, KeptArray] = {}  # of the last step, kept or fed

    @contextmanager
    def prepared(self, executable_id: str, owner: str, given: TensorSet[Given], sources: Sources) -> Iterator[None]:
        """Checks the run, and keeps its executable and its uploaded tensors on the device while the block runs."""
        if given.by_replica is not None:
            raise Failure.of(ErrorCode.NO_DEVICE, "a context has only whole arrays, so it takes no `replica_inputs`")
        try:
            with self._residents.turn(self._control.deadline):
                resident = self._residents.executable(executable_id, owner, sources.bundle_of)
                assert isinstance(resident.value, GroupExecutable)
                self._pin(resident)
                self._executable, self.manifest = resident.value, resident.value.manifest
                self._read_plan()
                check_answer((self.manifest.results[number] for number in self._fetched), self._options.encoding)
                self._resolve(given, sources)
                self._check_room()
            yield
        finally:
            self._residents.later(self._unpin)

    @property
    def fetched_results(self) -> list[TensorSpec]:
        return [self.manifest.results[number] for number in self._fetched]

    def step(self) -> StepResult[KeptArray]:
        plan, executable = self._plan, self._executable
        is_last = self.done + 1 == plan.steps
        with self._residents.turn(self._control.deadline):
            self._control.check()
            times_bound, donate = executable.times_bound, self._donated(is_last)
            try:
                result = executable.run(
                    self._inputs,
                    donate=donate,
                    keep=self._kept if is_last else self._kept | self._fed,
                    fetch=self._fetched,
                    infeed=self._infeed,
                    repeat=self._options.repeat,
                    profile=self._options.profile,
                    rendezvous=self._control.rendezvous,
                )
            except BaseException as fault:
                self._drop_overwritten()
                if isinstance(fault, DeviceFailure) and self._residents.device.name == "emulator":
                    # It stops a kernel before any harm is done, so the process and its contexts can go on.
                    raise Failure.of(ErrorCode.DEVICE_FAILED, str(fault)) from fault
                raise
            self._advance(result)
            self.has_bound |= executable.times_bound != times_bound
        return result

    def abandon(self) -> None:
        """Releases the kept results, for a caller who will never learn their handles."""
        if self._context:
            self._context.release(self.handles.values())

    def _read_plan(self) -> None:
        plan, parameters, results = self._plan, self.manifest.parameters, self.manifest.results
        self._kept = set(range(len(results)) if plan.keep == "all" else plan.keep)
        self._fetched = [number for number in range(len(results)) if number not in self._kept]
        self._sources = {parameter: result for result, parameter in plan.feed}
        self._fed = set(self._sources.values())
        faults = [f"keep: there is no result {number}" for number in sorted(self._kept) if number >= len(results)]
        if len(self._sources) < len(plan.feed):
            faults.append("feed: a parameter can be fed by only one result")
        for result, parameter in plan.feed:
            if result >= len(results) or parameter >= len(parameters):
                faults.append(f"feed: there are {len(results)} results and {len(parameters)} parameters, from 0")
            elif (made := _type_text(results[result].whole)) != (taken := _type_text(parameters[parameter].whole)):
                faults.append(f"feed: result {result} is {made}, and parameter {parameter} is {taken}")
        if faults:
            raise Failure.from_diagnostics(ErrorCode.INVALID_REQUEST, [Diagnostic(message=each) for each in faults])

    def _resolve(self, given: TensorSet[Given], sources: Sources) -> None:
        specs, context = self.manifest.parameters, self._context
        plain = self._random_inputs() if isinstance(given.plain, str) else given.plain
        if len(plain) != len(specs):
            raise BadInputs(f"the number of inputs must be {len(specs)}, but is {len(plain)}")
        refs = {each.ref for each in (*plain, *given.feed) if isinstance(each, TensorRef)}
        new_refs = list(refs - context.refs if context else refs)
        missing = sources.tensors.missing(new_refs, HOLD_SECONDS if context else 0)
        if context and len(missing) < len(new_refs):
            context.refs = context.refs | (refs - missing)  # a new set, since another thread reads it
        unknown: list[Diagnostic] = []

        def find(field: str, number: int, tensor: Given) -> GroupInput | None:
            found: GroupInput | None
            if isinstance(tensor, TensorRef):
                found = None if tensor.ref in missing else self._uploaded(tensor.ref, field, number, sources)
                advice = f"upload {tensor.ref} to /v1/tensors" if found is None else ""
            elif isinstance(tensor, TensorHandle):
                found = context.handles.get(tensor.handle) if context else None
                advice = _no_handle(tensor.handle, context) if found is None else ""
            else:
                return tensor
            if found is None:
                unknown.append(Diagnostic(message=f"{field}[{number}]: {advice}"))
            return found

        inputs = [find("inputs", number, tensor) for number, tensor in enumerate(plain)]
        infeed = [find("infeed", number, tensor) for number, tensor in enumerate(given.feed)]
        if unknown:
            raise Failure.from_diagnostics(ErrorCode.UNKNOWN_TENSOR, unknown)
        self._inputs = [each for each in inputs if each is not None]
        self._infeed = [self._on_host(each) for each in infeed if each is not None]
        aliased = ((number, plain[number]) for number in sorted(self._executable.aliased))
        self.consumed = {number: each.handle for number, each in aliased if isinstance(each, TensorHandle)}

    def _random_inputs(self) -> list[Array]:
        """Checks their size before it draws them, since running out of the machine's memory would end every context."""
        memory = self._residents.memory
        Budget(memory.first.limit).check(sum(map(memory.bytes_of, self.manifest.parameters)))
        return random_inputs(self.manifest)

    def _uploaded(self, ref: str, field: str, number: int, sources: Sources) -> GroupInput | None:
        if field == "infeed":
            return sources.tensors.array(ref)
        spec = self.manifest.parameters[number]
        if (resident := self._residents.tensor(ref, spec, f"input {number}", sources.tensors.array)) is None:
            return None
        self._pin(resident)
        assert isinstance(resident.value, KeptArray)
        return resident.value

    def _on_host(self, array: GroupInput) -> Array:
        return self._residents.memory.read(array) if isinstance(array, KeptArray) else array

    def _check_room(self) -> None:
        if context := self._context:
            bytes_of = self._residents.memory.bytes_of
            freed = sum(bytes_of(context.handles[handle].spec) for handle in set(self.consumed.values()))
            needed = context.nbytes - freed + sum(bytes_of(self.manifest.results[number]) for number in self._kept)
            if needed > (limit := context.description.max_bytes):
                detail = f"the context would hold {needed:,} bytes, and its limit is {limit:,}. Release some handles"
                raise Failure.of(ErrorCode.OUT_OF_MEMORY, f"{detail}, or raise `max_bytes` or HLOD_MAX_CONTEXT_BYTES")

    def _donated(self, is_last: bool) -> set[int]:
        """Returns the parameters whose arrays nothing needs after this step."""
        given = {number for number in self.consumed if is_last or number in self._sources}
        return given | (self._executable.aliased.intersection(self._sources) if self.done else set())

    def _advance(self, result: StepResult[KeptArray]) -> None:
        """Makes a step's results the next one's inputs, and the values of the handles."""
        spent = list(self._results.values())
        self._results = dict(result.kept)
        for parameter, number in self._sources.items():
            if number in result.kept:
                self._inputs[parameter] = result.kept[number]
        if context := self._context:
            if not self.done:
                self._given = context.remove(self.consumed.values())
                self.handles = {number: next(context.new_handles) for number in sorted(self._kept)}
            context.remove(self.handles.values())
            for number, handle in self.handles.items():
                context.add(handle, result.kept[number])
        self._residents.release(spent)
        self.has_effects, self.done, self.execute_ms = True, self.done + 1, self.execute_ms + result.execute_ms

    def _drop_overwritten(self) -> None:
        """Takes away the handles whose arrays a failed step has begun to overwrite."""
        if context := self._context:
            named = (*self.consumed.values(), *self.handles.values())
            lost = [each for each in named if each in context.handles and context.handles[each].is_deleted]
            self._residents.release(context.remove(lost))  # another device may still have its shard
            self.has_effects |= bool(lost)

    def _pin(self, resident: Resident) -> None:
        resident.runs += 1
        self._pinned.append(resident)
        if self._context and resident not in self._context.used:
            resident.contexts += 1
            self._context.used.add(resident)

    def _unpin(self) -> None:
        self._residents.release([*self._given, *(each for n, each in self._results.items() if n not in self.handles)])
        for resident in self._pinned:
            resident.runs -= 1
        self._residents.trim(self._pinned)


def _no_handle(handle: str, context: OpenContext | None) -> str:
    if context is None:
        return "a handle needs the run field `context`"
    return f"this context has no handle {handle!r}. It may have been donated or released"


def _type_text(spec: TensorSpec) -> str:
    sizes = ("<=" * (dimension in spec.dynamic) + str(size) for dimension, size in enumerate(spec.shape))
    return f"{spec.dtype}[{','.join(sizes)}]"
