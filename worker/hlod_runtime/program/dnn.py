"""The `dnn` ops."""

from typing import NamedTuple

from hlod_ir.diagnostics import require
from hlod_runtime.devices.convolution import Convolution
from hlod_runtime.devices.engines import Plan
from hlod_runtime.plans.convolution import CONVOLUTION_SECONDS, TunableConvolution
from hlod_runtime.plans.written import written_engine
from hlod_runtime.problems import CONVOLUTION_OPS, read_convolution
from hlod_runtime.program import memory
from hlod_runtime.program.binder import Binder, Fields, Handler, nothing


class _Handle(NamedTuple):
    convolution: Convolution
    plan: Plan | None  # None for an empty convolution


def _build(binder: Binder, op: Fields) -> _Handle:
    convolution = read_convolution(op.op)
    if convolution.empty:
        return _Handle(convolution, None)
    written = written_engine(op.op, binder.context.bundle.manifest, binder.device)
    tunable = TunableConvolution(binder.device, convolution)
    return _Handle(convolution, binder.context.plans.find_or_tune(tunable, CONVOLUTION_SECONDS, written).plan)


def _run(binder: Binder, op: Fields) -> None:
    convolution, plan = op.plan
    require(bool(convolution.bias) == hasattr(op, "bias"), "its plan is for the other kind of convolution")
    buffers = {name: getattr(op, name).view(0, tensor.nbytes) for name, tensor in convolution.tensors.items()}
    if plan is None:
        memory.clear(binder, buffers[convolution.written])
    else:
        binder.enqueue(plan.bind(buffers, binder.device.workspace(plan.workspace_bytes)))


HANDLERS: dict[str, Handler] = {
    "tfrt_gpu.dnn.create": nothing,
    **dict.fromkeys(CONVOLUTION_OPS, _build),
    "tfrt_gpu.dnn.run_convolution": _run,
    "tfrt_gpu.dnn.run_fused_convolution": _run,
}
