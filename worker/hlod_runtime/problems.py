"""The problems that need plans, read from a program's ops. The compiler lists them, and the runtime solves them."""

from typing import Any

from hlod_ir.core import Op

CUDNN_DTYPES = {
    "CUDNN_DATA_HALF": "f16",
    "CUDNN_DATA_BFLOAT16": "bf16",
    "CUDNN_DATA_FLOAT": "f32",
    "CUDNN_DATA_DOUBLE": "f64",
}
CONVOLUTION_KINDS = {10: "forward", 11: "backward_filter", 12: "backward_input"}
_RELU = 1


def convolution_problem(build: Op) -> dict[str, Any]:
    """What a `build_convolution` or `build_fused_convolution` op asks a plan for, as the API spells it."""
    attrs, fused = build.attrs, "bias_dims" in build.attrs
    side_input_scale = build.operands[2].op if fused else None

    def tensor(name: str, type_field: str) -> dict[str, Any]:
        dims, strides = list(attrs[f"{name}_dims"]), list(attrs[f"{name}_strides"])
        return {"dtype": CUDNN_DTYPES[attrs[type_field]], "dims": dims, "strides": strides}

    return {
        "kind": CONVOLUTION_KINDS[attrs["operation"]],
        "x": tensor("x", "input_type"),
        "w": tensor("w", "input_type"),
        "y": tensor("y", "output_type"),
        **{name: list(attrs[name]) for name in ("stride", "padding", "dilation")},
        "reversed": attrs["mode"] == "CUDNN_CONVOLUTION",
        "tf32": attrs.get("allow_tf32", False),
        "bias": fused,
        "side_input": side_input_scale is not None and side_input_scale.attrs["value"] != 0,
        "activation": "relu" if fused and attrs["activation"] == _RELU else "none",
    }
