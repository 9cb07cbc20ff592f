"""docs/ops.md has tables that are made from the code. Run this file to write them again."""

import re
from itertools import groupby
from pathlib import Path

from hlod_compiler.hlo.ops import ARRAY, OPS
from hlod_compiler.hlo.rules.custom_calls import CUSTOM_CALLS

PAGE = Path(__file__).parents[2] / "docs" / "ops.md"
OUR_OWN = {"literal", "number", "parts", "trip_count"}
GENERATED = re.compile(r"(?<=<!-- made from the code -->\n).*(?=<!-- end -->)", re.DOTALL)


def quoted(names):
    return " ".join(f"`{name}`" for name in names)


def tables():
    lines = ["| op | runs as | takes | attributes |", "|---|---|---|---|"]
    rows = ((name, op.family, op.kinds, quoted(sorted(op.attrs.keys() - OUR_OWN))) for name, op in OPS.items())
    for (family, kinds, attrs), group in groupby(rows, key=lambda row: row[1:]):
        takes = {None: "anything", ARRAY: "any array"}.get(kinds) or ", ".join(kinds)
        lines.append(f"| {quoted(row[0] for row in group)} | {family} | {takes} | {attrs} |")
    lines += ["", "| `custom_call_target` | runs as |", "|---|---|"]
    for runs_as, targets in groupby(CUSTOM_CALLS, key=lambda target: CUSTOM_CALLS[target].runs_as):
        lines.append(f"| {quoted(targets)} | {runs_as} |")
    return "\n".join(lines) + "\n"


def test_the_page_lists_what_the_code_defines():
    assert GENERATED.search(PAGE.read_text())[0] == tables(), f"run: python {__file__}"


def test_the_page_explains_each_family():
    prose = GENERATED.sub("", PAGE.read_text())
    assert {op.family for op in OPS.values() if f"| {op.family} |" not in prose} == set()


if __name__ == "__main__":
    PAGE.write_text(GENERATED.sub(lambda _: tables(), PAGE.read_text()))
