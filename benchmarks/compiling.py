"""One timed compile, or as much of a compile as an estimate needs."""

import gc
import resource
import time
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import hlod_compiler
from hlod_compiler import Limits, Options
from hlod_compiler.compilation import Compilation
from hlod_compiler.estimate import summarize
from hlod_compiler.frontends import Translation
from hlod_compiler.pipeline import _compiling
from hlod_compiler.stages import stages_for
from hlod_runtime.bundle import Bundle

TARGET = "sm_90"


class KernelCache(dict[str, bytes]):
    def get_many(self, keys: Sequence[str]) -> dict[str, bytes]:
        return {key: self[key] for key in keys if key in self}

    def put_many(self, kernels: Mapping[str, bytes]) -> None:
        self.update(kernels)


class Compile(NamedTuple):
    bundle: Bundle
    cpu_seconds: float
    elapsed_seconds: float
    timings_ms: dict[str, float]


def timed_compile(
    text: str | Translation, target: str = TARGET, cache: KernelCache | None = None, **options: Any
) -> Compile:
    """From the text to the bundle's bytes, in a warm process."""
    hlod_compiler.warm_up()
    gc.collect()
    cpu, clock = _cpu_seconds(), time.perf_counter()
    compiled = hlod_compiler.build(hlod_compiler.prepare(text, Options(target, **options), Limits()), cache)
    compiled.bundle.to_bytes()
    return Compile(compiled.bundle, _cpu_seconds() - cpu, time.perf_counter() - clock, compiled.timings_ms)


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


def _cpu_seconds() -> float:
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime
