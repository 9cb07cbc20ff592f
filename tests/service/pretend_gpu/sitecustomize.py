"""With this folder on PYTHONPATH, `cuda:0` is the emulator, and a module named `faulty` breaks it.
One named `stubborn` ignores `stop`, as one long kernel would.

tests/service/gpus.py sets its memory, its driver and its faults. Its self-check has only a few programs, to save time.
"""

import json
import os
import signal
import sys
import weakref
from pathlib import Path

CHECKED = ("loop: a window", "gemm: f32", "fft: from f32", "collectives: on one replica")


def state():
    return json.loads(Path(os.environ["PRETEND_GPU"], "state").read_text())


def note(event):
    with Path(os.environ["PRETEND_GPU"], event).open("a") as log:
        print(os.getpid(), file=log)


def install_device():
    import hlod_runtime
    from hlod_runtime.devices import description

    open_real_device, run_replicas = hlod_runtime.open_device, hlod_runtime.Executable.run_replicas

    def open_device(name):
        if name != "cuda:0":
            return open_real_device(name)
        note("opened")
        device, sizes = open_real_device("emulator"), {}
        device.name, device.target, device.targets = name, "sm_90", ("sm_80", "sm_90")
        device.plan_device = "a pretend GPU"
        allocate_on_host, twins = device.allocate, device.for_replicas

        def allocate(size):
            if size + sum(sizes.values()) > state()["memory_bytes"] * state()["count"]:
                raise hlod_runtime.OutOfMemory(f"{name} has no room for a buffer of {size:,} bytes")
            buffer = allocate_on_host(size)
            sizes[buffer.address] = size
            weakref.finalize(buffer.owner, sizes.pop, buffer.address, None)
            return buffer

        def for_replicas(count):
            if count > state()["count"]:
                raise hlod_runtime.DeviceUnavailable(f"{count} replicas need a GPU each")
            return twins(count)

        device.allocate, device.for_replicas = allocate, for_replicas
        device.peer_count = lambda: state()["count"]
        return device

    def run_or_fail(executable, *arguments, **options):
        if executable.manifest.name == "faulty":
            raise hlod_runtime.DeviceFailure("CUDA_ERROR_ILLEGAL_ADDRESS")
        try:
            return run_replicas(executable, *arguments, **options)
        except KeyboardInterrupt:
            note("interrupted")
            raise

    def stop_unless_stubborn(executable):
        if executable.manifest.name != "stubborn":
            stop(executable)

    def gpu_of(device):
        return description.Gpu("Pretend", 90, state()["memory_bytes"]) if device.name == "cuda:0" else None

    hlod_runtime.open_device, hlod_runtime.Executable.run_replicas = open_device, run_or_fail
    stop, hlod_runtime.Executable.stop = hlod_runtime.Executable.stop, stop_unless_stubborn
    hlod_runtime.gpu_count = hlod_runtime.devices.gpu_count = lambda: 1
    description.gpu_of, description._VERSIONS = gpu_of, {"driver": lambda: state()["driver"]}


def install_compiler():
    import hlod_compiler

    build = hlod_compiler.build

    def noting(*arguments):
        note("compiled")
        return build(*arguments)

    hlod_compiler.build = noting


def install_faults():
    import hlod_runtime
    from hlod_worker.self_check import runner

    check_program, run_replicas = runner.check_program, hlod_runtime.Executable.run_replicas
    errors = {
        "broken": hlod_runtime.DeviceFailure("CUDA_ERROR_ILLEGAL_ADDRESS"),
        "error": RuntimeError("unhandled system error"),
        "no library": hlod_runtime.DeviceUnavailable("cuda:0 lacks a library of the `cuda` extra"),
    }
    now = {"fault": None, "is_broken": False}

    def noting(program, device):
        note("checked")
        now["fault"] = "broken" if now["is_broken"] else state()["faults"].get(program.name)
        return check_program(program, device)

    def run_with_fault(executable, *arguments, **options):
        now["is_broken"] = now["fault"] == "broken"  # as in CUDA, it lasts as long as the process
        if now["fault"] in errors:
            raise errors[now["fault"]]
        if now["fault"] in ("crash", "hang"):
            os.kill(os.getpid(), signal.SIGKILL if now["fault"] == "crash" else signal.SIGSTOP)
        results = run_replicas(executable, *arguments, **options)
        if now["fault"] == "wrong":
            results[0].outputs[0].flat[-1] += 1
        return results

    runner.PROGRAMS = [program for program in runner.PROGRAMS if program.name in CHECKED]
    runner.check_program, hlod_runtime.Executable.run_replicas = noting, run_with_fault


if {"--multiprocessing-fork", "doctor"} & set(sys.orig_argv) or "multiprocessing.forkserver" in sys.orig_argv[-1]:
    install_device()
    install_compiler()
    install_faults()
