"""Defines which part of a job a child process is asked to do, and what it answers."""

from dataclasses import dataclass
from typing import Literal

from hlod_schemas.executables import Executable
from hlod_schemas.jobs import Counts
from hlod_schemas.problems import Problem

Part = Literal["all", "all but compiling", "compiling"]  # how much of a job one child is to do


@dataclass(frozen=True)
class Outcome:
    """How a child's work on a job ended. The result goes through the store, since a pipe is slow for large ones."""

    error: Problem | None
    counts: Counts
    is_healthy: bool = True  # whether the process can be trusted with another job
    needs_compiling: bool = False  # the part `all but compiling` found that the module is not stored
    compiled: Executable | None = None  # what the part `compiling` made
