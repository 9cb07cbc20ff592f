"""Inputs and outputs, repeats, limits and the choice of a device."""

import gc
import subprocess
import sys
import weakref
from types import SimpleNamespace

import numpy as np
import pytest

from hlod_runtime import BadInputs, DeviceUnavailable, Executable, OutOfMemory, open_device, random_inputs
from hlod_runtime.bundle import Argument, TensorSpec
from hlod_runtime.dtypes import DTYPES
from tests.runtime.convolutions import Case
from tests.runtime.programs import DEVICE_NAME, bundle, copy, counted_loop, device, scal

ONE = np.float32([1])


def reinterpret(parameter, result):
    """An executable whose result is its parameter's bytes."""
    parameter, result = TensorSpec.parse(parameter), TensorSpec.parse(result)
    arguments = Argument(parameter.nbytes, parameter=0), Argument(result.nbytes, result=0)
    signature = {"parameters": (parameter,), "results": (result,), "arguments": arguments}
    return Executable(bundle(copy("y", "x"), {"x": ONE, "y": ONE}, **signature), device())


def test_arrays_are_logical_whatever_the_layout():
    x = np.arange(24, dtype=np.int16).reshape(2, 3, 4)
    (stored,) = reinterpret("s16[2,3,4]{1,0,2}", "s16[24]").run([x]).outputs
    assert (stored == x.transpose(2, 0, 1).ravel()).all()
    assert (reinterpret("s16[24]", "s16[2,3,4]{1,0,2}").run([stored]).outputs[0] == x).all()


def test_a_dynamic_result_has_its_real_size_and_never_more_than_its_bound():
    executable = reinterpret("s32[4]", "s32[<=3]")
    for size, expected in ((2, [7, 8]), (0, []), (-1, []), (1000, [7, 8, 9])):
        assert executable.run([np.int32([7, 8, 9, size])]).outputs[0].tolist() == expected


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("dims", ["", "0,3", "5,3"])
def test_random_inputs_fit_and_come_back_unchanged(dtype, dims):
    executable = reinterpret(f"{dtype}[{dims}]", f"{dtype}[{dims}]")
    (x,) = random_inputs(executable.manifest)
    (y,) = executable.run([x]).outputs
    assert (y.dtype, y.shape, y.tobytes()) == (x.dtype, x.shape, x.tobytes())


def test_every_fault_of_the_inputs_is_listed():
    with pytest.raises(BadInputs) as raised:
        Executable(bundle("", {"a": ONE, "b": ONE, "c": ONE}), device()).run([np.float64([1]), ONE[0:0]], repeat=0)
    assert raised.value.faults == (
        "repeat must be at least 1, not 0",
        "the number of inputs must be 3, but is 2",
        "input 0 must be f32[1], but is f64[1]",
        "input 1 must be f32[1], but is f32[0]",
    )


def test_an_update_in_place_harms_neither_repeats_nor_the_caller_nor_earlier_results():
    executable, x = Executable(bundle(scal(2), {"x": ONE}), device()), np.float32([3])
    first = executable.run([x], repeat=4, profile=True)
    second = executable.run([ONE])
    assert (x, first.outputs[0], second.outputs[0]) == (3, 6, 2)


def test_a_profile_names_the_work_inside_loops():
    body, loop = counted_loop("body", 3, scal(2))
    executable = Executable(bundle(f"{loop} {copy('y', 'x')}", {"x": ONE, "y": ONE}, body), device())
    profiled = executable.run([ONE, ONE], profile=True)
    assert (set(profiled.kernel_ms), profiled.outputs[1]) == ({"blas.scal", "mem.copy"}, 8)
    assert executable.run([ONE, ONE]).kernel_ms == {}


def test_the_memory_limit_is_checked_before_memory_is_taken(monkeypatch):
    own, sizes = open_device(DEVICE_NAME), []
    allocate = own.allocate
    monkeypatch.setattr(own, "allocate", lambda size: sizes.append(size) or allocate(size))
    with pytest.raises(OutOfMemory, match="at least 1,125,899,906,842,624 bytes of memory, and the limit is 1,000"):
        Executable(bundle("", {"x": ONE}, arguments=(Argument(1 << 50),)), own, memory_limit=1000)
    scratch = bundle("tfrt_gpu.mem.allocate %allocator, %stream, i64(600), %ch " * 2, {"x": ONE})
    with pytest.raises(OutOfMemory, match="at least 1,204 bytes"):
        Executable(scratch, own, memory_limit=1000).run([ONE])
    assert sizes == [4, 600]
    fitting = Executable(scratch, own, memory_limit=1204)
    fitting.run([ONE])
    assert fitting.resident_bytes == 1204 + own.code_bytes(scratch)


def test_more_memory_than_there_is_leaves_the_device_sound():
    with pytest.raises(OutOfMemory):
        Executable(bundle("", {"x": ONE}, arguments=(Argument(1 << 60),)), device()).run([ONE])
    assert Executable(bundle(scal(2), {"x": ONE}), device()).run([ONE]).outputs[0] == 2


def test_dropping_an_executable_frees_its_memory_at_once(monkeypatch):
    host, held = open_device("host"), []
    allocate = host.allocate

    def watched(size):
        buffer = allocate(size)
        held.append(weakref.ref(buffer.owner))
        return buffer

    monkeypatch.setattr(host, "allocate", watched)
    gc.disable()
    try:
        Case().check(Executable(Case().bundle(target="host"), host))
        assert held and all(memory() is None for memory in held)
    finally:
        gc.enable()


def test_a_device_refuses_what_it_cannot_run():
    host = open_device("host")
    with pytest.raises(DeviceUnavailable, match="is for sm_90, and this device runs only those for host"):
        Executable(bundle("", {}, target="sm_90"), host)
    exotic = bundle("", {}, target="host", host_features=("sse2", "avx4096")).manifest
    assert "with avx4096, which" in host.refusal(exotic)


@pytest.mark.parametrize("name", ["cuda", "cuda:-1", "cuda:999", "tpu"])
def test_an_unknown_device_is_unavailable(name):
    with pytest.raises(DeviceUnavailable, match=name):
        open_device(name)


def test_a_gpu_that_cannot_be_opened_says_what_is_missing(monkeypatch):
    def with_an_old_driver():
        raise RuntimeError("the driver is\ntoo old")

    runtime = SimpleNamespace(getDeviceCount=with_an_old_driver)
    monkeypatch.setitem(sys.modules, "cupy.cuda", SimpleNamespace(runtime=runtime))
    with pytest.raises(DeviceUnavailable, match=r"sees 0 GPUs.*the driver is too old"):
        open_device("cuda:0")
    runtime.getDeviceCount = lambda: 1
    monkeypatch.setitem(sys.modules, "hlod_runtime.devices.cuda", None)
    with pytest.raises(DeviceUnavailable, match="nvmath-python"):
        open_device("cuda:0")


def test_importing_the_runtime_loads_no_device():
    code = "import sys, hlod_runtime; print(*{name.split('.')[0] for name in sys.modules})"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert "hlod_runtime" in loaded and not {"llvmlite", "scipy", "cupy", "nvmath", "hlod_compiler"} & set(loaded)
