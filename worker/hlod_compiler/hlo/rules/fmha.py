"""Reads the custom calls that JAX writes for cuDNN's fused multi-head attention, and checks their arrays."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from hlod_compiler.hlo.custom_calls import FMHA_BACKWARD
from hlod_compiler.hlo.rules.checks import declared, shapes
from hlod_compiler.hlo.rules.protocols import InstructionLike
from hlod_compiler.hlo.shapes import Shape, pick
from hlod_ir.diagnostics import Fault, require

_MASK_TYPES = ("NO_MASK", "PADDING", "CAUSAL", "PADDING_CAUSAL", "ALIBI")
# By the batch dimensions of the products' operands: the transpose that gives [batch, heads, tokens, features].
_ORDERS: dict[tuple[int, ...], tuple[int, ...]] = {(0, 1): (0, 1, 2, 3), (0, 2): (0, 2, 1, 3)}
_USE_XLA = 'Pass implementation="xla" instead, which hlod fuses too'


@dataclass(frozen=True)
class Fmha:
    is_backward: bool
    operands: tuple[str, ...]  # their names
    order: tuple[int, ...]
    scale: float
    mask_type: str
    window: int  # how many keys a query sees, with its own; 0 for no limit

    @property
    def is_causal(self) -> bool:
        """Says whether a query sees no later key.

        JAX defines a window as ending at the query, and cuDNN has ALiBi only under a causal mask.
        """
        return self.mask_type in ("CAUSAL", "PADDING_CAUSAL", "ALIBI") or self.window > 0


def read_fmha(op: InstructionLike) -> Fmha:
    """Reads a call's config. Raises a Fault if it is unsound, or asks for what only cuDNN itself could give."""
    target = op.attrs["custom_call_target"]
    require(not op.callees, f"{target} with a computation that changes its scores is not supported. {_USE_XLA}")
    try:
        fields = json.loads(op.attrs["backend_config"])
        return _read(target, fields.get("cudnn_fmha_backend_config", fields))
    except (ValueError, KeyError, TypeError, AttributeError, OverflowError, RecursionError) as error:
        raise Fault(f"the backend_config of {target} cannot be read: {error!r}") from None


def fmha_call(op: InstructionLike) -> Shape:
    fmha, operands = read_fmha(op), shapes(op)
    results = [leaf for leaf in declared(op).leaves() if not is_scratch(leaf)]
    names = ", ".join(fmha.operands)
    require(len(operands) == len(fmha.operands), f"this attention takes ({names}), not {len(operands)} operands")
    given = dict(zip(fmha.operands, operands, strict=True))
    for name in filter(given.__contains__, ("q", "k", "v", "bias", "k_pages")):
        is_sound = given[name].is_array and given[name].rank == 4 and given[name].size
        require(is_sound, f"{name} must have four dimensions and not be empty, but it is {given[name]}")
    require(given["q"].dtype in ("bf16", "f16"), f"this attention takes bf16 or f16, not {given['q'].dtype}")
    wanted, gives = _wanted_shapes(fmha, given)
    for name, shape in given.items():
        require(shape == wanted[name], f"{name} must be {wanted[name]}, but it is {shape}")
    is_sound = len(results) >= (3 if fmha.is_backward else 1) and results == gives[: len(results)]
    require(is_sound, f"this attention gives ({', '.join(map(str, gives))}), and scratch")
    return declared(op)


def is_scratch(result: Shape) -> bool:
    """Says whether a result is the call's workspace. Releases of JAX differ in where it comes among the results."""
    return result.is_array and result.dtype == "u8"


def _read(target: str, fields: Mapping[str, Any]) -> Fmha:
    is_backward, is_paged = target in FMHA_BACKWARD, fields.get("is_paged_attention", False)
    mask_type, window = fields.get("mask_type", "NO_MASK"), int(fields.get("sliding_window_length", 0))
    require(mask_type in _MASK_TYPES, f"mask_type must be one of {', '.join(_MASK_TYPES)}")
    require(0 <= window < 1 << 31, f"sliding_window_length cannot be {window}")
    require(not fields.get("dropout_rate"), "dropout within cuDNN's attention is not supported")
    is_packed = int(fields.get("max_seg_per_batch", 1)) > 1
    require(not is_packed, "attention over packed sequences is not supported: pass a mask in place of the offsets")
    require(not (is_paged and is_backward), "paged attention has no backward call")

    numbers = fields["bmm2_grad_gemm2_dot_dimension_numbers" if is_backward else "bmm1_dot_dimension_numbers"]
    left, right = (tuple(map(int, numbers[f"{side}_batch_dimensions"])) for side in ("lhs", "rhs"))
    summed = [int(d) for side in ("lhs", "rhs") for d in numbers[f"{side}_contracting_dimensions"]]
    require(left == right and left in _ORDERS and summed == [3, 3], "attention's arrays must all be BTNH or all BNTH")

    bias = ("bias",) * ("Bias" in target)
    operands = ("q", "k", "v", *(("statistics", "gradient", *bias, "output") if is_backward else bias))
    operands += ("q_lengths", "kv_lengths") if is_paged or mask_type.startswith("PADDING") else ()
    operands += ("k_pages", "v_pages") if is_paged else ()
    return Fmha(is_backward, operands, _ORDERS[left], float(fields["fmha_scale"]), mask_type, window)


def _wanted_shapes(fmha: Fmha, given: Mapping[str, Shape]) -> tuple[dict[str, Shape], list[Shape]]:
    """Gives the operands' shapes, by name, and those of all the results that the call may have."""
    dtype, value_features = given["q"].dtype, given["v"].dims[3]
    batch, heads, queries, features = pick(given["q"].dims, fmha.order)
    stacks, key_heads, length, _ = pick(given["k"].dims, fmha.order)
    require(heads % key_heads == 0, f"{heads} heads of queries cannot share {key_heads} heads of keys")
    stacks, pages = (stacks, given["k_pages"].dims[2]) if "k_pages" in given else (batch, 1)

    heads_first = {
        "q": (batch, heads, queries, features),
        "k": (stacks, key_heads, length, features),
        "v": (stacks, key_heads, length, value_features),
        **dict.fromkeys(("output", "gradient"), (batch, heads, queries, value_features)),
    }
    wanted = {name: Shape(dtype, pick(dims, fmha.order)) for name, dims in heads_first.items()}
    wanted["statistics"] = Shape("f32", (batch, heads, queries))
    wanted |= dict.fromkeys(("q_lengths", "kv_lengths"), Shape("s32", (batch,)))
    wanted |= dict.fromkeys(("k_pages", "v_pages"), Shape("s32", (batch, 1, pages, 1)))
    if bias := given.get("bias"):
        leading = (1 if size == 1 else whole for size, whole in zip(bias.dims, (batch, heads), strict=False))
        wanted["bias"] = Shape(bias.dtype if bias.kind == "float" else dtype, (*leading, queries, pages * length))
    if not fmha.is_backward:
        return wanted, [Shape(dtype, heads_first["output"]), wanted["statistics"]]
    return wanted, [Shape(dtype, heads_first[name]) for name in "qkv"] + ([wanted["bias"]] if bias else [])
