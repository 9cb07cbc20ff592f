"""/metrics. `hlod_http_*` and `hlod_request_index_*` are this process's. The rest is the whole fleet's."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from hlod_schemas.jobs import Counts, Worker

# The counters that workers add to: each one's label, and what it counts.
_FLEET_COUNTERS = {
    "jobs": ("outcome", "Attempts at jobs, by how they ended"),
    "compiles": ("cache", "Modules that reached a worker, by whether their executable was stored already"),
    "kernels": ("cache", "Kernels, by whether the kernel cache had them"),
    "loads": ("cache", "Runs, by whether their executable was loaded already"),
    "stage_seconds": ("stage", "Time in each stage of the compiler"),
    "stage_runs": ("stage", "How often each stage of the compiler has run"),
    "plans": ("source", "Plans of all kinds, by whether they were found or tuned"),
    "plan_candidates_timed": (None, "Engines and configs that tuning has timed"),
    "plan_tuning_seconds": (None, "Time in tuning"),
    "child_restarts": (None, "Child processes that were replaced"),
}
_SECONDS = (0.001, 0.005, 0.025, 0.1, 0.5, 2.5, 10, 60, 600)


@dataclass(frozen=True)
class FleetState:
    depth: Mapping[str, int]
    workers: Sequence[Worker]
    store_bytes: int
    totals: Counts

    def collect(self) -> Iterator[Metric]:
        busy = sum(worker.busy for worker in self.workers)
        yield _gauge("hlod_queue_depth", "Open jobs", self.depth)
        yield _gauge("hlod_workers", "Child processes", {"busy": busy, "idle": len(self.workers) - busy})
        yield GaugeMetricFamily("hlod_store_bytes", "The size of all artifacts", self.store_bytes)
        for name, (label, meaning) in _FLEET_COUNTERS.items():
            if label is None:
                yield CounterMetricFamily(f"hlod_{name}", meaning, self.totals.get(name, 0))
                continue
            family = CounterMetricFamily(f"hlod_{name}", meaning, labels=[label])
            for counter, total in sorted(self.totals.items()):
                if counter.startswith(f"{name}/"):
                    family.add_metric([counter.removeprefix(f"{name}/")], total)
            yield family


class Metrics:
    def __init__(self) -> None:
        self._registry = registry = CollectorRegistry()
        self.requests = Histogram(
            "hlod_http_request_seconds", "Time to answer", ["route", "status"], buckets=_SECONDS, registry=registry
        )
        self.request_index = Counter(
            "hlod_request_index", "Compiles, by whether they needed no worker", ["cache"], registry=registry
        )

    def render(self, fleet: FleetState | None) -> bytes:
        return generate_latest(self._registry) + (generate_latest(fleet) if fleet else b"")


def _gauge(name: str, meaning: str, by_state: Mapping[str, int]) -> Metric:
    family = GaugeMetricFamily(name, meaning, labels=["state"])
    for state, count in by_state.items():
        family.add_metric([state], count)
    return family
