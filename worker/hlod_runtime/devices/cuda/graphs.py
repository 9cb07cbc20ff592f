"""Straight-line work as a CUDA graph, which is one call however many launches it holds."""

import logging
from collections.abc import Sequence

from cupy.cuda import runtime

from hlod_runtime.devices.calls import Action
from hlod_runtime.devices.cuda.resources import Call, Handle, one_by_one

log = logging.getLogger(__name__)


class Graph:
    """Its first call does the work directly, since libraries allocate and load on first use, and then captures it."""

    def __init__(self, actions: Sequence[Action], stream: Handle) -> None:
        self._directly, self._stream = one_by_one(actions), stream
        self._replay: Action | None = None

    def __call__(self) -> None:
        if self._replay:
            self._replay()
            return
        self._directly()
        try:
            self._replay = instantiate(capture(self._directly, self._stream), self._stream, needs=self._directly)
        except Exception as error:  # the same calls have just worked, so it is the capture that one of them refuses
            log.warning("work that cannot be captured as a CUDA graph is launched call by call: %r", error)
            self._replay = self._directly


def capture(work: Action, stream: Handle) -> Handle:
    """Returns a graph of what `work` would put on the stream."""
    runtime.streamBeginCapture(stream.address, runtime.streamCaptureModeRelaxed)
    try:
        work()
    finally:
        graph = Handle(runtime.streamEndCapture(stream.address), runtime.graphDestroy)
    return graph


def instantiate(graph: Handle, stream: Handle, needs: object) -> Action:
    """Returns the graph's launch, which keeps alive what it `needs`."""
    instance = Handle(runtime.graphInstantiate(graph.address), runtime.graphExecDestroy, needs)
    return Call(runtime.graphLaunch, instance, stream)
