"""Reads and writes each attribute's text. An attribute's name decides its syntax, whichever op it is on."""

import codecs
import re
import warnings
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from hlod_compiler.hlo.attributes import DimLabels, Padding, Slice, Window, WindowDimension
from hlod_compiler.hlo.backend_config import config_text
from hlod_compiler.hlo.meshes import compact_groups
from hlod_compiler.hlo.shapes import Shape

_LIST = re.compile(r"\{([^{}]*)\}")
_WINDOW_FIELDS = {"size": "size", "stride": "stride", "lhs_dilate": "base_dilation", "rhs_dilate": "dilation"}


class Syntax(NamedTuple):
    """The functions that read and write one kind of attribute, and an example for error messages."""

    example: str
    read: Callable[[str], Any]  # raises a ValueError, KeyError or TypeError
    write: Callable[[Any], str] = str


def braced(items: Iterable[object]) -> str:
    return f"{{{','.join(map(str, items))}}}"


def items_of(text: str) -> list[str]:
    if not (found := _LIST.fullmatch(text)):
        raise ValueError(text)
    return [item.strip() for item in found[1].split(",")] if found[1].strip() else []


def integer(text: str) -> int:
    if abs(value := int(text)) >= 1 << 62:
        raise ValueError(text)
    return value


def integers(text: str) -> tuple[int, ...]:
    return tuple(map(integer, items_of(text)))


def _word(text: str) -> str:
    if not (text.isascii() and text.isidentifier()):
        raise ValueError(text)
    return text


def unquoted(text: str) -> str:
    """Reads a quoted string, or the JSON or MLIR dictionary that XLA writes as it is."""
    if not text.startswith('"'):
        return text
    with warnings.catch_warnings(action="ignore"):
        return codecs.escape_decode(text[1:-1].encode())[0].decode(errors="replace")


def quoted(text: str) -> str:
    escapes = {ord('"'): '\\"', ord("\\"): "\\\\"}
    return '"' + "".join(escapes.get(c) or (chr(c) if 32 <= c < 127 else f"\\{c:03o}") for c in text.encode()) + '"'


def _groups(text: str) -> tuple[tuple[int, ...], ...]:
    if groups := compact_groups(text):
        return groups
    items_of(_LIST.sub("", text[1:-1]).join((text[:1], text[-1:])))
    return tuple(integers(group[0]) for group in _LIST.finditer(text[1:-1]))


def _window(text: str) -> Window:
    fields: dict[str, list[Any]] = {}
    for entry in " ".join(items_of(text)).split():
        name, values = entry.split("=")
        if name == "pad":
            fields["low"], fields["high"] = map(
                list, zip(*(map(integer, p.split("_")) for p in values.split("x")), strict=True)
            )
        elif name == "rhs_reversal":
            fields["reversed"] = [bool(integer(value)) for value in values.split("x")]
        else:
            fields[_WINDOW_FIELDS[name]] = [integer(value) for value in values.split("x")]
    return tuple(WindowDimension(**dict(zip(fields, row, strict=True))) for row in zip(*fields.values(), strict=True))


def _window_text(window: Window) -> str:
    columns = {name: [str(getattr(part, field)) for part in window] for name, field in _WINDOW_FIELDS.items()}
    columns["pad"] = [f"{part.low}_{part.high}" for part in window]
    columns["rhs_reversal"] = [str(int(part.reversed)) for part in window]
    defaults = {"size": "", "pad": "0_0", "rhs_reversal": "0"}
    written = (name for name, column in columns.items() if set(column) != {defaults.get(name, "1")})
    return f"{{{' '.join(f'{name}=' + 'x'.join(columns[name]) for name in written)}}}"


def _slices(text: str) -> tuple[Slice, ...]:
    return tuple(Slice(*map(integer, item.removeprefix("[").removesuffix("]").split(":"))) for item in items_of(text))


def _precisions(text: str) -> tuple[str, ...]:
    return tuple({"default": "default", "high": "high", "highest": "highest"}[item.lower()] for item in items_of(text))


_INTEGER = Syntax("1", integer)
_INTEGERS = Syntax("{0,1}", integers, braced)
_BOOLEAN = Syntax("true", lambda text: {"true": True, "false": False}[text.lower()], lambda value: str(value).lower())
_WORD = Syntax("a word", _word)
_UPPER = Syntax("a word", lambda text: _word(text).upper())
_LOWER = Syntax("a word", lambda text: _word(text).lower())
_STRING = Syntax('"text"', unquoted, quoted)
_GROUPS = Syntax("{{0,1},{2,3}}", _groups, lambda groups: braced(map(braced, groups)))

_NAMES = {
    _INTEGER: "index iota_dimension index_vector_dim feature_group_count batch_group_count channel_id k num_carries "
    "exponent_bits mantissa_bits feature_index delta",
    _INTEGERS: "dimensions dynamic_slice_sizes slice_sizes fft_length "
    "lhs_batch_dims rhs_batch_dims lhs_contracting_dims rhs_contracting_dims lhs_ragged_dims rhs_group_dims "
    "offset_dims collapsed_slice_dims start_index_map operand_batching_dims start_indices_batching_dims "
    "update_window_dims inserted_window_dims scatter_dims_to_operand_dims input_batching_dims "
    "scatter_indices_batching_dims",
    _BOOLEAN: "indices_are_sorted unique_indices is_stable largest is_reverse is_associative lower left_side "
    "unit_diagonal use_global_device_ids constrain_layout custom_call_has_side_effect",
    _WORD: "direction order kind",
    _UPPER: "fft_type transpose_a",
    _LOWER: "distribution algorithm",
    _STRING: "custom_call_target infeed_config outfeed_config",
    _GROUPS: "replica_groups source_target_pairs",
}
SYNTAX = {
    **{name: syntax for syntax, names in _NAMES.items() for name in names.split()},
    "epsilon": Syntax("0.001", float),
    "window": Syntax("{size=3x3 stride=2x2 pad=1_1x1_1}", _window, _window_text),
    "slice": Syntax("{[0:4], [0:8:2]}", _slices, lambda slices: braced("[{}:{}:{}]".format(*s) for s in slices)),
    "padding": Syntax(
        "0_1x2_2_1",
        lambda text: tuple(Padding(*map(integer, part.split("_"))) for part in text.split("x")),
        lambda padding: "x".join("{}_{}_{}".format(*part) for part in padding),
    ),
    "dim_labels": Syntax(
        "b01f_01io->b01f", lambda text: DimLabels(*re.split("_|->", text)), lambda labels: "{}_{}->{}".format(*labels)
    ),
    "operand_precision": Syntax("{highest,highest}", _precisions, braced),
    "backend_config": Syntax('"text"', unquoted, lambda config: quoted(config_text(config))),
}


def shapes_text(shapes: Iterable[Shape]) -> str:
    return braced(shape.text() for shape in shapes)


# They tell other compilers how to place, describe or order an instruction, and cannot change its result.
IGNORED_ATTRS = frozenset(
    "sharding frontend_attributes backend_config statistics origin original_value control-predecessors "  # noqa: SIM905
    "parameter_replication is_composite api_version output_to_operand_aliasing schedule result_accuracy "
    "outfeed_shape inferred_dimension domain execution_thread async_execution_thread "
    "cross_program_prefetch_index literal padding_type".split()
)
