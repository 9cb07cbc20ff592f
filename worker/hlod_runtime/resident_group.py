"""Runs an executable on a group's arrays: on its first device or, if it is from `shard_map` or `pmap`, on several."""

from collections.abc import Collection, Sequence
from contextlib import ExitStack
from functools import partial

from hlod_runtime import program, shards, tensors
from hlod_runtime.bundle import Bundle, TensorSpec
from hlod_runtime.device_group import DeviceGroup, KeptArray, ShardedArray
from hlod_runtime.errors import BadInputs, Stopped
from hlod_runtime.plans.cache import PlanStore
from hlod_runtime.rendezvous import Rendezvous
from hlod_runtime.replicas import Team
from hlod_runtime.resident import Input, Member, PreparedRun, ResidentExecutable, StepResult
from hlod_runtime.tensors import Array

GroupInput = Array | KeptArray


class GroupExecutable:
    """Has `ResidentExecutable`'s methods, with whole arrays in and out. Each shard that is kept stays on its device."""

    def __init__(self, bundle: Bundle, group: DeviceGroup, plans: PlanStore | None = None, owner: str = "") -> None:
        self.manifest = bundle.manifest
        self._bundle, self._group, self._plans, self._owner = bundle, group, plans, owner
        self._parts: list[ResidentExecutable] = []  # by device
        self._times_bound_before = 0
        group.first.device.require(self.manifest)
        self._load()
        self.aliased = self._parts[0].aliased

    @property
    def resident_bytes(self) -> int:
        return sum(part.resident_bytes for part in self._parts)

    @property
    def times_bound(self) -> int:
        return self._times_bound_before + sum(part.times_bound for part in self._parts)

    def run(
        self,
        inputs: Sequence[GroupInput],
        *,
        donate: Collection[int] = (),
        keep: Collection[int] = (),
        fetch: Collection[int] = (),
        infeed: Sequence[Array] = (),
        repeat: int = 1,
        profile: bool = False,
        rendezvous: Rendezvous | None = None,
    ) -> StepResult[KeptArray]:
        if not self.manifest.is_sharded:
            given = [self._group.read(each) if isinstance(each, ShardedArray) else each for each in inputs]
            return self._parts[0].run(
                given,
                donate=donate,
                keep=keep,
                fetch=fetch,
                infeed=infeed,
                repeat=repeat,
                profile=profile,
                rendezvous=rendezvous,
            )
        by_parameter = self._split(inputs)
        if self._team.is_aborted:
            self.close()
            self._load()
        specs, in_place = self.manifest.results, () if repeat > 1 or profile else donate
        with ExitStack() as stack:
            # Every device is ready before any starts, so a run that is short of memory consumes nothing.
            runs = [
                stack.enter_context(part.prepared([each[number] for each in by_parameter], in_place, keep))
                for number, part in enumerate(self._parts)
            ]
            execute_ms = self._execute(runs, infeed, repeat, profile, rendezvous or Rendezvous(1))
            fetched = {n: shards.join(specs[n], partial(self._read, runs, n)) for n in fetch}
            by_device = []
            for part, run, device in zip(self._parts, runs, self._team.devices, strict=True):
                with device.in_use():
                    by_device.append(part.keep(run, keep))
        kept = {number: ShardedArray(specs[number], [each[number] for each in by_device]) for number in keep}
        outfeed = [array for run in runs for array in run.binding.state.outfeed]
        return StepResult(kept, fetched, outfeed, execute_ms, runs[0].kernel_ms)

    def close(self) -> None:
        """Frees all that it holds. The arrays that it has made live on."""
        self._times_bound_before = self.times_bound
        while self._parts:
            self._parts.pop().close()
        self._team.communicators.clear()

    def _load(self) -> None:
        # ResidentExecutable refuses a module for several devices whose arrays have no shardings.
        memories = self._group.memories(self.manifest.devices if self.manifest.is_sharded else 1)
        self._team, module = Team([memory.device for memory in memories]), program.parse(self._bundle)
        self._parts = [
            ResidentExecutable(self._bundle, memory, self._plans, self._owner, Member(self._team, number, module))
            for number, memory in enumerate(memories)
        ]

    def _split(self, inputs: Sequence[GroupInput]) -> list[Sequence[Input]]:
        """Returns each parameter's shards. An array that lies in another way goes through the host."""
        specs = self.manifest.parameters
        if len(inputs) != len(specs) or not all(map(_fits, specs, inputs)):
            raise BadInputs(*tensors.mismatches([spec.whole for spec in specs], [_like(each) for each in inputs]))
        return [
            each.shards
            if isinstance(each, ShardedArray) and each.spec == spec
            else shards.split(spec, self._group.read(each) if isinstance(each, KeptArray) else each)
            for spec, each in zip(specs, inputs, strict=True)
        ]

    def _execute(
        self, runs: Sequence[PreparedRun], infeed: Sequence[Array], repeat: int, profile: bool, outer: Rendezvous
    ) -> float:
        rendezvous = Rendezvous(len(runs))

        def stop() -> None:
            rendezvous.fail(outer.failure or Stopped())

        outer.on_failure(stop)
        try:
            return max(
                self._team.each(
                    lambda n: self._parts[n].execute(runs[n], infeed, repeat, profile, rendezvous), rendezvous
                )
            )
        finally:
            outer.remove_listener(stop)

    def _read(self, runs: Sequence[PreparedRun], result: int, device: int) -> Array:
        with self._team.devices[device].in_use():
            return self._parts[device].read(runs[device], result)


def _fits(spec: TensorSpec, array: GroupInput) -> bool:
    return (isinstance(array, ShardedArray) and array.spec == spec) or not tensors.mismatch(spec.whole, _like(array))


def _like(array: GroupInput) -> Array:
    return tensors.placeholder(array.spec.dtype, array.shape) if isinstance(array, KeptArray) else array
