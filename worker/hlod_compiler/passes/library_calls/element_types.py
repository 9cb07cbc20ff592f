"""Chooses the element types in which the libraries do a contraction."""

from hlod_compiler.hlo.graph import Instruction
from hlod_compiler.hlo.shapes import COMPLEX_OF, REAL_PART

HALVES = ("f16", "bf16")


def library_types(contraction: Instruction) -> tuple[str, str] | None:
    """Returns one type that holds both operands exactly, and one for the sums. Returns None for integers."""
    result = contraction.dtype
    if contraction.shape.kind not in ("float", "complex"):
        return None
    operands = {x.dtype if x.shape.kind in ("float", "complex") else result for x in contraction.operands}
    if len(operands) == 1 and (half := min(operands)) in HALVES and result in (half, "f32"):
        return half, result
    dtypes = {result, *operands}
    real = "f64" if dtypes & {"f64", "c128"} else "f32"
    common = COMPLEX_OF[real] if dtypes & set(REAL_PART) else real
    return common, common
