"""Holds what a self-check found, and writes it as lines for a person or as JSON."""

import hashlib
import json
from collections import Counter
from dataclasses import asdict, dataclass
from typing import Literal, get_args

Status = Literal["ok", "WRONG", "FAILED", "skipped"]

_MAX_NAMED = 3


@dataclass(frozen=True)
class Environment:
    """The device and the software that were checked."""

    device: str
    hardware: str
    identity: str  # of the card; it is not printed
    libraries: dict[str, str]
    release: dict[str, str]

    @property
    def key(self) -> str:
        """Hashes all that a verdict depends on. A card's number does not count, since a container renumbers it."""
        parts = [self.device.partition(":")[0], self.hardware, self.identity, self.libraries, self.release]
        return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()

    def lines(self) -> list[str]:
        libraries, release = (", ".join(map(" ".join, each.items())) for each in (self.libraries, self.release))
        return [f"device     {self.device}: {self.hardware}", f"libraries  {libraries}", f"release    {release}"]


@dataclass(frozen=True)
class CheckResult:
    name: str
    status: Status
    detail: str = ""
    essential: bool = True  # whether an error in this program, and not only a wrong answer, makes the device unfit

    def line(self) -> str:
        return f"{self.status:10} {self.name}{': ' * bool(self.detail)}{self.detail}"


@dataclass(frozen=True)
class Report:
    subject: Environment | None  # what was checked; None if the device could not even be opened
    results: list[CheckResult]
    seconds: float
    finished_at: str

    @property
    def failures(self) -> list[CheckResult]:
        return [result for result in self.results if result.status in ("WRONG", "FAILED")]

    @property
    def why_unfit(self) -> str | None:
        """Says why the device must not be given work, if it must not."""
        faults = [result for result in self.failures if result.status == "WRONG" or result.essential]
        if not faults:
            return None
        first, *others = sorted(faults, key=lambda result: result.status != "WRONG")
        names = [repr(result.name) for result in others[:_MAX_NAMED]]
        names += [f"{len(others) - _MAX_NAMED} more"] * (len(others) > _MAX_NAMED)
        verb = "gave a wrong answer" if first.status == "WRONG" else "failed"
        return f"{first.name!r} {verb} ({first.detail})" + (f"; also at fault: {', '.join(names)}" if names else "")

    def summary(self) -> str:
        counts = Counter(result.status for result in self.results)
        totals = ", ".join(f"{counts[status]} {status.lower()}" for status in get_args(Status))
        return f"{totals}, in {self.seconds:.0f} s"

    def to_json(self) -> str:
        return json.dumps(asdict(self), indent=2)

    @classmethod
    def from_json(cls, text: str | bytes) -> "Report":
        """Reads a report. Raises ValueError if the text is not one."""
        try:
            fields = json.loads(text)
            subject = Environment(**fields["subject"]) if fields["subject"] else None
            return cls(**fields | {"subject": subject, "results": [CheckResult(**each) for each in fields["results"]]})
        except (KeyError, TypeError) as error:
            raise ValueError(f"this is not a self-check's report: {error!r}") from None


class NoSuchDevice(Exception):
    """This machine lacks the device that was to be checked."""
