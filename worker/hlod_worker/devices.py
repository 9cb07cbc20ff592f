"""A child's devices, and their link to the plan store."""

import logging
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

from pydantic import TypeAdapter

from hlod_runtime import Device, DeviceUnavailable, gpu_count, open_device
from hlod_runtime.devices.engines import PlanCounters
from hlod_schemas.jobs import Counts
from hlod_schemas.plans import Plan, PlanKind, PlanProblem
from hlod_schemas.problems import Failure, Trouble
from hlod_store.plans import Plans

_PROBLEMS: TypeAdapter[PlanProblem] = TypeAdapter(PlanProblem)

log = logging.getLogger(__name__)


class Devices:
    """Every child has the CPU and the emulator. One with a GPU has that besides."""

    def __init__(self, name: str, plans: Plans) -> None:
        if name == "auto":
            name = "cuda:0" if gpu_count() else "host"
        self.plans = SharedPlans(plans)
        self._opened: dict[str, Device] = {}
        self._revision, self._plans_revision = plans.revision, 0
        self._on_plans_changed: list[Callable[[], None]] = []
        try:
            self.host, self.gpu = self._device("host"), None if name == "host" else self._device(name)
        except DeviceUnavailable as error:
            raise Failure.of(Trouble.NO_DEVICE, str(error)) from None

    def for_target(self, target: str, *, emulate: bool = False) -> Device:
        """Where there is no GPU it is the host, which refuses a GPU's executable and says why."""
        if emulate:
            return self._device("emulator")
        return self.gpu if self.gpu and target != "host" else self.host

    def when_plans_change(self, forget: Callable[[], None]) -> None:
        self._on_plans_changed.append(forget)

    def refresh_plans(self) -> None:
        """Lets go of all plans if an operator has deleted or imported any."""
        if (revision := self._revision()) != self._plans_revision:
            self._plans_revision = revision
            for forget in [*self._on_plans_changed, *(device.forget_plans for device in self._opened.values())]:
                forget()

    def take_counts(self) -> Counts:
        """What has been counted since this was last called."""
        counters = [device.plan_counters for device in self._opened.values()]
        for device in self._opened.values():
            device.plan_counters = PlanCounters()
        counts = {
            "plans/found": sum(each.hits for each in counters),
            "plans/tuned": sum(each.tunings for each in counters),
            "plan_candidates_timed": sum(each.candidates_timed for each in counters),
            "plan_tuning_seconds": sum(each.tuning_ms for each in counters) / 1000,
        }
        return {name: count for name, count in counts.items() if count}

    def _device(self, name: str) -> Device:
        if name not in self._opened:
            self._opened[name] = open_device(name)
        return self._opened[name]


class SharedPlans:
    """Gives the runtime the service's plan store, in the form of its PlanStore."""

    def __init__(self, plans: Plans) -> None:
        self._plans = plans

    def get(self, problem: dict[str, Any], device: str) -> dict[str, Any] | None:
        return self.get_many([(problem, device)])[0]

    def get_many(self, asked: Sequence[tuple[dict[str, Any], str]]) -> list[dict[str, Any] | None]:
        plans = self._plans.get_many([_place(problem, device) for problem, device in asked])
        return [None if plan is None else plan.model_dump() for plan in plans]

    def put(self, plan: dict[str, Any]) -> None:
        try:
            self._plans.put(Plan.model_validate(plan))
        except Failure as failure:
            log.warning("a plan cannot be stored", extra={"reason": str(failure)})

    def tuning(self, problem: dict[str, Any], device: str) -> AbstractContextManager[None]:
        _, key = _place(problem, device)
        return self._plans.tuning(key)


def _place(problem: dict[str, Any], device: str) -> tuple[PlanKind, str]:
    """Returns the kind and the key that the problem's plan is stored under."""
    checked = _PROBLEMS.validate_python(problem)
    return checked.plan_kind, checked.key_on(device)
