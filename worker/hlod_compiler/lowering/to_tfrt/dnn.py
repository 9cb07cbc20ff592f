"""Lowers convolutions to cuDNN. A function of its own builds each distinct plan, and `tfrt.once` calls it."""

from typing import Any

from hlod_compiler.hlo.attributes import WindowDimension
from hlod_compiler.hlo.strided import Strided
from hlod_compiler.lowering.fields import allows_tf32, integer_list, keyword, library_type, shape_of
from hlod_compiler.lowering.library_ops.convolution import CONVOLUTIONS, Convolution, read_convolution
from hlod_compiler.lowering.to_tfrt.blas import scale_in_place
from hlod_compiler.lowering.to_tfrt.builder import Emitter, FunctionBuilder, Lowering
from hlod_ir.attributes import Struct
from hlod_ir.core import Op, Value
from hlod_ir.diagnostics import require

_TYPES = {
    "f16": "CUDNN_DATA_HALF",
    "bf16": "CUDNN_DATA_BFLOAT16",
    "f32": "CUDNN_DATA_FLOAT",
    "f64": "CUDNN_DATA_DOUBLE",
}
_FORWARD = 10  # and the others of cudnnBackendDescriptorType_t:
_BACKWARD = {"lmhlo_gpu.conv_backwardfilter": 11, "lmhlo_gpu.conv_backwardinput": 12}
_ACTIVATIONS = {"Relu": 1, "None": 5}  # cudnnActivationMode_t


def _convolution(f: FunctionBuilder, op: Op) -> None:
    convolution = read_convolution(op)
    attrs, scale = _plan_attributes(op, convolution), op.attrs["result_scale"]
    if convolution.x.shape.dtype == "f32" and f.program.tf32 and allows_tf32(op):
        attrs["allow_tf32"] = True
    bias, side_input = convolution.bias, convolution.side_input
    kind = "fused_convolution" if bias else "convolution"
    scales = (scale, op.attrs["side_input_scale"] if side_input else 0.0) if bias else ()

    def build(planner: Emitter, dnn: Value) -> Value:
        constants = [planner.shared_constant("f64", number) for number in scales]
        return planner.value(f"tfrt_gpu.dnn.build_{kind}", dnn, *constants, **attrs)

    handle = f.from_context("tfrt_gpu.dnn.create")
    plan = f.once(f"get_{op.name.removeprefix('lmhlo_gpu.')}_plan", handle, build, repr((attrs, scales)))
    x, y, w = convolution.x.buffer, convolution.y.buffer, convolution.w.buffer
    operands = [x, y, w, *([side_input or y, bias] if bias else []), convolution.scratch]
    f.effect(f"tfrt_gpu.dnn.run_{kind}", handle, f.stream, plan, *f.buffers(operands))
    if not bias and scale != 1:
        scale_in_place(f, convolution.written.buffer, scale)


def _plan_attributes(op: Op, convolution: Convolution) -> dict[str, Any]:
    window = convolution.window
    tensors = convolution.x, convolution.w, convolution.y
    orders = convolution.labels.orders()
    x, w, y = (Strided.of(tensor.shape).transposed(order) for tensor, order in zip(tensors, orders, strict=True))
    mode = "CUDNN_CONVOLUTION" if window[0].reversed else "CUDNN_CROSS_CORRELATION"
    if len(window) == 1:  # cuDNN has no such convolutions, so the image becomes one row of a 2-D one
        window, x, w, y = (WindowDimension(), *window), _as_row(x), _as_row(w), _as_row(y)
    attrs = {
        "input_type": _cudnn_type(convolution.x.buffer),
        "output_type": _cudnn_type(convolution.y.buffer),
        **_tensor("x", x),
        **_tensor("w", w),
        **_tensor("y", y),
        "mode": mode,
        "rank": len(window),
        "dilation": [part.dilation for part in window],
        "padding": [part.low for part in window],
        "stride": [part.stride for part in window],
        "operation": _BACKWARD.get(op.name, _FORWARD),
        **_engine(op.attrs["backend_config"]),
    }
    if convolution.bias:
        ones, features = (1,) * len(window), convolution.bias.type.size
        attrs |= _tensor("bias", Strided((1, features, *ones), (features, 1, *ones)))
        attrs |= {
            "bias_type": _cudnn_type(convolution.bias),
            "activation": keyword(op, "activation_mode", _ACTIVATIONS),
        }
    return attrs


def _as_row(tensor: Strided) -> Strided:
    (*leading, width), (*strides, step) = tensor
    return Strided((*leading, 1, width), (*strides, width * step, step))


def _tensor(name: str, tensor: Strided) -> dict[str, list[int]]:
    return {f"{name}_dims": list(tensor.dims), f"{name}_strides": list(tensor.strides)}


def _engine(config: Struct) -> dict[str, Any]:
    engine = config.fields.get("algorithm", -1)
    ids, values = integer_list(config, "knob_ids"), integer_list(config, "knob_values")
    require(type(engine) is int and engine >= -1, "the algorithm must be an engine's number, or -1 for none")
    require(len(ids) == len(values), f"there are {len(ids)} knob_ids, but {len(values)} knob_values")
    return {"engine": engine, "knob_ids": list(ids), "knob_values": list(values)}


def _cudnn_type(buffer: Value) -> str:
    return library_type(shape_of(buffer).dtype, _TYPES, "cuDNN")


LOWERINGS: dict[str, Lowering] = dict.fromkeys(CONVOLUTIONS, _convolution)
