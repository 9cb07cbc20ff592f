"""What a run is expected to cost, worked out from the target's record with no device."""

from hlod_schemas.base import Answer


class Estimate(Answer):
    bytes_moved: int
    flops: int
    steps: int
    ms: float
