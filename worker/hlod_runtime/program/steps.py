"""A bound program: blocks of steps, and the state that they share during a run."""

import itertools
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from hlod_runtime.devices.base import Device
from hlod_runtime.devices.calls import Action, Buffer
from hlod_runtime.rendezvous import Rendezvous
from hlod_runtime.tensors import Array


@dataclass
class RunState:
    """One replica's. It is set afresh before each run."""

    rendezvous: Rendezvous = field(default_factory=lambda: Rendezvous(1))
    infeed: deque[Array] = field(default_factory=deque)
    outfeed: list[Array] = field(default_factory=list)
    outfeed_bytes: int = 0
    kernel_ms: dict[str, float] | None = None  # None unless this run is profiled
    stop_flag: Buffer | None = None  # four bytes on the host; a loop that the device runs ends when they are not zero


class Step(NamedTuple):
    action: Action
    name: str | None  # under which it is profiled; None for control flow and feeds
    mergeable: bool  # it only puts work on the stream, and the same work every time
    source: Any = None  # the Fields of its op
    on_device: Action | None = None  # a loop or a branch as the device runs it; `action` drives it from the host

    @property
    def fastest(self) -> Action:
        return self.on_device or self.action


class Block:
    """The steps of one function. Calling it runs them."""

    def __init__(self, steps: Sequence[Step], device: Device, state: RunState) -> None:
        self.steps, self._device, self._state = steps, device, state
        self._actions: list[Action] = []
        for mergeable, stretch in itertools.groupby(steps, lambda step: step.mergeable):
            actions = [step.fastest for step in stretch]
            self._actions += device.merge(actions) if mergeable else actions

    def __call__(self) -> None:
        if self._state.kernel_ms is not None:
            self._profile(self._state.kernel_ms)
            return
        for action in self._actions:
            action()

    def _profile(self, kernel_ms: dict[str, float]) -> None:
        for action, name, *_ in self.steps:
            if name:
                kernel_ms[name] = kernel_ms.get(name, 0.0) + self._device.time_ms(action)
            else:
                action()
