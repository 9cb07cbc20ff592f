"""The section `h100`: how near the estimate is to the times that an H100 gave. docs/estimate.md has the method."""

import csv
import re
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from benchmarks import corpus, peer
from benchmarks.compiling import TARGET
from benchmarks.estimates.matching import KERNEL, Match, Row, match
from benchmarks.estimates.measured_commit import COMMIT, steps_then
from benchmarks.estimates.xla_steps import XlaStep, xla_estimate
from benchmarks.figures import Figure, Section, table
from hlod_targets import TARGETS

SHORTEST_US = 10
TOLERANCE = 0.25
GOAL = 0.75
_LONGEST_NAME = 48


class Comparison(NamedTuple):
    program: str
    what: str
    measured_us: float
    estimated_us: float

    @property
    def ratio(self) -> float:
        return self.estimated_us / self.measured_us

    @property
    def is_near(self) -> bool:
        return abs(self.ratio - 1) <= TOLERANCE


def against_an_h100() -> Section:
    profiles, totals = _profiles(), {row["name"]: row for row in _read("programs.tsv")}
    kernels, calls, programs, xla_kernels, xla_programs = ([] for _ in range(5))
    for program in (program for program in corpus.gpu_sized() if program.name in totals):
        name, steps = program.name, steps_then(program)
        for found in match(profiles[name, "hlod"], steps):
            comparison = Comparison(name, _label(found), found.measured_us, found.estimated_us)
            (kernels if found.kind == KERNEL else calls).append(comparison)
        estimated_us = 1e6 * sum(step.runs * step.cost.seconds for step in steps)
        programs.append(Comparison(name, "", 1e3 * float(totals[name]["busy_ms"]), estimated_us))
        if totals[name].get("xla_busy_ms") and (text := peer.optimized_for_gpu(program)):
            xla = xla_estimate(text, TARGETS[TARGET])
            xla_kernels += _xla_kernels(name, profiles[name, "xla"], xla.steps)
            xla_programs.append(Comparison(name, "", 1e3 * float(totals[name]["xla_busy_ms"]), 1e6 * xla.cost.seconds))
    kernels, calls, xla_kernels = (
        [each for each in group if each.measured_us > SHORTEST_US] for group in (kernels, calls, xla_kernels)
    )
    groups = {
        "hlod's kernels and library calls": kernels + calls,
        "- its kernels": kernels,
        "- its kernels, without the sorts' many alike": [each for each in kernels if not each.what.startswith("sort")],
        "- its library calls, copies and fills": calls,
        "hlod's whole programs": programs,
        "XLA's kernels, held out": xla_kernels,
        "XLA's whole programs, held out": xla_programs,
    }
    scores = table(["What", "Compared", "Within 25%", "%", "Median ratio"], map(_score, groups, groups.values()))
    misses = [(*each, each.ratio) for each in sorted(kernels + calls) if not each.is_near]
    rest = table(["Program", "Not within 25%", "H100, µs", "Estimate", "Ratio"], misses, text_columns=2)
    share = 1 - len(misses) / len(kernels + calls)
    what = f"Steps of over {SHORTEST_US} µs on an H100, at {COMMIT}, that are estimated within 25%"
    return Section([Figure(what, f"at least {GOAL:.0%}", f"{share:.0%}", share >= GOAL)], f"{scores}\n\n{rest}")


def _read(name: str) -> list[dict[str, str]]:
    with open(corpus.shared(f"reference/h100/{name}")) as file:
        return list(csv.DictReader(file, delimiter="\t"))


def _profiles() -> dict[tuple[str, str], list[Row]]:
    profiles = defaultdict(list)
    for row in _read("kernels.tsv"):
        profiles[row["program"], row["side"]].append(Row(row["kernel"], int(row["launches"]), float(row["total_us"])))
    return profiles


def _label(found: Match) -> str:
    if not found.steps:
        return f"{found.rows[0].kernel.partition('<')[0][:_LONGEST_NAME]} (no step)"
    longest = max(found.steps, key=lambda step: step.runs * step.cost.seconds)
    others = len({(step.name, step.shapes) for step in found.steps}) - 1
    return f"{longest.name} {longest.shapes.partition(' -> ')[0]}".strip() + f" and {others} more" * bool(others)


def _xla_kernels(program: str, rows: Sequence[Row], steps: Sequence[XlaStep]) -> Iterator[Comparison]:
    """The profile merges XLA's kernels by their names' stems, such as `loop_add_fusion`.

    It is of an older XLA, which also tuned. So a stem is compared only if it is launched as often in today's module.
    """
    by_stem = defaultdict(list)
    for step in steps:
        if step.is_kernel:
            by_stem[re.sub(r"([._]\d+)+$", "", step.name).replace("-", "_")].append(step)
    for row in rows:
        if sum(step.runs * step.cost.steps for step in by_stem[row.kernel]) == row.launches:
            estimated_us = 1e6 * sum(step.runs * step.cost.seconds for step in by_stem[row.kernel])
            yield Comparison(program, row.kernel, row.total_us / row.launches, estimated_us / row.launches)


def _score(name: str, group: Sequence[Comparison]) -> tuple[object, ...]:
    near = sum(each.is_near for each in group)
    return name, len(group), near, round(100 * near / len(group)), statistics.median(each.ratio for each in group)
