"""Builds the CUDA graph of a loop: a WHILE node for each loop in it, and a SWITCH node for each choice of a branch.

A kernel of conditions.ptx sets a node's value just ahead of it, and for a loop again at the end of its body:

    on_flag(first) -> WHILE { the body's work -> on_flag(again) }

The libraries are all bound to one stream, which can capture into one graph at a time. So each stretch of plain work is
captured by itself, after the node that comes before it.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, partial
from importlib.resources import files
from typing import Any

from cuda.bindings import driver as cuda
from cupy.cuda import driver, runtime

from hlod_runtime.devices.base import Device
from hlod_runtime.devices.calls import Action, Buffer, CountedLoop, Flow, Launch, Switch, in_order
from hlod_runtime.devices.cuda.graphs import capture, instantiate
from hlod_runtime.devices.cuda.resources import Handle

PTX = files(__package__).joinpath("conditions.ptx").read_bytes()
_OLDEST_DRIVER = {"WHILE": 12040, "SWITCH": 12080}
_ALLOWED_IN_A_BODY = ("KERNEL", "MEMCPY", "MEMSET", "EMPTY", "GRAPH")
_ONE_THREAD = (1, 1, 1)


class Unsupported(Exception):
    """The driver lacks a kind of node, or the work holds something that a conditional node cannot."""


@dataclass(eq=False)
class Nested:
    """A loop or a choice among other work. It becomes a node in the graph of a loop around it, if there is one."""

    flow: Flow
    alone: Action  # runs it where there is none

    def __call__(self) -> None:
        self.alone()


class GraphBuilder:
    def __init__(self, device: Device, stream: Handle) -> None:
        self._device, self._stream = device, stream
        self._load = cache(partial(device.load_kernel, {"conditions.ptx": PTX}, "conditions.ptx"))
        self._captured: list[Action] = []  # they own the code and the memory that the nodes point to

    def build(self, flow: Flow) -> Action:
        """Returns the launch of a graph that runs the whole loop."""
        self._check(flow)
        # A capture that fails frees the graph that it was filling, even one that a node owns, and destroying the
        # whole would then crash. So the graph is left to leak unless it is complete.
        (root,) = _call(cuda.cuGraphCreate, 0)
        self._fill(root, [Nested(flow, in_order(()))])
        graph = Handle(int(root), runtime.graphDestroy)
        return instantiate(graph, self._stream, needs=(graph, self._captured))

    def _check(self, flow: Flow) -> None:
        """Captures the plain work into graphs of its own first, where a refusal does no harm."""
        if runtime.driverGetVersion() < _OLDEST_DRIVER[_node_type(flow)]:
            raise Unsupported(f"the driver has no {_node_type(flow)} nodes")
        for body in flow.bodies:
            graph = capture(in_order([each for each in body if not isinstance(each, Nested)]), self._stream)
            _, count = _call(cuda.cuGraphGetNodes, graph.address)
            for node in _call(cuda.cuGraphGetNodes, graph.address, count)[0]:
                (kind,) = _call(cuda.cuGraphNodeGetType, node)
                if kind.name.removeprefix("CU_GRAPH_NODE_TYPE_") not in _ALLOWED_IN_A_BODY:
                    raise Unsupported(f"a conditional node cannot hold a {kind.name}")
            for action in body:
                if isinstance(action, Nested):
                    self._check(action.flow)

    def _fill(self, graph: Any, actions: Sequence[Action]) -> None:
        last: list[Any] = []  # the nodes that the next one waits for
        stretch: list[Action] = []
        for action in actions:
            if not isinstance(action, Nested):
                stretch.append(action)
                continue
            (handle,) = _call(cuda.cuGraphConditionalHandleCreate, graph, self._context, 0, 0)
            ahead, bodies = self._with_conditions(action.flow, int(handle))
            last = self._capture(graph, last, [*stretch, *ahead])
            last, stretch = [self._add_node(graph, last, handle, _node_type(action.flow), bodies)], []
        if stretch:
            self._capture(graph, last, stretch)

    def _with_conditions(self, flow: Flow, handle: int) -> tuple[list[Action], Sequence[Sequence[Action]]]:
        """Returns the work that goes ahead of a flow's node, and the work of each of the node's graphs."""

        def condition(name: str, *arguments: Buffer | int) -> Action:
            return self._device.launch(self._load(name), Launch(_ONE_THREAD, _ONE_THREAD, 0, (handle, *arguments)))

        if isinstance(flow, Switch):
            name = "on_predicate" if flow.is_predicate else "on_index"
            return [condition(name, flow.index, len(flow.bodies) - 1)], flow.bodies
        if isinstance(flow, CountedLoop):
            turns = self._device.allocate(8)
            count = condition("on_count", turns, flow.trips, flow.stop)
            return [self._device.clear(turns), count], [[*flow.body, count]]
        first, again = (condition("on_flag", flag, flow.stop) for flag in (flow.first, flow.again))
        return [first], [[*flow.body, again]]

    def _add_node(
        self, graph: Any, after: list[Any], handle: Any, kind: str, bodies: Sequence[Sequence[Action]]
    ) -> Any:
        parameters = cuda.CUgraphNodeParams()
        parameters.type = cuda.CUgraphNodeType.CU_GRAPH_NODE_TYPE_CONDITIONAL
        conditional = parameters.conditional
        conditional.handle, conditional.ctx, conditional.size = handle, self._context, len(bodies)
        conditional.type = getattr(cuda.CUgraphConditionalNodeType, f"CU_GRAPH_COND_TYPE_{kind}")
        add = getattr(cuda, "cuGraphAddNode_v2", cuda.cuGraphAddNode)  # CUDA 13 gave it the plain name
        (node,) = _call(add, graph, after, _plain_edges(after), len(after), parameters)
        for number, body in enumerate(bodies):
            self._fill(conditional.phGraph_out[number], body)
        return node

    def _capture(self, graph: Any, after: list[Any], actions: Sequence[Action]) -> list[Any]:
        """Adds work to a graph, and returns the nodes in which that work ends."""
        stream, mode = self._stream.address, cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        self._captured += actions
        _call(cuda.cuStreamBeginCaptureToGraph, stream, graph, after, _plain_edges(after), len(after), mode)
        try:
            in_order(actions)()
            _, _, _, last, *_ = _call(cuda.cuStreamGetCaptureInfo, stream)
            return [cuda.CUgraphNode(int(node)) for node in last]  # the driver's own list ends with the capture
        finally:
            _call(cuda.cuStreamEndCapture, stream)

    @cached_property
    def _context(self) -> Any:
        return _call(cuda.cuCtxGetCurrent)[0]


def _node_type(flow: Flow) -> str:
    return "SWITCH" if isinstance(flow, Switch) else "WHILE"


def _plain_edges(nodes: Sequence[Any]) -> list[Any]:
    """Returns a default edge for each node. The driver takes NULL for the same, but some of its bindings do not."""
    return [cuda.CUgraphEdgeData() for _ in nodes]


def _call(function: Callable[..., Any], *arguments: Any) -> list[Any]:
    status, *results = function(*arguments)
    driver.check_status(int(status))
    return list(results)
