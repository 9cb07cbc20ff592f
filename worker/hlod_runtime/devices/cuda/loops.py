"""Decides which loops stay on the GPU, and runs them there."""

import logging
import time

from cupy.cuda import runtime

from hlod_runtime.devices.base import Device
from hlod_runtime.devices.calls import Action, CountedLoop, Flow, Switch
from hlod_runtime.devices.cuda.conditional_nodes import GraphBuilder, Nested, Unsupported
from hlod_runtime.devices.cuda.resources import Handle

_NOT_READY = 600  # cudaErrorNotReady
_SPIN_SECONDS, _LONGEST_SLEEP = 5e-3, 1e-3

log = logging.getLogger(__name__)


def control_flow(device: Device, stream: Handle, flow: Flow, from_host: Action) -> Nested:
    """Keeps a loop on the GPU if the data decides anything in it.

    A counted loop of plain work never waits for the GPU, and on an H100 was faster as one launch a turn.
    """
    stays_on_host = isinstance(flow, Switch) or not _depends_on_data(flow)
    return Nested(flow, from_host if stays_on_host else DeviceLoop(device, stream, flow, from_host))


def _depends_on_data(flow: Flow) -> bool:
    if not isinstance(flow, CountedLoop):
        return True
    return any(isinstance(action, Nested) and _depends_on_data(action.flow) for action in flow.body)


class DeviceLoop:
    """Its first call drives the loop from the host, since libraries allocate and load on first use."""

    def __init__(self, device: Device, stream: Handle, flow: Flow, from_host: Action) -> None:
        self._device, self._stream, self._flow, self._from_host = device, stream, flow, from_host
        self._is_warm = False
        self._launch: Action | None = None

    def __call__(self) -> None:
        if self._try_to_launch():
            _wait(self._stream)
            return
        self._from_host()
        if not self._is_warm:
            self._is_warm, self._launch = True, self._build()

    def _try_to_launch(self) -> bool:
        """Says whether the loop's graph was launched. One that the driver refuses has done no work, and is dropped."""
        if self._launch:
            try:
                self._launch()
            except runtime.CUDARuntimeError as error:  # on a broken GPU, the host's next call fails too
                log.warning("a loop whose CUDA graph cannot be launched is driven from the host: %r", error)
                self._launch = None
        return self._launch is not None

    def _build(self) -> Action | None:
        try:
            return GraphBuilder(self._device, self._stream).build(self._flow)
        except Exception as error:  # the same work has just run, so it is the graph that is refused
            level = logging.INFO if isinstance(error, Unsupported) else logging.WARNING
            log.log(level, "a loop that cannot be a CUDA graph is driven from the host: %r", error)
            return None


def _wait(stream: Handle) -> None:
    """Polls, since the loop may never end, and Python handles no signal during the driver's own wait."""
    start = time.perf_counter()
    while runtime.streamQuery(stream.address) == _NOT_READY:
        if (waited := time.perf_counter() - start) > _SPIN_SECONDS:
            time.sleep(min(waited / 100, _LONGEST_SLEEP))
    runtime.streamSynchronize(stream.address)  # raises any error that the query met
