"""Converts an array from one layout to another.

An optimised module changes a layout with a row-major `transpose` and a `bitcast`, so that the ops that fuse only ever
see row-major arrays. Without `optimize`, kernels take any layout, and a `copy` changes it.
"""

from hlod_compiler.hlo import build
from hlod_compiler.hlo.graph import Instruction
from hlod_compiler.hlo.shapes import Shape, inverse, pick
from hlod_compiler.hlo.strided import has_layout, row_major


def lies_as(found: Shape, wanted: Shape) -> bool:
    if found == wanted:
        return True
    return all(
        has_layout(leaf, model.minor_to_major) for leaf, model in zip(found.leaves(), wanted.leaves(), strict=True)
    )


def laid_out(x: Instruction, wanted: Shape, optimize: bool) -> Instruction:
    if lies_as(x.shape, wanted):
        return x
    if wanted.is_tuple:
        parts = (laid_out(leaf, shape, optimize) for leaf, shape in zip(build.leaves(x), wanted.leaves(), strict=True))
        return build.assemble(wanted, parts)
    shape = x.shape.with_layout(wanted.layout)
    if x.attrs.get("custom_call_target") == "SliceToDynamic":  # nothing else carries the sizes along
        data, *sizes = x.operands
        return x.copy([laid_out(data, wanted, optimize), *sizes], shape)
    if not optimize:
        return build.op("copy", x, shape=shape)
    stored = _transposed(x, wanted.minor_to_major[::-1])
    source = stored.operands[0] if stored.opcode == "bitcast" else stored
    return source if source.shape == shape else build.op("bitcast", source, shape=shape)


def as_row_major(x: Instruction) -> Instruction:
    """Returns the array in row-major order. A dynamic array stays as it is, for the PadToStatic that reads it."""
    if not x.shape.layout or x.shape.dynamic:
        return x
    if has_layout(x.shape, row_major(x.shape.rank)):
        return build.op("bitcast", x, shape=x.shape.plain)
    order = x.shape.layout[::-1]
    return build.transpose(build.op("bitcast", x, shape=Shape(x.dtype, pick(x.dims, order))), inverse(order))


def _transposed(x: Instruction, order: tuple[int, ...]) -> Instruction:
    if x.opcode == "transpose":
        return build.transpose(x.operands[0], pick(x.attrs["dimensions"], order))
    return build.transpose(x, order)
