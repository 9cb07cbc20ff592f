"""MLIR types. They are interned, so `is` compares them."""

import math
from collections.abc import Sequence
from typing import Final
from weakref import WeakValueDictionary

from hlod_ir.floats import FORMATS


class Type:
    __slots__ = ("__weakref__", "bits", "element", "kind", "nbytes", "shape", "size", "strides", "text")

    def __init__(self, text: str, kind: str, bits: int = 0) -> None:
        self.text = text
        self.kind = kind  # int, float, complex, index, opaque, tensor, memref or vector
        self.bits = bits  # of one element
        self.element = self
        self.shape: tuple[int, ...] = ()
        self.strides: tuple[int, ...] | None = None  # of a memref that is not row-major
        self.size = 1  # in elements
        self.nbytes = -(-bits // 8)  # an element narrower than a byte takes a whole one

    def __repr__(self) -> str:
        return self.text


_FLOAT_BITS = {name: narrow.bits for name, narrow in FORMATS.items()} | {"f32": 32, "f64": 64}
SCALARS: Final = {
    scalar.text: scalar
    for scalar in (
        *(Type(f"i{bits}", "int", bits) for bits in (1, 2, 4, 8, 16, 32, 64, 128)),
        *(Type(f"ui{bits}", "int", bits) for bits in (2, 4, 8, 16, 32, 64)),
        *(Type(name, "float", bits) for name, bits in _FLOAT_BITS.items()),
        Type("complex<f32>", "complex", 64),
        Type("complex<f64>", "complex", 128),
        Type("index", "index", 64),
    )
}
I1, I8, I32, I64, F32, F64, INDEX = (SCALARS[name] for name in ("i1", "i8", "i32", "i64", "f32", "f64", "index"))

_interned: WeakValueDictionary[object, Type] = WeakValueDictionary()


def opaque(name: str) -> Type:
    """Returns a dialect's own type, such as `!tfrt.chain`."""
    return _interned.setdefault(name, Type(f"!{name}", "opaque"))


def tensor(shape: tuple[int, ...], element: Type) -> Type:
    return _shaped("tensor", shape, element, None)


def vector(lanes: int, element: Type) -> Type:
    return _shaped("vector", (lanes,), element, None)


def memref(shape: tuple[int, ...], element: Type, strides: tuple[int, ...] | None = None) -> Type:
    return _shaped("memref", shape, element, None if strides and strides == strides_of(shape) else strides or None)


def strides_of(shape: Sequence[int], minor_to_major: Sequence[int] | None = None) -> tuple[int, ...]:
    """Returns the strides, in elements, of a dense array. It is row-major unless an order is given."""
    strides, step = [0] * len(shape), 1
    for dimension in reversed(range(len(shape))) if minor_to_major is None else minor_to_major:
        strides[dimension] = step
        step *= shape[dimension] or 1
    return tuple(strides)


def order_of(shape: Sequence[int], strides: Sequence[int]) -> tuple[int, ...]:
    """Returns the dimensions from minor to major, which is the inverse of `strides_of`."""
    return tuple(sorted(range(len(shape)), key=lambda d: (strides[d], shape[d] > 1, -d)))


def affine_map(strides: Sequence[int]) -> str:
    names = ", ".join(f"d{d}" for d in range(len(strides)))
    terms = " + ".join(f"d{d}" if stride == 1 else f"d{d} * {stride}" for d, stride in enumerate(strides))
    return f"affine_map<({names}) -> ({terms})>"


def _shaped(kind: str, shape: tuple[int, ...], element: Type, strides: tuple[int, ...] | None) -> Type:
    key = (kind, shape, element, strides)
    found = _interned.get(key)
    if found is None:
        layout = f", {affine_map(strides)}" if strides else ""
        found = Type(f"{kind}<{''.join(f'{size}x' for size in shape)}{element}{layout}>", kind, element.bits)
        found.element, found.shape, found.strides = element, shape, strides
        found.size = math.prod(shape)
        found.nbytes = found.size * element.nbytes
        _interned[key] = found
    return found
