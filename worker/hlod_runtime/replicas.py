"""A program bound to its devices, one for each replica, and run on all of them at once."""

import ctypes
import threading
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import TypeVar

from hlod_ir.core import Op
from hlod_runtime import program, tensors
from hlod_runtime.bundle import Bundle
from hlod_runtime.devices.aborting import abort_together
from hlod_runtime.devices.base import Communicator, Device
from hlod_runtime.devices.budget import Budget
from hlod_runtime.devices.calls import Buffer
from hlod_runtime.plans.cache import PlanCache
from hlod_runtime.program.binder import BindContext
from hlod_runtime.program.steps import RunState
from hlod_runtime.rendezvous import Rendezvous
from hlod_runtime.tensors import Array

T = TypeVar("T")


class Replica:
    def __init__(self, module: Op, context: BindContext) -> None:
        self.number, self.state, self.device = context.replica, context.state, context.devices[context.replica]
        self._manifest = context.bundle.manifest
        self._buffers = [(argument, self.device.allocate(argument.nbytes)) for argument in self._manifest.arguments]
        for argument, buffer in self._buffers:
            if argument.parameter is None:
                self.device.blank(buffer)
        self._program = program.bind(module, context, [buffer for _, buffer in self._buffers])

    def join(self, rendezvous: Rendezvous) -> None:
        """Takes part in a run. If that fails, the stop flag ends the loops that Python does not drive."""
        self.state.rendezvous = rendezvous
        if flag := self.state.stop_flag:
            _set_flag(flag, False)
            rendezvous.on_failure(partial(_set_flag, flag, True))

    def load(self, inputs: Sequence[Array], *, again: bool = False) -> None:
        """Copies the inputs to the device. With `again`, it copies only those that the last run overwrote."""
        for argument, buffer in self._buffers:
            if argument.parameter is not None and (argument.result is not None or not again):
                spec = self._manifest.parameters[argument.parameter]
                self.device.write(buffer.view(0, spec.nbytes), tensors.pack(spec, inputs[argument.parameter]))

    def execute(self, infeed: Sequence[Array], *, profile: bool = False) -> float:
        """Runs the program once, and gives the milliseconds that it took."""
        self.state.rendezvous.check()
        self.state.infeed, self.state.outfeed, self.state.outfeed_bytes = deque(infeed), [], 0
        self.state.kernel_ms = {} if profile else None
        return self.device.time_ms(self._program)

    def outputs(self) -> list[Array]:
        buffers = {argument.result: buffer for argument, buffer in self._buffers}
        return [
            tensors.unpack(spec, self.device.read(buffers[number].view(0, spec.nbytes)))
            for number, spec in enumerate(self._manifest.results)
        ]


class Team:
    """The devices of one program, and the communicators between them."""

    def __init__(self, devices: Sequence[Device]) -> None:
        self.devices = devices
        self.communicators: dict[tuple[int, ...], Sequence[Communicator]] = {}

    @property
    def is_aborted(self) -> bool:
        """Says whether a failed run has aborted its links, which may have been another executable's run."""
        return any(communicator.is_aborted for communicator in self._links())

    @property
    def nbytes(self) -> int:
        return sum(communicator.nbytes for communicator in self._links())

    def each(self, work: Callable[[int], T], rendezvous: Rendezvous) -> list[T]:
        """Does the work on a thread for each device, the first being this one. The first failure ends them all."""
        results: dict[int, T] = {}
        aborting = threading.Lock()  # taken by the first replica that fails

        def take_part(number: int) -> None:
            try:
                with self.devices[number].in_use():
                    results[number] = work(number)
            except BaseException as failure:
                rendezvous.leave(failure)
                if aborting.acquire(blocking=False):
                    abort_together(self._links())
            else:
                rendezvous.leave()

        threads = []
        try:
            for number in range(1, len(self.devices)):
                (thread := threading.Thread(target=take_part, args=(number,), daemon=True)).start()
                threads.append(thread)
        except RuntimeError as failure:  # no more threads can be had, and those that run would wait for ever
            rendezvous.fail(failure)
        take_part(0)
        for thread in threads:
            try:
                thread.join()
            except KeyboardInterrupt as interrupt:
                rendezvous.fail(interrupt)
                thread.join()
        if rendezvous.failure:
            self._drain()
            raise rendezvous.failure
        return [results[number] for number in range(len(self.devices))]

    def _drain(self) -> None:
        """Waits for the work that a failed run left on the streams, since its buffers may be freed next."""
        for device in self.devices:
            with suppress(Exception), device.in_use():  # the run's own failure is the one to report
                device.synchronize()

    def _links(self) -> list[Communicator]:
        return [communicator for group in self.communicators.values() for communicator in group]


class Replicas:
    def __init__(self, bundle: Bundle, module: Op, devices: Sequence[Device], plans: PlanCache, budget: Budget) -> None:
        self.budget = budget
        self.all: list[Replica] = []
        self._team = Team(devices)
        budget.take(len(devices) * sum(argument.nbytes for argument in bundle.manifest.arguments))
        for number, device in enumerate(devices):
            with device.in_use(budget):
                try:
                    context = BindContext(bundle, devices, number, plans, self._team.communicators, RunState())
                    self.all.append(Replica(module, context))
                finally:
                    device.release_workspace()

    def each(self, work: Callable[[Replica], T], rendezvous: Rendezvous) -> list[T]:
        for replica in self.all:
            replica.join(rendezvous)
        return self._team.each(lambda number: work(self.all[number]), rendezvous)

    @property
    def is_aborted(self) -> bool:
        return self._team.is_aborted


def _set_flag(flag: Buffer, value: bool) -> None:
    """Sets the flag by a plain store, which cannot queue behind the loop that it is to end."""
    ctypes.c_uint32.from_address(flag.address).value = value
