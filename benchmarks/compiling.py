"""One timed compile, or as much of a compile as an estimate needs."""

import gc
import resource
import time
from collections.abc import Mapping, Sequence
from itertools import pairwise
from statistics import fmean
from typing import Any, NamedTuple

import hlod_compiler
from benchmarks.figures import table
from hlod_compiler import Limits, Options
from hlod_compiler.compilation import Compilation
from hlod_compiler.estimate import summarize
from hlod_compiler.frontends import Translation
from hlod_compiler.pipeline import _compiling
from hlod_compiler.stages import stages_for
from hlod_runtime.bundle import Bundle

TARGET = "sm_90"
_PARTS = {"parse": "Parsing", "hlo": "Passes", "lmhlo": "Buffers", "gpu": "Schedules", "llvm": "Writing kernels"}


class KernelCache(dict[str, bytes]):
    def get_many(self, keys: Sequence[str]) -> dict[str, bytes]:
        return {key: self[key] for key in keys if key in self}

    def put_many(self, kernels: Mapping[str, bytes]) -> None:
        self.update(kernels)


class Compile(NamedTuple):
    bundle: Bundle
    cpu_seconds: float
    elapsed_seconds: float
    cpu_shares: dict[str, float]  # by part of the compiler


def timed_compile(
    text: str | Translation, target: str = TARGET, cache: KernelCache | None = None, **options: Any
) -> Compile:
    """From the text to the bundle's bytes, in a warm process."""
    hlod_compiler.warm_up()
    gc.collect()
    starts = [("parse", time.thread_time())]
    own, children, clock = time.process_time(), _children_seconds(), time.perf_counter()
    prepared = hlod_compiler.prepare(text, Options(target, **options), Limits())
    compiled = hlod_compiler.build(prepared, cache, lambda stage: starts.append((stage, time.thread_time())))
    compiled.bundle.to_bytes()
    starts.append(("", time.thread_time()))
    own, children, clock = time.process_time() - own, _children_seconds() - children, time.perf_counter() - clock

    parts = dict.fromkeys([*_PARTS.values(), "The rest"], 0.0)
    for (stage, start), (_, end) in pairwise(starts):
        parts[_PARTS.get(stage, "The rest")] += end - start
    parts |= {"LLVM": max(0, own - sum(parts.values())), "ptxas": children}  # other threads also split the cubins
    shares = {part: seconds / (own + children) for part, seconds in parts.items()}
    return Compile(compiled.bundle, own + children, clock, shares)


def profile(groups: Mapping[str, Sequence[Mapping[str, float]]]) -> str:
    """Gives a table with each group's mean share of CPU time in each part of the compiler."""
    parts = list(next(iter(groups.values()))[0])
    rows = [(name, *(round(100 * fmean(x[part] for x in group)) for part in parts)) for name, group in groups.items()]
    return table(["% of CPU time", *parts], rows)


def lowered(text: str, target: str = TARGET, **options: Any) -> Compilation:
    """Takes a module as far as its tfrt_gpu program, which leaves out the slow stages that make machine code."""
    compilation = hlod_compiler.prepare(text, Options(target, **options)).compilation
    with _compiling():
        for stage in stages_for(compilation, "tfrt_gpu").values():
            stage.run(compilation)
    return compilation


def estimate_of(text: str, target: str = TARGET, **options: Any) -> dict[str, Any]:
    """Gives the estimate that the module's manifest would have, except that no step is linked to a problem."""
    compilation = lowered(text, target, **options)
    assert compilation.program
    return summarize(compilation.steps(), compilation.program.module, ())


def _children_seconds() -> float:
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return children.ru_utime + children.ru_stime
