"""Reads and writes a custom call's `backend_config`: XLA's JSON, or the MLIR dictionary that JAX writes."""

import json
import re
from typing import Any

from hlod_compiler.hlo.attributes import ConvConfig, DotDimensions, GemmConfig
from hlod_compiler.hlo.custom_calls import CONVOLUTIONS, GEMM, GEMM_EPILOGUE
from hlod_ir.diagnostics import Fault, require
from hlod_ir.library.record import LibraryCall

_EPILOGUES = ("DEFAULT", "RELU", "GELU", "BIAS", "BIAS_RELU", "BIAS_GELU")


def _gemm_config(fields: dict[str, Any]) -> GemmConfig:
    numbers = fields["dot_dimension_numbers"]
    algorithm = fields.get("selected_algorithm")
    config = GemmConfig(
        DotDimensions(*(tuple(map(int, numbers.get(f"{name}_dimensions", ()))) for name in DotDimensions._fields)),
        complex(float(fields.get("alpha_real", 1)), float(fields.get("alpha_imag", 0))),
        float(fields.get("beta", 0)),
        None if algorithm is None else int(algorithm),
        _precisions(fields.get("precision_config", {})),
        fields.get("epilogue", "DEFAULT"),
    )
    require(config.epilogue in _EPILOGUES, f"the epilogue must be one of {', '.join(_EPILOGUES)}")
    return config


def _precisions(config: dict[str, Any]) -> tuple[str, ...]:
    """Returns the operands' precisions. As on a `dot`, any algorithm but TF32's own forbids TF32."""
    if config.get("algorithm", "ALG_UNSET") not in ("ALG_UNSET", "ALG_DOT_TF32_TF32_F32"):
        return "highest", "highest"
    return tuple(map(_precision, config.get("operand_precision", ())))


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
    """Writes a config as the text that `read_config` reads."""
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
    """Returns the value of a boolean field of the config."""
    found = re.search(rf"\b{name}\"?\s*[:=]\s*(true|false)", config)
    return found[1] == "true" if found else default


def attributes_of(call: LibraryCall, config: str) -> dict[str, int]:
    """Returns the attributes that a library call's record names. Any other field of the config is ignored."""
    attributes = dict(call.attributes)
    for name, default in call.attributes.items():
        if found := re.search(rf"\b{name}\"?\s*[:=]\s*([^\s,}}]*)", config):
            is_flag = isinstance(default, bool)
            sound = re.fullmatch("true|false" if is_flag else r"-?\d{1,18}", found[1])
            require(sound, f"{name} must be {'true or false' if is_flag else 'an integer'}, not {found[1][:80]!r}")
            attributes[name] = found[1] == "true" if is_flag else int(found[1])
    return attributes


def solve_options(config: str) -> dict[str, Any]:
    """Returns the attributes of the `triangular-solve` that a call stands for."""
    transpose = re.search(r'"(TRANSPOSE|ADJOINT)"', config)
    switches = {name: flag(config, name, False) for name in ("left_side", "lower", "unit_diagonal")}
    return {**switches, "transpose_a": transpose[1] if transpose else "NO_TRANSPOSE"}
