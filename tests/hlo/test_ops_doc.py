"""docs/ops.md and docs/library-calls.md have tables that are made from the code. Run this file to write them again."""

import re
from itertools import groupby
from pathlib import Path

import pytest

from hlod_compiler.hlo.ops import ARRAY, OPS
from hlod_compiler.hlo.rules.custom_calls import CUSTOM_CALLS
from hlod_ir.library.calls import LIBRARY_CALLS
from hlod_ir.library.record import SAME

DOCS = Path(__file__).parents[2] / "docs"
OUR_OWN = {"literal", "number", "parts", "trip_count"}
GENERATED = re.compile(r"(?<=<!-- made from the code -->\n).*(?=<!-- end -->)", re.DOTALL)


def quoted(names):
    return " ".join(f"`{name}`" for name in names)


def op_tables():
    lines = ["| op | runs as | takes | attributes |", "|---|---|---|---|"]
    rows = ((name, op.family, op.kinds, quoted(sorted(op.attrs.keys() - OUR_OWN))) for name, op in OPS.items())
    for (family, kinds, attrs), group in groupby(rows, key=lambda row: row[1:]):
        takes = {None: "anything", ARRAY: "any array"}.get(kinds) or ", ".join(kinds)
        lines.append(f"| {quoted(row[0] for row in group)} | {family} | {takes} | {attrs} |")
    lines += ["", "| `custom_call_target` | runs as |", "|---|---|"]
    for runs_as, targets in groupby(CUSTOM_CALLS, key=lambda target: CUSTOM_CALLS[target].runs_as):
        lines.append(f"| {quoted(targets)} | {runs_as} |")
    return "\n".join(lines) + "\n"


def library_call_table():
    def spelled(array):
        return f"{array.name}{'' if array.dtype == SAME else f':{array.dtype}'}[{','.join(array.dims)}]"

    lines = ["| `custom_call_target` | runs as | types | operands | results | attributes | needs |", "|---" * 7 + "|"]
    for target, call in LIBRARY_CALLS.items():
        arrays = (quoted(map(spelled, each)) for each in (call.operands, call.results))
        attributes = quoted(f"{name}={str(default).lower()}" for name, default in call.attributes.items())
        cells = [quoted([target]), call.runs_as, quoted(call.dtypes), *arrays, attributes, ", ".join(call.checks)]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines) + "\n"


TABLES = {"ops.md": op_tables, "library-calls.md": library_call_table}


@pytest.mark.parametrize("page", TABLES)
def test_the_page_lists_what_the_code_defines(page):
    assert GENERATED.search((DOCS / page).read_text())[0] == TABLES[page](), f"run: python {__file__}"


def test_the_page_explains_each_family():
    prose = GENERATED.sub("", (DOCS / "ops.md").read_text())
    assert {op.family for op in OPS.values() if f"| {op.family} |" not in prose} == set()


if __name__ == "__main__":
    for page, tables in TABLES.items():
        (DOCS / page).write_text(GENERATED.sub(tables(), (DOCS / page).read_text()))
