"""Defines HLO's element types and shapes."""

import math
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from hlod_compiler.hlo.memo import memoized
from hlod_ir.diagnostics import Fault
from hlod_ir.floats import FORMATS
from hlod_ir.types import SCALARS, Type, strides_of


class ElementType(NamedTuple):
    kind: str  # pred, signed, unsigned, float or complex
    bits: int
    mlir: Type

    @property
    def nbytes(self) -> int:
        return -(-self.bits // 8)

    @property
    def integer_limits(self) -> tuple[int, int]:
        lowest = -(1 << self.bits - 1) if self.kind == "signed" else 0
        return lowest, lowest + (1 << self.bits) - 1


_INTEGER_BITS = (2, 4, 8, 16, 32, 64)
_FLOATS = {narrow.dtype: mlir for mlir, narrow in FORMATS.items()} | {"f32": "f32", "f64": "f64"}
ELEMENT_TYPES = {
    "pred": ElementType("pred", 1, SCALARS["i1"]),
    **{f"s{bits}": ElementType("signed", bits, SCALARS[f"i{bits}"]) for bits in _INTEGER_BITS},
    **{f"u{bits}": ElementType("unsigned", bits, SCALARS[f"ui{bits}"]) for bits in _INTEGER_BITS},
    **{name: ElementType("float", SCALARS[mlir].bits, SCALARS[mlir]) for name, mlir in _FLOATS.items()},
    **{f"c{2 * bits}": ElementType("complex", 2 * bits, SCALARS[f"complex<f{bits}>"]) for bits in (32, 64)},
}
REAL_PART = {"c64": "f32", "c128": "f64"}
COMPLEX_OF = {real: name for name, real in REAL_PART.items()}
NARROW_FLOATS = {narrow.dtype: narrow for narrow in FORMATS.values()}  # arithmetic on these is done in f32
SMALL_FLOATS = tuple(name for name, narrow in NARROW_FLOATS.items() if narrow.bits <= 8)
# GPUs have no instructions for these, and their bits may lack the sign, the zeros or the order of IEEE 754's.
STORAGE_FLOATS = tuple(name for name in SMALL_FLOATS if name not in ("f8e4m3fn", "f8e5m2"))
FRACTION_BITS = {name: narrow.fraction for name, narrow in NARROW_FLOATS.items()} | {"f32": 23, "f64": 52}

Layout = tuple[int, ...] | None  # the dimensions from minor to major; None is row-major


_FIELDS = ("dtype", "dims", "layout", "dynamic", "elements")
_DERIVED = "kind", "is_array", "is_tuple", "rank", "size", "nbytes", "depth", "parts", "plain"
_INTERNED: WeakValueDictionary[tuple[Any, ...], "Shape"] = WeakValueDictionary()
_INTERNING = threading.Lock()


class Shape:
    """The type of a value. It never changes.

    Shapes are interned: equal ones are one object. So they compare and hash by identity, and what follows from a
    shape's fields is worked out once for all the instructions that have it.
    """

    __slots__ = (*_FIELDS, *_DERIVED, "__weakref__")

    dtype: str  # an element type, `token` or `tuple`
    dims: tuple[int, ...]
    layout: Layout
    dynamic: tuple[int, ...]  # the dimensions whose size is only a bound
    elements: tuple["Shape", ...]

    kind: str  # of an array's element type
    is_array: bool
    is_tuple: bool
    rank: int
    size: int
    nbytes: int
    depth: int  # of tuples within tuples
    parts: int  # the elements of a tuple, at every depth
    plain: "Shape"  # without layouts and dynamic sizes, which is what shape rules compare

    def __new__(
        cls,
        dtype: str,
        dims: tuple[int, ...] = (),
        layout: Layout = None,
        dynamic: tuple[int, ...] = (),
        elements: tuple["Shape", ...] = (),
    ) -> "Shape":
        if known := _INTERNED.get((dtype, dims, layout, dynamic, elements)):
            return known
        self = super().__new__(cls)
        # NumPy's integers equal Python's but print differently, and this object outlives the module that first made it.
        self.dims, self.dynamic = tuple(map(int, dims)), tuple(map(int, dynamic))
        self.dtype, self.layout, self.elements = dtype, layout and tuple(map(int, layout)), elements
        self.is_array, self.is_tuple = dtype in ELEMENT_TYPES, dtype == "tuple"
        self.rank, self.size = len(dims), math.prod(self.dims)
        self.depth = self.parts = 0
        if self.is_array:
            self.kind, self.nbytes = ELEMENT_TYPES[dtype].kind, self.size * ELEMENT_TYPES[dtype].nbytes
            self.plain = Shape(dtype, dims) if layout or dynamic else self
        else:
            self.nbytes = sum([element.nbytes for element in elements])
            self.depth = self.is_tuple + max([element.depth for element in elements], default=0)
            self.parts = sum([1 + element.parts for element in elements])
            plain = tuple([element.plain for element in elements])
            self.plain = self if plain == elements else tuple_of(plain)
        with _INTERNING:
            return _INTERNED.setdefault(self.fields, self)

    @property
    def fields(self) -> tuple[Any, ...]:
        return self.dtype, self.dims, self.layout, self.dynamic, self.elements

    def _replace(self, **changes: Any) -> "Shape":
        return Shape(**dict(zip(_FIELDS, self.fields, strict=True), **changes))

    def __reduce__(self) -> tuple[type["Shape"], tuple[Any, ...]]:
        return Shape, self.fields

    def __repr__(self) -> str:
        return "Shape(dtype={!r}, dims={}, layout={}, dynamic={}, elements={})".format(*self.fields)

    @property
    def minor_to_major(self) -> tuple[int, ...]:
        return self.layout or tuple(reversed(range(self.rank)))

    @property
    def strides(self) -> tuple[int, ...]:
        return strides_of(self.dims, self.layout)

    def with_layout(self, layout: Sequence[int] | None) -> "Shape":
        row_major = layout is None or list(layout) == sorted(layout, reverse=True)
        order = None if layout is None or row_major else tuple(layout)
        return self if order == self.layout else Shape(self.dtype, self.dims, order, self.dynamic, self.elements)

    def leaves(self) -> Iterator["Shape"]:
        """Yields the arrays and tokens, depth first."""
        if not self.is_tuple:
            yield self
        for element in self.elements:
            if element.is_tuple:
                yield from element.leaves()
            else:
                yield element

    def map_leaves(self, change: Callable[["Shape"], "Shape"]) -> "Shape":
        return tuple_of(element.map_leaves(change) for element in self.elements) if self.is_tuple else change(self)

    def paths(self) -> list[tuple[int, ...]]:
        """Returns the indices that lead to each leaf."""
        if not self.is_tuple:
            return [()]
        return [(index, *path) for index, element in enumerate(self.elements) for path in element.paths()]

    @memoized
    def text(self, layouts: bool = True) -> str:
        if self.is_tuple:
            return f"({', '.join(element.text(layouts) for element in self.elements)})"
        dims = ",".join(f"<={size}" if d in self.dynamic else str(size) for d, size in enumerate(self.dims))
        layout = f"{{{','.join(map(str, self.minor_to_major))}}}" if layouts and self.dims else ""
        return f"{self.dtype}[{dims}]{layout}"

    def __str__(self) -> str:
        return self.text(layouts=False)


TOKEN = Shape("token")
UNKNOWN = Shape("unknown")  # until the op's shape rule has been asked


def tuple_of(elements: Iterable[Shape]) -> Shape:
    return Shape("tuple", elements=tuple(elements))


def one_or_tuple(shapes: Sequence[Shape]) -> Shape:
    return shapes[0] if len(shapes) == 1 else tuple_of(shapes)


def pick(values: Sequence[int], positions: Iterable[int]) -> tuple[int, ...]:
    return tuple([values[position] for position in positions])


def other_dimensions(rank: int, *taken: Iterable[int]) -> tuple[int, ...]:
    return tuple(sorted(set(range(rank)).difference(*taken)))


def inverse(permutation: Sequence[int]) -> tuple[int, ...]:
    return tuple(sorted(range(len(permutation)), key=permutation.__getitem__))


@memoized
def reshape_groups(old: tuple[int, ...], new: tuple[int, ...]) -> Sequence[tuple[range, range]]:
    """Returns the shortest runs of dimensions on each side of a reshape that hold the same elements.

    A dimension of size 1 between runs pairs with one on the other side if there is one, and else with none.
    """
    if 0 in old or 0 in new:
        return [(range(len(old)), range(len(new)))]
    groups, i, j = [], 0, 0
    while i < len(old) or j < len(new):
        ones = i < len(old) and old[i] == 1, j < len(new) and new[j] == 1
        end, new_end = (i + ones[0], j + ones[1]) if any(ones) else (i + 1, j + 1)
        while (size := math.prod(old[i:end])) != (new_size := math.prod(new[j:new_end])):
            if end > len(old) or new_end > len(new):
                raise Fault(f"{list(old)} cannot be reshaped to {list(new)}")
            end, new_end = (end + 1, new_end) if size < new_size else (end, new_end + 1)
        groups.append((range(i, end), range(j, new_end)))
        i, j = end, new_end
    return groups
