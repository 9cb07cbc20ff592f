"""Compares a result with NumPy's answer."""

import numpy as np

from hlod_runtime.tensors import DTYPE_NAMES, Array

# Each is a share of the element's size plus the largest element's. Any other type must be exact.
_TOLERANCES = {"bf16": 1e-2, "f16": 2e-3, "f32": 2e-5, "c64": 2e-5, "f64": 1e-12, "c128": 1e-12}


def widened(array: Array) -> Array:
    """Returns the array in the widest type of its kind, in which NumPy's own rounding does not matter."""
    kinds: dict[str, type] = {"p": np.bool_, "s": np.int64, "u": np.int64, "c": np.complex128}
    return array.astype(kinds.get(DTYPE_NAMES[array.dtype][0], np.float64))


def difference(actual: Array, expected: Array, tolerance: float | None = None) -> str | None:
    """Says how the two differ, if by more than the tolerance. With a tolerance of 0, `expected` is rounded first."""
    if actual.shape != expected.shape:
        return f"the shape is {actual.shape}, and should be {expected.shape}"
    usual = _TOLERANCES.get(DTYPE_NAMES[actual.dtype])
    if usual is None or tolerance == 0:
        actual, expected = widened(actual), widened(expected.astype(actual.dtype))
        wrong = actual != expected
    else:
        actual, sizes = widened(actual), abs(expected)
        wrong = ~(abs(actual - expected) <= (tolerance or usual) * (sizes + sizes.max()))  # a NaN is wrong too
    if not wrong.any():
        return None
    first = tuple(np.argwhere(wrong)[0].tolist())
    found, wanted = actual[first].item(), expected[first].item()
    return f"{wrong.sum()} of {wrong.size} elements differ; {list(first)} is {found}, and should be {wanted}"
