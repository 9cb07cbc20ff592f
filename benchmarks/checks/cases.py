"""The `corpus` step: every case in the folder CORPUS that has expected results."""

import itertools
import math
import os
import time
from collections import Counter, defaultdict
from pathlib import Path

from benchmarks import corpus
from benchmarks.checks.pool import Pool, in_threads
from benchmarks.checks.setup import Failed, Setup
from benchmarks.corpus import Program, Unavailable
from benchmarks.figures import table

STEP = "corpus"
MOST_RUNNERS = 8  # each has a CUDA context, which takes up to a gigabyte of the card


def run_corpus(setup: Setup, seconds: float = math.inf) -> str:
    """No case starts after `seconds`, and a later call goes on with those that are left."""
    programs, journal, deadline = _programs(setup), setup.journal, time.monotonic() + seconds
    done = {record["number"] for record in journal.records if record["step"] == STEP}
    runs = min(setup.jobs, MOST_RUNNERS)
    with Pool(setup, setup.jobs) as compilers, Pool(setup, runs) as runners:

        def attempt(number: int) -> tuple[int, str, str] | None:
            if time.monotonic() > deadline:
                return None
            try:
                bundle = compilers.call("hlod_jobs:compile_case", programs[number], setup.target)
                fault = runners.call("hlod_jobs:check", programs[number], bundle, setup.device)
            except (Unavailable, Failed) as reason:
                return number, "FAILED" if isinstance(reason, Failed) else "skipped", str(reason)
            return number, "FAILED" if fault else "right", fault or ""

        left = [number for number in range(len(programs)) if number not in done]
        for number, outcome, reason in filter(None, in_threads(attempt, left, setup.jobs + runs)):
            journal.record(STEP, programs[number].label, outcome, reason, number=number)
    return _verdict(setup, len(programs))


def _programs(setup: Setup) -> list[Program]:
    """The groups take turns, so that a check that is cut short has met them all."""
    if not (folder := os.environ.get("CORPUS")):
        raise Unavailable("CORPUS names no folder")
    cases = [program for program in corpus.read(Path(folder)) if "expected" in program.case]
    if not cases:
        raise Failed(f"{folder} holds no case with expected results")
    groups = defaultdict(list)
    for program in filter(setup.wants, cases):
        groups[program.case["group"]].append(program)
    if not groups:
        raise Unavailable("--only leaves no case")
    return [program for turn in itertools.zip_longest(*groups.values()) for program in turn if program]


def _verdict(setup: Setup, total: int) -> str:
    records = [record for record in setup.journal.records if record["step"] == STEP]
    counts = Counter(record["outcome"] for record in records)
    wrong = [(record["name"], record["reason"]) for record in records if record["outcome"] == "FAILED"]
    skips = Counter(record["reason"][:100] for record in records if record["outcome"] == "skipped").most_common()
    tables = [(["Wrong", "How"], wrong, 2), (["Skipped because", "Cases"], skips, 1)]
    setup.journal.describe(STEP, "\n\n".join(table(*each) for each in tables if each[1]))
    verdict = f"{counts['right']} cases are right, {len(wrong)} are wrong, and {counts['skipped']} were skipped"
    if len(records) < total:
        verdict += f"; {total - len(records)} have not run yet"
    if wrong or (len(records) == total and not counts["right"]):
        raise Failed(verdict)
    return verdict
