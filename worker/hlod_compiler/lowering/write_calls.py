"""Writes the LMHLO ops that a library or the runtime carries out."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from hlod_compiler.hlo import custom_calls
from hlod_compiler.hlo.attributes import ConvConfig, DotDimensions, GemmConfig
from hlod_compiler.hlo.backend_config import flag
from hlod_compiler.hlo.graph import Instruction
from hlod_compiler.hlo.shapes import Shape, tuple_of
from hlod_compiler.lowering.mhlo_attributes import dense_integers, dense_rows, precision_config, write_attributes
from hlod_compiler.lowering.write_kernels import scalar_region
from hlod_ir.attributes import Dense, Enum, Struct
from hlod_ir.core import Op, Value
from hlod_ir.dialects.lmhlo import TOKEN
from hlod_ir.types import I32, INDEX, vector

_CONVOLUTIONS = {
    custom_calls.CONV_FORWARD: "conv_forward",
    custom_calls.CONV_BACKWARD_INPUT: "conv_backwardinput",
    custom_calls.CONV_BACKWARD_FILTER: "conv_backwardfilter",
    custom_calls.CONV_FUSED: "conv_forward_fused",
}
_ACTIVATIONS = {"BIAS": "None", "BIAS_RELU": "Relu", "BIAS_GELU": "Gelu"}
_DIMENSION_ATTRS = {
    "all-gather": "all_gather_dimension",
    "reduce-scatter": "scatter_dimension",
    "all-to-all": "split_dimension",
}


class Call(NamedTuple):
    instruction: Instruction
    inputs: Sequence[Value]
    outputs: Sequence[Value]
    shapes: Sequence[Shape]  # of the inputs and then the outputs

    def op(self, name: str | None = None, /, **attrs: Any) -> Op:
        """Makes the call's op, which is named after the instruction unless it is given a name."""
        name = name or f"lmhlo.{self.instruction.opcode.replace('-', '_')}"
        present = {key: value for key, value in attrs.items() if value is not None}
        return Op(name, [*self.inputs, *self.outputs], attrs=present, location=self.instruction.location)


def _gemm(call: Call) -> Op:
    config: GemmConfig = call.instruction.attrs["backend_config"]
    names = (f"{name.replace('batch', 'batching')}_dimensions" for name in DotDimensions._fields)
    numbers = {name: dimensions for name, dimensions in zip(names, config.dimensions, strict=True) if dimensions}
    attrs = {
        "dot_dimension_numbers": Struct("mhlo.dot", numbers),
        "alpha_real": float(config.alpha.real),
        "alpha_imag": float(config.alpha.imag),
        "algorithm": config.algorithm,
        "precision_config": precision_config(config.precision) or None,
    }
    call = call._replace(outputs=call.outputs[:1])  # the runtime has its own scratch
    if config.epilogue != "DEFAULT":
        lhs, rhs, *addend, bias = call.inputs
        attrs |= {"beta": float(config.beta), "activation_mode": _activation(_ACTIVATIONS[config.epilogue])}
        return call._replace(inputs=[lhs, rhs, bias, *addend]).op("lmhlo_gpu.gemm_bias_activation", **attrs)
    if config.beta:
        return call.op("lmhlo_gpu.gemm_bias", beta=float(config.beta), **attrs)
    return call.op("lmhlo_gpu.gemm", **attrs)


def _convolution(call: Call) -> Op:
    given, count = call.instruction.attrs, len(call.inputs)
    config: ConvConfig = given["backend_config"]
    name, attrs = _CONVOLUTIONS[given["custom_call_target"]], write_attributes("convolution", given)
    precisions = attrs["precision_config"]
    attrs["precision_config"] = (precisions + precisions[:1] * count)[:count]
    if count > 2:
        attrs["activation_mode"] = _activation("Relu" if config.relu else "None")
    if count > 3:
        name, attrs["side_input_scale"] = f"{name}_with_side_input", float(config.side_input_scale)
    backend = {
        "algorithm": config.algorithm,
        "tensor_ops_enabled": config.tensor_ops,
        "knob_ids": [knob for knob, _ in config.knobs],
        "knob_values": [value for _, value in config.knobs],
        "is_cudnn_frontend": True,
        "workspace_size": call.shapes[-1].nbytes,
        "operand_0_layout": call.shapes[0].minor_to_major,
        "operand_1_layout": call.shapes[1].minor_to_major,
        "result_layout": call.shapes[count].minor_to_major,
    }
    attrs["backend_config"] = Struct("lmhlo_gpu.convolution_backend_config", backend)
    return call.op(f"lmhlo_gpu.{name}", result_scale=float(config.scale), **attrs)


def _activation(name: str) -> Enum:
    return Enum("lmhlo_gpu", "activation", name)


def _cholesky(call: Call) -> Op:
    config = call.instruction.attrs["backend_config"]
    return call.op("lmhlo_gpu.cholesky", is_lower=flag(config, "lower", False))


def _custom_call(call: Call) -> Op:
    op = call.instruction
    if own_op := _TARGETS.get(op.attrs["custom_call_target"]):
        return own_op(call)
    sizes = dense_integers((len(call.inputs), len(call.outputs)), I32)
    return call.op(
        call_target_name=op.attrs["custom_call_target"],
        backend_config=op.attrs["backend_config"],
        has_side_effect=op.attrs["custom_call_has_side_effect"],
        operand_segment_sizes=Dense(vector(2, I32), sizes.data),
        target_arg_mapping=_target_arg_mapping(op),
    )


def _target_arg_mapping(op: Instruction) -> Struct | None:
    """Says where a call's buffers stand among its operands and results, if some of those are tokens and have none."""
    arguments, results = list(tuple_of(operand.shape for operand in op.operands).leaves()), list(op.shape.leaves())
    if all(leaf.is_array for leaf in arguments + results):
        return None
    fields = {
        "num_args": len(arguments),
        "num_results": len(results),
        "args_to_target_args": [position for position, leaf in enumerate(arguments) if leaf.is_array],
        "results_to_target_results": [position for position, leaf in enumerate(results) if leaf.is_array],
    }
    return Struct("lmhlo.custom_call_target_arg_mapping", fields)


def _fft(call: Call) -> Op:
    attrs = call.instruction.attrs
    return call.op(fft_length=dense_integers(attrs["fft_length"]), fft_type=Enum("mhlo", "fft_type", attrs["fft_type"]))


def _triangular_solve(call: Call) -> Op:
    attrs, layouts = call.instruction.attrs, (dense_integers(shape.minor_to_major, INDEX) for shape in call.shapes)
    return call.op(
        **dict(zip(("layout_a", "layout_b", "layout_output"), layouts, strict=True)),
        **{name: attrs[name] for name in ("left_side", "lower", "unit_diagonal")},
        transpose_a=Enum("mhlo", "transpose", attrs["transpose_a"]),
    )


def _collective(call: Call, name: str | None = None) -> Op:
    opcode, attrs = call.instruction.opcode, call.instruction.attrs
    width = max(map(len, attrs["replica_groups"]), default=0)
    groups = [(*group, *[-1] * (width - len(group))) for group in attrs["replica_groups"]]
    op = call.op(
        name,
        replica_groups=dense_rows(groups, width),
        channel_id=_channel(call),
        constrain_layout=attrs["constrain_layout"],
        use_global_device_ids=attrs["use_global_device_ids"],
    )
    if attrs.get("dimensions"):
        op.attrs[_DIMENSION_ATTRS[opcode]] = attrs["dimensions"][0]
    op.regions = [scalar_region(combiner) for combiner in call.instruction.callees]
    return op


def _start_reduction(call: Call) -> Op:
    op = _collective(call, "lmhlo_gpu.all_reduce_start")
    op.results = [Value(TOKEN, op)]
    return op


def _permute(call: Call) -> Op:
    pairs = dense_rows(call.instruction.attrs["source_target_pairs"], 2)
    return call.op(source_target_pairs=pairs, channel_id=_channel(call))


def _channel(call: Call) -> Struct | None:
    handle = call.instruction.attrs["channel_id"]
    return None if handle is None else Struct("mhlo.channel_handle", {"handle": handle, "type": 0})


def _feed(call: Call) -> Op:
    op, dynamic = call.instruction, [list(shape.dynamic) for shape in call.shapes]
    return call.op(config=op.attrs[f"{op.opcode}_config"], dynamic_dimensions=dynamic if any(dynamic) else None)


_TARGETS: dict[str, Callable[[Call], Op]] = {
    **dict.fromkeys((custom_calls.GEMM, custom_calls.GEMM_EPILOGUE), _gemm),
    **dict.fromkeys(_CONVOLUTIONS, _convolution),
    custom_calls.CHOLESKY: _cholesky,
}
CALLS: dict[str, Callable[[Call], Op]] = {
    "custom-call": _custom_call,
    "fft": _fft,
    "triangular-solve": _triangular_solve,
    **dict.fromkeys(("all-reduce", "all-gather", "reduce-scatter", "all-to-all"), _collective),
    "all-reduce-start": _start_reduction,
    "collective-permute": _permute,
    **dict.fromkeys(("infeed", "outfeed"), _feed),
    "rng-get-and-update-state": lambda call: call.op(delta=call.instruction.attrs["delta"]),
    **dict.fromkeys(("replica-id", "partition-id"), Call.op),
}
