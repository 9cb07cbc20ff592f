"""The custom calls that hlod knows. A target resolves against this table and nothing else."""

import json
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from hlod_compiler.hlo.attributes import ConvConfig, DotDimensions, GemmConfig
from hlod_compiler.hlo.graph import Instruction
from hlod_compiler.hlo.rules import numerics, reductions
from hlod_compiler.hlo.rules.checks import check_call, check_same, declared, declared_array, shapes
from hlod_compiler.hlo.shapes import Shape, tuple_of
from hlod_ir.diagnostics import Fault, require

GEMM = "__cublas$gemm"
GEMM_EPILOGUE = "__cublas$lt$matmul"
TRIANGULAR_SOLVE = "__cublas$triangularSolve"
CHOLESKY = "__cusolver$cholesky"
CONV_FORWARD = "__cudnn$convForward"
CONV_BACKWARD_INPUT = "__cudnn$convBackwardInput"
CONV_BACKWARD_FILTER = "__cudnn$convBackwardFilter"
CONV_FUSED = "__cudnn$convBiasActivationForward"
CONVOLUTIONS = (CONV_FORWARD, CONV_BACKWARD_INPUT, CONV_BACKWARD_FILTER, CONV_FUSED)
ANNOTATIONS = ("Sharding", "xla.sdy.FuncResultSharding", "LayoutConstraint", "annotate_device_placement")
THREEFRY = ("cu_threefry2x32", "cu_threefry2x32_ffi")
_EPILOGUES = ("DEFAULT", "RELU", "GELU", "BIAS", "BIAS_RELU", "BIAS_GELU")


def _gemm_config(fields: dict[str, Any]) -> GemmConfig:
    numbers = fields["dot_dimension_numbers"]
    algorithm = fields.get("selected_algorithm")
    config = GemmConfig(
        DotDimensions(*(tuple(map(int, numbers.get(f"{name}_dimensions", ()))) for name in DotDimensions._fields)),
        complex(float(fields.get("alpha_real", 1)), float(fields.get("alpha_imag", 0))),
        float(fields.get("beta", 0)),
        None if algorithm is None else int(algorithm),
        tuple(map(_precision, fields.get("precision_config", {}).get("operand_precision", ()))),
        fields.get("epilogue", "DEFAULT"),
    )
    require(config.epilogue in _EPILOGUES, f"the epilogue must be one of {', '.join(_EPILOGUES)}")
    return config


def _precision(name: str) -> str:
    return ("default", "high", "highest")[("DEFAULT", "HIGH", "HIGHEST").index(name)]


def _conv_config(fields: dict[str, Any]) -> ConvConfig:
    algorithm, activation = fields.get("algorithm", {}), str(fields.get("activation_mode", "0"))
    require(activation in ("0", "kNone", "2", "kRelu"), f"activation_mode {activation} is neither none nor ReLU")
    return ConvConfig(
        float(fields.get("conv_result_scale", 1)),
        float(fields.get("side_input_scale", 0)),
        activation in ("2", "kRelu"),
        int(algorithm.get("algo_id", -1)),
        algorithm.get("math_type") == "TENSOR_OP_MATH",
        tuple(sorted((int(knob), int(value)) for knob, value in algorithm.get("tuning_knobs", {}).items())),
    )


def config_text(config: str | GemmConfig | ConvConfig) -> str:
    """The inverse of `read_config`."""
    if isinstance(config, str):
        return config
    fields: dict[str, Any]
    if isinstance(config, GemmConfig):
        fields = {
            "alpha_real": config.alpha.real,
            "alpha_imag": config.alpha.imag,
            "beta": config.beta,
            "dot_dimension_numbers": {f"{name}_dimensions": dims for name, dims in config.dimensions._asdict().items()},
            "precision_config": {"operand_precision": [precision.upper() for precision in config.precision]},
            "selected_algorithm": config.algorithm,
            "epilogue": config.epilogue,
        }
    else:
        math_type = "TENSOR_OP_MATH" if config.tensor_ops else "DEFAULT_MATH"
        fields = {
            "algorithm": {"algo_id": config.algorithm, "math_type": math_type, "tuning_knobs": dict(config.knobs)},
            "conv_result_scale": config.scale,
            "side_input_scale": config.side_input_scale,
            "activation_mode": "kRelu" if config.relu else "kNone",
        }
    return json.dumps(fields)


def read_config(target: str, text: str) -> str | GemmConfig | ConvConfig:
    if target not in (GEMM, GEMM_EPILOGUE, *CONVOLUTIONS):
        return text
    try:
        fields = json.loads(text or "{}")
        if target in CONVOLUTIONS:
            return _conv_config(fields.get("cudnn_conv_backend_config", fields))
        return _gemm_config(fields.get("gemm_backend_config", fields))
    except (ValueError, KeyError, TypeError, AttributeError, OverflowError, RecursionError) as error:
        raise Fault(f"the backend_config of {target} cannot be read: {error!r}") from None


def flag(config: str, name: str, default: bool) -> bool:
    """A switch in a backend_config, which is JSON from XLA and an MLIR dictionary from JAX."""
    found = re.search(rf"\b{name}\"?\s*[:=]\s*(true|false)", config)
    return found[1] == "true" if found else default


# Shape rules. The sizes in a gemm or a convolution are checked on its LMHLO op, which users may also write.


def _array_operands(op: Instruction, *counts: int) -> list[Shape]:
    target, operands = op.attrs["custom_call_target"], shapes(op)
    require(len(operands) in counts, f"{target} takes {' or '.join(map(str, counts))} operands, not {len(operands)}")
    require(all(operand.is_array for operand in operands), f"{target} takes arrays")
    return operands


def _result_and_scratch(op: Instruction) -> Shape:
    parts = declared(op).elements
    require(len(parts) == 2 and all(part.is_array for part in parts), "this call gives (result, scratch)")
    return declared(op)


def _gemm(op: Instruction) -> Shape:
    config = op.attrs["backend_config"]
    _array_operands(op, 2 + (config.beta != 0) + config.epilogue.startswith("BIAS"))
    return declared(op) if op.shape.is_array else _result_and_scratch(op)


def _convolution(op: Instruction) -> Shape:
    _array_operands(op, *((3, 4) if op.attrs["custom_call_target"] == CONV_FUSED else (2,)))
    require(op.attrs["dim_labels"], "a convolution needs dim_labels")
    return _result_and_scratch(op)


def _cholesky(op: Instruction) -> Shape:
    (a,), parts = _array_operands(op, 1), declared(op).elements
    numerics.check_square(a)
    require(len(parts) == 3 and parts[1].is_array, f"{CHOLESKY} gives (factor, scratch, info)")
    return tuple_of((a, parts[1], Shape("s32", a.dims[:-2])))


def solve_options(config: str) -> dict[str, Any]:
    """The attributes of the `triangular-solve` that a call stands for."""
    transpose = re.search(r'"(TRANSPOSE|ADJOINT)"', config)
    switches = {name: flag(config, name, False) for name in ("left_side", "lower", "unit_diagonal")}
    return {**switches, "transpose_a": transpose[1] if transpose else "NO_TRANSPOSE"}


def _triangular_solve(op: Instruction) -> Shape:
    require(_array_operands(op, 2)[0].kind in ("float", "complex"), f"{TRIANGULAR_SOLVE} takes floats")
    solution = numerics.triangular_solve(op.copy(op.operands, **solve_options(op.attrs["backend_config"])))
    return tuple_of((solution, _result_and_scratch(op).elements[1]))


def _solver(op: Instruction) -> Shape:
    target = op.attrs["custom_call_target"]
    operands = _array_operands(op, 2 if target == "cusolver_orgqr_ffi" else 1)
    config = op.attrs["backend_config"]
    return numerics.solver_results(target, operands, flag(config, "full_matrices", True), declared(op))


def _permutation(op: Instruction) -> Shape:
    (pivots,), result = _array_operands(op, 1), declared(op)
    sound = pivots.dtype == "s32" and pivots.rank == result.rank > 0 and pivots.dims[-1] <= result.dims[-1]
    require(sound, f"{pivots} are not the pivots of a permutation {result}")
    return Shape("s32", (*pivots.dims[:-1], result.dims[-1]))


def _top_k(op: Instruction) -> Shape:
    (operand,), values = _array_operands(op, 1), next(declared(op).leaves(), op.shape)
    for comparator in op.attrs["called_computations"][:1]:
        dtypes = [operand.dtype, operand.dtype, "s32", "s32"][: max(len(comparator.parameters), 2)]
        check_call("comparator", comparator, map(Shape, dtypes), Shape("pred"))
    return reductions.top(operand, (0, *values.dims)[-1])


def _slice_to_dynamic(op: Instruction) -> Shape:
    data, *sizes = _array_operands(op, op.shape.rank + 1)
    require(all(size == Shape("s32") for size in sizes), "SliceToDynamic takes an array, and an s32[] a dimension")
    return data


def _pad_to_static(op: Instruction) -> Shape:
    (data,) = _array_operands(op, 1)
    return tuple_of((data, *[Shape("s32")] * data.rank))


def _threefry(op: Instruction) -> Shape:
    operands = _array_operands(op, 4)
    check_same("the keys and the counters", [Shape("u32", operands[0].dims), *operands])
    return tuple_of(operands[:2])


def _allocation(op: Instruction) -> Shape:
    _array_operands(op, 0)
    return declared_array(op)


def _annotation(op: Instruction) -> Shape:
    require(len(op.operands) == 1, "an annotation takes one operand")
    return op.operands[0].shape.plain


class CustomCall(NamedTuple):
    rule: Callable[[Instruction], Shape]
    runs_as: str


SOLVERS = {
    "cusolver_potrf_ffi": "Cholesky factor",
    "cusolver_getrf_ffi": "LU factors",
    "cusolver_geqrf_ffi": "QR reflectors",
    "cusolver_orgqr_ffi": "Q from reflectors",
    "cusolver_syevd_ffi": "Hermitian eigenvectors",
    "cusolver_gesvdj_ffi": "SVD",
    "cusolver_gesvd_ffi": "SVD",
}
CUSTOM_CALLS = {
    GEMM: CustomCall(_gemm, "cuBLAS"),
    GEMM_EPILOGUE: CustomCall(_gemm, "cuBLASLt"),
    TRIANGULAR_SOLVE: CustomCall(_triangular_solve, "cuBLAS"),
    **dict.fromkeys(CONVOLUTIONS, CustomCall(_convolution, "cuDNN")),
    CHOLESKY: CustomCall(_cholesky, "cuSOLVER: Cholesky factor"),
    **{target: CustomCall(_solver, f"cuSOLVER: {gives}") for target, gives in SOLVERS.items()},
    "cu_lu_pivots_to_permutation": CustomCall(_permutation, "one kernel"),
    **dict.fromkeys(THREEFRY, CustomCall(_threefry, "elementwise ops")),
    "AllocateBuffer": CustomCall(_allocation, "zeros"),
    "TopK": CustomCall(_top_k, "a sort"),
    "SliceToDynamic": CustomCall(_slice_to_dynamic, "copies"),
    "PadToStatic": CustomCall(_pad_to_static, "copies"),
    **dict.fromkeys(ANNOTATIONS, CustomCall(_annotation, "nothing")),
}


def custom_call(op: Instruction) -> Shape:
    """A call that we do not know lowers as far as LMHLO, as it is declared."""
    known = CUSTOM_CALLS.get(op.attrs["custom_call_target"])
    return known.rule(op) if known else declared(op)


def why_unknown(target: str) -> str:
    if target.startswith("lapack_"):
        advice = (
            "JAX calls LAPACK when it lowers for a CPU. Lower for cuda, which needs no GPU: "
            'jax.jit(f).trace(*args).lower(lowering_platforms=("cuda",)).as_text("hlo")'
        )
    elif target in ("cusparse_gtsv2_ffi", "cu_cholesky_update_ffi", "cusolver_syrk_ffi"):
        advice = 'JAX writes the same in plain ops under .lower(lowering_platforms=("tpu",))'
    elif "callback" in target:
        advice = (
            "it calls back into the Python process that made the module. "
            "Remove jax.debug.print, jax.debug.callback, jax.pure_callback and io_callback from the function"
        )
    elif "SPMD" in target or target.startswith("xla.sdy."):
        advice = "it comes from shard_map. Lower the function for one device, or with jax.pmap for replicas"
    else:
        advice = "hlod runs only the custom calls in its own table, which docs/ops.md lists"
    return f"the custom call {target!r} is not supported: {advice}"
