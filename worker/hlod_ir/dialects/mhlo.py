"""mhlo: HLO's ops on tensors, inside the regions of LMHLO ops."""

from typing import Any

from hlod_ir.attributes import ConvDimensions, Dense, Enum, Struct
from hlod_ir.forms import WINDOW_FIELDS, Form

# Ops whose operands and result have one type, which is written once.
_SAME_TYPE = (
    "add subtract multiply divide remainder power atan2 maximum minimum mulhi fma and or xor not negate sign "
    "shift_left shift_right_arithmetic shift_right_logical popcnt count_leading_zeros "
    "ceil floor round_nearest_afz round_nearest_even sqrt rsqrt cbrt exponential exponential_minus_one exp2 "
    "log log_plus_one log2 logistic erf sine cosine tan asin acos atan sinh cosh tanh asinh acosh atanh"
)
ELEMENTWISE: dict[str, dict[str, Any]] = {
    **{name: {} for name in _SAME_TYPE.split()},
    **{name: {} for name in ("abs", "real", "imag", "complex", "is_finite", "convert", "select", "clamp")},
    "compare": {"comparison_direction": Enum | str, "compare_type?": Enum | str},
    "reduce_precision": {"exponent_bits": object, "mantissa_bits": object},
}
MOVEMENT: dict[str, dict[str, Any]] = {
    **{name: {} for name in ("copy", "reshape", "bitcast_convert", "dynamic_update_slice")},
    "iota": {"iota_dimension": int},
    "broadcast_in_dim": {"broadcast_dimensions": Dense},
    "transpose": {"permutation": Dense},
    "reverse": {"dimensions": Dense},
    "slice": {"start_indices": Dense, "limit_indices": Dense, "strides": Dense},
    "pad": {"edge_padding_low": Dense, "edge_padding_high": Dense, "interior_padding": Dense},
    "concatenate": {"dimension": int},
    "dynamic_slice": {"slice_sizes": Dense},
    "gather": {"dimension_numbers": Struct, "slice_sizes": Dense, "indices_are_sorted?": bool},
}
DOT = {"dot_dimension_numbers": Struct, "precision_config?": list}
WINDOW = {"window_dimensions": Dense, "window_strides?": Dense, "padding?": Dense}
DILATED_WINDOW = {**WINDOW, "base_dilations?": Dense, "window_dilations?": Dense}
CONVOLUTION = {
    "dimension_numbers": ConvDimensions,
    **{f"{name}?": Dense for name in WINDOW_FIELDS.values()},
    "feature_group_count?": int,
    "batch_group_count?": int,
    "precision_config?": list,
}
SCATTER = {"scatter_dimension_numbers": Struct, "indices_are_sorted?": bool, "unique_indices?": bool}
SORT = {"dimension": int, "is_stable?": bool}


def _generic(attrs: dict[str, Any] | None = None, regions: int = 0) -> Form:
    return Form("%operands*:tensor", None, attrs, regions, generic=True)


FORMS = {
    **{f"mhlo.{name}": _generic(attrs) for name, attrs in (ELEMENTWISE | MOVEMENT).items()},
    **{f"mhlo.{name}": Form("%operands*:tensor<attrs> : <result>", None) for name in _SAME_TYPE.split()},
    "mhlo.constant": Form("<value> : <result>", None, {"value": Dense}),
    "mhlo.return": Form("%values*:tensor", generic=True),
    "mhlo.scatter": _generic(SCATTER, regions=1),
    "mhlo.sort": _generic(SORT, regions=1),
    "mhlo.reduce": _generic({"dimensions": Dense}, regions=1),
    "mhlo.reduce_window": _generic(DILATED_WINDOW, regions=1),
    "mhlo.select_and_scatter": _generic(WINDOW, regions=2),
    "mhlo.dot_general": _generic(DOT),
    "mhlo.ragged_dot": _generic({"ragged_dot_dimension_numbers": Struct, "precision_config?": list}),
    "mhlo.convolution": Form("(%lhs:tensor, %rhs:tensor) <window><attrs> : <signature>", None, CONVOLUTION),
}
