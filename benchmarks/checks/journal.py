"""The files that a check leaves. Each is complete at every moment, so a check that is cut short loses nothing."""

import json
import time
from pathlib import Path
from typing import Any

from benchmarks.figures import table


class Journal:
    def __init__(self, folder: Path, title: str) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.log, self._results, self._report = (folder / name for name in ("log.txt", "results.jsonl", "report.md"))
        self.records: list[dict[str, Any]] = []
        self.outcomes: dict[str, tuple[str, str]] = {}  # of each step, with a line about it
        self._title, self._details, self._started = title, {}, time.monotonic()
        for path in (self.log, self._results, self._report):
            path.write_text("")

    def record(self, step: str, name: str, outcome: str, reason: str = "", **figures: object) -> None:
        """Adds one program's result."""
        seconds = round(time.monotonic() - self._started, 1)
        self.records.append(
            {"step": step, "name": name, "outcome": outcome, "reason": reason, "at_s": seconds} | figures
        )
        with self._results.open("a") as results:
            print(json.dumps(self.records[-1]), file=results)
        if outcome == "FAILED":
            print(f"FAILED {name}: {reason}", flush=True)

    def describe(self, step: str, markdown: str) -> None:
        """Replaces the step's part of the report."""
        self._details[step] = markdown
        self._save()

    def conclude(self, step: str, outcome: str, note: str) -> None:
        self.outcomes[step] = outcome, note
        self._save()

    @property
    def summary(self) -> str:
        lines = [(step, *outcome) for step, outcome in self.outcomes.items()]
        return f"{self._title}\n\n{table(['Step', 'Outcome', ''], lines, text_columns=3)}"

    def _save(self) -> None:
        parts = [self.summary, *(f"## {step}\n\n{details}" for step, details in self._details.items() if details)]
        draft = self._report.with_suffix(".new")
        draft.write_text("\n\n".join(parts) + "\n")
        draft.replace(self._report)
