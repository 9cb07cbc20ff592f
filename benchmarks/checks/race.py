"""The `benchmarks` step: hlod and XLA run the same programs, and their times and results are compared.

All cores compile, but one process at a time uses the device for timing.
"""

import math
import os
import sys
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from importlib.util import find_spec
from typing import Any

from benchmarks import corpus, page, peer, run_time
from benchmarks.checks.pool import Pool, in_threads
from benchmarks.checks.setup import Failed, Setup
from benchmarks.checks.tensors import Sampled, difference
from benchmarks.corpus import Program, Unavailable
from benchmarks.figures import Section, summary, table

STEP = "benchmarks"
MOST_DIFFERENCE = 5e-2  # rounding in bf16 and TF32 reaches 2e-2 in a deep network
CHAOTIC = ("resnet_train",)  # with random weights, rounding alone changes its bf16 gradients wholly
MOST_REHEARSED_ELEMENTS = 1 << 20  # in a program's inputs; the rest would take hours with no GPU
_XLA_COMPILERS = 16  # each has a CUDA context, and tunes in buffers of its own


@dataclass
class _Entry:
    program: Program
    figures: dict[str, float] = field(default_factory=dict)
    results: Sequence[Sampled] = ()
    outcome: str = "timed"  # or skipped, or FAILED
    note: str = ""


def run_benchmarks(setup: Setup) -> str:
    return _Race(setup).run()


class _Race:
    def __init__(self, setup: Setup) -> None:
        self._setup, self._entries = setup, [_Entry(program) for program in _programs(setup)]
        self._copy_ms, self._about_xla = math.nan, ""

    def run(self) -> str:
        """XLA takes a minute to compile a network, so the other programs are finished first."""
        with Pool(self._setup, self._setup.jobs) as compilers, Pool(self._setup, 1) as runner:
            self._copy_ms = runner.call("hlod_jobs:copy_ms", self._setup.device)
            has_xla = self._find_xla()
            for networks in (False, True):
                heat = [entry for entry in self._entries if (entry.program.case["group"] == "networks") == networks]
                self._race_hlod(heat, compilers, runner)
                if has_xla:
                    self._race_xla([entry for entry in heat if entry.outcome == "timed"])
        section = self._section()
        print(f"{section.details}\n\n{summary(section.figures)}", flush=True)
        failed = sum(entry.outcome == "FAILED" for entry in self._entries)
        timed, compared = (sum(name in entry.figures for entry in self._entries) for name in ("ms", "difference"))
        verdict = (
            f"{timed} of {len(self._entries)} programs were timed, {compared} compared with XLA, and {failed} failed"
        )
        if failed:
            raise Failed(verdict)
        if self._setup.write:
            page.rewrite({"gpu": section})
        return f"{verdict}; {sum(bool(each.met) for each in section.figures)} of {len(section.figures)} goals are met"

    def _race_hlod(self, heat: Sequence[_Entry], compilers: Pool, runner: Pool) -> None:
        target = self._setup.target
        bundles = self._compile(heat, lambda entry: compilers.call("hlod_jobs:compile_for_race", entry.program, target))
        for entry, compiled in zip(heat, bundles, strict=True):
            try:
                if isinstance(compiled, Exception):
                    raise compiled
                bundle, entry.figures["compile_s"] = compiled
                found = runner.call("hlod_jobs:race", entry.program, bundle, self._setup.device)
                entry.results = found.pop("results")
                entry.figures |= found
            except (Unavailable, Failed) as reason:
                entry.outcome, entry.note = "FAILED" if isinstance(reason, Failed) else "skipped", str(reason)
            self._save(entry, "hlod")

    def _race_xla(self, heat: Sequence[_Entry]) -> None:
        """XLA never gives memory back to the card, so its processes end as soon as they are done."""
        with tempfile.TemporaryDirectory() as folder, self._xla_pool(1) as runner:
            paths = {id(entry): f"{folder}/{number}" for number, entry in enumerate(heat)}
            with self._xla_pool(min(self._setup.jobs, _XLA_COMPILERS)) as pool:
                times = self._compile(
                    heat, lambda entry: pool.call("xla_jobs:compile_to", paths[id(entry)], entry.program)
                )
            for entry, seconds in zip(heat, times, strict=True):
                path = None  # a compile may have failed only for sharing the card, so the runner tries it alone
                if not isinstance(seconds, Exception):
                    path, entry.figures["xla_compile_s"] = paths[id(entry)], seconds
                try:
                    _compare(entry, runner.call("xla_jobs:race", path, entry.program, run_time.REPEAT))
                except Failed as reason:
                    entry.note = f"XLA failed: {reason}"
                self._save(entry, "xla")

    def _compile(self, heat: Sequence[_Entry], job: Callable[[_Entry], Any]) -> list[Any]:
        """Returns each entry's result or exception. The longest texts start first, so that no core idles at the end."""

        def attempt(number: int) -> tuple[int, Any]:
            try:
                return number, job(heat[number])
            except (Unavailable, Failed) as reason:
                return number, reason

        order = sorted(range(len(heat)), key=lambda number: -len(heat[number].program.text))
        results = dict(in_threads(attempt, order, self._setup.jobs))
        return [results[number] for number in range(len(heat))]

    def _find_xla(self) -> bool:
        try:
            with self._xla_pool(1) as pool:
                self._about_xla = f"XLA is that of {pool.call('xla_jobs:describe')}."
        except (Unavailable, Failed) as reason:
            self._about_xla = f"XLA was not measured: {reason}"
            return False
        return True

    def _xla_pool(self, size: int) -> Pool:
        """This Python is the peer if it has JAX for the device, and no other was named."""
        setup = self._setup
        own = "HLOD_PEER_PYTHON" not in os.environ and find_spec("jax_plugins" if setup.on_a_gpu else "jax")
        settings = {"JAX_PLATFORMS": "cpu", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
        if setup.on_a_gpu:
            settings |= {"JAX_PLATFORMS": "cuda", "JAX_CUDA_VISIBLE_DEVICES": setup.device.removeprefix("cuda:")}
        return Pool(setup, size, sys.executable if own else peer.python(), settings)

    def _save(self, entry: _Entry, side: str) -> None:
        journal, section = self._setup.journal, self._section()
        journal.record(STEP, entry.program.label, entry.outcome, entry.note, side=side, **entry.figures)
        journal.describe(STEP, f"{section.details}\n\n{summary(section.figures)}")
        if (ms := entry.figures.get("ms" if side == "hlod" else "xla_ms")) is not None:
            estimate = f" (estimate: {entry.figures['estimated_ms']:.3g} ms)" if side == "hlod" else ""
            print(f"{side:4} {entry.program.label}: {ms:.3g} ms{estimate}", flush=True)

    def _section(self) -> Section:
        timed = [(entry.program, entry.figures) for entry in self._entries if "ms" in entry.figures]
        section = run_time.on_a_gpu(timed, self._copy_ms)
        notes = [(entry.program.name, entry.note) for entry in self._entries if entry.note]
        parts = [f"Measured on {self._setup.plan_device}. {self._about_xla}", section.details]
        parts += [table(["Program", "Note"], notes, text_columns=2)] if notes else []
        return Section(section.figures, "\n\n".join(parts))


def _compare(entry: _Entry, xla: dict[str, Any]) -> None:
    distance = difference(entry.results, xla["results"])
    entry.figures |= {"xla_ms": xla["ms"], "difference": distance}
    entry.results = ()
    if entry.program.name in CHAOTIC and math.isfinite(distance):
        entry.note = "its results are chaotic, so their difference is not judged"
    elif distance > MOST_DIFFERENCE:
        entry.outcome, entry.note = "FAILED", f"its results differ from XLA's by {distance:.2g}"


def _programs(setup: Setup) -> list[Program]:
    programs = list(corpus.read(corpus.shared("corpus/bench")))
    with suppress(Unavailable):
        programs += corpus.read(corpus.shared("corpus/wide"))
    if setup.only or setup.on_a_gpu:
        programs = list(filter(setup.wants, programs))
    else:
        programs = [program for program in programs if _elements(program) < MOST_REHEARSED_ELEMENTS]
    if not programs:
        raise Unavailable("--only leaves no program" if setup.only else "every program is too large to rehearse")
    return programs


def _elements(program: Program) -> int:
    return sum(math.prod(tensor["shape"]) for tensor in program.case["inputs"])
