"""Finds a problem's plan: in the program, in the process, in the store, and only then by tuning."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from datetime import UTC, datetime
from typing import Any, NamedTuple, Protocol

from hlod_runtime.devices.base import Device
from hlod_runtime.devices.engines import Engine, Plan, PlanRefused
from hlod_runtime.plans.tunable import Tunable, plan_device
from hlod_runtime.plans.tuning import tune
from hlod_runtime.problems import Problem, problem_key

log = logging.getLogger(__name__)


class PlanStore(Protocol):
    """Keeps plans beyond the life of a process. They are dictionaries, as the API spells them.

    A store may also have `get_many`, which takes a list of (problem, device) and answers for all of them in one read.
    """

    def get(self, problem: Problem, device: str) -> Mapping[str, Any] | None: ...

    def put(self, plan: dict[str, Any]) -> None: ...

    def tuning(self, problem: Problem, device: str) -> AbstractContextManager[object]:
        """Returns a lock that one process at a time holds."""


class Found(NamedTuple):
    engine: Engine
    plan: Plan


class PlanCache:
    """Serves one binding or one tuning of a program, on devices of one model, and remembers what the store answered.

    When it first needs the store, it asks for all the `expected` problems at once.
    """

    def __init__(self, store: PlanStore | None, expected: Sequence[Problem] = ()) -> None:
        self._store, self._expected = store, expected
        self._answers: dict[str, Engine | None] = {}

    def known(self, device: Device, problem: Problem) -> Engine | None:
        """Returns the engine that the process or the store has for the problem, which the library may yet refuse."""
        return device.known_engines.get(problem_key(problem)) or self._stored(device, problem)

    def find(self, tunable: Tunable, written: Engine | None = None) -> Found | None:
        """Returns the first plan that the library accepts. `written` is the program's, if it holds on this device."""
        if found := _reuse(tunable, written):
            return found
        device, key = tunable.device, problem_key(tunable.problem)
        found = _reuse(tunable, device.known_engines.get(key)) or _reuse(tunable, self._stored(device, tunable.problem))
        if found:
            device.known_engines[key] = found.engine
        return found

    def find_or_tune(self, tunable: Tunable, seconds: float, written: Engine | None = None) -> Found:
        if found := self.find(tunable, written):
            return found
        device, problem, store = tunable.device, tunable.problem, self._store
        refused = self._stored(device, problem)
        with nullcontext() if store is None else store.tuning(problem, plan_device(device, problem)):
            (meanwhile,) = self._read(device, [problem])  # whoever held the lock before may have tuned it
            found = (_reuse(tunable, meanwhile) if meanwhile != refused else None) or self._tune(tunable, seconds)
        device.known_engines[problem_key(problem)] = found.engine
        return found

    def _tune(self, tunable: Tunable, seconds: float) -> Found:
        time_ms, engine, plan = tune(tunable, seconds)
        if self._store is not None:
            self._store.put(
                {
                    "problem": tunable.problem,
                    "device": plan_device(tunable.device, tunable.problem),
                    "engine": engine.id,
                    "knobs": {str(knob): value for knob, value in engine.knobs.items()},
                    "workspace_bytes": plan.workspace_bytes,
                    "time_ms": time_ms,
                    "tuned_at": datetime.now(UTC).isoformat(),
                }
            )
        return Found(engine, plan)

    def _stored(self, device: Device, problem: Problem) -> Engine | None:
        if self._store is None:
            return None
        if (key := problem_key(problem)) not in self._answers:
            asked = {problem_key(each): each for each in self._expected} | {key: problem}
            self._answers.update(zip(asked, self._read(device, list(asked.values())), strict=True))
            self._expected = ()
        return self._answers[key]

    def _read(self, device: Device, problems: Sequence[Problem]) -> list[Engine | None]:
        if (store := self._store) is None:
            return [None] * len(problems)
        asked = [(problem, plan_device(device, problem)) for problem in problems]
        plans = store.get_many(asked) if hasattr(store, "get_many") else [store.get(*each) for each in asked]
        return [_engine_in(plan, problem) for plan, problem in zip(plans, problems, strict=True)]


def _engine_in(plan: Mapping[str, Any] | None, problem: Problem) -> Engine | None:
    if plan is None:
        return None
    knob_type = str if problem["kind"] == "kernel" else int
    try:
        return Engine(int(plan["engine"]), {knob_type(knob): int(value) for knob, value in plan["knobs"].items()})
    except (AttributeError, KeyError, OverflowError, TypeError, ValueError) as error:
        log.warning("a stored plan is damaged: %r", error)
        return None


def _reuse(tunable: Tunable, engine: Engine | None) -> Found | None:
    if engine is None:
        return None
    try:
        plan = tunable.build(engine)
    except PlanRefused as refusal:
        log.warning("a plan is refused: %s", refusal)
        return None
    tunable.device.plan_counters.hits += 1
    return Found(engine, plan)
