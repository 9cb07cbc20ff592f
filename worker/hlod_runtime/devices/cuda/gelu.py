"""GELU for f64, by a kernel of the runtime's own, since cuBLASLt's is good to only about 1e-8."""

import logging
import math
from functools import cached_property, partial
from importlib.resources import files
from typing import Any

import numpy as np
from cupy.cuda import driver

from hlod_runtime.devices.base import Device
from hlod_runtime.devices.calls import Action, Launch, Matrices

PTX = files(__package__).joinpath("gelu.ptx").read_bytes()
_THREADS = 256

log = logging.getLogger(__name__)


class DoubleGelu:
    def __init__(self, device: Device) -> None:
        self._device = device

    def in_place(self, c: Matrices) -> Action:
        if self._kernel is None:
            return partial(self._on_the_host, c)
        elements = c.rows * c.columns
        grid, block = (-(-elements // _THREADS), 1, 1), (_THREADS, 1, 1)
        return self._device.launch(self._kernel, Launch(grid, block, 0, (c.buffer, c.rows, c.ld, elements)))

    @cached_property
    def _kernel(self) -> Any:
        try:
            return self._device.load_kernel({"gelu.ptx": PTX}, "gelu.ptx", "gelu_f64")
        except driver.CUDADriverError as error:  # some containers leave out the driver's PTX compiler
            log.warning("the driver cannot compile PTX, so GELU in f64 is done on the host: %r", error)
            return None

    def _on_the_host(self, c: Matrices) -> None:
        span = c.buffer.holding((c.columns - 1) * c.ld + c.rows, c.dtype)
        data = self._device.read(span)
        x = np.ndarray((c.rows, c.columns), np.float64, data.data, strides=(8, 8 * c.ld))
        with np.errstate(all="ignore"):
            x /= 1 + np.exp(-math.sqrt(8 / math.pi) * (x + 0.044715 * x**3))
        self._device.write(span, data)
