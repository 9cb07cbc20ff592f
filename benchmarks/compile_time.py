"""Compiling for an H100: the time it takes, and the launches and the memory of what comes out."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from benchmarks import corpus, peer
from benchmarks.compiling import KernelCache, profile, timed_compile
from benchmarks.corpus import Program
from benchmarks.figures import Section, at_least, at_most, mean_ratio, table
from hlod_runtime.bundle import Manifest

_TRIES = 3  # where one compile is a figure by itself: on a shared machine its time varies by half
_MEMORY_GOALS = {"gpt2_small_train": 0.5}  # XLA stores its attention's scores
_EPSILON = re.compile(r"(constant\([{ ]*)([\d.]+e-0[56])")  # a normalisation's, which every network has


class Row(NamedTuple):
    name: str
    seconds: float
    cpu_shares: dict[str, float]
    manifest: Manifest
    xla: dict[str, Any]

    @property
    def xla_seconds(self) -> float:
        return float(self.xla["compile_cpu_seconds"])

    @property
    def work(self) -> tuple[int, int]:
        """Launches and library calls: ours, and XLA's."""
        return self.manifest.launches + self.manifest.library_calls, self.xla["kernels"] + self.xla["library_calls"]

    @property
    def temp_mb(self) -> tuple[float, float]:
        return self.manifest.temp_bytes / 1e6, self.xla["temp_bytes"] / 1e6


def cold() -> Section:
    models, networks, kernels = _rows(corpus.models()), _rows(corpus.networks()), _rows(corpus.kernels())
    everything = models + networks + kernels
    speeds = {
        name: mean_ratio((row.xla_seconds, row.seconds) for row in rows)
        for name, rows in (("models", models), ("networks", networks))
    }
    work = mean_ratio(row.work for row in everything)
    memory = {row.name: row.temp_mb[0] / row.temp_mb[1] for row in networks}
    figures = [
        *(at_least(f"Cold compile of the {name}, XLA:GPU's CPU time over ours", 4, speeds[name]) for name in speeds),
        at_most("Launches and library calls, over XLA:GPU's", 1, work),
        *(
            at_most(f"Temporary memory of {name}, over XLA:GPU's", _MEMORY_GOALS.get(name, 1.1), ratio)
            for name, ratio in memory.items()
        ),
    ]
    header = ["Program", "CPU s", "XLA", "Faster by", "Launches + calls", "XLA", "Temporary MB", "XLA"]
    lines = [(r.name, r.seconds, r.xla_seconds, r.xla_seconds / r.seconds, *r.work, *r.temp_mb) for r in everything]
    shares = {"all the models": [row.cpu_shares for row in models], **{row.name: [row.cpu_shares] for row in networks}}
    return Section(figures, f"{table(header, lines)}\n\n{profile(shares)}")


def after_an_edit() -> Section:
    networks, lines, shares = corpus.networks(), [], {}
    edited = [replace(network, text=edit(network.text)) for network in networks]
    by_xla = zip(*(peer.compile_for_gpu(edited) for _ in range(_TRIES)), strict=True)
    for network, changed, xla in zip(networks, edited, by_xla, strict=True):
        timed_compile(network.text, cache=(known := KernelCache()))
        caches = [KernelCache(known) for _ in range(_TRIES)]
        best = min((timed_compile(changed.text, cache=cache) for cache in caches), key=lambda each: each.cpu_seconds)
        ours, shares[network.name] = best.cpu_seconds, [best.cpu_shares]
        theirs = min(each["compile_cpu_seconds"] for each in xla)
        lines.append((network.name, len(known), len(caches[0]) - len(known), ours, theirs, theirs / ours))
    what = "Compile of {} after one edit, XLA:GPU's CPU time over ours"
    header = ["Network", "Distinct kernels", "Compiled again", "CPU s", "XLA", "Faster by"]
    figures = [at_least(what.format(line[0]), 12, line[-1]) for line in lines]
    return Section(figures, f"{table(header, lines)}\n\n{profile(shares)}")


def edit(text: str) -> str:
    edited, count = _EPSILON.subn(lambda found: f"{found[1]}{3 * float(found[2]):g}", text, count=1)
    if not count:
        raise ValueError("the program has no epsilon to edit")
    return edited


def _rows(programs: Sequence[Program]) -> list[Row]:
    rows = []
    for program, xla in zip(programs, peer.compile_for_gpu(programs), strict=True):
        ours = timed_compile(program.text)
        rows.append(Row(program.name, ours.cpu_seconds, ours.cpu_shares, ours.bundle.manifest, xla))
    return rows
