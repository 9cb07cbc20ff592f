"""The `dnn` ops."""

from typing import NamedTuple

from hlod_ir.core import Op
from hlod_ir.diagnostics import require
from hlod_runtime.devices.convolution import Convolution, ConvolutionPlan, Engine, Tensor
from hlod_runtime.problems import CONVOLUTION_KINDS, CUDNN_DTYPES, convolution_problem
from hlod_runtime.program import memory
from hlod_runtime.program.binder import Binder, Fields, Handler, choice, nothing

BUILDS = ("tfrt_gpu.dnn.build_convolution", "tfrt_gpu.dnn.build_fused_convolution")
_IS_REVERSED = {"CUDNN_CROSS_CORRELATION": False, "CUDNN_CONVOLUTION": True}
_IS_RELU = {1: True, 5: False}


class _Handle(NamedTuple):
    convolution: Convolution
    plan: ConvolutionPlan | None  # None for an empty convolution


def convolution_of(build: Op) -> Convolution:
    attrs = build.attrs

    def tensor(name: str, type_field: str) -> Tensor:
        dims, strides = tuple(attrs[f"{name}_dims"]), tuple(attrs[f"{name}_strides"])
        return Tensor(choice(attrs[type_field], CUDNN_DTYPES), dims, strides)

    fused = {}
    if "bias_dims" in attrs:
        scales = [scale.op.attrs["value"] for scale in build.operands[1:] if scale.op and "value" in scale.op.attrs]
        require(len(scales) == 2, "its scales must be constants of the same function")
        fused = dict(zip(("alpha", "alpha2"), scales, strict=True))
        fused |= {"bias": tensor("bias", "bias_type"), "relu": choice(attrs["activation"], _IS_RELU)}
    return Convolution(
        choice(attrs["operation"], CONVOLUTION_KINDS),
        x=tensor("x", "input_type"),
        w=tensor("w", "input_type"),
        y=tensor("y", "output_type"),
        stride=tuple(attrs["stride"]),
        padding=tuple(attrs["padding"]),
        dilation=tuple(attrs["dilation"]),
        reversed=choice(attrs["mode"], _IS_REVERSED),
        tf32=attrs.get("allow_tf32", False),
        **fused,
    )


def _build(binder: Binder, op: Fields) -> _Handle:
    convolution = convolution_of(op.op)
    if convolution.empty:
        return _Handle(convolution, None)
    holds = op.engine >= 0 and binder.setting.bundle.manifest.plan_device == binder.device.plan_device
    written = Engine(op.engine, dict(zip(op.knob_ids, op.knob_values, strict=False))) if holds else None
    _, plan = binder.setting.plans.find(binder.device, convolution, convolution_problem(op.op), written)
    return _Handle(convolution, plan)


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
    **dict.fromkeys(BUILDS, _build),
    "tfrt_gpu.dnn.run_convolution": _run,
    "tfrt_gpu.dnn.run_fused_convolution": _run,
}
