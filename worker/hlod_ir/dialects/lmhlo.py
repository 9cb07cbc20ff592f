"""lmhlo and lmhlo_gpu: HLO's ops, and the GPU's library calls, on buffers."""

import re
from typing import Any

from hlod_ir.attributes import Dense, Enum, Struct
from hlod_ir.dialects.mhlo import CONVOLUTION, DILATED_WINDOW, DOT, ELEMENTWISE, MOVEMENT, SCATTER, SORT, WINDOW
from hlod_ir.forms import Form
from hlod_ir.types import Type, opaque

TOKEN = opaque("mhlo.token")

_GEMM = {
    "dot_dimension_numbers": Struct,
    "alpha_real": float,
    "alpha_imag": float,
    "algorithm?": int,
    "precision_config?": list,
    "batch_size?": int,
    "lhs_stride?": int,
    "rhs_stride?": int,
}
_COLLECTIVE = {
    "replica_groups": Dense,
    "channel_id?": Struct,
    "constrain_layout?": bool,
    "use_global_device_ids?": bool,
}
_FEED = {"config?": str, "dynamic_dimensions?": list}
_ACTIVATION = {"activation_mode": Enum | str}


def _buffers(names: str) -> str:
    return ", ".join(re.sub(r"^[^:]+$", r"\g<0>:memref", f"%{name}") for name in names.split())


def _op(
    operands: str, attrs: dict[str, Any] | None = None, regions: int | None = 0, results: tuple[Type, ...] = ()
) -> Form:
    return Form(_buffers(operands), results, attrs, regions, generic=True)


def _convolution(operands: str, attrs: dict[str, Any] | None = None) -> Form:
    known = {**CONVOLUTION, "result_scale": float, "backend_config": Struct, **(attrs or {})}
    return Form(f"({_buffers(operands)}) <window><attrs> : <signature>", attrs=known)


FORMS = {
    **{f"lmhlo.{name}": _op("inputs* output!", attrs) for name, attrs in (ELEMENTWISE | MOVEMENT).items()},
    "lmhlo.terminator": _op(""),
    "lmhlo.fusion": _op("", {"parts?": Dense, "schedule?": str}, regions=1),
    "lmhlo.constant": _op("output!", {"value": Dense}),
    "lmhlo.dot": _op("lhs rhs output!", DOT),
    "lmhlo.reduce_window": _op("inputs* init_values* outputs!*", DILATED_WINDOW, regions=1),
    "lmhlo.reduce": _op("inputs* init_values* outputs!*", {"dimensions": Dense}, regions=1),
    "lmhlo.scatter": _op("operands* indices updates* outputs!*", SCATTER, regions=1),
    "lmhlo.select_and_scatter": _op("operand source init_value output!", WINDOW, regions=2),
    "lmhlo.sort": _op("operands* outputs!*", SORT, regions=1),
    "lmhlo.while": _op("condition!", {"trip_count?": int}, regions=2),
    "lmhlo.case": _op("index", regions=None),
    "lmhlo.custom_call": _op(
        "inputs* outputs!*",
        {
            "call_target_name": str,
            "operand_segment_sizes": Dense,
            "backend_config?": str,
            "target_arg_mapping?": Struct,
        },
    ),
    "lmhlo.fft": _op("operand output!", {"fft_length": Dense, "fft_type": Enum | str}),
    "lmhlo.triangular_solve": _op(
        "a b output!",
        {
            **dict.fromkeys(("left_side", "lower", "unit_diagonal"), bool),
            **dict.fromkeys(("layout_a", "layout_b", "layout_output"), Dense),
            "transpose_a": Enum | str,
        },
    ),
    "lmhlo.infeed": _op("outputs!*", _FEED),
    "lmhlo.outfeed": _op("inputs*", _FEED),
    "lmhlo.rng_get_and_update_state": _op("state!", {"delta": int}),
    "lmhlo.replica_id": _op("output!"),
    "lmhlo.partition_id": _op("output!"),
    "lmhlo.all_reduce": _op("inputs* outputs!*", _COLLECTIVE, regions=1),
    "lmhlo.reduce_scatter": _op("inputs* outputs!*", {**_COLLECTIVE, "scatter_dimension": int}, regions=1),
    "lmhlo.all_gather": _op("inputs* outputs!*", {**_COLLECTIVE, "all_gather_dimension": int}),
    "lmhlo.all_to_all": _op("inputs* outputs!*", {**_COLLECTIVE, "split_dimension?": int}),
    "lmhlo.collective_permute": _op("input output!", {"source_target_pairs": Dense, "channel_id?": Struct}),
    "lmhlo_gpu.gemm": _op("lhs rhs output!", _GEMM),
    "lmhlo_gpu.gemm_bias": _op("lhs rhs bias output!", {**_GEMM, "beta": float}),
    # Ours: output = activation(alpha lhs rhs + beta addend + bias), with one bias a column and at most one addend.
    "lmhlo_gpu.gemm_bias_activation": _op("lhs rhs bias addend* output!", {**_GEMM, **_ACTIVATION, "beta": float}),
    "lmhlo_gpu.cholesky": _op("input output! scratch~ info!", {"is_lower": bool}),
    "lmhlo_gpu.conv_forward": _convolution("input filter output! scratch~"),
    "lmhlo_gpu.conv_backwardinput": _convolution("d_output filter d_input! scratch~"),
    "lmhlo_gpu.conv_backwardfilter": _convolution("input d_output d_filter! scratch~"),
    "lmhlo_gpu.conv_forward_fused": _convolution("input filter bias output! scratch~", _ACTIVATION),
    "lmhlo_gpu.conv_forward_fused_with_side_input": _convolution(
        "input filter bias side_input output! scratch~", {**_ACTIVATION, "side_input_scale": float}
    ),
    "lmhlo_gpu.all_reduce_start": _op("inputs* outputs!*", _COLLECTIVE, regions=1, results=(TOKEN,)),
    "lmhlo_gpu.all_reduce_done": _op("token:!mhlo.token buffers*"),
}
