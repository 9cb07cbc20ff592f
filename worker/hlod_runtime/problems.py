"""Reads the ops of a program that can have a plan. The compiler lists their problems, and the runtime solves them.

A problem is a dictionary, spelled as in the API. It holds all that decides which plan is best, and keys the plan.
"""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from hlod_ir.core import Op
from hlod_ir.diagnostics import Fault, require
from hlod_ir.dialects import operands_of
from hlod_runtime.bundle import TensorSpec
from hlod_runtime.devices.attention import Attention, AttentionKernel, KernelLaunch, StridedTensor
from hlod_runtime.devices.convolution import Convolution, TensorLayout
from hlod_runtime.devices.gemm import TF32, GemmShape
from hlod_runtime.enums import CUDA_TYPES, CUDNN_DTYPES, TRANSPOSES, choice

Problem = dict[str, Any]

CONVOLUTION_OPS = ("tfrt_gpu.dnn.build_convolution", "tfrt_gpu.dnn.build_fused_convolution")
ATTENTION_OP = "tfrt_gpu.dnn.attention"
GEMM_OPS = ("tfrt_gpu.blas.gemm", "tfrt_gpu.blas.gemm.batch", "tfrt_gpu.blas.gemm.epilogue")

CONVOLUTION_KINDS = {10: "forward", 11: "backward_filter", 12: "backward_input"}
COMPUTE_TYPES = {f"CUBLAS_COMPUTE_{name}": name for name in ("32F", "64F", TF32)}
ACTIVATIONS = {
    "CUBLASLT_EPILOGUE_BIAS": "none",
    "CUBLASLT_EPILOGUE_RELU_BIAS": "relu",
    "CUBLASLT_EPILOGUE_GELU_BIAS": "gelu",
}
_IS_REVERSED = {"CUDNN_CROSS_CORRELATION": False, "CUDNN_CONVOLUTION": True}
_IS_RELU = {1: True, 5: False}


def problems_in(program: Op) -> list[Problem]:
    """Returns the distinct problems of a program's convolutions, GEMMs and attention, in the order of its text."""
    problems = filter(None, map(problem_of, program.walk()))
    return list({problem_key(problem): problem for problem in problems}.values())


def problem_of(op: Op) -> Problem | None:
    """Returns what the op's plan is for, or None if it takes no plan."""
    match work_of(op):
        case Convolution() as convolution:
            return convolution_problem(convolution)
        case GemmShape() as gemm:
            return gemm_problem(gemm)
        case AttentionKernel() as kernel:
            return attention_problem(kernel)
    return None


def problem_key(problem: Problem) -> str:
    """Returns a string that is equal for equal problems."""
    return json.dumps(problem, sort_keys=True)


def work_of(op: Op) -> Convolution | GemmShape | AttentionKernel | None:
    """Returns the convolution, GEMM or attention that the op describes, unless there is nothing in it to compute.

    An op whose numbers are not constants gives None too. So does an unsound one, which binding the program reports.
    """
    if op.name in CONVOLUTION_OPS:
        with suppress(Fault):
            return None if (convolution := read_convolution(op)).empty else convolution
    elif op.name in GEMM_OPS:
        with suppress(Fault):
            return gemm if (gemm := read_gemm(op.attrs | _constants(op))).has_products else None
    elif op.name == ATTENTION_OP:
        with suppress(Fault):
            return read_attention(op)
    return None


def read_convolution(build: Op) -> Convolution:
    attrs = build.attrs

    def tensor(name: str, type_field: str) -> TensorLayout:
        dims, strides = tuple(attrs[f"{name}_dims"]), tuple(attrs[f"{name}_strides"])
        return TensorLayout(choice(attrs[type_field], CUDNN_DTYPES), dims, strides)

    fused: dict[str, Any] = {}
    if "bias_dims" in attrs:
        fused = _constants(build) | {"bias": tensor("bias", "bias_type"), "relu": choice(attrs["activation"], _IS_RELU)}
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


def read_gemm(fields: Mapping[str, Any]) -> GemmShape:
    """Reads a GEMM from its op's attributes and the values of its scalar operands, by their names."""
    dtype, other = choice(fields["type_a"], CUDA_TYPES), choice(fields["type_b"], CUDA_TYPES)
    require(dtype == other, f"no gemm multiplies {dtype} and {other}")
    extras = {}
    if "count" in fields:
        extras = {"batch": fields["count"], "strides": (fields["stride_a"], fields["stride_b"], fields["stride_c"])}
    elif "epilogue" in fields:
        extras = {"bias": True, "activation": choice(fields["epilogue"], ACTIVATIONS)}
    return GemmShape(
        dtype,
        result_dtype=choice(fields["type_c"], CUDA_TYPES),
        compute=choice(fields["compute"], COMPUTE_TYPES),
        m=fields["m"],
        n=fields["n"],
        k=fields["k"],
        trans_a=choice(fields["trans_a"], TRANSPOSES),
        trans_b=choice(fields["trans_b"], TRANSPOSES),
        ld=(fields["lda"], fields["ldb"], fields["ldc"]),
        alpha=complex(fields["alpha"]),
        beta=complex(fields["beta"]),
        **extras,
    )


def read_attention(op: Op) -> AttentionKernel:
    attrs = op.attrs
    try:
        tensors = {
            name: StridedTensor(each["dtype"], (*each["dims"],), (*each["strides"],))
            for name, each in attrs["tensors"].items()
        }
        launches = {role: KernelLaunch(**fields) for role, fields in attrs["kernels"].items()}
        places = {name: (number, offset) for name, (number, offset) in attrs["places"].items()}
        operands, results = (tuple(map(TensorSpec.parse, attrs[side])) for side in ("operands", "results"))
        # Some releases of cuDNN give the maximum and the total only together, and not beside their logarithm.
        has_either = "maximum" in places or "total" in places
        attention = Attention(
            **{name: tensors[name] for name in "qkvo"},
            scale=attrs["scale"],
            causal=attrs["causal"],
            window=attrs["window"],
            bias=tensors.get("bias"),
            lengths="lengths" in launches,
            statistics=("maximum", "total") if has_either else ("log_sum",) * ("repair" in launches),
        )
        are_placed = all(0 <= places[name][0] < len(operands + results) for name in {*tensors, *places})
        require("own" in launches and are_placed, "it needs a kernel of its own, and an argument for each tensor")
        require(all(x.nbytes > 0 for x in attention.tensors.values()), "its tensors cannot be empty")
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise Fault(f"its attributes cannot be read: {error!r}") from None
    return AttentionKernel(attention, operands, results, places, launches, attrs["digest"], attrs["target"])


def convolution_problem(convolution: Convolution) -> Problem:
    tensors = {"x": convolution.x, "w": convolution.w, "y": convolution.y}
    return {
        "kind": convolution.kind,
        **{name: {"dtype": x.dtype, "dims": list(x.dims), "strides": list(x.strides)} for name, x in tensors.items()},
        **{name: list(getattr(convolution, name)) for name in ("stride", "padding", "dilation")},
        "reversed": convolution.reversed,
        "tf32": convolution.tf32,
        "bias": convolution.bias is not None,
        "side_input": convolution.alpha2 != 0,
        "activation": "relu" if convolution.relu else "none",
    }


def gemm_problem(gemm: GemmShape) -> Problem:
    return {
        "kind": "gemm",
        **{name: getattr(gemm, name) for name in ("dtype", "result_dtype", "m", "n", "k", "batch")},
        "trans_a": gemm.trans_a,
        "trans_b": gemm.trans_b,
        "ld": list(gemm.ld),
        "strides": list(gemm.strides),
        "tf32": gemm.compute == TF32,
        "addend": gemm.beta != 0,
        "bias": gemm.bias,
        "activation": gemm.activation,
    }


def attention_problem(kernel: AttentionKernel) -> Problem:
    attention = kernel.attention
    tensors = {name: getattr(attention, name) for name in ("q", "k", "v", "o", "bias")}
    return {
        "kind": "attention",
        **{n: x and {"dtype": x.dtype, "dims": list(x.dims), "strides": list(x.strides)} for n, x in tensors.items()},
        **{name: getattr(attention, name) for name in ("causal", "window", "lengths")},
        "statistics": "maximum" in attention.statistics,
        "digest": kernel.digest,
        "target": kernel.target,
    }


def _constants(op: Op) -> dict[str, Any]:
    """Returns the values of the op's sizes and scales, by their names."""
    values = {}
    for name, operand in operands_of(op).items():
        if operand.type.kind != "opaque":
            if not (operand.op and "value" in operand.op.attrs):
                raise Fault(f"its {name} must be a constant of the same function")
            values[name] = operand.op.attrs["value"]
    return values
