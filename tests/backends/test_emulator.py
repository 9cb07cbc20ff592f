"""The emulator catches faults that are planted in kernels, and counts their traffic."""

import numpy as np
import pytest

from hlod_compiler import backends
from hlod_runtime.bundle import BadBundle
from hlod_runtime.devices.calls import Launch
from hlod_runtime.errors import DeviceFailure
from hlod_targets import TARGETS
from tests.backends.kernels import Kernel, bind, device_named, elementwise, row_sums, run


def emulate(kernel, *sizes):
    return run(kernel, [np.arange(size, dtype=np.float32) for size in sizes], "emulator")


def copy_from(index, lanes=0, size=64, threads=16):
    """Each thread copies from the place that `index` makes of its own."""
    kernel = Kernel(("f32", size), ("f32", size), threads=threads)
    at = kernel.position(lanes)
    kernel.store(kernel.load(kernel.arguments[0], index(kernel, at), lanes), kernel.arguments[1], at)
    return kernel.finish()


@pytest.mark.parametrize(("shift", "where"), [(49, "thread 15 .* offset 256"), (-1, "thread 0 .* offset -4")])
def test_a_read_beyond_its_buffer(shift, where):
    with pytest.raises(DeviceFailure, match=f"out of bounds: {where} of argument 0, which has 256"):
        emulate(copy_from(lambda kernel, at: kernel.add("arith.addi", at, shift)), 64, 64)


def test_a_vector_that_ends_beyond_its_buffer_is_not_written():
    with pytest.raises(DeviceFailure, match="writes 16 bytes at offset 240 of argument 1, which has 252"):
        emulate(copy_from(lambda _, at: at, 4), 64, 63)


def test_a_misaligned_vector():
    with pytest.raises(DeviceFailure, match=r"misaligned: .* aligned to 16 \(line \d+: .*load <4 x float>"):
        emulate(copy_from(lambda kernel, at: kernel.add("arith.addi", at, 2), 4), 128, 64)


def test_a_write_beyond_a_shared_buffer_into_the_next():
    kernel = Kernel(("f32", 1), threads=5)
    first, _ = kernel.shared("f32", 4), kernel.shared("f32", 4)
    kernel.store(kernel.load(kernel.arguments[0], kernel.constant(0)), first, kernel.thread())
    with pytest.raises(DeviceFailure, match="offset 16 of shared buffer 0, which has 16"):
        emulate(kernel.finish(), 1)


def test_unwritten_memory_is_nan_in_every_block():
    kernel = Kernel(("f32", 3), blocks=3)
    buffer, zero = kernel.shared("f32", 1), kernel.constant(0)
    stale = kernel.load(buffer, zero)
    kernel.store(kernel.load(kernel.arguments[0], kernel.block()), buffer, zero)
    kernel.store(stale, kernel.arguments[0], kernel.block())
    assert np.isnan(emulate(kernel.finish(), 3)[0]).all()
    device = device_named("emulator")
    assert np.isnan(device.read(device.allocate(16)).view(np.float32)).all()


@pytest.mark.parametrize("rows", [1, 2])
def test_a_missing_barrier_is_a_race_and_the_next_launch_works(rows):
    with pytest.raises(DeviceFailure, match=r"a race: .* shared buffer 0"):
        emulate(row_sums(rows, 128, barrier=False), rows * 128, rows)
    assert emulate(row_sums(1, 128), 128, 1)[1] == [127 * 64]


@pytest.mark.parametrize("limit", [7, 32])
def test_a_barrier_that_some_threads_skip(limit):
    kernel = Kernel(threads=64)
    with kernel.when(kernel.less(kernel.thread(), limit)):
        kernel.do("gpu.barrier")
    with pytest.raises(DeviceFailure, match=r"threads diverge: .* barrier on line"):
        emulate(kernel.finish())


def test_a_shuffle_that_some_lanes_skip_but_not_one_that_whole_warps_skip():
    def shuffle_below(limit):
        kernel = Kernel(threads=64)
        with kernel.when(kernel.less(kernel.thread(), limit)):
            kernel.shuffle(kernel.thread(), 1)
        emulate(kernel.finish())

    shuffle_below(32)
    with pytest.raises(DeviceFailure, match=r"threads diverge: .* shuffle on line"):
        shuffle_below(48)


@pytest.mark.parametrize(("blocks", "threads"), [(8, 1), (1, 8)])
@pytest.mark.parametrize("shift", [0, 2])
def test_counting_on_the_order_of_threads_gives_wrong_answers(blocks, threads, shift):
    kernel = Kernel(("f32", 10), blocks=blocks, threads=threads)
    (buffer,), at = kernel.arguments, kernel.position()
    kernel.store(kernel.load(buffer, kernel.add("arith.addi", at, shift)), buffer, kernel.add("arith.addi", at, 1))
    assert emulate(kernel.finish(), 10)[0][1:9].tolist() != list(range(shift, shift + 8))


def test_broken_promises_about_arguments():
    device = device_named("emulator")
    kernel, memory = elementwise("arith.addf", ["f32", "f32"], "f32", 4), device.allocate(64)
    first, second = memory.view(0, 16), memory.view(16, 16)
    bind(kernel, [first, first, second], device)()
    with pytest.raises(DeviceFailure, match="arguments 1 and 2 overlap"):
        bind(kernel, [first, second, second], device)
    with pytest.raises(DeviceFailure, match="argument 2 is not aligned to 16"):
        bind(kernel, [first, second, memory.view(36, 16)], device)
    with pytest.raises(DeviceFailure, match="takes 3 buffers"):
        bind(kernel, [first], device)


def load(kernel, change=lambda text: text):
    files = {"kernels/kernel.ll": change(backends.llvm_ir(kernel, TARGETS["sm_90"])).encode()}
    return device_named("emulator").load_kernel(files, "kernels/kernel.cubin", "kernel")


@pytest.mark.parametrize(
    ("compiled_for", "blocks", "threads", "shared", "message"),
    [
        (2048, 1, 2048, 1, "1 to 1024 threads"),
        (64, 1, 32, 1, "compiled for 64 threads"),
        (48, 1, 48, 1, "whole warps"),
        (32, 0, 32, 1, "blocks, not 0"),
        (32, 2**31, 32, 1, "blocks, not 2147483648"),
        (32, 1, 32, 49153, "at most 49152 bytes of shared memory"),
    ],
)
def test_launch_limits(compiled_for, blocks, threads, shared, message):
    kernel = Kernel(threads=compiled_for)
    kernel.shared("i8", shared)
    kernel.shuffle(kernel.thread(), 1)
    with pytest.raises(DeviceFailure, match=message):
        device_named("emulator").launch(load(kernel.finish()), Launch((blocks, 1, 1), (threads, 1, 1), 0, ()))


@pytest.mark.parametrize(("old", "new"), [("ptx_kernel", ""), ("tid.x", "clock"), ("fadd", "fad"), ("%arg0,", "%x,")])
def test_damaged_ir_is_a_bad_bundle(old, new):
    with pytest.raises(BadBundle, match="LLVM IR of kernel"):
        load(row_sums(1, 128), lambda text: text.replace(old, new, 1))


@pytest.mark.parametrize(
    ("stride", "lanes", "read", "used", "moved", "wide"),
    [(1, 4, 1024, 2048, 2048, 2048), (1, 0, 256, 512, 512, 0), (8, 0, 256, 512, 2304, 0), (0, 0, 8, 264, 320, 0)],
)
def test_traffic(stride, lanes, read, used, moved, wide):
    kernel = copy_from(lambda kernel, at: kernel.add("arith.muli", at, stride), lanes, 512, threads=64)
    with device_named("emulator").counting_traffic() as launches:
        emulate(kernel, 512, 512)
    assert [(t.read, t.used, t.moved, t.wide) for t in launches] == [([read, 0], used, moved, wide)]


def test_traffic_tells_the_turns_of_a_loop_apart():
    with device_named("emulator").counting_traffic() as launches:
        emulate(row_sums(3, 512), 3 * 512, 3)
    assert (launches[0].read[0], launches[0].moved) == (3 * 2048, 3 * 2048 + 3 * 32)
