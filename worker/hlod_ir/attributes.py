"""MLIR attributes. A bool, int (i64), float (f64), str, list, dict or Type stands for itself."""

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from hlod_ir.types import I64, Type, tensor


@dataclass(frozen=True, slots=True)
class Typed:
    """A number that is neither i64 nor f64: `0 : index`."""

    value: int | float
    type: Type


@dataclass(frozen=True, slots=True)
class Symbol:
    name: str


@dataclass(frozen=True, slots=True)
class Enum:
    """A value of a dialect's enumeration, such as `#mhlo<"precision DEFAULT">`."""

    dialect: str
    kind: str
    value: str


@dataclass(frozen=True, slots=True)
class Struct:
    """A dialect's attribute with named fields, such as `#mhlo.channel_handle<handle = 1, type = 0>`."""

    name: str
    fields: dict[str, Any]


@dataclass(frozen=True, slots=True)
class ConvDimensions:
    """A convolution's labels, one character a dimension, as in `[b, f, 0, 1]x[o, i, 0, 1]->[b, f, 0, 1]`."""

    input: str
    kernel: str
    output: str


@dataclass(frozen=True, slots=True)
class Dense:
    """A constant `dense<...>`, as little-endian bytes in row-major order. A splat may hold just one element."""

    type: Type
    data: bytes

    @classmethod
    def of(cls, values: Sequence[int], element: Type = I64, shape: tuple[int, ...] | None = None) -> "Dense":
        data = struct.pack(f"<{len(values)}{_integer_code(element)}", *values)
        return cls(tensor((len(values),) if shape is None else shape, element), data)

    @property
    def expanded(self) -> bytes:
        return self.data if len(self.data) == self.type.nbytes else self.data * self.type.size

    @property
    def integers(self) -> tuple[int, ...]:
        return struct.unpack(f"<{self.type.size}{_integer_code(self.type.element)}", self.expanded)

    @property
    def rows(self) -> tuple[tuple[int, ...], ...]:
        flat, width = self.integers, self.type.shape[-1]
        return tuple(flat[start : start + width] for start in range(0, len(flat), width or 1))


def _integer_code(element: Type) -> str:
    code = {16: "h", 32: "i", 64: "q"}.get(element.bits, "b")
    return code.upper() if element.text.startswith("u") else code
