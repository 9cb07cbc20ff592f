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


class Replicas:
    def __init__(self, bundle: Bundle, module: Op, devices: Sequence[Device], plans: PlanCache, budget: Budget) -> None:
        self.budget = budget
        self.all: list[Replica] = []
        self._communicators: dict[tuple[int, ...], Sequence[Communicator]] = {}
        budget.take(len(devices) * sum(argument.nbytes for argument in bundle.manifest.arguments))
        for number, device in enumerate(devices):
            with device.in_use(budget):
                try:
                    context = BindContext(bundle, devices, number, plans, self._communicators, RunState())
                    self.all.append(Replica(module, context))
                finally:
                    device.release_workspace()

    def each(self, work: Callable[[Replica], T], rendezvous: Rendezvous) -> list[T]:
        """Does the work on a thread for each replica, the first being this one. The first failure ends them all."""
        results: dict[int, T] = {}
        aborting = threading.Lock()  # taken by the first replica that fails

        def take_part(replica: Replica) -> None:
            replica.join(rendezvous)
            try:
                with replica.device.in_use():
                    results[replica.number] = work(replica)
            except BaseException as failure:
                rendezvous.leave(failure)
                if aborting.acquire(blocking=False):
                    self._abort_transfers()
            else:
                rendezvous.leave()

        threads = [threading.Thread(target=take_part, args=(replica,), daemon=True) for replica in self.all[1:]]
        for thread in threads:
            thread.start()
        take_part(self.all[0])
        for thread in threads:
            try:
                thread.join()
            except KeyboardInterrupt as interrupt:
                rendezvous.fail(interrupt)
                thread.join()
        if rendezvous.failure:
            self._drain()
            raise rendezvous.failure
        return [results[replica.number] for replica in self.all]

    @property
    def is_aborted(self) -> bool:
        """Says whether a failed run has aborted its links, which may have been another executable's run."""
        return any(communicator.is_aborted for group in self._communicators.values() for communicator in group)

    def _drain(self) -> None:
        """Waits for the work that a failed run left on the streams, since its buffers may be freed next."""
        for replica in self.all:
            with suppress(Exception), replica.device.in_use():  # the run's own failure is the one to report
                replica.device.synchronize()

    def _abort_transfers(self) -> None:
        abort_together(communicator for group in self._communicators.values() for communicator in group)


def _set_flag(flag: Buffer, value: bool) -> None:
    """Sets the flag by a plain store, which cannot queue behind the loop that it is to end."""
    ctypes.c_uint32.from_address(flag.address).value = value
