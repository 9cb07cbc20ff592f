"""The rule for one step: a launch's fixed time, plus the longer of its time in memory and its time computing."""

from collections.abc import Iterable
from typing import NamedTuple

from hlod_targets import Target

_MOST_RUNS = (1 << 63) - 1  # so that the product of nested loops' trip counts stays within a float's range


class Cost(NamedTuple):
    """What one or more steps move and compute, and how long they take."""

    bytes_moved: int = 0
    flops: int = 0
    steps: int = 0
    seconds: float = 0.0

    def times(self, runs: int) -> "Cost":
        return Cost(self.bytes_moved * runs, self.flops * runs, self.steps * runs, self.seconds * runs)


def total(costs: Iterable[Cost]) -> Cost:
    return Cost(*map(sum, zip(*costs, strict=True)))


def step_cost(
    target: Target, bytes_moved: int, flops: int = 0, compute_seconds: float = 0.0, traffic: float | None = None
) -> Cost:
    """Gives the cost of one step that spends `compute_seconds` on its arithmetic while it moves its bytes.

    `traffic` is the number of bytes to take for its time in memory, if it is faster or slower than the bandwidth.
    """
    memory_seconds = (bytes_moved if traffic is None else traffic) / target.bandwidth
    return Cost(bytes_moved, flops, 1, target.launch_seconds + max(memory_seconds, compute_seconds))


def loop_runs(runs: int, trip_count: int) -> int:
    """Gives how often the body of a loop runs, if the loop itself is reached `runs` times."""
    return min(runs * max(trip_count, 0), _MOST_RUNS)


def matrix_rate(target: Target, dtype: str, tf32: bool) -> float:
    """Gives the target's operations a second in matrix products of this type, on tensor cores where they apply."""
    rates = target.rates
    if dtype in ("f16", "bf16") or (dtype.startswith("f8") and "f8" not in target.features):
        return rates.half
    if dtype in ("s4", "u4", "s8", "u8") or dtype.startswith("f8"):
        return rates.byte
    return rates.tf32 if tf32 and dtype in ("f32", "c64") else scalar_rate(target, dtype)


def scalar_rate(target: Target, dtype: str) -> float:
    """Gives the target's operations a second on this type without tensor cores."""
    return target.rates.f64 if dtype in ("f64", "c128") else target.rates.f32
