"""The `mem` ops, and the stream."""

import numpy as np

from hlod_ir.diagnostics import require
from hlod_ir.types import I1, I32
from hlod_runtime.devices.calls import Buffer
from hlod_runtime.enums import choice
from hlod_runtime.program.binder import Binder, Fields, Handler, nothing
from hlod_runtime.program.scalars import Variable


def _copy(binder: Binder, op: Fields) -> None:
    target, source = op.target, op.source
    require(target.size == source.size, f"it copies {source.size} bytes to a buffer of {target.size}")
    if target.size and target.address != source.address:
        binder.enqueue(binder.device.copy(target, source), mergeable=not (target.on_host or source.on_host))


def clear(binder: Binder, target: Buffer) -> None:
    if target.size:
        binder.enqueue(binder.device.clear(target))


def zero_if_needed(binder: Binder, buffer: Buffer) -> None:
    """Zeroes a buffer in every run of a program that might otherwise read what an earlier run left there."""
    if binder.context.bundle.manifest.needs_zeroing and buffer.size:
        binder.enqueue(binder.device.clear(buffer), "mem.set")


def _allocate(binder: Binder, op: Fields) -> Buffer:
    buffer = binder.device.blank(binder.device.reserve(op.size))
    zero_if_needed(binder, buffer)
    return buffer


def _allocate_host(binder: Binder, op: Fields) -> Buffer:
    require(op.size >= 0, f"{op.size} is not a size")
    binder.device.budget.take(op.size)
    return binder.device.allocate_host(op.size)


def _upload(binder: Binder, op: Fields) -> Buffer:
    def upload() -> Buffer:
        data = np.frombuffer(binder.file(op.file), np.uint8)
        buffer = binder.device.reserve(data.size)
        binder.device.write(buffer, data)
        return buffer

    return binder.load_once(("upload", op.file), upload)


def _set(binder: Binder, op: Fields) -> None:
    if op.value == 0:
        clear(binder, op.target)
    elif op.target.size >= 4:
        binder.enqueue(binder.device.fill(op.target, op.value))


def _increment(binder: Binder, op: Fields) -> None:
    target, delta, device = op.target, op.delta, binder.device

    def increment() -> None:
        total = (int.from_bytes(device.read(target).data, "little") + delta) % (1 << 8 * target.size)
        device.write(target, np.frombuffer(total.to_bytes(target.size, "little"), np.uint8))

    binder.on_host(increment)


def _load(binder: Binder, op: Fields) -> Variable:
    source = op.buffer.view(0, choice(op.op.result.type, {I1: 1, I32: 4}))
    variable, read = Variable(), binder.device.read

    def load() -> None:
        variable.value = int.from_bytes(read(source).data, "little", signed=True)

    binder.on_host(load)
    return variable


HANDLERS: dict[str, Handler] = {
    "tfrt_gpu.stream.get_context": nothing,
    "tfrt_gpu.stream.synchronize": lambda binder, op: binder.on_host(binder.device.synchronize),
    "tfrt_gpu.allocator.create": nothing,
    "tfrt_gpu.mem.allocate": _allocate,
    "tfrt_gpu.mem.allocate_host": _allocate_host,
    "tfrt_gpu.mem.upload": _upload,
    "tfrt_gpu.mem.view": lambda binder, op: op.buffer.view(op.offset, op.size),
    "tfrt_gpu.mem.copy": _copy,
    "tfrt_gpu.mem.set": _set,
    "tfrt_gpu.mem.increment": _increment,
    "tfrt_gpu.mem.load": _load,
}
