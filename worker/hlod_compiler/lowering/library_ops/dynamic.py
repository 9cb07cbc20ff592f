"""Describes arrays with dynamic dimensions. The data is padded to the bounds, and each size follows as an i32."""

from hlod_compiler.hlo.shapes import Shape
from hlod_compiler.lowering.fields import shape_of
from hlod_ir.core import Op, Value
from hlod_ir.diagnostics import require
from hlod_runtime.bundle import TensorSpec

SIZE_BYTES = 4


def size_offsets(array: Value) -> range:
    """Says where each dimension's size is, in bytes from the start of the data."""
    shape = shape_of(array)
    start = TensorSpec(shape.dtype, shape.dims, shape.minor_to_major).sizes_offset
    return range(start, start + SIZE_BYTES * shape.rank, SIZE_BYTES)


def fed_shapes(feed: Op) -> list[Shape]:
    """Returns the shapes of an infeed's or an outfeed's arrays, with their dynamic dimensions."""
    shapes = [shape_of(array) for array in feed.operands]
    dynamic = feed.attrs.get("dynamic_dimensions", [[]] * len(shapes))
    sound = len(dynamic) == len(shapes) and all(
        isinstance(dimensions, list) and all(type(d) is int and 0 <= d < shape.rank for d in dimensions)
        for shape, dimensions in zip(shapes, dynamic, strict=True)
    )
    require(sound, "dynamic_dimensions must hold a list of dimensions for each buffer")
    return [shape._replace(dynamic=tuple(dimensions)) for shape, dimensions in zip(shapes, dynamic, strict=True)]
