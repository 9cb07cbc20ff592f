"""The trial of a candidate that has a default: it must give the default's result, from the same starting bytes."""

from collections.abc import Collection, Mapping

import numpy as np

from hlod_runtime.devices.base import Device
from hlod_runtime.devices.calls import Buffer
from hlod_runtime.devices.engines import Plan
from hlod_runtime.dtypes import DTYPES
from hlod_runtime.plans.trial_data import TOLERANCES, fill
from hlod_runtime.tensors import Array, Bytes

RUNS, RUN_LENGTH = 64, 2048  # a result with more elements than these hold is compared by a sample
_PERIOD = 16_381  # elements; it is a prime, so that rows seldom repeat
# Signs make a missing term stand out in a sum. Positive numbers are for work, such as a logarithm, that needs them.
_RANGES = ((-1.0, 1.0), (0.25, 1.0))


class Comparison:
    """Fills all the buffers, runs the default plan and keeps its results.

    `dtypes` has each buffer's type, and `results` names those that are written, which may also be read. Floats are
    compared within `tolerance`, and all else exactly. Integers are drawn from 0 up to `largest_index`. A buffer
    that is named in `given` repeats those values instead.
    """

    def __init__(
        self,
        device: Device,
        default: Plan,
        buffers: Mapping[str, Buffer],
        dtypes: Mapping[str, str],
        results: Collection[str],
        tolerance: float,
        largest_index: int = 0,
        given: Mapping[str, Array] | None = None,
    ) -> None:
        self._device, self._buffers, self._dtypes, self._tolerance = device, buffers, dtypes, tolerance
        device.budget.check(sum(buffer.size for buffer in buffers.values()) + default.workspace_bytes)
        action, generator = default.bind(buffers, device.allocate(default.workspace_bytes)), np.random.default_rng(0)
        for bounds in _RANGES:
            counts = {name: min(each.size // DTYPES[dtypes[name]].itemsize, _PERIOD) for name, each in buffers.items()}
            self._blocks = {
                name: _draw(generator, dtypes[name], counts[name], bounds, largest_index) for name in buffers
            }
            self._blocks |= {name: x.astype(DTYPES[dtypes[name]]).view(np.uint8) for name, x in (given or {}).items()}
            for name, block in self._blocks.items():
                fill(device, buffers[name], block)
            action()
            self._answers = {name: self._sample(name) for name in results}
            if all(np.isfinite(answer).all() for answer in self._answers.values()):
                break

    def reset(self) -> None:
        for name in self._answers:
            fill(self._device, self._buffers[name], self._blocks[name])

    def is_right(self) -> bool:
        return all(self._agree(self._sample(name), answer) for name, answer in self._answers.items())

    def _sample(self, name: str) -> Array:
        """Reads a whole result, or runs that are spread evenly over it from its first element to its last."""
        buffer, dtype = self._buffers[name], self._dtypes[name]
        itemsize = DTYPES[dtype].itemsize
        if (count := buffer.size // itemsize) <= RUNS * RUN_LENGTH:
            data = self._device.read(buffer)
        else:
            starts = (number * (count - RUN_LENGTH) // (RUNS - 1) for number in range(RUNS))
            data = np.concatenate(
                [self._device.read(buffer.view(at * itemsize, RUN_LENGTH * itemsize)) for at in starts]
            )
        if dtype not in TOLERANCES:
            return data
        return data.view(DTYPES[dtype]).astype(np.complex128 if dtype.startswith("c") else np.float64)

    def _agree(self, found: Array, answer: Array) -> bool:
        if answer.dtype == np.uint8:
            return np.array_equal(found, answer)
        with np.errstate(all="ignore"):
            sizes = abs(answer[np.isfinite(answer)])
            typical = float(np.sqrt(np.mean(sizes**2))) if sizes.size else 0.0
            return np.allclose(found, answer, self._tolerance, self._tolerance * typical, equal_nan=True)


def _draw(
    generator: np.random.Generator, dtype: str, count: int, bounds: tuple[float, float], largest_index: int
) -> Bytes:
    values: Array
    if dtype.startswith("c"):
        values = generator.uniform(*bounds, 2 * count).view(np.complex128)
    elif dtype in TOLERANCES:
        values = generator.uniform(*bounds, count)
    else:
        largest = 1 if dtype == "pred" else min(largest_index, (1 << int(dtype[1:]) - 1) - 1)
        values = generator.integers(largest, size=count, endpoint=True)
    return values.astype(DTYPES[dtype]).view(np.uint8)
