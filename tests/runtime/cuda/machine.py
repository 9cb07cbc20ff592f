"""Stand-ins for the CUDA runtime and the driver: four GPUs in host memory.

A stand-in receives its arguments under the names in the *real* binding's signature, checked against its C types. So
an argument that is missing, spare or out of place shows as an error or as a wrong number. As on a GPU, work waits on
its stream until someone synchronizes, so what is freed or read too early shows too.
"""

import ctypes
import itertools
import re
import threading
import time
from collections import Counter
from ctypes.util import find_library
from functools import partial
from types import SimpleNamespace

import numpy as np
from cuda.bindings import driver as driver_bindings
from cupy.cuda import driver, runtime

from hlod_runtime.dtypes import DTYPES
from tests.runtime.cuda import ptx
from tests.runtime.cuda.h100 import H100

GPUS = 4
HAS_DRIVER = bool(find_library("cuda"))
# The cache is far smaller than an H100's, since tuning overwrites that much memory before each timing.
PROPERTIES = {"name": H100["deviceName"].encode(), "major": 9, "minor": 0, "l2CacheSize": 1 << 16}
_RANGES = {"int": range(-(2**31), 2**31), "unsigned int": range(2**32), "long long": range(-(2**63), 2**63)}
_RANGES |= dict.fromkeys(("intptr_t", "size_t", "int64_t", "uint64_t"), range(2**63))

objects = {}  # whatever a handle stands for
allocations = {}  # by address
other_bytes = Counter()  # that libraries hold, by GPU
launches = []
built_ins = {}  # the functions that the driver supplies to kernels, by name
_numbers, _thread = itertools.count(1), threading.local()


def create(**fields):
    objects[handle := next(_numbers)] = SimpleNamespace(gpu=getattr(_thread, "gpu", None), **fields)
    return handle


def current_gpu():
    return _thread.gpu


def checked(real, stand_in):
    declared = re.search(r"\((.*)\)", real.__doc__.splitlines()[0])[1].removeprefix("self").strip(", ")
    parameters = [each.split("=")[0].rpartition(" ")[::2] for each in declared.split(", ") if each]

    def call(*values):
        for (type, name), value in zip(parameters, values, strict=True):
            assert type not in _RANGES or (isinstance(value, int) and int(value) in _RANGES[type]), (
                f"{name} = {value!r}"
            )
        return stand_in(SimpleNamespace(**{name: value for (_, name), value in zip(parameters, values, strict=True)}))

    return call


def replace(module, **stand_ins):
    for name, stand_in in stand_ins.items():
        setattr(module, name, checked(getattr(module, name), stand_in))


def destroy(call):
    objects.pop(*vars(call).values())


def on_host(address, dtype, count=1):
    return np.frombuffer((ctypes.c_char * (count * DTYPES[dtype].itemsize)).from_address(address), DTYPES[dtype])


def on_device(address, dtype, count):
    end = address + count * DTYPES[dtype].itemsize
    inside = any(start <= address and end <= start + memory.size - 256 for start, memory in allocations.copy().items())
    assert inside or not count, "it is not inside a live allocation"
    return on_host(address, dtype, count)


def enqueue(handle, work):
    stream = objects[handle]
    assert stream.gpu == _thread.gpu, "the stream belongs to another GPU"
    (stream.pending if stream.captured is None else stream.captured).append(work)


def synchronize(handle):
    stream = objects[handle]
    assert stream.captured is None, "a stream cannot be waited for while it is captured"
    pending, stream.pending = stream.pending, []
    for work in pending:
        work()


def _malloc(call):
    if call.size > H100["totalGlobalMem"]:
        raise runtime.CUDARuntimeError(2)
    memory = np.full(call.size + 256, 0xFF, np.uint8)
    allocations[address := memory.ctypes.data + -memory.ctypes.data % 256] = memory
    return address


def _free(call):
    del allocations[call.ptr]


def _fill_words(address, pattern, count, stream):
    enqueue(stream, lambda: on_device(address, "u32", count).fill(pattern))
    return (driver_bindings.CUresult.CUDA_SUCCESS,)


def _fill_column(address, pitch, value, width, height, stream):
    assert width <= pitch
    for row in range(height):
        enqueue(stream, lambda row=row: on_device(address + row * pitch, "u8", width).fill(value))
    return (driver_bindings.CUresult.CUDA_SUCCESS,)


def _copy_rows(call):
    def work():
        for row in range(call.height):
            source = on_device(call.src + row * call.spitch, "u8", call.width)
            on_device(call.dst + row * call.dpitch, "u8", call.width)[:] = source

    assert call.width <= min(call.spitch, call.dpitch)
    enqueue(call.stream, work)


def _record(call):
    event = objects[call.event]
    event.stream = call.stream
    enqueue(call.stream, lambda: setattr(event, "ms", time.perf_counter() * 1e3))


def error_of(kind, status):
    """The real one asks the driver for its message."""
    return type(kind.__name__, (kind,), {"status": status, "__init__": lambda self: None})()


def _load_module(call):
    """Real PTX is run. Any other module is a word, such as `sm_90`, and its kernels only note how they are launched."""
    if status := {b"sm_80": 209, b"too new": 200}.get(call.image):
        raise error_of(driver.CUDADriverError, status)
    return create(image=call.image)


def _get_function(call):
    if objects[call.module].image == b"lazy sm_80":
        raise error_of(driver.CUDADriverError, 209)
    return create(module=call.module, name=call.funcname, most_shared_bytes=48 << 10)


def _set_function_attribute(call):
    assert call.attribute == driver_bindings.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    assert call.value <= H100["maxSharedMemoryPerBlockOptin"]
    objects[call.f].most_shared_bytes = call.value


def _launch(call):
    assert call.shared_mem_bytes <= objects[call.f].most_shared_bytes
    module, name = objects[call.f].module, objects[call.f].name
    text = "" if objects[module].image.startswith(b"\x7fELF") else objects[module].image.decode()
    text = ptx.entry(text, name) if ".entry" in text else ""
    slots = on_host(call.kernel_params, "u64", len(ptx.parameters(text)) or 2)
    arguments = [on_host(int(slot), "u64")[0] for slot in slots]
    enqueue(call.stream, lambda: launches.append((objects[module].image, name, call, arguments)))
    if ptx.parameters(text):
        enqueue(call.stream, partial(ptx.run, text, call.grid_dim_x, call.block_dim_x, arguments, on_device, built_ins))


def install():
    replace(
        runtime,
        getDeviceCount=lambda call: GPUS,
        getDeviceProperties=lambda call: PROPERTIES,
        setDevice=lambda call: setattr(_thread, "gpu", call.device),
        memGetInfo=lambda call: (H100["totalGlobalMem"] - other_bytes[_thread.gpu], H100["totalGlobalMem"]),
        malloc=_malloc,
        free=_free,
        hostAlloc=_malloc,
        freeHost=_free,
        memcpyAsync=lambda call: enqueue(call.stream, partial(ctypes.memmove, call.dst, call.src, call.size)),
        memcpy2DAsync=_copy_rows,
        memsetAsync=lambda call: enqueue(call.stream, lambda: on_device(call.ptr, "u8", call.size).fill(call.value)),
        streamCreateWithFlags=lambda call: create(pending=[], captured=None),
        streamSynchronize=lambda call: synchronize(call.stream),
        eventCreate=lambda call: create(),
        eventRecord=_record,
        eventSynchronize=lambda call: synchronize(objects[call.event].stream),
        eventElapsedTime=lambda call: objects[call.end].ms - objects[call.start].ms,
        **dict.fromkeys(("streamDestroy", "eventDestroy"), destroy),
    )
    replace(
        driver,
        moduleLoadData=_load_module,
        moduleGetFunction=_get_function,
        moduleUnload=destroy,
        funcSetAttribute=_set_function_attribute,
        launchKernel=_launch,
    )
    driver_bindings.cuMemsetD32Async, driver_bindings.cuMemsetD2D8Async = _fill_words, _fill_column
