"""Stand-ins for CUDA graphs, which hold their callers to the rules that CUDA documents for conditional nodes.

A graph runs its nodes in no order but that of their dependencies, and the newest first where it has a choice.
"""

import ctypes
import re
from types import SimpleNamespace

import pytest
from cuda.bindings import driver as cuda
from cupy.cuda import runtime

from tests.runtime.cuda import machine
from tests.runtime.cuda.machine import create, objects

NOT_READY, INVALIDATED = 600, 901
NODES_A_QUERY = 50  # that a stream gets through each time that it is asked whether it is done
Kind, Conditional = cuda.CUgraphNodeType, cuda.CUgraphConditionalNodeType
ALLOWED_IN_A_BODY = {
    getattr(Kind, f"CU_GRAPH_NODE_TYPE_{name}")
    for name in ("KERNEL", "EMPTY", "GRAPH", "MEMSET", "MEMCPY", "CONDITIONAL")
}
SINCE = {Conditional.CU_GRAPH_COND_TYPE_WHILE: 12030, Conditional.CU_GRAPH_COND_TYPE_SWITCH: 12080}

driver_version = 13000
crashes = []  # what would have ended the process; finalizers swallow a failed assertion
conditions = {}  # by handle
_HANDLES_FROM = 1 << 63  # a handle has 64 bits, and need not fit a signed integer


def new_graph(is_body=False):
    return create(nodes=[], is_body=is_body, instances=0)


def add_node(graph, after, kind, **fields):
    after = [int(node) for node in after or ()]
    assert len(set(after)) == len(after) and set(after) <= set(objects[graph].nodes), "a dependency is not this graph's"
    assert kind in ALLOWED_IN_A_BODY or not objects[graph].is_body, f"a body cannot hold a {kind.name}"
    objects[graph].nodes.append(node := create(after=after, kind=kind, **{"bodies": ()} | fields))
    return node


def walk(graph):
    for node in objects[graph].nodes:
        yield objects[node]
        for body in objects[node].bodies:
            yield from walk(body)


def begin_capture(handle, graph, after=()):
    stream = objects[handle]
    assert stream.captured is None, "the stream is being captured already"
    stream.captured, stream.graph, stream.last, stream.is_invalid = [], graph, list(after or ()), False


def captured_nodes(stream):
    """Gives the work that was captured its nodes, and returns the last. Work may have a `kind` other than a kernel."""
    while stream.captured:
        kind = getattr(work := stream.captured.pop(0), "kind", Kind.CU_GRAPH_NODE_TYPE_KERNEL)
        stream.last = [add_node(stream.graph, stream.last, kind, work=work)]
    return stream.last


def end_capture(handle):
    """Returns None if the capture was invalidated. The driver then frees the graph, whoever owns it."""
    stream = objects[handle]
    captured_nodes(stream)
    stream.captured = None
    if stream.is_invalid:
        free(stream.graph)
    return None if stream.is_invalid else stream.graph


def free(graph):
    if graph not in objects:
        crashes.append("a graph is freed twice")
    for node in objects.pop(graph).nodes:
        for body in objects.pop(node).bodies:
            free(body)


def run(graph):
    """Yields after each node."""
    done, waiting = set(), list(objects[graph].nodes)
    while waiting:
        number = next(each for each in reversed(waiting) if done.issuperset(objects[each].after))
        waiting.remove(number)
        done.add(number)
        node = objects[number]
        if not node.bodies:
            node.work()
        elif node.type == Conditional.CU_GRAPH_COND_TYPE_WHILE:
            while take_value(node):
                yield from run(node.bodies[0])
        elif (value := take_value(node)) < len(node.bodies):
            yield from run(node.bodies[value])
        yield


def take_value(node):
    """With no default, a value is undefined until a kernel sets it. A stale one is taken for a fault too."""
    value, node.condition.value = node.condition.value, None
    assert value is not None, "no kernel has set the condition"
    return value


class Launched:
    """A graph on its stream."""

    def __init__(self, nodes):
        self.nodes = nodes

    def __call__(self):
        for _ in self.nodes:
            pass


def _runtime_end_capture(call):
    if (graph := end_capture(call.stream)) is None:
        raise runtime.CUDARuntimeError(INVALIDATED)
    return graph


def _instantiate(call):
    graph, nodes = objects[call.graph], list(walk(call.graph))
    assert not graph.is_body, "a body belongs to its node"
    if not any(node.bodies for node in nodes):
        works = [node.work for node in nodes]  # an instance outlives its graph
        return create(graph=None, start=lambda: (work() for work in works))
    assert not graph.instances, "a graph with conditional nodes has one instance at a time"
    assert all(each.node for each in conditions.values() if each.graph == call.graph), "a handle has no node"
    graph.instances += 1
    return create(graph=graph, start=lambda: run(call.graph))


def _launch(call):
    assert objects[call.stream].captured is None, "a graph cannot be launched into a capture"
    machine.enqueue(call.stream, Launched(objects[call.graphExec].start()))


def _destroy_instance(call):
    if graph := objects.pop(call.graphExec).graph:
        graph.instances -= 1


def _query(call):
    stream = objects[call.stream]
    assert stream.captured is None, "a stream cannot be asked while it is captured"
    for _ in range(NODES_A_QUERY):
        if not stream.pending:
            return 0
        if not isinstance(work := stream.pending[0], Launched):
            stream.pending.pop(0)()
        elif next(work.nodes, "ended") == "ended":
            stream.pending.pop(0)
    return NOT_READY


def _context():
    return 0x1000 + machine.current_gpu()


def _create_handle(call):
    assert (int(call.ctx), call.flags) == (_context(), 0) and int(call.hGraph) in objects
    handle = _HANDLES_FROM + len(conditions)
    conditions[handle] = SimpleNamespace(graph=int(call.hGraph), context=int(call.ctx), node=None, value=None)
    return (cuda.CUgraphConditionalHandle(handle),)


def _check_edges(call):
    assert len(call.dependencies) == len(call.dependencyData) == call.numDependencies
    assert not any(edge.from_port or edge.to_port or edge.type for edge in call.dependencyData)


def _add_conditional(call):
    graph, asked = int(call.hGraph), call.nodeParams.conditional
    condition = conditions[int(asked.handle)]
    assert call.nodeParams.type == Kind.CU_GRAPH_NODE_TYPE_CONDITIONAL
    _check_edges(call)
    assert (condition.graph, condition.node, condition.context) == (graph, None, int(asked.ctx))
    assert asked.size == 1 if asked.type == Conditional.CU_GRAPH_COND_TYPE_WHILE else asked.size > 0
    assert driver_version >= SINCE[asked.type]
    bodies = (ctypes.c_uint64 * asked.size)(*(new_graph(is_body=True) for _ in range(asked.size)))
    fields = {"bodies": bodies, "type": asked.type, "condition": condition}
    condition.node = add_node(graph, call.dependencies, call.nodeParams.type, **fields)
    ctypes.c_uint64.from_address(asked.getPtr() + 16).value = ctypes.addressof(bodies)  # the member phGraph_out
    return (cuda.CUgraphNode(condition.node),)


def _begin_capture_to_graph(call):
    _check_edges(call)
    begin_capture(call.hStream, int(call.hGraph), call.dependencies)
    return ()


def _capture_info(call):
    stream = objects[call.hStream]
    last = [cuda.CUgraphNode(int(node)) for node in captured_nodes(stream)]
    edges = [[]] if "edgeData_out" in REAL["cuStreamGetCaptureInfo"].__doc__ else []  # from CUDA 13 on
    status = cuda.CUstreamCaptureStatus.CU_STREAM_CAPTURE_STATUS_ACTIVE
    return status, 1, cuda.CUgraph(stream.graph), last, *edges, len(last)


def _driver_end_capture(call):
    graph = end_capture(call.hStream)
    return graph and (cuda.CUgraph(graph),)


def _nodes(call):
    nodes, count = objects[call.hGraph].nodes, getattr(call, "numNodes", 0)
    return [cuda.CUgraphNode(node) for node in nodes[:count]], len(nodes)


STAND_INS = {
    "cuCtxGetCurrent": lambda call: (cuda.CUcontext(_context()),),
    "cuGraphCreate": lambda call: (cuda.CUgraph(new_graph()),),
    "cuGraphConditionalHandleCreate": _create_handle,
    "cuGraphAddNode_v2" if hasattr(cuda, "cuGraphAddNode_v2") else "cuGraphAddNode": _add_conditional,
    "cuStreamBeginCaptureToGraph": _begin_capture_to_graph,
    "cuStreamGetCaptureInfo": _capture_info,
    "cuStreamEndCapture": _driver_end_capture,
    "cuGraphGetNodes": _nodes,
    "cuGraphNodeGetType": lambda call: (objects[int(call.hNode)].kind,),
}
REAL = {name: getattr(cuda, name) for name in STAND_INS}


def _binding(real, stand_in):
    """The real binding converts the arguments first, and only then finds that this machine has no driver."""
    declared = re.sub(r"\[.*?\]+(?=[,)])", "", real.__doc__.splitlines()[0]).partition("(")[2].rstrip(")")
    names = [re.split("[:=]", each)[0].split()[-1] for each in declared.split(", ") if each]

    def call(*values):
        if not machine.HAS_DRIVER:
            with pytest.raises(RuntimeError, match=r"libcuda|NVIDIA driver"):  # a bad argument raises the same class
                real(*values)
        results = stand_in(SimpleNamespace(**dict(zip(names, values, strict=False))))
        return (cuda.CUresult(INVALIDATED), None) if results is None else (cuda.CUresult.CUDA_SUCCESS, *results)

    return call


def install():
    machine.replace(
        runtime,
        driverGetVersion=lambda call: driver_version,
        streamQuery=_query,
        streamBeginCapture=lambda call: begin_capture(call.stream, new_graph()),
        streamEndCapture=_runtime_end_capture,
        graphInstantiate=_instantiate,
        graphLaunch=_launch,
        graphDestroy=lambda call: free(call.graph),
        graphExecDestroy=_destroy_instance,
    )
    for name, stand_in in STAND_INS.items():
        setattr(cuda, name, _binding(REAL[name], stand_in))
    machine.built_ins["cudaGraphSetConditional"] = lambda handle, value: setattr(conditions[handle], "value", value)
