"""Converts the names and attributes of mhlo's ops to and from HLO's. One table serves both directions."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from hlod_compiler.hlo.attributes import DimLabels, Padding, Slice, WindowDimension
from hlod_compiler.hlo.ops import ELEMENTAL, OPS
from hlod_compiler.lowering.fields import integer_list, integers, rows, spelling
from hlod_ir.attributes import ConvDimensions, Dense, Enum, Struct, Typed
from hlod_ir.core import Op
from hlod_ir.diagnostics import Fault, require
from hlod_ir.types import I1, I32, I64, Type

Attrs = Mapping[str, Any]

# Without the dialect: `lmhlo.` or `mhlo.` goes before them.
NAMES = {
    **{opcode: opcode.replace("-", "_") for opcode in (*sorted(ELEMENTAL), "scatter", "select-and-scatter", "sort")},
    "broadcast": "broadcast_in_dim",
    "dot": "dot_general",
    "ragged-dot": "ragged_dot",
}
OPCODES = {name: opcode for opcode, name in NAMES.items()}

# The attributes that name a computation, in the order of the op's regions.
CALLEES = {opcode: OPS[opcode].callee_attrs for opcode in NAMES if OPS[opcode].callee_attrs}


class _Codec(NamedTuple):
    write: Callable[[Attrs], Attrs]  # from an instruction's attributes
    read: Callable[[Op], Attrs]  # what it leaves out keeps HLO's default


@lru_cache(4096)
def dense_integers(values: tuple[int, ...], element: Type = I64) -> Dense:
    return Dense.of(values, element)


def dense_rows(table: Sequence[Sequence[int]], width: int) -> Dense:
    return Dense.of([value for row in table for value in row], shape=(len(table), width))


def precision_config(precisions: Iterable[str]) -> list[Enum]:
    return [Enum("mhlo", "precision", precision.upper()) for precision in precisions]


def _one(hlo: str, mhlo: str, write: Callable[[Any], Any], read: Callable[[Op], Any]) -> _Codec:
    return _Codec(lambda attrs: {mhlo: write(attrs[hlo])}, lambda op: {hlo: read(op)} if mhlo in op.attrs else {})


def _same(name: str) -> _Codec:
    return _one(name, name, lambda value: value, lambda op: op.attrs[name])


def _list(hlo: str, mhlo: str) -> _Codec:
    return _one(hlo, mhlo, dense_integers, lambda op: integers(op, mhlo))


def _i32(name: str) -> _Codec:
    def read(op: Op) -> int:
        value = op.attrs[name].value if isinstance(op.attrs[name], Typed) else op.attrs[name]
        require(type(value) is int, f"{name} must be an integer")
        return int(value)

    return _one(name, name, lambda value: Typed(min(value, (1 << 31) - 1), I32), read)


def _struct(mhlo: str, kind: str, **names: str) -> _Codec:
    """Makes the codec of a struct attribute.

    `names` gives each field's name in HLO. As in MLIR, an empty list or a zero is left out.
    """

    def write(attrs: Attrs) -> Attrs:
        return {mhlo: Struct(kind, {field: attrs[hlo] for field, hlo in names.items() if attrs[hlo]})}

    def read(op: Op) -> Attrs:
        struct = op.attrs[mhlo]
        for field in struct.fields:
            require(field in names, f"{mhlo} has no field {field}")
        vector = struct.fields.get("index_vector_dim", 0)
        require(type(vector) is int, "index_vector_dim must be an integer")
        return {hlo: vector if hlo == "index_vector_dim" else integer_list(struct, f) for f, hlo in names.items()}

    return _Codec(write, read)


def _columns(hlo: str, record: Callable[..., Any], *names: str) -> _Codec:
    """Makes the codec of an attribute for which HLO has one record a dimension, and mhlo one list a field."""

    def write(attrs: Attrs) -> Attrs:
        return {name: dense_integers(tuple([row[at] for row in attrs[hlo]])) for at, name in enumerate(names)}

    def read(op: Op) -> Attrs:
        columns = [integers(op, name) for name in names]
        require(len(set(map(len, columns))) == 1, f"{', '.join(names)} must be of one length")
        return {hlo: tuple(map(record, *columns))}

    return _Codec(write, read)


def _window(*, lists_even_padding: bool = False, omits_ones: Sequence[str] = (), **names: str) -> _Codec:
    """Makes the codec of a window. `names` gives the attribute that holds each field of the window's dimensions."""

    def write(attrs: Attrs) -> Attrs:
        window = attrs["window"]
        columns = {field: tuple([getattr(part, field) for part in window]) for field in ("low", "high", *names)}
        even = lists_even_padding and columns["low"] == columns["high"]
        written = {"padding": dense_integers(columns["low"]) if even else dense_rows([p[2:4] for p in window], 2)}
        for field, name in names.items():
            if field not in omits_ones or set(columns[field]) - {1}:
                written[name] = dense_integers(columns[field], I1 if field == "reversed" else I64)
        return written

    def read(op: Op) -> Attrs:
        columns = {field: integers(op, name) for field, name in names.items() if name in op.attrs}
        if "size" not in columns:
            columns["size"] = _filter_taps(op)
        if "padding" in op.attrs:
            listed = len(op.attrs["padding"].type.shape) == 1
            ends = [(low, low) for low in integers(op, "padding")] if listed else rows(op, "padding")
            require(all(len(pair) == 2 for pair in ends), "padding must have two columns, low and high")
            columns["low"], columns["high"] = (tuple(pair[end] for pair in ends) for end in (0, 1))
        require(len(set(map(len, columns.values()))) == 1, "the window's attributes must have one entry a dimension")
        parts = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
        return {"window": tuple(WindowDimension(**{**p, "reversed": bool(p.get("reversed"))}) for p in parts)}

    return _Codec(write, read)


def _filter_taps(convolution: Op) -> tuple[int, ...]:
    labels, sizes = convolution.attrs["dimension_numbers"].kernel, convolution.operands[1].type.shape
    require(len(labels) == len(sizes), f"the filter has {len(sizes)} dimensions, but {len(labels)} labels")
    return tuple(size for label, size in sorted(zip(labels, sizes, strict=True)) if label.isdigit())


def _read_labels(op: Op) -> DimLabels:
    numbers = op.attrs["dimension_numbers"]
    return DimLabels(numbers.input, numbers.kernel, numbers.output)


def _read_precisions(op: Op) -> tuple[str, ...]:
    precisions = tuple(spelling(precision).lower() for precision in op.attrs["precision_config"])
    if not set(precisions) <= {"default", "high", "highest"}:
        raise Fault("a precision must be DEFAULT, HIGH or HIGHEST")
    return precisions


_DIMENSION = _one("dimensions", "dimension", lambda value: value[0], lambda op: (op.attrs["dimension"],))
_DIMENSIONS = _list("dimensions", "dimensions")
_PRECISIONS = _one(
    "operand_precision", "precision_config", lambda given: precision_config(given or ["default"] * 2), _read_precisions
)
_DIRECTION = _one(
    "direction",
    "comparison_direction",
    lambda direction: Enum("mhlo", "comparison_direction", direction),
    lambda op: spelling(op.attrs["comparison_direction"]),
)
_TOTAL_ORDER = _Codec(
    lambda attrs: {"compare_type": Enum("mhlo", "comparison_type", "TOTALORDER")} if attrs["order"] == "TOTAL" else {},
    lambda op: {"order": "TOTAL"} if spelling(op.attrs.get("compare_type")) == "TOTALORDER" else {},
)


def _unchanged(names: str) -> dict[str, str]:
    return {name: name for name in names.split()}


_DOT_FIELDS = {
    "lhs_batching_dimensions": "lhs_batch_dims",
    "rhs_batching_dimensions": "rhs_batch_dims",
    "lhs_contracting_dimensions": "lhs_contracting_dims",
    "rhs_contracting_dimensions": "rhs_contracting_dims",
}
_CODECS: dict[str, Sequence[_Codec]] = {
    "compare": [_DIRECTION, _TOTAL_ORDER],
    "reduce-precision": [_i32("exponent_bits"), _i32("mantissa_bits")],
    "iota": [_same("iota_dimension")],
    "broadcast": [_list("dimensions", "broadcast_dimensions")],
    "transpose": [_list("dimensions", "permutation")],
    "reverse": [_DIMENSIONS],
    "slice": [_columns("slice", Slice, "start_indices", "limit_indices", "strides")],
    "pad": [_columns("padding", Padding, "edge_padding_low", "edge_padding_high", "interior_padding")],
    "concatenate": [_DIMENSION],
    "dynamic-slice": [_list("dynamic_slice_sizes", "slice_sizes")],
    "gather": [
        _struct(
            "dimension_numbers",
            "mhlo.gather",
            **_unchanged("offset_dims collapsed_slice_dims operand_batching_dims start_indices_batching_dims"),
            **_unchanged("start_index_map index_vector_dim"),
        ),
        _list("slice_sizes", "slice_sizes"),
        _same("indices_are_sorted"),
    ],
    "scatter": [
        _struct(
            "scatter_dimension_numbers",
            "mhlo.scatter",
            **_unchanged("update_window_dims inserted_window_dims input_batching_dims scatter_indices_batching_dims"),
            **_unchanged("scatter_dims_to_operand_dims index_vector_dim"),
        ),
        _same("indices_are_sorted"),
        _same("unique_indices"),
    ],
    "reduce": [_DIMENSIONS],
    "reduce-window": [
        _window(
            size="window_dimensions",
            stride="window_strides",
            base_dilation="base_dilations",
            dilation="window_dilations",
            omits_ones=["base_dilation"],
        )
    ],
    "select-and-scatter": [_window(size="window_dimensions", stride="window_strides", lists_even_padding=True)],
    "sort": [_DIMENSION, _same("is_stable")],
    "dot": [_struct("dot_dimension_numbers", "mhlo.dot", **_DOT_FIELDS), _PRECISIONS],
    "ragged-dot": [
        _struct(
            "ragged_dot_dimension_numbers",
            "mhlo.ragged_dot",
            **_DOT_FIELDS,
            lhs_ragged_dimensions="lhs_ragged_dims",
            rhs_group_dimensions="rhs_group_dims",
        ),
        _PRECISIONS,
    ],
    "convolution": [
        _one("dim_labels", "dimension_numbers", lambda labels: ConvDimensions(*labels), _read_labels),
        _window(
            stride="window_strides", base_dilation="lhs_dilation", dilation="rhs_dilation", reversed="window_reversal"
        ),
        _same("feature_group_count"),
        _same("batch_group_count"),
        _PRECISIONS,
    ],
}


def write_attributes(opcode: str, attrs: Attrs) -> dict[str, Any]:
    written: dict[str, Any] = {}
    for codec in _CODECS.get(opcode, ()):
        written.update(codec.write(attrs))
    return written


def read_attributes(opcode: str, op: Op) -> dict[str, Any]:
    """Returns an op's attributes as HLO has them. Those in `CALLEES` are left for the caller to fill in."""
    attrs = dict(OPS[opcode].attrs)
    for codec in _CODECS.get(opcode, ()):
        attrs.update(codec.read(op))
    return attrs
