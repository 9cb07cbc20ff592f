"""The self-check's programs that reach the CUDA device's newest calls, since an error in one may bar a sound card.

Compiled kernels run in the emulator, in their turn on the stream. The runtime's own PTX takes its usual way.
"""

from functools import partial

import pytest

from hlod_runtime import open_device
from hlod_runtime.devices.cuda.resources import Handle
from hlod_worker.self_check.programs import PROGRAMS
from hlod_worker.self_check.runner import check_program
from tests.runtime.cuda import machine

CHOSEN = [each for each in PROGRAMS if each.name.startswith(("control", "gemm", "product: s8", "product: f8"))]


@pytest.fixture(scope="module")
def gpu():
    device, emulator = open_device("cuda:0"), open_device("emulator")
    load_on_the_gpu, launch_on_the_gpu = device.load_kernel, device.launch

    def load_kernel(files, path, name):
        return (load_on_the_gpu if path.endswith(".ptx") else emulator.load_kernel)(files, path, name)

    def launch(kernel, given):
        if isinstance(kernel, Handle):
            return launch_on_the_gpu(kernel, given)
        return partial(machine.enqueue, device.stream.address, emulator.launch(kernel, given))

    device.load_kernel, device.launch = load_kernel, launch
    return device


@pytest.mark.parametrize("program", CHOSEN, ids=lambda program: program.name)
def test_the_program_is_right_and_needs_no_fallback(gpu, program, caplog):
    result, _ = check_program(program, gpu)
    assert (result.status, result.detail) == ("ok", "") and "hlod_runtime" not in caplog.text
