"""The `fft` ops."""

import math
from typing import NamedTuple

from hlod_ir.diagnostics import require
from hlod_ir.types import strides_of
from hlod_runtime.devices.base import FftPlan
from hlod_runtime.devices.calls import Fft
from hlod_runtime.enums import choice
from hlod_runtime.program import memory
from hlod_runtime.program.binder import Binder, Fields, Handler

_TYPES = {
    "CUFFT_C2C": ("c64", "c64"),
    "CUFFT_R2C": ("f32", "c64"),
    "CUFFT_C2R": ("c64", "f32"),
    "CUFFT_Z2Z": ("c128", "c128"),
    "CUFFT_D2Z": ("f64", "c128"),
    "CUFFT_Z2D": ("c128", "f64"),
}
_IS_INVERSE = {"CUFFT_FORWARD": False, "CUFFT_INVERSE": True}


class _Handle(NamedTuple):
    fft: Fft
    plan: FftPlan | None  # None where there is nothing to transform


def _create(binder: Binder, op: Fields) -> _Handle:
    require(1 <= len(op.dims) <= 3 and min(op.batch, *op.dims) >= 0, "it takes a batch and 1 to 3 lengths")
    fft = Fft(*choice(op.type, _TYPES), op.batch, tuple(op.dims))
    if not fft.size:
        return _Handle(fft, None)
    for dtype, strides in ((fft.source_dtype, op.in_strides), (fft.target_dtype, op.out_strides)):
        require(tuple(strides) == strides_of(fft.shape(dtype)), f"{strides} are not the strides of a packed array")
    return _Handle(fft, binder.once(fft, lambda: binder.device.plan_fft(fft)))


def _execute(binder: Binder, op: Fields) -> None:
    fft, plan = op.fft
    if plan is None:
        memory.clear(binder, op.target)
        return
    source = op.source.holding(math.prod(fft.shape(fft.source_dtype)), fft.source_dtype)
    target = op.target.holding(math.prod(fft.shape(fft.target_dtype)), fft.target_dtype)
    fits = op.workspace.size >= plan.workspace_bytes
    workspace = op.workspace if fits else binder.device.workspace(plan.workspace_bytes)
    binder.enqueue(plan.bind(source, target, workspace, choice(op.direction, _IS_INVERSE)))


HANDLERS: dict[str, Handler] = {
    "tfrt_gpu.fft.create": _create,
    "tfrt_gpu.fft.get_workspace_size": lambda binder, op: op.fft.plan.workspace_bytes if op.fft.plan else 0,
    "tfrt_gpu.fft.execute": _execute,
}
