"""Modules, their functions, and launches."""

from typing import Any, NamedTuple

from hlod_runtime.devices.calls import Launch
from hlod_runtime.program.binder import Binder, Fields, Handler


class _Kernel(NamedTuple):
    name: str
    loaded: Any


def _load_module(binder: Binder, op: Fields) -> str:
    binder.file(op.file)
    return str(op.file)


def _get_function(binder: Binder, op: Fields) -> _Kernel:
    def load() -> _Kernel:
        return _Kernel(op.name, binder.device.load_kernel(binder.context.bundle.files, op.module, op.name))

    return binder.load_once(("kernel", op.module, op.name), load)


def _launch(binder: Binder, op: Fields) -> None:
    grid, block = (op.grid_x, op.grid_y, op.grid_z), (op.block_x, op.block_y, op.block_z)
    if 0 not in grid:
        launch = Launch(grid, block, op.shared_bytes, tuple(op.arguments))
        binder.enqueue(binder.device.launch(op.function.loaded, launch), op.function.name)


HANDLERS: dict[str, Handler] = {
    "tfrt_gpu.module.load": _load_module,
    "tfrt_gpu.module.get_function": _get_function,
    "tfrt_gpu.function.launch": _launch,
}
