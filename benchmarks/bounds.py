"""The section `bounds`: the temporary memory and the spills of programs of GPU size, beside the corpus's bounds."""

from typing import NamedTuple

from benchmarks import corpus
from benchmarks.compiling import timed_compile
from benchmarks.corpus import Program
from benchmarks.figures import Figure, Section, table


class Row(NamedTuple):
    name: str
    temp_bytes: int
    bound: int
    spilled_bytes: int


def within_bounds() -> Section:
    groups = {name: _rows(corpus.read(corpus.shared(f"corpus/{name}"))) for name in ("patterns", "wide")}
    figures = [_count_within(name, rows) for name, rows in groups.items()]
    spilled = sum(row.spilled_bytes for rows in groups.values() for row in rows)
    figures.append(Figure("Spilled bytes in all their kernels", "none", str(spilled), not spilled))
    lines = [
        (f"`{name}`", len(rows), sum(row.temp_bytes for row in rows) / 1e6, sum(row.bound for row in rows) / 1e6)
        for name, rows in groups.items()
    ]
    faults = [row for rows in groups.values() for row in rows if row.temp_bytes > row.bound or row.spilled_bytes]
    details = [table(["Corpus", "Programs", "Temporary MB in all", "Bounds in all"], lines)]
    details += [table(["Program", "Temporary bytes", "Bound", "Spilled bytes"], faults)] if faults else []
    return Section(figures, "\n\n".join(details))


def _rows(programs: list[Program]) -> list[Row]:
    rows = []
    for program in programs:
        if bound := program.case.get("most_temp_bytes"):
            manifest = timed_compile(program.text).bundle.manifest
            spilled = sum(kernel.spill_bytes or 0 for kernel in manifest.kernels)
            rows.append(Row(program.name, manifest.temp_bytes, bound, spilled))
    return rows


def _count_within(name: str, rows: list[Row]) -> Figure:
    within = sum(row.temp_bytes <= row.bound for row in rows)
    what = f"Programs of `{name}` within their memory bound"
    return Figure(what, "all", f"{within} of {len(rows)}", within == len(rows))
