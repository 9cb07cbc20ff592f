"""Prints tables that `grep` and `awk` can read too: a row is one line, and nothing is cut short."""

from collections.abc import Iterable, Sequence

import typer

from hlod.cli.session import printable


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]], *, err: bool = False) -> None:
    body = list(rows)
    cells = [[_text(cell) for cell in row] for row in (headings, *body)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    is_numeric = [all(isinstance(row[column], int | float) for row in body) for column in range(len(headings))]
    for number, row in enumerate(cells):
        aligned = (
            f"{cell:{'>' if right else '<'}{width}}" for cell, width, right in zip(row, widths, is_numeric, strict=True)
        )
        typer.secho("  ".join(aligned).rstrip(), bold=number == 0 or None, err=err)


def _text(cell: object) -> str:
    return f"{cell:.4f}" if isinstance(cell, float) else printable(str(cell))
