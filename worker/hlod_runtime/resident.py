"""Runs an executable on arrays that stay on the device.

A program is bound to addresses, and binding takes far longer than a run. So a program keeps several bindings, and a
loop comes back to the same few: weights do not move, a donated array is updated where it lies, and a result takes the
memory that an earlier one has given up. What is small, or comes from the host, is copied through a slot of the
executable's own.
"""

import ctypes
import statistics
from collections import Counter, OrderedDict, deque
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, NamedTuple, TypeVar

from hlod_ir.core import Op
from hlod_runtime import program, tensors
from hlod_runtime.arrays import Allocation, DeviceArray, DeviceMemory
from hlod_runtime.bundle import Bundle, TensorSpec
from hlod_runtime.devices.base import ALIGNMENT
from hlod_runtime.devices.budget import Budget
from hlod_runtime.devices.calls import Buffer
from hlod_runtime.errors import BadInputs, DeviceUnavailable, OutOfMemory
from hlod_runtime.plans.cache import PlanCache, PlanStore
from hlod_runtime.program.binder import BindContext
from hlod_runtime.program.steps import Block, RunState
from hlod_runtime.rendezvous import Abandoned, Rendezvous
from hlod_runtime.replicas import Team
from hlod_runtime.tensors import Array

_SMALL_BYTES = 16 << 10  # copying less than this takes about as long as launching a kernel
_MOST_BINDINGS = 32
_MOST_MISSES = 4  # new bindings in a row, after which the arrays that keep moving are copied instead

Kept_co = TypeVar("Kept_co", covariant=True)
Input = Array | DeviceArray
_Places = dict[int, Allocation]  # by the position of the entry function's argument
_Key = tuple[tuple[int, int], ...]  # each such position, and its allocation's serial number


@dataclass(frozen=True)
class StepResult(Generic[Kept_co]):
    kept: Mapping[int, Kept_co]  # by the result's number, as `fetched` is
    fetched: dict[int, Array]
    outfeed: list[Array]
    execute_ms: float
    kernel_ms: dict[str, float]


class _Binding(NamedTuple):
    program: Block
    state: RunState
    serials: frozenset[int]  # of the allocations that it points into
    own_bytes: int


class Member(NamedTuple):
    """One device's place in a program that several run."""

    team: Team
    number: int
    module: Op  # parsed once for them all


class PreparedRun(NamedTuple):
    given: list[Input]
    in_place: dict[int, DeviceArray]  # the donated arrays that will be overwritten, by position
    homes: dict[int, Allocation]  # where results will stay, by their numbers
    places: _Places
    binding: _Binding

    @property
    def kernel_ms(self) -> dict[str, float]:
        return dict(sorted((self.binding.state.kernel_ms or {}).items(), key=lambda item: -item[1]))


class ResidentExecutable:
    """A bundle that is loaded for one owner, so that no other's bytes are ever in its buffers.

    One thread at a time may use it and its memory.
    """

    def __init__(
        self,
        bundle: Bundle,
        memory: DeviceMemory,
        plans: PlanStore | None = None,
        owner: str = "",
        member: Member | None = None,
    ) -> None:
        self.manifest = manifest = bundle.manifest
        memory.device.require(manifest)
        self._team, self._number, self._module = member or Member(Team([memory.device]), 0, program.parse(bundle))
        if manifest.devices != len(self._team.devices):
            raise DeviceUnavailable(
                f"this executable takes inputs for each of {manifest.devices} devices, and a context has only whole "
                "arrays: it runs a module for one device, or one from shard_map or pmap"
            )
        self._bundle, self._memory, self._owner = bundle, memory, owner
        self._plans = PlanCache(plans, [each for each in manifest.problems if each["kind"] != "kernel"])
        self._parameters = [
            (n, each, each.parameter) for n, each in enumerate(manifest.arguments) if each.parameter is not None
        ]
        self._results = {each.result: n for n, each in enumerate(manifest.arguments) if each.result is not None}
        self.aliased = frozenset(number for _, each, number in self._parameters if each.result is not None)
        self._scratch_offsets, self.scratch_bytes = {}, 0
        for position, each in enumerate(manifest.arguments):
            if each.parameter is each.result is None:
                self._scratch_offsets[position] = self.scratch_bytes
                self.scratch_bytes += -(-each.nbytes // ALIGNMENT) * ALIGNMENT
        self._homes: list[Hashable] = [object() for _ in manifest.results]
        self._loaded: dict[Hashable, Any] = {}  # kernels and constants, which all bindings share
        self._shared_bytes, self._code_bytes = 0, memory.device.code_bytes(bundle)
        self._slots: _Places = {}
        self._in_slots: dict[int, int] = {}  # the serial number of the array that a read-only slot has a copy of
        self._bindings: OrderedDict[_Key, _Binding] = OrderedDict()
        self._passed_over: deque[_Key] = deque(maxlen=_MOST_BINDINGS)
        self._misses, self._latest = 0, _Key()
        self.times_bound = 0
        memory.add_user(self, self._homes)

    @property
    def resident_bytes(self) -> int:
        """Gives the memory that closing it would free, apart from scratch."""
        slots = sum(slot.buffer.size for slot in self._slots.values())
        bindings = sum(binding.own_bytes for binding in self._bindings.values())
        return slots + self._shared_bytes + self._code_bytes + bindings

    def run(
        self,
        inputs: Sequence[Input],
        *,
        donate: Collection[int] = (),
        keep: Collection[int] = (),
        fetch: Collection[int] = (),
        infeed: Sequence[Array] = (),
        repeat: int = 1,
        profile: bool = False,
        rendezvous: Rendezvous | None = None,
    ) -> StepResult[DeviceArray]:
        """Runs the program. The results numbered in `keep` stay on the device, and those in `fetch` are read.

        The arrays at the parameters in `donate` may be updated in place. One that is has no memory afterwards, even if
        the run then fails. Another thread ends the run by failing `rendezvous`.
        """
        device, rendezvous = self._memory.device, rendezvous or Rendezvous(1)
        with self.prepared(inputs, () if repeat > 1 or profile else donate, keep) as run, device.in_use():
            try:
                execute_ms = self.execute(run, infeed, repeat, profile, rendezvous)
            except BaseException as failure:
                rendezvous.fail(failure)
                with suppress(Exception):  # the run's own failure is the one to report
                    device.synchronize()
                if isinstance(failure, Abandoned) and rendezvous.failure:
                    raise rendezvous.failure from None
                raise
            fetched = {number: self.read(run, number) for number in fetch}
            return StepResult(self.keep(run, keep), fetched, run.binding.state.outfeed, execute_ms, run.kernel_ms)

    @contextmanager
    def prepared(
        self, inputs: Sequence[Input], donate: Collection[int], keep: Collection[int]
    ) -> Iterator[PreparedRun]:
        """Does all that may run out of memory, and consumes nothing. Then come `execute`, `read` and `keep`."""
        memory = self._memory
        homes: dict[int, Allocation] = {}
        try:
            with memory.device.in_use():
                given = self._checked(inputs)
                in_place = self._in_place(given, donate)
                for number in keep:
                    if (position := self._results[number]) not in in_place:
                        homes[number] = memory.allocate(self.manifest.arguments[position].nbytes, self._homes[number])
                places, binding = self._prepare(self._wanted_places(given, in_place, homes))
                self._load(given, places)
            yield PreparedRun(given, in_place, homes, places, binding)
        finally:
            for allocation in homes.values():
                memory.recycle(allocation)

    def execute(
        self, run: PreparedRun, infeed: Sequence[Array], repeat: int, profile: bool, rendezvous: Rendezvous
    ) -> float:
        """Takes the donated arrays' memory and runs the program. Returns the median of the milliseconds."""
        rendezvous.check()
        for position, array in run.in_place.items():
            result = self.manifest.arguments[position].result
            assert array.allocation and result is not None
            run.homes[result], array.allocation = array.allocation, None
        device, state, timings = self._memory.device, run.binding.state, []
        state.rendezvous = rendezvous
        flag = ctypes.c_uint32.from_address(state.stop_flag.address) if state.stop_flag else ctypes.c_uint32()
        flag.value = 0
        rendezvous.on_failure(stop := partial(setattr, flag, "value", 1))
        try:
            for number in range(repeat + profile):
                rendezvous.check()
                if number:
                    self._load(run.given, run.places, again=True)
                state.infeed, state.outfeed, state.outfeed_bytes = deque(infeed), [], 0
                state.kernel_ms = {} if number == repeat else None
                timings.append(device.time_ms(run.binding.program))
            rendezvous.check()
        except BaseException:
            stop()  # ends the loops that are on the stream already
            raise
        finally:
            rendezvous.remove_listener(stop)  # or a late failure would cut short the loops of the binding's next run
        return statistics.median(timings[:repeat])

    def read(self, run: PreparedRun, result: int) -> Array:
        spec, place = self.manifest.results[result], run.places[self._results[result]]
        return tensors.unpack(spec, self._memory.device.read(place.buffer.view(0, spec.nbytes)))

    def keep(self, run: PreparedRun, results: Collection[int]) -> dict[int, DeviceArray]:
        specs = self.manifest.results
        for number in results:
            self._copy(run.homes[number], run.places[self._results[number]], specs[number])
        return {number: self._memory.adopt(specs[number], run.homes.pop(number)) for number in results}

    def forget(self, allocation: Allocation) -> None:
        for key in [key for key, binding in self._bindings.items() if allocation.serial in binding.serials]:
            self._unbind(key)

    def close(self) -> None:
        """Frees all that it holds. The arrays that it has made live on."""
        for key in list(self._bindings):
            self._unbind(key)
        for slot in self._slots.values():
            self._memory.free(slot)
        self._memory.used -= self._shared_bytes
        self._memory.remove_user(self, self._homes)
        self._slots, self._loaded, self._shared_bytes = {}, {}, 0

    def _checked(self, inputs: Sequence[Input]) -> list[Input]:
        """Returns the inputs, after bringing to the host those that lie in another layout than their parameter's."""
        specs, given = self.manifest.parameters, list(inputs)
        others = [
            number
            for number, (spec, each) in enumerate(zip(specs, given, strict=False))
            if not (isinstance(each, DeviceArray) and each.allocation and (each.spec is spec or each.spec == spec))
        ]
        if len(given) != len(specs) or any(tensors.mismatch(specs[n], _like(given[n])) for n in others):
            raise BadInputs(*tensors.mismatches(specs, [_like(each) for each in given]))
        for number in others:
            if isinstance(array := given[number], DeviceArray):
                given[number] = self._memory.read(array)
        return given

    def _in_place(self, given: Sequence[Input], donate: Collection[int]) -> dict[int, DeviceArray]:
        """Returns the donated arrays that can be overwritten, by position. One that is also read elsewhere cannot."""
        if not donate:
            return {}
        uses = Counter(map(id, given))
        return {
            position: array
            for position, argument, number in self._parameters
            if argument.result is not None and number in donate and isinstance(array := given[number], DeviceArray)
            if uses[id(array)] == 1 and array.buffer.size == argument.nbytes
        }

    def _wanted_places(
        self, given: Sequence[Input], in_place: dict[int, DeviceArray], homes: dict[int, Allocation]
    ) -> _Places:
        """Returns the arguments that are better bound where they lie than copied through a slot."""
        places = {}
        for position, argument, number in self._parameters:
            is_read_there = argument.result is None and argument.nbytes >= _SMALL_BYTES
            if (is_read_there or position in in_place) and isinstance(array := given[number], DeviceArray):
                assert array.allocation
                if array.allocation.buffer.size == argument.nbytes:
                    places[position] = array.allocation
        for number, home in homes.items():
            position = self._results[number]
            if home.buffer.size >= _SMALL_BYTES or self.manifest.arguments[position].parameter is not None:
                places[position] = home
        return places

    def _prepare(self, wanted: _Places) -> tuple[_Places, _Binding]:
        """Returns the place of every parameter and result, and the program that is bound to them."""
        key = tuple(sorted((position, allocation.serial) for position, allocation in wanted.items()))
        previous, self._latest = self._latest, key
        self._misses = 0 if key in self._bindings else self._misses + 1
        if self._misses > _MOST_MISSES and key not in self._passed_over:
            self._passed_over.append(key)
            key = tuple(sorted(set(key).intersection(previous)))
            wanted = {position: wanted[position] for position, _ in key}
        if key not in self._bindings:  # a slot is kept for good, so a binding that exists has all of its own
            self._add_slots(wanted)
        places = self._slots | wanted
        while True:
            scratch = self._memory.scratch(self.scratch_bytes, self._owner) if self._scratch_offsets else None
            if key in self._bindings:
                self._bindings.move_to_end(key)
                return places, self._bindings[key]
            try:
                self._bind(key, places, scratch)
            except OutOfMemory:
                if not self._memory.reclaim():
                    raise

    def _add_slots(self, taken: _Places) -> None:
        for position, argument in enumerate(self.manifest.arguments):
            if position not in taken and position not in self._slots and position not in self._scratch_offsets:
                self._slots[position] = self._memory.allocate(argument.nbytes)

    def _bind(self, key: _Key, places: _Places, scratch: Allocation | None) -> None:
        memory, team, state = self._memory, self._team, RunState()
        buffers = [
            scratch.buffer.view(self._scratch_offsets[position], argument.nbytes)
            if scratch and position in self._scratch_offsets
            else places[position].buffer
            for position, argument in enumerate(self.manifest.arguments)
        ]
        budget, lasting = Budget(memory.limit), self._lasting_bytes()
        budget.taken = used = memory.used
        try:
            with memory.device.in_use(budget):
                context = BindContext(
                    self._bundle, team.devices, self._number, self._plans, team.communicators, state, self._loaded
                )
                bound = program.bind(self._module, context, buffers)
        finally:
            new_lasting = self._lasting_bytes() - lasting
            self._shared_bytes += new_lasting
            memory.used += new_lasting
        allocations = [*places.values(), *([scratch] if scratch else [])]
        for allocation in allocations:
            allocation.is_bound = True
        own_bytes = budget.taken - used - new_lasting
        memory.used += own_bytes
        self._bindings[key] = _Binding(bound, state, frozenset(each.serial for each in allocations), own_bytes)
        self.times_bound += 1
        if len(self._bindings) > _MOST_BINDINGS:
            self._unbind(next(iter(self._bindings)))

    def _lasting_bytes(self) -> int:
        """Returns the memory that outlasts the binding that took it: the constants, and the communicators."""
        return self._team.nbytes + sum(each.size for each in self._loaded.values() if isinstance(each, Buffer))

    def _unbind(self, key: _Key) -> None:
        self._memory.used -= self._bindings.pop(key).own_bytes

    def _load(self, given: Sequence[Input], places: _Places, *, again: bool = False) -> None:
        """Copies in the inputs that are not in their places. With `again`, only those that a run overwrites."""
        for position, argument, number in self._parameters:
            array, place, spec = given[number], places[position], self.manifest.parameters[number]
            if again and argument.result is None:
                continue
            if not isinstance(array, DeviceArray):
                self._in_slots.pop(position, None)
                self._memory.device.write(place.buffer.view(0, spec.nbytes), tensors.pack(spec, array))
            elif array.allocation is not place and self._in_slots.get(position) != array.serial:
                assert array.allocation
                self._copy(place, array.allocation, spec)
                if argument.result is None:
                    self._in_slots[position] = array.serial

    def _copy(self, target: Allocation, source: Allocation, spec: TensorSpec) -> None:
        if target is not source and (size := spec.nbytes):
            self._memory.device.copy(target.buffer.view(0, size), source.buffer.view(0, size))()


def _like(array: Input) -> Array:
    return tensors.placeholder(array.spec.dtype, array.shape) if isinstance(array, DeviceArray) else array
