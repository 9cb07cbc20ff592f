"""Checks a problem's candidates, times those whose numbers are right, and chooses one."""

import logging
import statistics
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from hlod_runtime.devices.calls import Buffer
from hlod_runtime.devices.engines import Engine, Plan, PlanRefused
from hlod_runtime.errors import DeviceUnavailable, OutOfMemory
from hlod_runtime.plans.timing import time_in_turns
from hlod_runtime.plans.tunable import Trial, Tunable, plan_device

MOST_CANDIDATES = 12
GENEROUS_WORKSPACE = 1 << 30  # a candidate that wants more is a last resort, since every worker will inherit it
MARGIN = 0.02  # by which a candidate must beat the default
_CHECKING_SHARE = 0.7  # of a problem's time; building or compiling a candidate takes longer than timing it

log = logging.getLogger(__name__)


class Tuned(NamedTuple):
    time_ms: float
    engine: Engine
    plan: Plan


def tune(tunable: Tunable, seconds: float) -> Tuned:
    """Takes about `seconds` at most, but always goes on until one candidate besides the default is right."""
    device, started = tunable.device, time.perf_counter()
    device.budget.check(sum(tunable.nbytes.values()))
    buffers = {name: device.allocate(size) for name, size in tunable.nbytes.items()}
    try:
        trial, ready = tunable.trial(buffers), time.perf_counter()
        sound = _sound_candidates(tunable, buffers, trial, ready + _CHECKING_SHARE * seconds)
        sound = [each for each in sound if each[1].workspace_bytes <= GENEROUS_WORKSPACE] or sound
        has_default = sound[0][0] == tunable.default
        timings = time_in_turns(device, [plan for _, plan in sound], buffers, ready + seconds, keep_first=has_default)
    except Exception:
        with suppress(Exception):  # the first failure is the one to report
            device.synchronize()  # or the buffers could be freed with work still on them
        raise
    best = fastest(timings, has_default=has_default)
    device.plan_counters.tunings += 1
    device.plan_counters.candidates_timed += len(sound)
    device.plan_counters.tuning_ms += (time.perf_counter() - started) * 1e3
    return Tuned(statistics.median(timings[best]), *sound[best])


def fastest(timings: Sequence[Sequence[float]], *, has_default: bool) -> int:
    """Returns the number of the candidate with the lowest median time, of those that lasted to the final round.

    With `has_default`, the first is preferred. Noise only ever adds time, so a candidate displaces the default only if
    its median beats the default's best time.
    """
    rounds = max(map(len, timings))
    median, best = min((statistics.median(each), number) for number, each in enumerate(timings) if len(each) == rounds)
    return 0 if has_default and median >= (1 - MARGIN) * min(timings[0]) else best


def _sound_candidates(
    tunable: Tunable, buffers: Mapping[str, Buffer], trial: Trial, deadline: float
) -> list[tuple[Engine, Plan]]:
    sound: list[tuple[Engine, Plan]] = []
    rejections: list[Exception] = []
    for engine in tunable.candidates():
        try:
            sound.append((engine, _checked(tunable, engine, buffers, trial)))
        except (PlanRefused, OutOfMemory) as rejection:
            rejections.append(rejection.with_traceback(None))  # its frames would hold on to the candidate's workspace
        has_choice = any(each != tunable.default for each, _ in sound)
        if len(sound) == MOST_CANDIDATES or (has_choice and time.perf_counter() > deadline):
            break
    if not sound:
        raise _why_none(tunable, rejections)
    return sound


def _checked(tunable: Tunable, engine: Engine, buffers: Mapping[str, Buffer], trial: Trial) -> Plan:
    """Runs the candidate once, and raises PlanRefused if its numbers are wrong. The default's are the answer itself."""
    device, plan = tunable.device, tunable.build(engine)
    if engine == tunable.default:
        return plan
    device.budget.check(sum(tunable.nbytes.values()) + plan.workspace_bytes)
    action = plan.bind(buffers, device.allocate(plan.workspace_bytes))
    trial.reset()
    action()
    if not trial.is_right():
        log.warning("engine %s gives wrong numbers for %s", engine, tunable.problem)
        raise PlanRefused(f"engine {engine.id} gives wrong numbers")
    return plan


def _why_none(tunable: Tunable, rejections: list[Exception]) -> Exception:
    for rejection in rejections:
        if isinstance(rejection, OutOfMemory):
            return rejection
    reason = f" The first was rejected: {rejections[0]}" if rejections else ""
    library = plan_device(tunable.device, tunable.problem)
    return DeviceUnavailable(f"no engine of {library} can do {tunable.problem}.{reason}")
