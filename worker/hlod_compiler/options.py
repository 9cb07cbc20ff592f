"""What a caller can ask of the compiler."""

from dataclasses import dataclass

GPU_TARGETS = ("sm_80", "sm_86", "sm_89", "sm_90", "sm_100", "sm_120")
HOST = "host"


@dataclass(frozen=True)
class Options:
    target: str  # one of GPU_TARGETS, or HOST
    language: str = "hlo"  # or lmhlo
    entry: str | None = None
    optimize: bool = True
    precision: str = "default"  # or highest
    elided_constants: str = "refuse"  # or parameters
    verify: bool = True  # only `lower` can do without the shape checks


@dataclass(frozen=True)
class Limits:
    nesting: int = 200  # of tuples, literals, regions and calls
    instructions: int = 1_000_000  # after inlining
