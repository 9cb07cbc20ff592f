"""Measures hlod beside XLA in one run, and prints the figures. None of it needs a GPU."""

import argparse
import os
import platform
import re
import sys
from collections.abc import Callable
from pathlib import Path

from benchmarks import (
    attention,
    bounds,
    compile_time,
    dumps,
    growth,
    load,
    loops,
    memory_bound,
    page,
    peer,
    run_time,
    tuning,
)
from benchmarks.corpus import Unavailable
from benchmarks.estimates import accuracy, beside_xla
from benchmarks.figures import Section, at_most, summary, table
from hlod_compiler import backends


def _service() -> Section:
    from benchmarks import service_latency  # it needs the service's dependencies

    p50 = service_latency.measure()
    figures = [
        at_most("A cached compile of 120 KB, over `/healthz`", 5, p50["cached_compile"] / p50["healthz"]),
        at_most("A plan lookup, over `/healthz`", 3, p50["plan_lookup"] / p50["healthz"]),
    ]
    return Section(figures, table(["Request", "p50 ms"], p50.items()))


def _child() -> Section:
    from benchmarks import child  # it starts a service too

    return child.replacement()


def _command() -> Section:
    from benchmarks import command_line  # it needs the service's dependencies too

    return command_line.cached_compiles()


def _contexts() -> Section:
    from benchmarks import contexts  # it needs the service's dependencies too

    return contexts.on_the_host()


MEASUREMENTS: dict[str, Callable[[], Section]] = {
    "dumps": dumps.beside_xla,
    "compile": compile_time.cold,
    "edit": compile_time.after_an_edit,
    "growth": growth.growth,
    "load": load.networks,
    "service": _service,
    "child": _child,
    "command": _command,
    "contexts": _contexts,
    "host": run_time.on_the_host,
    "tuning": tuning.on_the_host,
    "loops": loops.on_the_host,
    "memory": memory_bound.memory_bound,
    "attention": attention.inner_loop,
    "bounds": bounds.within_bounds,
    "estimate": beside_xla.beside_xla,
    "h100": accuracy.against_an_h100,
}


def _machine() -> Section:
    model = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[0]
    level, tools = backends.versions("host")["cpu"].split()[0], backends.versions("sm_90")
    hardware = f"{len(os.sched_getaffinity(0))} cores of an {model} ({level})"
    software = f"Python {platform.python_version()}, LLVM {tools['llvm']} and ptxas {tools['ptxas']}"
    busy = f"The load average, with this run in it, was {os.getloadavg()[1]:.1f}."
    return Section([], f"Measured on {hardware}, with {software}.\nXLA is that of JAX {peer.version()}. {busy}")


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.report", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(MEASUREMENTS)}; all by default")
    parser.add_argument("--write", action="store_true", help="put the figures and the chart in docs/performance.md")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(MEASUREMENTS):
        parser.error(f"there is no {min(unknown)!r}; choose from {', '.join(MEASUREMENTS)}")
    chosen, sections = {name: MEASUREMENTS[name] for name in arguments.names} or MEASUREMENTS, {}
    steps = {**chosen, "machine": _machine}
    for name, measure in steps.items():
        try:
            sections[name] = measure()
            print(f"## {name}\n\n{sections[name].details}\n", flush=True)
        except Unavailable as reason:
            print(f"{name} was not measured: {reason}\n", file=sys.stderr)
    figures = [figure for section in sections.values() for figure in section.figures]
    print(summary([*figures, *([] if arguments.names else run_time.ON_A_GPU)]))
    if arguments.write:
        page.rewrite(sections)
    return int(not chosen.keys() <= sections.keys())


if __name__ == "__main__":
    sys.exit(main())
