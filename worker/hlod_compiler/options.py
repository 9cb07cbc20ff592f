"""Defines the options and limits that a caller can give the compiler."""

from dataclasses import dataclass

from hlod_targets import TARGETS, Target


@dataclass(frozen=True)
class Options:
    target: str  # a key of hlod_targets.TARGETS
    language: str = "hlo"  # or lmhlo
    entry: str | None = None
    optimize: bool = True
    precision: str = "default"  # or highest
    elided_constants: str = "refuse"  # or parameters
    verify: bool = True  # only `lower` can do without the shape checks
    verify_passes: bool = False  # checks the module again after each pass, as the tests do

    @property
    def machine(self) -> Target:
        return TARGETS[self.target]


@dataclass(frozen=True)
class Limits:
    nesting: int = 200  # of tuples, literals, regions and calls
    instructions: int = 1_000_000  # after inlining
