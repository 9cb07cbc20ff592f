"""Defines the estimate of a run's cost, which is worked out from the target's record with no device."""

from pydantic import Field

from hlod_schemas.base import ResponseModel


class StepEstimate(ResponseModel):
    """The estimate for a group of equal steps. Its figures are the sums over all their runs."""

    name: str = Field(description="As a profile names the kernel or the library op, with shapes where two share a name")
    problem: int | None = Field(default=None, description="Its index in the executable's `problems`, if it has one")
    count: int = Field(description="How many times it runs in one run of the executable")
    bytes_moved: int = Field(description="What it reads and writes")
    flops: int = Field(description="Its arithmetic operations")
    ms: float = Field(description="Its time")


class Estimate(ResponseModel):
    bytes_moved: int = Field(description="What the steps read and write")
    flops: int = Field(description="Arithmetic operations, where a multiplication and an addition are two")
    steps: int = Field(description="Launches, library calls, copies and fills, with each turn of a counted loop")
    ms: float = Field(description="The time of one run")
    by_step: list[StepEstimate] = Field(default=[], description="The longest comes first")
