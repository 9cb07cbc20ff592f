"""Divides the time for tuning a program among its problems, by where its estimate says that a run's time goes."""

from collections import defaultdict
from collections.abc import Sequence

from hlod_runtime.bundle import Manifest
from hlod_runtime.plans.attention import ATTENTION_SECONDS
from hlod_runtime.plans.convolution import CONVOLUTION_SECONDS
from hlod_runtime.plans.tunable import Tunable
from hlod_runtime.problems import problem_key

ALWAYS_TUNED = 12  # of the GEMMs and kernels, the longest first
LEAST_SHARE = 0.005  # of the estimated time, for any other to be tuned


def allowances(tunables: Sequence[Tunable], manifest: Manifest, seconds: float) -> list[float | None]:
    """Returns the seconds that each problem may take, or None for one that is not worth tuning.

    Which are tuned depends on the manifest alone, so tuning a program again finds a plan for each. Half of the time is
    divided evenly, since a plan outlives the program in which its problem was small, and half by the estimate.
    What a first run would tune is always tuned, and gets at least as long as that run would give it.
    """
    shares = _shares_of_time(tunables, manifest)
    least = [_seconds_in_a_first_run(each) for each in tunables]
    optional = sorted((n for n in range(len(tunables)) if not least[n]), key=lambda n: -shares[n])
    skipped = {n for n in optional[ALWAYS_TUNED:] if shares[n] < LEAST_SHARE}
    chosen = [n for n in range(len(tunables)) if n not in skipped]
    total = sum(shares[n] for n in chosen)
    allowed: list[float | None] = [None] * len(tunables)
    for n in chosen:
        part = seconds * (1 / len(chosen) + (shares[n] / total if total else 1 / len(chosen))) / 2
        allowed[n] = max(part, least[n])
    return allowed


def _seconds_in_a_first_run(tunable: Tunable) -> float:
    if tunable.problem["kind"] == "attention":
        return ATTENTION_SECONDS
    return 0.0 if tunable.default else CONVOLUTION_SECONDS


def _shares_of_time(tunables: Sequence[Tunable], manifest: Manifest) -> list[float]:
    """Returns each problem's share of the estimated time. Without an estimate, they count as equal."""
    if not (manifest.estimate and manifest.estimate["ms"]):
        return [1 / len(tunables) for _ in tunables]
    ms: dict[str, float] = defaultdict(float)
    for step in manifest.estimate["by_step"]:
        if step["problem"] is not None:
            ms[problem_key(manifest.problems[step["problem"]])] += step["ms"]
    return [ms[problem_key(each.problem)] / manifest.estimate["ms"] for each in tunables]
