"""How much faster `autotune` makes each program of the `models` corpus on the host.

python -m benchmarks.tuning [NAME ...]
"""

import statistics
import sys
import time
from collections.abc import Sequence
from typing import NamedTuple

import hlod_compiler as compiler
from benchmarks import corpus
from benchmarks.compiling import KernelCache
from benchmarks.corpus import Program
from benchmarks.figures import Section, at_least, mean_ratio, summary, table
from hlod_runtime import Executable, open_device
from hlod_runtime.autotune import TUNING_SECONDS
from hlod_runtime.tensors import Array
from hlod_worker.tuning import Configs, Tuning

ROUNDS, REPEAT = 15, 3
GOAL = 1.05


class Measured(NamedTuple):
    name: str
    problems: int
    tuned: int
    tuning_seconds: float
    untuned_ms: float
    control_ms: float  # of a second copy of the untuned program, which shows the noise
    tuned_ms: float


def on_the_host(names: Sequence[str] = ()) -> Section:
    found = [_measure(model) for model in corpus.models() if not names or model.name in names]
    speedup = mean_ratio((each.untuned_ms, each.tuned_ms) for each in found)
    control = mean_ratio((each.untuned_ms, each.control_ms) for each in found)
    lines: list[tuple[object, ...]] = [
        (
            *(each.name, each.untuned_ms, each.tuned_ms),
            *(each.untuned_ms / each.tuned_ms, each.untuned_ms / each.control_ms),
            *(f"{each.tuned} of {each.problems}", each.tuning_seconds),
        )
        for each in found
    ]
    lines.append(("geometric mean", "", "", speedup, control, "", ""))
    header = ["Program", "Untuned, ms", "Tuned, ms", "Speed-up", "Control", "Problems tuned", "Tuning, s"]
    return Section([at_least("Speed-up from `autotune` on the host", GOAL, speedup)], table(header, lines))


def _measure(model: Program) -> Measured:
    """Starts with no plans. Both sides share the convolutions' plans, which even an untuned program has."""
    device, kernels, inputs = open_device("host"), KernelCache(), model.tensors()

    def build(configs: Configs) -> compiler.Compiled:
        return compiler.build(compiler.prepare(model.text, compiler.Options(device.target)), kernels, None, configs)

    bundle = build({}).bundle
    untuned = [Executable(bundle, device) for _ in range(2)]
    for executable in untuned:
        executable.run(inputs)  # binds it while its GEMMs have no plans
    started = time.perf_counter()
    tuned = Executable(
        Tuning(bundle.manifest.problems, device, None, kernels).tune(bundle, build, TUNING_SECONDS), device
    )
    seconds = time.perf_counter() - started
    _check(model, tuned.run(inputs).outputs)
    counts = len(bundle.manifest.problems), device.plan_counters.tunings
    return Measured(model.name, *counts, seconds, *_in_turns([*untuned, tuned], inputs))


def _in_turns(executables: Sequence[Executable], inputs: Sequence[Array]) -> list[float]:
    """Returns each one's median time. Every round starts with another, so that none always runs first."""
    timings: list[list[float]] = [[] for _ in executables]
    for first in range(ROUNDS):
        for turn in range(len(executables)):
            number = (first + turn) % len(executables)
            timings[number].append(executables[number].run(inputs, repeat=REPEAT).execute_ms)
    return [statistics.median(each) for each in timings]


def _check(model: Program, outputs: Sequence[Array]) -> None:
    if fault := corpus.case_format().mismatch(model.case, list(outputs)):
        raise AssertionError(f"{model.name} is wrong once it is tuned: {fault}")


if __name__ == "__main__":
    section = on_the_host(sys.argv[1:])
    print(f"{section.details}\n\n{summary(section.figures)}")
