"""What every step is given."""

import os
import re
from dataclasses import dataclass
from importlib.util import find_spec

from benchmarks.checks.journal import Journal
from benchmarks.corpus import ROOT, Program, Unavailable


class Failed(Exception):
    """A check ran, and found something wrong."""


@dataclass(frozen=True)
class Setup:
    device: str
    target: str
    plan_device: str
    journal: Journal
    jobs: int  # processes that compile at once
    timeout: float  # seconds for one compile or one run of a program
    only: str  # a pattern for the programs' names
    write: bool

    @property
    def on_a_gpu(self) -> bool:
        return self.device.startswith("cuda")

    def wants(self, program: Program) -> bool:
        return bool(re.search(self.only, program.label))


def require(*packages: str) -> None:
    if missing := [package for package in packages if not find_spec(package)]:
        raise Unavailable(f"{', '.join(missing)} is not installed")


def child_environment() -> dict[str, str]:
    """Children import this checkout, whatever their Python has installed."""
    folders = [str(ROOT / folder) for folder in ("", "schemas", "service", "worker")]
    path = os.pathsep.join(filter(None, [*folders, os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": path, "PYTHONUNBUFFERED": "1"}
    if environment.pop("PYTHONDONTWRITEBYTECODE", None):  # with no bytecode, each child takes 5 s to start
        environment["PYTHONPYCACHEPREFIX"] = str(ROOT / "build" / "bytecode")
    return environment
