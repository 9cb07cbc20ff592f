"""Times a library's candidates for a convolution, and keeps the fastest whose numbers are right."""

import logging
import time
from typing import NamedTuple

from hlod_runtime.devices.base import Device
from hlod_runtime.devices.calls import Buffer
from hlod_runtime.devices.convolution import Convolution, ConvolutionPlan, Engine, PlanRefused
from hlod_runtime.dtypes import DTYPES
from hlod_runtime.errors import DeviceUnavailable, OutOfMemory
from hlod_runtime.plans.trial import Trial
from hlod_runtime.tensors import Bytes

MOST_CANDIDATES = 12
BUDGET_SECONDS = 2.0  # for one convolution; past it, tuning ends as soon as one candidate is right
MOST_TIMINGS = 5
GENEROUS_WORKSPACE = 1 << 30  # a candidate that wants more is a last resort, since every worker will inherit it
_NANS = 0xFFFFFFFF  # in every float type

log = logging.getLogger(__name__)


class Tuned(NamedTuple):
    time_ms: float
    engine: Engine
    plan: ConvolutionPlan


def tune(device: Device, convolution: Convolution) -> Tuned:
    started = time.perf_counter()
    bench = _Bench(device, convolution)
    deadline = time.perf_counter() + BUDGET_SECONDS
    sound: list[Tuned] = []
    rejections: list[Exception] = []
    for engine in device.convolutions.candidates(convolution):
        try:
            sound.append(bench.measure(engine))
        except (PlanRefused, OutOfMemory) as rejection:
            rejections.append(rejection)
        if len(sound) == MOST_CANDIDATES or (sound and time.perf_counter() > deadline):
            break
    if not sound:
        raise _why_none(device, convolution, rejections)
    device.plan_counters.tunings += 1
    device.plan_counters.tuning_ms += (time.perf_counter() - started) * 1e3
    return min(sound, key=lambda tuned: (tuned.plan.workspace_bytes > GENEROUS_WORKSPACE, tuned.time_ms))


class _Bench:
    """A trial's tensors, on the device."""

    def __init__(self, device: Device, convolution: Convolution) -> None:
        self._device, self._convolution = device, convolution
        self._bytes = sum(tensor.nbytes for tensor in convolution.tensors.values())
        device.budget.check(self._bytes)
        self._trial = Trial(convolution)
        words = {name: device.allocate(each.nbytes + -each.nbytes % 4) for name, each in convolution.tensors.items()}
        self._buffers = {name: words[name].view(0, tensor.nbytes) for name, tensor in convolution.tensors.items()}
        for name, pattern in self._trial.inputs.items():
            _repeat(device, self._buffers[name], pattern.block())
        self._output, self._dtype = self._buffers[convolution.written], convolution.tensors[convolution.written].dtype
        self._poison = device.fill(words[convolution.written], _NANS)
        sample, itemsize = self._trial.sample, DTYPES[self._dtype].itemsize
        starts, length = sample.starts * itemsize, sample.length * itemsize
        self._runs = device.allocate(starts.size * length)
        copies = [
            device.copy(self._runs.view(number * length, length), self._output.view(start, length))
            for number, start in enumerate(starts.tolist())
        ]
        self._gather = device.merge(copies)
        device.synchronize()  # or the buffers could be freed with work still on them, if no candidate builds

    def measure(self, engine: Engine) -> Tuned:
        device = self._device
        plan = device.convolutions.build(self._convolution, engine)
        device.budget.check(self._bytes + plan.workspace_bytes)
        action = plan.bind(self._buffers, device.allocate(plan.workspace_bytes))
        self._poison()  # so that a candidate cannot pass on the last one's result
        first_ms = device.time_ms(action)
        device.plan_counters.candidates_timed += 1
        if not self._is_right():
            log.warning("engine %s gives wrong numbers for %s", engine, self._convolution)
            raise PlanRefused(f"engine {engine.id} gives wrong numbers")
        share_ms = BUDGET_SECONDS * 1e3 / MOST_CANDIDATES
        timings = MOST_TIMINGS if first_ms * MOST_TIMINGS < share_ms else 1
        return Tuned(min(device.time_ms(action) for _ in range(timings)), engine, plan)

    def _is_right(self) -> bool:
        """The sample shows wrong numbers, and a NaN anywhere shows an element that was not written."""
        for action in self._gather:
            action()
        right = self._trial.accepts(self._device.read(self._runs))
        return right and not self._device.has_nan(self._output, self._dtype)


def _repeat(device: Device, buffer: Buffer, block: Bytes) -> None:
    """Fills the buffer with copies of the block, which the device makes by doubling."""
    device.write(buffer, block)
    filled = block.size
    while size := min(filled, buffer.size - filled):
        device.copy(buffer.view(filled, size), buffer.view(0, size))()
        filled += size


def _why_none(device: Device, convolution: Convolution, rejections: list[Exception]) -> Exception:
    for rejection in rejections:
        if isinstance(rejection, OutOfMemory):
            return rejection
    reason = f" The first was rejected: {rejections[0]}" if rejections else ""
    return DeviceUnavailable(f"no engine of {device.plan_device} can do {convolution}.{reason}")
