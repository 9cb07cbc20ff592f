"""The programs are right on sound devices, and a fault that is planted in a device is caught."""

import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest

from hlod_runtime import DeviceFailure, DeviceUnavailable, Executable, open_device
from hlod_runtime.devices.host import memory
from hlod_worker.self_check import CheckResult, Report
from hlod_worker.self_check.comparison import difference
from hlod_worker.self_check.environment import environment_of
from hlod_worker.self_check.programs import PROGRAMS
from hlod_worker.self_check.runner import check_program
from tests.support import compile_bundle

pytestmark = pytest.mark.slow

BY_NAME = {each.name: each for each in PROGRAMS}


def result_of(name, device):
    return check_program(BY_NAME[name], device)[0]


def test_every_program_is_right_with_only_the_compiler_and_the_runtime(device, tmp_path):
    for package in ("pydantic", "fastapi", "redis", "typer", "jax", "pebble", "hlod_schemas", "hlod_store"):
        (tmp_path / f"{package}.py").write_text(f"raise SystemExit('{package} was imported')")
    command = [sys.executable, "-m", "hlod_worker.self_check", "--device", device]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    first, _, _, *lines, _ = done.stdout.splitlines()
    assert first.split()[:2] == ["device", f"{device}:"]
    assert len(lines) == len(PROGRAMS)
    assert device.startswith("cuda") or lines == [f"ok         {name}" for name in BY_NAME]


def test_one_wrong_element_of_any_result_of_any_program_is_caught():
    device = open_device("host")
    for program in PROGRAMS:
        executable = Executable(compile_bundle(program.module()), device)
        specs, infeed = executable.manifest.parameters[:-1], program.draw_infeed(0)
        inputs = [program.draw_inputs(specs, 0, replica) for replica in range(program.replicas)]
        result = executable.run_replicas([[*each, np.zeros(4, np.int32)] for each in inputs], infeed=infeed)[0]
        found = [*program.observed(result.outputs[:-1]), *result.outfeed]
        for actual, wanted in zip(found, program.answers(inputs, infeed, 0), strict=True):
            assert difference(actual, wanted, program.tolerance) is None, program.name
            spoilt = actual.copy()
            spoilt.flat[-1] = (spoilt.flat[-1] == 0) if spoilt.dtype == bool else _far_from(actual)
            assert "1 of" in difference(spoilt, wanted, program.tolerance), program.name


def _far_from(array):
    if "int" in array.dtype.name:
        return int(array.flat[-1]) ^ 1
    wide = array.astype(np.complex128)
    moved = wide.flat[-1] + abs(wide).max() / 4
    return moved if array.dtype.kind == "c" else moved.real


def test_a_kernel_that_leaves_out_its_last_block_is_caught(monkeypatch):
    device = open_device("emulator")
    launch = device.launch

    def short(kernel, given):
        return launch(kernel, type(given)((given.grid[0] - 1, 1, 1), given.block, given.shared_bytes, given.arguments))

    monkeypatch.setattr(device, "launch", short)
    for name in ("loop: vectors and a broadcast", "transpose: tiles of f32", "scatter: atomic add of f32"):
        result = result_of(name, device)
        assert (result.status, result.detail[:19]) == ("WRONG", "first run, result 0")


@pytest.mark.parametrize("name", ["gemm: f32", "sort: a network within a tile", "control: a counted loop"])
def test_a_graph_that_does_nothing_when_it_is_replayed_is_caught(monkeypatch, name):
    device, runs = open_device("host"), []
    time_ms = device.time_ms
    monkeypatch.setattr(device, "time_ms", lambda action: 0 if runs else runs.append(action) or time_ms(action))
    result = result_of(name, device)
    assert (result.status, result.detail[:10]) == ("WRONG", "second run")


def test_tf32_where_it_is_forbidden_is_caught(monkeypatch):
    device = open_device("host")
    gemm = device.blas.gemm

    def in_tf32(call):
        multiply = gemm(call)

        def run():
            for operand in (call.a, call.b):
                memory.bytes_of(operand.buffer).view(np.uint32)[:] &= 0xFFFFE000
            multiply()

        return run

    monkeypatch.setattr(device.blas, "gemm", in_tf32)
    assert [result_of(name, device).status for name in ("gemm: f32", "gemm: tf32")] == ["WRONG", "ok"]


def test_a_library_whose_every_convolution_engine_is_wrong_is_caught(monkeypatch):
    device = open_device("host")
    build = device.convolutions.build

    def idle(*arguments):
        plan = build(*arguments)
        return type("Idle", (), {"workspace_bytes": plan.workspace_bytes, "bind": lambda *_: lambda: None})()

    monkeypatch.setattr(device.convolutions, "build", idle)
    assert result_of("convolution: forward, bf16", device).status == "WRONG"


@pytest.mark.parametrize(
    ("error", "status", "is_healthy"),
    [
        (DeviceUnavailable("it lacks cuFFT"), "skipped", True),
        (ValueError("it lacks\n cuFFT"), "FAILED", True),
        (DeviceFailure("it lacks cuFFT"), "FAILED", False),
    ],
)
def test_an_exception_is_that_programs_result(monkeypatch, error, status, is_healthy):
    def plan_fft(fft):
        raise error

    monkeypatch.setattr(device := open_device("host"), "plan_fft", plan_fft)
    result, found_sound = check_program(BY_NAME["fft: from f32"], device)
    assert (result.status, found_sound) == (status, is_healthy)
    assert result.line().endswith("it lacks cuFFT")


def test_a_library_that_refuses_every_call_with_an_error_leaves_the_device_fit(monkeypatch):
    def library_call(target):
        raise DeviceFailure("CUBLAS_STATUS_NOT_SUPPORTED")

    monkeypatch.setattr(device := open_device("host"), "library_call", library_call)
    names = "product: s8, a batch of 3", "solver: SVD, a batch of f32", "solver: tridiagonal, a batch of f32"
    report = Report(None, [result_of(name, device) for name in names], 1, "now")
    assert len(report.failures) == len(names) and report.why_unfit is None


def test_no_essential_program_waits_behind_one_whose_errors_are_forgiven():
    essential = [program.essential for program in PROGRAMS]
    assert essential == sorted(essential, reverse=True)


def test_a_change_to_the_runtimes_own_ptx_asks_for_a_new_check(monkeypatch, tmp_path):
    monkeypatch.setattr("hlod_runtime.__file__", str(tmp_path / "__init__.py"))
    keys = set()
    for text in ("ret;", "exit;"):
        (tmp_path / "gelu.ptx").write_text(text)
        keys.add(environment_of(open_device("host")).key)
    assert len(keys) == 2


def test_nans_shapes_and_last_bits_count():
    ones = np.ones(3)
    assert "[1] is nan" in difference(np.float32([1, np.nan, 1]), ones)
    assert "shape" in difference(np.float32([1, 1]), ones)
    nearly = np.array([1, 1, 1 + 2**-7], ml_dtypes.bfloat16)
    assert difference(nearly, ones) is None
    assert "1 of 3" in difference(nearly, ones, tolerance=0)


@pytest.mark.parametrize(
    ("status", "essential", "objects"),
    [("skipped", True, False), ("FAILED", True, True), ("FAILED", False, False), ("WRONG", False, True)],
)
def test_what_makes_a_device_unfit(status, essential, objects):
    report = Report(None, [CheckResult("sound", "ok"), CheckResult("doubtful", status, "why", essential)], 1, "now")
    assert Report.from_json(report.to_json()) == report
    assert ("'doubtful'" in (report.why_unfit or "")) == objects
