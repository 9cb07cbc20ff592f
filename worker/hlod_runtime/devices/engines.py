"""What every library with a choice of algorithms offers: engines with knobs, and plans that are built from them."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeVar

from hlod_runtime.devices.calls import Action, Buffer
from hlod_runtime.errors import DeviceFailure

Work = TypeVar("Work", contravariant=True)


class Engine(NamedTuple):
    """One of a library's algorithms, and the values of its knobs. A library numbers its knobs; a kernel names them."""

    id: int
    knobs: dict[Any, int]


class PlanRefused(DeviceFailure):
    """The library has no such engine or knob, or the engine cannot do this work."""


class Plan(Protocol):
    """An engine that the library has accepted for one problem."""

    @property
    def workspace_bytes(self) -> int: ...

    def bind(self, buffers: Mapping[str, Buffer], workspace: Buffer) -> Action:
        """Returns the work on these buffers, which go by the names that the problem's kind gives its arrays."""


class Library(Protocol[Work]):
    def candidates(self, work: Work, /) -> Iterable[Engine]:
        """Returns the engines that are worth timing. The likeliest to be fastest comes first."""

    def build(self, work: Work, engine: Engine, /) -> Plan:
        """Returns the engine's plan for this work, or raises PlanRefused."""


@dataclass
class PlanCounters:
    hits: int = 0  # plans that came from the program, the process or the store
    tunings: int = 0
    candidates_timed: int = 0
    tuning_ms: float = 0.0
