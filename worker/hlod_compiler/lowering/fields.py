"""Reads and checks an op's attributes and operand types, which may be a user's and so may be anything."""

from collections.abc import Mapping
from typing import TypeVar

from hlod_compiler.hlo.shapes import Shape
from hlod_compiler.lowering.value_types import shape_of_type
from hlod_ir.attributes import Dense, Enum, Struct
from hlod_ir.core import Op, Value
from hlod_ir.diagnostics import Fault, require

Meaning = TypeVar("Meaning")


def shape_of(buffer: Value) -> Shape:
    if buffer.type.kind != "memref":
        raise Fault(f"{buffer.type} is not a buffer")
    return shape_of_type(buffer.type)


def laid_out(shape: Shape, layout: tuple[int, ...], name: str) -> Shape:
    require(sorted(layout) == list(range(shape.rank)), f"{name} {list(layout)} must order the dimensions of {shape}")
    return shape.with_layout(layout)


def keyword(op: Op, name: str, meanings: Mapping[str, Meaning]) -> Meaning:
    """Reads an attribute that is written either as `"NAME"` or as `#dialect<"kind NAME">`."""
    text = spelling(op.attrs[name])
    require(text in meanings, f"{name} must be one of {', '.join(meanings)}, not {text}")
    return meanings[text]


def library_type(dtype: str, names: Mapping[str, Meaning], library: str) -> Meaning:
    require(dtype in names, f"{library} takes {', '.join(names)}, not {dtype}")
    return names[dtype]


def integers(op: Op, name: str, rank: int = 1) -> tuple[int, ...]:
    """Returns the elements of a dense attribute."""
    dense: Dense = op.attrs[name]
    sound = dense.type.element.kind in ("int", "index") and dense.type.bits <= 64 and dense.type.size <= 1 << 20
    if not sound or (dense.type.size and len(dense.type.shape) != rank):
        raise Fault(f"{name} must be a {'table' if rank == 2 else 'list'} of integers, not {dense.type}")
    return dense.integers


def rows(op: Op, name: str) -> tuple[tuple[int, ...], ...]:
    return op.attrs[name].rows if integers(op, name, rank=2) else ()


def integer_list(struct: Struct, name: str) -> tuple[int, ...]:
    values = struct.fields.get(name, ())
    sound = isinstance(values, list | tuple) and all(type(value) is int for value in values)
    require(sound, f"{name} must be a list of integers")
    return tuple(values)


def allows_tf32(op: Op) -> bool:
    precisions = [spelling(precision) for precision in op.attrs.get("precision_config", ())]
    return bool(precisions) and set(precisions) <= {"DEFAULT", "HIGH"}


def spelling(value: object) -> str:
    return value.value if isinstance(value, Enum) else str(value)
