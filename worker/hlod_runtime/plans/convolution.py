"""Convolutions as a kind of plan. They have no default engine, so each candidate is checked against NumPy's answer."""

from collections.abc import Iterable, Mapping

from hlod_runtime.devices.base import Device
from hlod_runtime.devices.calls import Buffer
from hlod_runtime.devices.convolution import Convolution
from hlod_runtime.devices.engines import Engine, Plan
from hlod_runtime.dtypes import DTYPES
from hlod_runtime.plans.convolution_reference import Reference
from hlod_runtime.plans.trial_data import NANS, fill
from hlod_runtime.problems import convolution_problem

CONVOLUTION_SECONDS = 2.0  # for tuning one


class TunableConvolution:
    default = None

    def __init__(self, device: Device, convolution: Convolution) -> None:
        self.device, self.problem, self._convolution = device, convolution_problem(convolution), convolution

    @property
    def nbytes(self) -> dict[str, int]:
        """Rounds each size up to whole words, since a device fills a buffer a word at a time."""
        return {name: each.nbytes + -each.nbytes % 4 for name, each in self._convolution.tensors.items()}

    def candidates(self) -> Iterable[Engine]:
        return self.device.convolutions.candidates(self._convolution)

    def build(self, engine: Engine) -> Plan:
        return self.device.convolutions.build(self._convolution, engine)

    def trial(self, buffers: Mapping[str, Buffer]) -> "_Trial":
        return _Trial(self.device, self._convolution, buffers)


class _Trial:
    def __init__(self, device: Device, convolution: Convolution, buffers: Mapping[str, Buffer]) -> None:
        self._device, self._reference = device, Reference(convolution)
        for name, pattern in self._reference.inputs.items():
            fill(device, buffers[name], pattern.block())
        written = convolution.tensors[convolution.written]
        self._output, self._dtype = buffers[convolution.written].view(0, written.nbytes), written.dtype
        self._poison = device.fill(buffers[convolution.written], NANS)
        sample, itemsize = self._reference.sample, DTYPES[self._dtype].itemsize
        starts, length = sample.starts * itemsize, sample.length * itemsize
        self._runs = device.allocate(starts.size * length)
        copies = [
            device.copy(self._runs.view(number * length, length), self._output.view(start, length))
            for number, start in enumerate(starts.tolist())
        ]
        self._gather = device.merge(copies)

    def reset(self) -> None:
        self._poison()

    def is_right(self) -> bool:
        """The sample shows wrong numbers, and a NaN anywhere shows an element that was not written."""
        for action in self._gather:
            action()
        right = self._reference.accepts(self._device.read(self._runs))
        return right and not self._device.has_nan(self._output, self._dtype)
