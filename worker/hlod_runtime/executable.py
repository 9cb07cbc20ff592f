"""A bundle on a device, ready to be run many times."""

import statistics
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from hlod_runtime import program, shards, tensors
from hlod_runtime.bundle import Bundle
from hlod_runtime.devices.base import Device
from hlod_runtime.devices.budget import Budget
from hlod_runtime.errors import BadInputs, Stopped
from hlod_runtime.plans.cache import PlanCache, PlanStore
from hlod_runtime.rendezvous import Rendezvous
from hlod_runtime.replicas import Replica, Replicas
from hlod_runtime.tensors import Array


@dataclass(frozen=True)
class RunResult:
    outputs: list[Array]
    outfeed: list[Array]
    execute_ms: float  # the median of the timed runs, without the transfers of inputs and outputs
    kernel_ms: dict[str, float]  # with `profile`: each kernel's and library op's time in one run, longest first


class Executable:
    """The first run allocates, finds plans and binds the program. Later ones only replay it."""

    def __init__(
        self,
        bundle: Bundle,
        device: Device,
        plans: PlanStore | None = None,
        memory_limit: int | None = None,
        *,
        always_warm_up: bool = True,
    ) -> None:
        """A GPU's first run begins with an untimed one. Without `always_warm_up`, only if `repeat` is over 1."""
        self._always_warm_up = always_warm_up
        device.require(bundle.manifest)
        self.bundle, self.manifest, self.device = bundle, bundle.manifest, device
        self._argument_bytes = sum(argument.nbytes for argument in self.manifest.arguments)
        Budget(memory_limit).check(self._argument_bytes * (self.manifest.replicas or 1))
        self._module = program.parse(bundle)
        self._code_bytes = device.code_bytes(bundle)
        self._plans, self._memory_limit = plans, memory_limit
        self._replicas: Replicas | None = None
        self._rendezvous: Rendezvous | None = None  # of the run that is under way

    @property
    def resident_bytes(self) -> int:
        """Gives the device memory that it holds, code included. Before its first run, that is a lower bound."""
        return self._code_bytes + (self._replicas.budget.taken if self._replicas else self._argument_bytes)

    def run(
        self, inputs: Sequence[Array], *, infeed: Sequence[Array] = (), repeat: int = 1, profile: bool = False
    ) -> RunResult:
        """Runs on one device or, if the program is sharded, on all of its devices with whole arrays in and out."""
        if not self.manifest.is_sharded:
            return self.run_replicas([inputs], infeed=infeed, repeat=repeat, profile=profile)[0]
        by_device = shards.split_inputs(self.manifest, inputs)
        results = self.run_replicas(by_device, infeed=infeed, repeat=repeat, profile=profile)
        outputs = shards.join_outputs(self.manifest, [result.outputs for result in results])
        outfeed = [array for result in results for array in result.outfeed]
        return RunResult(outputs, outfeed, max(result.execute_ms for result in results), results[0].kernel_ms)

    def run_replicas(
        self, inputs: Sequence[Sequence[Array]], *, infeed: Sequence[Array] = (), repeat: int = 1, profile: bool = False
    ) -> list[RunResult]:
        """Runs with a list of inputs for each replica. Every replica and every repeat reads `infeed` afresh."""
        if faults := self._faults(inputs, repeat):
            raise BadInputs(*faults)
        with self.device.in_use(), self._stoppable(len(inputs)) as rendezvous:
            if self._replicas and self._replicas.is_aborted:
                self._replicas = None
            bound = self._replicas if self._replicas and len(self._replicas.all) == len(inputs) else None
            replicas = bound or self._bind(len(inputs))
            warm_up = self.device.needs_warm_up and not bound and (self._always_warm_up or repeat > 1)
            return replicas.each(
                lambda each: _run(each, inputs[each.number], infeed, repeat, warm_up, profile), rendezvous
            )

    def stop(self) -> None:
        """Ends the run that another thread has under way, if any. Its loops end after their turn, and it raises."""
        if rendezvous := self._rendezvous:
            rendezvous.fail(Stopped("the run was stopped"))

    @contextmanager
    def _stoppable(self, replicas: int) -> Iterator[Rendezvous]:
        self._rendezvous = Rendezvous(replicas)
        try:
            yield self._rendezvous
        finally:
            self._rendezvous = None

    def _bind(self, count: int) -> Replicas:
        self._replicas = None  # frees its memory first
        devices = self.device.for_replicas(count)
        plans = PlanCache(self._plans, [each for each in self.manifest.problems if each["kind"] != "kernel"])
        self._replicas = Replicas(self.bundle, self._module, devices, plans, Budget(self._memory_limit))
        return self._replicas

    def _faults(self, inputs: Sequence[Sequence[Array]], repeat: int) -> list[str]:
        faults = [] if repeat >= 1 else [f"repeat must be at least 1, not {repeat}"]
        if len(inputs) != (wanted := self.manifest.replicas or max(len(inputs), 1)):
            faults.append(f"the program runs on {wanted} replicas, but inputs were given for {len(inputs)}")
        for number, arrays in enumerate(inputs):
            whose = f"replica {number}: " if len(inputs) > 1 else ""
            faults += [whose + fault for fault in tensors.mismatches(self.manifest.parameters, arrays)]
        return faults


def _run(
    replica: Replica, inputs: Sequence[Array], infeed: Sequence[Array], repeat: int, warm_up: bool, profile: bool
) -> RunResult:
    timings = []
    for number in range(warm_up + repeat):
        replica.load(inputs, again=number > 0)
        timings.append(replica.execute(infeed))
    if profile:
        replica.load(inputs, again=True)
        replica.execute(infeed, profile=True)
    kernel_ms = dict(sorted((replica.state.kernel_ms or {}).items(), key=lambda item: -item[1]))
    return RunResult(replica.outputs(), replica.state.outfeed, statistics.median(timings[warm_up:]), kernel_ms)
