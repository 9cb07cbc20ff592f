"""The programs as they were when the H100 ran them. Today's compiler makes other kernels, so git supplies that one."""

import json
import os
import subprocess
import sys
import tempfile
from collections import defaultdict
from functools import cache
from pathlib import Path
from typing import NamedTuple

from benchmarks.compiling import lowered
from benchmarks.corpus import ROOT, Program, Unavailable
from benchmarks.disk_cache import cached
from hlod_compiler.estimate import Step
from hlod_compiler.estimate.cost import Cost

COMMIT = "e4e9967"


class Lowered(NamedTuple):
    lmhlo: str
    names: dict[int, list[str]]  # of the kernels that each line of the LMHLO launched, in their order


def steps_then(program: Program) -> list[Step]:
    """Gives the steps that the H100 ran, under the names that they had, with today's estimate of each."""
    then = _lowered_then(program)
    steps, launches = [], defaultdict(list)
    for step in lowered(then.lmhlo, language="lmhlo").steps():
        (launches[step.source.location.line] if step.fusion else steps).append(step)
    for line, names in then.names.items():
        # A sort may take another number of launches today, and then each of its old ones takes an equal share.
        if len(today := launches[line]) != len(names):
            share = sum(step.cost.seconds for step in today) / len(names)
            today = [step._replace(cost=Cost(seconds=share)) for step in today[:1]] * len(names)
        steps += [step._replace(name=name) for step, name in zip(today, names, strict=False)]
    return steps


def _lowered_then(program: Program) -> Lowered:
    script = Path(__file__).with_name("print_lmhlo.py")

    def run() -> bytes:
        settings = {"PYTHONPATH": str(Path(_checkout().name, "worker")), "PYTHONSAFEPATH": "1"}
        return _call([sys.executable, script], program.text.encode(), os.environ | settings)

    answer, names = json.loads(cached(COMMIT, script.read_text() + program.text, run)), defaultdict(list)
    for line, name in answer["launches"]:
        names[line].append(name)
    return Lowered(answer["lmhlo"], names)


@cache
def _checkout() -> tempfile.TemporaryDirectory[str]:
    """The folder lasts as long as this process."""
    folder = tempfile.TemporaryDirectory()
    _call(["tar", "-x", "-C", folder.name], _call(["git", "-C", ROOT, "archive", COMMIT, "worker"]))
    return folder


def _call(command: list[str | Path], given: bytes = b"", env: dict[str, str] | None = None) -> bytes:
    try:
        return subprocess.run(command, input=given, env=env, capture_output=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError) as error:
        reason = getattr(error, "stderr", b"").decode()[-500:] or error
        raise Unavailable(f"the compiler of commit {COMMIT} is needed, from git's history: {reason}") from error
