"""Lowers infeed and outfeed, one array at a time."""

from hlod_compiler.lowering.library_ops.dynamic import fed_shapes, size_offsets
from hlod_compiler.lowering.to_tfrt.builder import FunctionBuilder, Lowering
from hlod_ir.core import Op


def _feed(f: FunctionBuilder, op: Op) -> None:
    for array, shape in zip(op.operands, fed_shapes(op), strict=True):
        buffer = f.part_of(array, 0, size_offsets(array).stop) if shape.dynamic else f.buffer(array)
        f.effect(op.name.replace("lmhlo", "tfrt_gpu"), f.stream, buffer, shape=shape.text())


LOWERINGS: dict[str, Lowering] = {"lmhlo.infeed": _feed, "lmhlo.outfeed": _feed}
