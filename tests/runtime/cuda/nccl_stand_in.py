"""A stand-in for libnccl, which holds its caller to NCCL's rules.

Each call receives its arguments under their names in the installed nccl.h. The communicators are non-blocking: a call
is in progress until it has been polled, and only then are its transfers on the stream.
"""

import ctypes
import itertools
import queue
import re
import threading
from collections import defaultdict
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from cuda.pathfinder import load_nvidia_dynamic_lib
from cupy.cuda import runtime

from hlod_runtime import DeviceFailure
from hlod_runtime.devices.cuda import nccl
from tests.runtime.cuda import machine

HEADER = (Path(load_nvidia_dynamic_lib("nccl").abs_path).parents[1] / "include/nccl.h").read_text()
BYTES_A_RANK = 1 << 20
links = {}  # those that have not been aborted, by handle
broken_rules = []  # an abort runs on a thread of its own, where an assertion would be lost
_handles, _thread, _wires = itertools.count(1), threading.local(), defaultdict(queue.SimpleQueue)


def constant(name):
    return int(re.search(rf"\b{name}\s*=?\s*(\w+)", HEADER)[1], 0)


def declared(name):
    """Returns the C type and the name of each of a function's parameters."""
    parameters = re.search(rf"ncclResult_t\s+{name}\(([^)]*)\)", HEADER)[1].replace("*", "* ")
    return [each.strip().rpartition(" ")[::2] for each in parameters.split(",") if each.strip() not in ("", "void")]


_NAMES = {"Int": "s", "Uint": "u", "Float": "f"}
TYPES = {int(n): _NAMES[kind] + bits for kind, bits, n in re.findall(r"nccl(Int|Uint|Float)(\d+)\s*=\s*(\d+)", HEADER)}
TYPES[constant("ncclBfloat16")] = "bf16"
# NCCL's minimum and maximum drop a NaN.
REDUCTIONS = {constant(f"nccl{name}"): ufunc for name, ufunc in (("Sum", np.add), ("Prod", np.multiply))}
REDUCTIONS |= {constant("ncclMax"): np.fmax, constant("ncclMin"): np.fmin}
IN_PROGRESS = constant("ncclInProgress")


def _unique_id(call):
    call.uniqueId.contents.internal = b"%d" % next(_handles)


def _connect(call):
    config = call.config.contents
    assert (config.magic, config.blocking) == (constant("define NCCL_API_MAGIC"), 0)
    assert _thread.group is not None, "one thread can connect several ranks only in a group"
    call.comm.contents.value = handle = next(_handles)
    gpu, clique = machine.current_gpu(), call.commId.internal
    links[handle] = SimpleNamespace(gpu=gpu, rank=call.rank, ranks=range(call.nranks), clique=clique, caller=None)
    links[handle].in_progress = [partial(machine.other_bytes.update, {gpu: BYTES_A_RANK})]
    return IN_PROGRESS


def _poll(call):
    link = links[call.comm.value]
    call.asyncError.contents.value = IN_PROGRESS if link.in_progress else 0
    while link.in_progress:
        link.in_progress.pop(0)()


def _abort(call):
    link = links.pop(call.comm.value)
    if link.caller:
        broken_rules.append("a communicator was aborted while a thread was calling it")
    if getattr(_thread, "group", None) is not None:
        broken_rules.append("an abort joined a group that its thread had open")
    runtime.setDevice(link.gpu)  # NCCL leaves it so
    machine.other_bytes.subtract({link.gpu: BYTES_A_RANK})
    for peer in link.ranks:
        _wires[link.clique, peer, link.rank].put(None)


def _add(name, call):
    link = links[call.comm.value]
    assert link.gpu == machine.current_gpu() and not link.in_progress
    link.caller = threading.current_thread()
    _thread.group[call.comm.value, call.stream].append(partial(_transfer, link, name, call))


def _transfer(link, name, call):
    dtype, peers = TYPES[call.datatype], [call.peer] if name in ("ncclSend", "ncclRecv") else link.ranks
    count = next(value for key, value in vars(call).items() if key.endswith("count"))
    for peer in peers if name != "ncclRecv" else ():
        start = peer * count if name == "ncclReduceScatter" else 0
        _wires[link.clique, link.rank, peer].put(machine.on_device(call.sendbuff, dtype, start + count)[start:].copy())
    yield  # a group's sends are all posted before any of its receives wait
    if name != "ncclSend":
        parts = []
        for peer in peers:
            parts.append(_wires[link.clique, peer, link.rank].get(timeout=60))
            if parts[-1] is None:
                raise DeviceFailure("the transfer was aborted")
        result = REDUCTIONS[call.op].reduce(parts) if "Reduce" in name else np.concatenate(parts)
        machine.on_device(call.recvbuff, dtype, result.size)[:] = result


def _end_group(call):
    def run(transfers):
        list(itertools.zip_longest(*(transfer() for transfer in transfers)))

    group, _thread.group = _thread.group, None
    for (handle, stream), transfers in group.items():
        links[handle].in_progress.append(partial(machine.enqueue, stream, partial(run, transfers)))
        links[handle].caller = None
    return IN_PROGRESS


def _checked(name, stand_in):
    parameters, types = declared(name), nccl.SIGNATURES[name]
    for (spelled, _), type in zip(parameters, types, strict=True):
        is_wide = "*" in spelled or spelled in ("size_t", "ncclComm_t", "cudaStream_t")
        assert ctypes.sizeof(type) == (128 if spelled == "ncclUniqueId" else 8 if is_wide else 4), (name, spelled)

    def call(*values):
        for type, value in zip(types, values, strict=True):
            type.from_param(value)
        return (
            stand_in(SimpleNamespace(**{key: value for (_, key), value in zip(parameters, values, strict=True)})) or 0
        )

    return call


def install():
    stand_ins = {
        "ncclGetUniqueId": _unique_id,
        "ncclCommInitRankConfig": _connect,
        "ncclCommGetAsyncError": _poll,
        "ncclCommAbort": _abort,
        "ncclGroupStart": lambda call: setattr(_thread, "group", defaultdict(list)),
        "ncclGroupEnd": _end_group,
    }
    for name in nccl.SIGNATURES:
        setattr(nccl.library(), name, _checked(name, stand_ins.get(name, partial(_add, name))))
