"""Real models, as XLA received them: the time to compile each, and its temporary memory, beside XLA:GPU's."""

import csv
from collections.abc import Sequence
from typing import NamedTuple

from benchmarks import chart, corpus, peer
from benchmarks.compiling import profile, timed_compile
from benchmarks.corpus import Program
from benchmarks.figures import Figure, Section, at_least, at_most, mean_ratio, table

CHART = "compile-time.svg"
_LEAST_GAIN = 2
_LARGE_SECONDS = 2  # of CPU time
_LONGEST_NAME = 30


class Row(NamedTuple):
    name: str
    seconds: float
    elapsed_seconds: float
    temp_bytes: int
    is_within_bound: bool
    xla_seconds: float  # 0, like the next, where XLA refuses the dump
    xla_temp_bytes: int
    cpu_shares: dict[str, float]


def beside_xla() -> Section:
    folder = corpus.shared("corpus/dumps")
    with open(folder / "xla_gpu.tsv") as known:
        taken_by_xla = {row["name"] for row in csv.DictReader(known, delimiter="\t")}
    programs = sorted(corpus.read(folder), key=lambda program: program.name)
    rows = [_measure(program, program.name in taken_by_xla) for program in programs]
    header = ["Dump", "CPU s", "XLA", "Faster by", "Elapsed over CPU", "Temporary MB", "XLA", "Ratio"]
    picture = chart.paired_dots([(row.name, row.seconds, row.xla_seconds) for row in rows if row.xla_seconds])
    slow = {row.name: [row.cpu_shares] for row in rows if 0 < row.xla_seconds < _LEAST_GAIN * row.seconds}
    shares = profile({"all the dumps": [row.cpu_shares for row in rows], **slow})
    return Section(_figures(rows), f"{table(header, map(_cells, rows))}\n\n{shares}", {CHART: picture})


def _measure(program: Program, is_taken_by_xla: bool) -> Row:
    """Times the two compilers one after the other, so that both meet the machine in the same state."""
    ours = timed_compile(program.text, **program.case.get("options", {}))
    xla = peer.compile_for_gpu([program])[0] if is_taken_by_xla else {}
    temp_bytes = ours.bundle.manifest.temp_bytes
    is_within_bound = temp_bytes <= program.case.get("most_temp_bytes", temp_bytes)
    theirs = xla.get("compile_cpu_seconds", 0), xla.get("temp_bytes", 0)
    name = program.name[:_LONGEST_NAME]
    return Row(name, ours.cpu_seconds, ours.elapsed_seconds, temp_bytes, is_within_bound, *theirs, ours.cpu_shares)


def _figures(rows: Sequence[Row]) -> list[Figure]:
    both, large = [row for row in rows if row.xla_seconds], [row for row in rows if row.seconds >= _LARGE_SECONDS]
    speed = mean_ratio((row.xla_seconds, row.seconds) for row in both)
    least, worst = min((row.xla_seconds / row.seconds, row.name) for row in both)
    overlap = mean_ratio((row.elapsed_seconds, row.seconds) for row in large)
    memory = mean_ratio((max(row.temp_bytes, 1), row.xla_temp_bytes) for row in both)
    within = sum(row.is_within_bound for row in rows)
    return [
        at_least("Cold compile of the dumps, XLA:GPU's CPU time over ours", 4, speed),
        at_least("The same, for the dump that gains least", _LEAST_GAIN, least, f" ({worst})"),
        at_most("Elapsed time of a large compile on two cores, over its CPU time", 0.65, overlap),
        Figure("Dumps that compile within their memory bound", "all", f"{within} of {len(rows)}", within == len(rows)),
        at_most("Temporary memory of the dumps, over XLA:GPU's", 1, memory),
    ]


def _cells(row: Row) -> tuple[object, ...]:
    time = (row.xla_seconds, row.xla_seconds / row.seconds) if row.xla_seconds else ("", "")
    memory = (row.xla_temp_bytes / 1e6, f"{row.temp_bytes / row.xla_temp_bytes:.3f}") if row.xla_seconds else ("", "")
    return row.name, row.seconds, *time, f"{row.elapsed_seconds / row.seconds:.2f}", row.temp_bytes / 1e6, *memory
