"""What the plan cache and the tuner need to know of a problem, whatever its kind."""

from collections.abc import Iterable, Mapping
from typing import Protocol

from hlod_runtime.devices.base import Device
from hlod_runtime.devices.calls import Buffer
from hlod_runtime.devices.engines import Engine, Plan
from hlod_runtime.problems import Problem


class Trial(Protocol):
    """Holds the answer that a candidate must give for the inputs that were put in its buffers."""

    def reset(self) -> None:
        """Gives the results their starting bytes, so that a candidate cannot pass on what the last one wrote."""

    def is_right(self) -> bool:
        """Says whether the results hold the answer."""


class Tunable(Protocol):
    """A problem on one device. A new kind of plan implements this, and has a line in `plan_device`."""

    device: Device
    problem: Problem

    @property
    def default(self) -> Engine | None:
        """Gives the engine that runs where there is no plan, if any does. It must be the first candidate."""

    @property
    def nbytes(self) -> Mapping[str, int]:
        """Gives the size of each buffer that a plan is bound to, by its name."""

    def candidates(self) -> Iterable[Engine]:
        """Returns the engines that are worth timing. The likeliest to be fastest comes first."""

    def build(self, engine: Engine) -> Plan:
        """Returns the engine's plan, or raises PlanRefused. It takes no device memory."""

    def trial(self, buffers: Mapping[str, Buffer]) -> Trial:
        """Fills the buffers with inputs, and works out the answer for them."""


def plan_device(device: Device, problem: Problem) -> str:
    """Returns the `device` of the problem's plan: the hardware, and the version of the library that the plan is for."""
    match problem["kind"]:
        case "gemm":
            return device.gemms.plan_device
        case "attention" if device.attention:
            return device.attention.plan_device
        case "kernel" | "attention":
            return device.hardware
    return device.plan_device
