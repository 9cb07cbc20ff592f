"""Expands a product whose operands have a scale for each block of elements, as in the MX and NVFP4 formats."""

from hlod_compiler.hlo import build
from hlod_compiler.hlo.custom_calls import BLOCK_SCALED_DOT
from hlod_compiler.hlo.graph import Instruction
from hlod_compiler.hlo.shapes import SMALL_FLOATS, Shape
from hlod_compiler.passes.rewrite import Rule


def _scaled(x: Instruction, scales: Instruction, dtype: str) -> Instruction:
    blocks = [each for size, count in zip(x.dims, scales.dims, strict=False) for each in (count, size // count)]
    spread = build.broadcast(build.convert(scales, dtype), blocks or x.dims, range(0, len(blocks), 2))
    return build.op("multiply", build.convert(x, dtype), build.reshape(spread, x.dims))


def _scaled_dot(op: Instruction) -> Instruction:
    pairs = list(zip(op.operands[:2], op.operands[2:], strict=True))
    # bf16 holds the product of a small float and a power of two, or of an f4 and a small float, exactly.
    are_small = all(x.dtype in SMALL_FLOATS for x in op.operands)
    is_exact = are_small and all(x.dtype == "f4e2m1fn" or scales.dtype == "f8e8m0fnu" for x, scales in pairs)
    dtype = "bf16" if is_exact else "f64" if op.dtype == "f64" else "f32"
    return build.op("dot", *(_scaled(x, scales, dtype) for x, scales in pairs), shape=op.shape.plain, **op.attrs)


def _block_scaled_dot(op: Instruction) -> Instruction:
    batch, depth = tuple(range(op.shape.rank - 2)), (op.shape.rank - 1,)
    sides = {"lhs_batch_dims": batch, "rhs_batch_dims": batch, "lhs_contracting_dims": depth}
    product = build.op("scaled-dot", *op.operands[:4], shape=Shape("f32", op.dims), rhs_contracting_dims=depth, **sides)
    for scale in op.operands[4:]:
        product = build.op("multiply", product, build.broadcast(build.convert(scale, "f32"), op.dims))
    return build.convert(product, op.dtype)


RULES: dict[str, Rule] = {"scaled-dot": _scaled_dot, BLOCK_SCALED_DOT: _block_scaled_dot}
