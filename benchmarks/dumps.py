"""Real models, as XLA received them: the temporary memory that each takes, beside XLA:GPU's."""

import csv

from benchmarks import corpus
from benchmarks.compiling import timed_compile
from benchmarks.figures import Figure, Section, at_most, mean_ratio, table


def temporary_memory() -> Section:
    folder = corpus.shared("corpus/dumps")
    with open(folder / "xla_gpu.tsv") as figures:
        by_xla = {row["name"]: int(row["temp_bytes"]) for row in csv.DictReader(figures, delimiter="\t")}
    rows, within = [], 0
    for program in sorted(corpus.read(folder), key=lambda program: program.name):
        ours = timed_compile(program.text, **program.case.get("options", {})).bundle.manifest.temp_bytes
        within += ours <= program.case.get("most_temp_bytes", ours)
        rows.append((program.name, ours, by_xla.get(program.name)))
    ratios = [(max(ours, 1), theirs) for _, ours, theirs in rows if theirs]
    figures = [
        Figure("Dumps that compile within their memory bound", "all", f"{within} of {len(rows)}", within == len(rows)),
        at_most("Temporary memory of the dumps, over XLA:GPU's", 1, mean_ratio(ratios)),
    ]
    lines = [
        (name, ours / 1e6, *((theirs / 1e6, f"{ours / theirs:.3f}") if theirs else ("", "")))
        for name, ours, theirs in rows
    ]
    return Section(figures, table(["Dump", "Temporary MB", "XLA", "Ratio"], lines))
