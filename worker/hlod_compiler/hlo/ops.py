"""Defines every HLO op: how many operands it takes and of which types, its attributes, its shape rule and its effects.

The graph, the parser, the verifier, the printers and the passes all read this table. What an op means for one element
is in kernels/elementwise.py and kernels/movement.py, under the same names. hlod_ir/dialects/mhlo.py spells the same ops
in MLIR; it cannot import the compiler, so a test holds the two together.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from hlod_compiler.hlo.rules import (
    asynchronous,
    checks,
    control,
    elementwise,
    linalg_calls,
    movement,
    numerics,
    reductions,
)
from hlod_compiler.hlo.rules.custom_calls import custom_call
from hlod_compiler.hlo.rules.protocols import InstructionLike
from hlod_compiler.hlo.shapes import TOKEN, Shape

REQUIRED = object()
SOME = range(1, 1 << 30)
ANY = range(1 << 30)

# The kinds of element that an op takes. None lets tuples and tokens in too.
INTEGER = ("signed", "unsigned")
BITS = ("pred", *INTEGER)
FLOAT = ("float",)
INEXACT = ("float", "complex")
NUMBER = (*INTEGER, *INEXACT)
ARRAY = ("pred", *NUMBER)

# The attributes that name a computation which the op calls, and those that name a list of them.
CALLEE_ATTRS = ("to_apply", "calls", "select", "scatter", "condition", "body")
CALLEE_LIST_ATTRS = ("branch_computations", "called_computations")


class OpDefinition(NamedTuple):
    family: str  # how it runs; docs/ops.md explains each
    operands: range
    rule: Callable[[InstructionLike], Shape]
    kinds: tuple[str, ...] | None
    attrs: Mapping[str, Any]  # each attribute's default, or REQUIRED
    has_effect: bool  # if so, it is never dropped, merged or moved past another such op

    @property
    def callee_attrs(self) -> tuple[str, ...]:
        return tuple(name for name in self.attrs if name in CALLEE_ATTRS + CALLEE_LIST_ATTRS)


def _define(
    family: str,
    names: str,
    operands: int | range,
    rule: Callable[[InstructionLike], Shape],
    kinds: tuple[str, ...] | None = ARRAY,
    /,
    required: str = "",
    has_effect: bool = False,
    **defaults: Any,
) -> dict[str, OpDefinition]:
    count = range(operands, operands + 1) if isinstance(operands, int) else operands
    attrs = {**dict.fromkeys(required.split(), REQUIRED), **defaults}
    definition = OpDefinition(family, count, rule, kinds, attrs, has_effect or family == "collective")
    return dict.fromkeys(names.split(), definition)


_SAME = checks.same
_TRANSCENDENTAL = (
    "sqrt rsqrt exponential exponential-minus-one exp2 log log-plus-one log2 logistic "
    "sine cosine tan asin acos atan sinh cosh tanh asinh acosh atanh"
)
_GROUPS: dict[str, Any] = {
    "replica_groups": (),
    "channel_id": None,
    "use_global_device_ids": False,
    "constrain_layout": False,
}
_DOT: dict[str, Any] = {
    **dict.fromkeys(("lhs_batch_dims", "rhs_batch_dims", "lhs_contracting_dims", "rhs_contracting_dims"), ()),
    "operand_precision": (),
    "algorithm": None,
}
_CONVOLUTION: dict[str, Any] = {"window": (), "feature_group_count": 1, "batch_group_count": 1, "operand_precision": ()}

# fmt: off
OPS = {
    **_define("elementwise", "add multiply maximum minimum", 2, _SAME),
    **_define("elementwise", "subtract divide power", 2, _SAME, NUMBER),
    **_define("elementwise", "remainder", 2, _SAME, INTEGER + FLOAT),
    **_define("elementwise", "and or xor", 2, _SAME, BITS),
    **_define("elementwise", "not", 1, _SAME, BITS),
    **_define("elementwise", "shift-left shift-right-arithmetic shift-right-logical mulhi", 2, _SAME, INTEGER),
    **_define("elementwise", "popcnt count-leading-zeros", 1, _SAME, INTEGER),
    **_define("elementwise", "negate sign", 1, _SAME, NUMBER),
    **_define("elementwise", "abs", 1, elementwise.real_part, NUMBER),
    **_define("elementwise", "ceil floor round-nearest-afz round-nearest-even cbrt erf", 1, _SAME, FLOAT),
    **_define("elementwise", _TRANSCENDENTAL, 1, _SAME, INEXACT),
    **_define("elementwise", "atan2", 2, _SAME, INEXACT),
    **_define("elementwise", "fma", 3, _SAME, NUMBER),
    **_define("elementwise", "real imag", 1, elementwise.real_part, INEXACT),
    **_define("elementwise", "complex", 2, elementwise.complex_pair, FLOAT),
    **_define("elementwise", "is-finite", 1, elementwise.predicate, FLOAT),
    **_define("elementwise", "compare", 2, elementwise.compare, required="direction", order="PARTIAL"),
    **_define("elementwise", "select", 3, elementwise.select),
    **_define("elementwise", "clamp", 3, elementwise.clamp),
    **_define("elementwise", "convert", 1, elementwise.convert),
    **_define("elementwise", "reduce-precision", 1, elementwise.reduce_precision, FLOAT,
              required="exponent_bits mantissa_bits"),

    **_define("movement", "constant", 0, checks.declared, required="literal"),
    **_define("movement", "iota", 0, movement.iota, required="iota_dimension"),
    **_define("movement", "copy", 1, control.first_operand, None),
    **_define("movement", "reshape", 1, movement.reshape),
    **_define("movement", "bitcast-convert", 1, elementwise.bitcast_convert),
    **_define("movement", "broadcast", 1, movement.broadcast, dimensions=()),
    **_define("movement", "transpose", 1, movement.transpose, required="dimensions"),
    **_define("movement", "reverse", 1, movement.reverse, required="dimensions"),
    **_define("movement", "slice", 1, movement.static_slice, required="slice"),
    **_define("movement", "pad", 2, movement.pad, padding=()),
    **_define("movement", "concatenate", SOME, movement.concatenate, required="dimensions"),
    **_define("movement", "dynamic-slice", SOME, movement.dynamic_slice, required="dynamic_slice_sizes"),
    **_define("movement", "dynamic-update-slice", SOME, movement.dynamic_update_slice),
    **_define("movement", "gather", 2, movement.gather,
              required="offset_dims collapsed_slice_dims start_index_map index_vector_dim slice_sizes",
              operand_batching_dims=(), start_indices_batching_dims=(), indices_are_sorted=False),

    **_define("reduction", "reduce", SOME, reductions.reduce, required="dimensions to_apply"),
    **_define("reduction", "reduce-window", SOME, reductions.reduce_window, required="to_apply", window=()),
    **_define("reduction", "select-and-scatter", 3, reductions.select_and_scatter,
              required="select scatter", window=()),
    **_define("contraction", "dot", 2, reductions.dot, **_DOT),
    **_define("contraction", "convolution", 2, reductions.convolution, required="dim_labels", **_CONVOLUTION),
    **_define("own kernel", "sort", SOME, reductions.sort, required="dimensions to_apply", is_stable=False),
    **_define("own kernel", "scatter", SOME, movement.scatter,
              required="update_window_dims inserted_window_dims scatter_dims_to_operand_dims index_vector_dim to_apply",
              input_batching_dims=(), scatter_indices_batching_dims=(), indices_are_sorted=False, unique_indices=False),
    **_define("own kernel", "rng-get-and-update-state", 0, lambda _: Shape("u64", (2,)),
              required="delta", has_effect=True),

    **_define("library", "fft", 1, numerics.fft, required="fft_type fft_length"),
    **_define("library", "cholesky", 1, numerics.cholesky, INEXACT, lower=False),
    **_define("library", "triangular-solve", 2, numerics.triangular_solve, INEXACT,
              left_side=False, lower=False, unit_diagonal=False, transpose_a="NO_TRANSPOSE"),
    **_define("library", "custom-call", ANY, custom_call, None, required="custom_call_target",
              backend_config="", operand_layout_constraints=(), called_computations=(),
              custom_call_has_side_effect=False, dim_labels=None, **_CONVOLUTION),

    **_define("collective", "all-reduce all-reduce-start", SOME, control.all_reduce, None,
              required="to_apply", **_GROUPS),
    **_define("collective", "all-reduce-done", 1, control.all_reduce_done, None),
    **_define("collective", "all-gather", SOME, control.all_gather, required="dimensions", **_GROUPS),
    **_define("collective", "reduce-scatter", SOME, control.reduce_scatter, required="dimensions to_apply", **_GROUPS),
    **_define("collective", "all-to-all", SOME, control.all_to_all, dimensions=(), **_GROUPS),
    **_define("collective", "collective-permute", 1, control.collective_permute,
              required="source_target_pairs", channel_id=None),

    **_define("runtime", "while", 1, control.while_loop, None, required="condition body", trip_count=None),
    **_define("runtime", "conditional", SOME, control.conditional, None, required="branch_computations"),
    **_define("runtime", "infeed", 1, control.infeed, None, has_effect=True, infeed_config=""),
    **_define("runtime", "outfeed", 2, control.outfeed, None, has_effect=True, outfeed_config=""),
    **_define("runtime", "replica-id partition-id", 0, lambda _: Shape("u32")),

    **_define("expanded", "call", ANY, control.call, None, required="to_apply"),
    **_define("expanded", "fusion", ANY, control.call, None, required="kind calls", parts=(), schedule=""),
    **_define("expanded", "map", SOME, elementwise.elementwise_map, required="to_apply", dimensions=()),
    **_define("own kernel", "ragged-dot", 3, reductions.ragged_dot, required="lhs_ragged_dims",
              rhs_group_dims=(), **_DOT),
    **_define("expanded", "scaled-dot", 4, linalg_calls.scaled_dot, FLOAT, **_DOT),
    **_define("expanded", "topk", 1, reductions.topk, BITS + FLOAT, required="k", largest=True, is_stable=True),
    **_define("expanded", "scan", SOME, reductions.scan, required="dimensions num_carries to_apply",
              is_reverse=False, is_associative=False),
    **_define("expanded", "batch-norm-training", 3, numerics.batch_norm, FLOAT, required="epsilon feature_index"),
    **_define("expanded", "batch-norm-inference batch-norm-grad", 5, numerics.batch_norm, FLOAT,
              required="epsilon feature_index"),
    **_define("expanded", "rng", 2, numerics.rng, BITS + FLOAT, required="distribution", has_effect=True),
    **_define("expanded", "rng-bit-generator", 1, numerics.rng_bit_generator, required="algorithm"),
    **_define("expanded", "get-dimension-size", 1, control.get_dimension_size, required="dimensions"),
    **_define("expanded", "set-dimension-size", 2, control.set_dimension_size, required="dimensions"),
    **_define("expanded", "dynamic-reshape", SOME, movement.dynamic_reshape),
    **_define("expanded", "collective-broadcast", 1, control.collective_broadcast, has_effect=True, **_GROUPS),
    **_define("expanded", "async-start", ANY, asynchronous.start, None, required="calls"),
    **_define("expanded", "fusion-start", ANY, asynchronous.start, None, required="kind calls"),
    **_define("expanded", "call-start", ANY, asynchronous.start, None, required="to_apply"),
    **_define("expanded", "copy-start", 1, asynchronous.start, None),
    **_define("expanded", "all-gather-start", SOME, asynchronous.start,
              required="dimensions", has_effect=True, **_GROUPS),
    **_define("expanded", "all-to-all-start", SOME, asynchronous.start, has_effect=True, dimensions=(), **_GROUPS),
    **_define("expanded", "reduce-scatter-start", SOME, asynchronous.start,
              required="dimensions to_apply", has_effect=True, **_GROUPS),
    **_define("expanded", "collective-permute-start", 1, asynchronous.start,
              required="source_target_pairs", has_effect=True, channel_id=None),
    **_define("expanded", f"async-update {asynchronous.DONES}", 1, asynchronous.later, None),

    **_define("free", "parameter", 0, checks.declared, required="number"),
    **_define("free", "tuple", ANY, control.make_tuple, None),
    **_define("free", "get-tuple-element", 1, control.get_tuple_element, None, required="index"),
    **_define("free", "bitcast", 1, movement.bitcast),
    **_define("free", "opt-barrier domain", 1, control.first_operand, None),
    **_define("free", "add-dependency", 2, control.first_operand, None),
    **_define("free", "after-all", ANY, lambda _: TOKEN, None),
}
# fmt: on


def _family(*families: str) -> frozenset[str]:
    return frozenset(name for name, definition in OPS.items() if definition.family in families)


ELEMENTWISE = _family("elementwise")
ELEMENTAL = _family("elementwise", "movement", "reduction", "contraction")  # any one element can be computed alone
