"""Loaded code is counted, shared and given back."""

import gc
import weakref
from collections import defaultdict
from types import SimpleNamespace

import numpy as np
import pytest

from hlod_runtime import DeviceMemory, Executable, ResidentExecutable
from hlod_runtime.devices.host import linker, native
from hlod_runtime.errors import TooMuchCode
from hlod_schemas.executables import Executable as Description
from hlod_schemas.runs import RunOptions, TensorSet
from hlod_schemas.settings import Settings
from hlod_worker.runner import ExecutableRunner
from tests.support import compile_bundle, device_named

KERNELS = 4


def chain(size):
    """Compiles a program with tiny buffers, whose kernels no program of another size shares."""
    names = ["negate", "abs", "floor", "ceil"]
    ops = "".join(f"v{n + 1} = f32[{size}] {name}(v{n})\n" for n, name in enumerate(names))
    return compile_bundle(f"v0 = f32[{size}] parameter(0)\n{ops}", optimize=False)


def loads_in_turn(sizes, hot_bytes):
    """Runs the programs of these sizes as a child does, and returns how many of them it had to load."""
    bundles, counts = {size: chain(size) for size in sizes}, defaultdict(float)
    by_id = {bundle.manifest.id: bundle.to_bytes() for bundle in bundles.values()}
    host = device_named("host")
    devices = SimpleNamespace(for_target=lambda *_, **__: host, when_plans_change=id, plans=None, gpu=None)
    runner = ExecutableRunner(Settings(hot_bytes=hot_bytes), by_id.get, devices, counts, on_stage=id)
    task = SimpleNamespace(options=RunOptions(), owner="", result_format="safetensors")
    for size in sizes:
        description = Description.model_construct(id=bundles[size].manifest.id, target="host", convolutions=[])
        runner.run(description, TensorSet("random"), task)
    return counts["loads/miss"]


@pytest.fixture
def room_for(monkeypatch):
    def allow(kernels):
        Executable(chain(1), device_named("host")).run([np.float32([1])])  # loads what all programs share
        gc.collect()
        most = len(linker._linker.loaded) + kernels
        monkeypatch.setattr(linker, "most_libraries", lambda: most)

    return allow


def test_code_counts_against_the_hot_limit():
    assert loads_in_turn([2, 3, 2], hot_bytes=1 << 30) == 2
    assert loads_in_turn([2, 3, 2], hot_bytes=KERNELS * (64 << 10)) == 3
    assert ResidentExecutable(chain(2), DeviceMemory(device_named("host"))).resident_bytes > KERNELS * (16 << 10)


def test_others_are_unloaded_before_the_process_runs_out_of_mappings(room_for):
    room_for(2 * KERNELS)
    assert loads_in_turn([211, 223, 211, 227, 211], hot_bytes=1 << 30) == 4


def test_an_executable_with_too_many_kernels_is_refused(room_for):
    room_for(KERNELS - 1)
    with pytest.raises(TooMuchCode, match=r"vm\.max_map_count"):
        loads_in_turn([211], hot_bytes=1 << 30)


def test_replicas_share_their_kernels(room_for):
    room_for(KERNELS)
    results = Executable(chain(2), device_named("host")).run_replicas([[np.float32([n, 1.5])] for n in range(3)])
    assert [result.outputs[0].tolist() for result in results] == [[0, 1], [1, 1], [2, 1]]


def test_many_loads_leave_no_tables_and_no_mappings(monkeypatch):
    jits, create = weakref.WeakSet(), linker.llvm.create_lljit_compiler

    def create_and_watch(**options):
        jits.add(jit := create(**options))
        return jit

    def mappings():
        with open("/proc/self/maps") as maps:
            return len(maps.readlines())

    monkeypatch.setattr(linker.llvm, "create_lljit_compiler", create_and_watch)
    image = native.assemble("define void @nothing() { ret void }")
    before, tables = mappings(), []
    for _ in range(500):
        assert native.load_function(image, "nothing").address
        tables.append(len(jits))
    assert max(tables) == 1
    assert mappings() < before + 20
