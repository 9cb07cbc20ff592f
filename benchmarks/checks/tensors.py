"""The inputs that both sides of a race get, and how far apart their results are."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from benchmarks.corpus import Program, case_format
from hlod_runtime.tensors import Array

PERIOD = (1 << 19) - 1  # a prime, so that no two rows are alike
SAMPLE = 1 << 14  # elements of each result

Sampled = tuple[tuple[int, ...], Array]  # a result's shape, and some of its elements


def inputs_of(program: Program) -> list[Array]:
    """A large random input repeats its first values, since drawing billions takes minutes."""

    def decode(tensor: dict[str, Any]) -> Array:
        if "random" in tensor and math.prod(tensor["shape"]) > PERIOD:
            return np.resize(case_format().decode(tensor | {"shape": [PERIOD]}), tensor["shape"])
        return case_format().decode(tensor)

    return [decode(tensor) for tensor in program.case["inputs"]]


def sampled(result: Array) -> Sampled:
    """The step shares no factor with a dimension, so the sample meets every row and column."""
    steps = itertools.count(max(1, -(-result.size // SAMPLE)))
    step = next(step for step in steps if math.gcd(step, result.size) == 1)
    return result.shape, result.reshape(-1)[::step].astype(np.complex128 if result.dtype.kind == "c" else np.float64)


def difference(ours: Sequence[Sampled], theirs: Sequence[Sampled]) -> float:
    """Returns the largest distance between two results, over the longer one's length. It is infinite for a lone NaN."""
    if [shape for shape, _ in ours] != [shape for shape, _ in theirs]:
        return math.inf
    return max((_distance(a, b) for (_, a), (_, b) in zip(ours, theirs, strict=True)), default=0.0)


def _distance(a: Array, b: Array) -> float:
    finite = np.isfinite(a) & np.isfinite(b)
    if not np.array_equal(a[~finite], b[~finite], equal_nan=True):
        return math.inf
    a, b = a[finite], b[finite]
    scale = max(abs(a).max(initial=0), abs(b).max(initial=0))  # or the squares could overflow
    if not scale:
        return 0.0
    a, b = a / scale, b / scale
    return float(np.linalg.norm(a - b) / max(np.linalg.norm(a), np.linalg.norm(b)))
