"""Everything that needs a GPU, in one command. CORPUS=dir adds a corpus. It needs only the compiler and the runtime."""

import argparse
import os
import re
import sys
import traceback
from collections.abc import Callable, Sequence
from functools import partial
from importlib.metadata import PackageNotFoundError
from pathlib import Path

from benchmarks.checks import cases, commands, race
from benchmarks.checks.journal import Journal
from benchmarks.checks.setup import Failed, Setup
from benchmarks.corpus import ROOT, Unavailable
from hlod_compiler import backends
from hlod_runtime import DeviceUnavailable, open_device

Step = Callable[[Setup], str]

STEPS: dict[str, Step] = {
    "self-check": commands.run_self_check,
    "corpus": cases.run_corpus,
    "benchmarks": race.run_benchmarks,
    "tests": commands.run_tests,
    "service": commands.run_service,
}
CORPUS_FIRST_SECONDS = 60  # its other cases wait until the benchmarks are done


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parse(argv)
    try:
        device = open_device(arguments.device)
        backends.versions(device.target)  # or a missing ptxas would be reported once for each test
    except (DeviceUnavailable, PackageNotFoundError) as reason:
        print(f"gpu-check needs a GPU and hlod's packages, and nothing was checked: {reason}", file=sys.stderr)
        return 1
    journal = Journal(arguments.out, f"On {arguments.device} ({device.target}; {device.plan_device}):")
    options = {name: getattr(arguments, name) for name in ("jobs", "timeout", "only", "write")}
    setup = Setup(arguments.device, device.target, device.plan_device, journal, **options)
    plan = _plan(arguments.steps or list(STEPS))
    for name, _ in plan:
        journal.conclude(name, "not reached", "")
    for name, step in plan:
        print(f"\n== {name}", flush=True)
        journal.conclude(name, "unfinished", journal.outcomes[name][1])
        journal.conclude(name, *_attempt(step, setup))
        print(": ".join(journal.outcomes[name]), flush=True)
    print(f"\n{journal.summary}\n\nThe report, each program's result and the log are in {arguments.out}")
    return int(any(outcome == "FAILED" for outcome, _ in journal.outcomes.values()))


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_check", description=__doc__)
    add = parser.add_argument
    add("steps", nargs="*", metavar="STEP", help=f"of {', '.join(STEPS)}; all by default")
    add("--device", default="cuda:0", help="another GPU, or `emulator` or `host` to rehearse without one")
    add("--out", type=Path, default=ROOT / "build" / "gpu-check", help="the folder for what it finds")
    add("--only", default="", metavar="PATTERN", help="run only the programs whose group/name matches")
    add("--jobs", type=int, default=len(os.sched_getaffinity(0)), help="processes that compile; a core each by default")
    add("--timeout", type=float, default=180, metavar="SECONDS", help="for each compile and each run; 180 by default")
    add("--write", action="store_true", help="put the benchmarks' figures in docs/performance.md")
    arguments = parser.parse_args(argv)
    if unknown := set(arguments.steps) - set(STEPS):
        parser.error(f"there is no {min(unknown)!r}; choose from {', '.join(STEPS)}")
    if arguments.jobs < 1 or not 0 < arguments.timeout < 1e6:
        parser.error("--jobs must be positive, and --timeout between 0 and a million")
    if arguments.write and (arguments.only or not arguments.device.startswith("cuda")):
        parser.error("--write needs a GPU and every program")
    try:
        re.compile(arguments.only)
    except re.error as error:
        parser.error(f"--only is not a pattern: {error}")
    return arguments


def _plan(names: list[str]) -> list[tuple[str, Step]]:
    """Time on a GPU may run out, so a long corpus must not keep the benchmarks waiting."""
    plan = [(name, STEPS[name]) for name in names]
    if "corpus" in names and "benchmarks" in names[names.index("corpus") :]:
        plan.insert(names.index("benchmarks") + 1, plan[names.index("corpus")])
        plan[names.index("corpus")] = "corpus", partial(cases.run_corpus, seconds=CORPUS_FIRST_SECONDS)
    return plan


def _attempt(step: Step, setup: Setup) -> tuple[str, str]:
    try:
        return "done", step(setup)
    except Unavailable as reason:
        return "skipped", str(reason)
    except Exception as error:  # time on a GPU is scarce, so the other steps still run
        if not isinstance(error, Failed):
            traceback.print_exc()
        return "FAILED", str(error).partition("\n")[0]


if __name__ == "__main__":
    sys.exit(main())
