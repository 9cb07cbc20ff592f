"""Lowers `lmhlo.fft` to cuFFT."""

import math

from hlod_compiler.hlo.shapes import Shape
from hlod_compiler.lowering.fields import integers, keyword, shape_of
from hlod_compiler.lowering.to_tfrt.blas import scale_in_place
from hlod_compiler.lowering.to_tfrt.builder import FunctionBuilder, Lowering
from hlod_ir.core import Op
from hlod_ir.diagnostics import require
from hlod_ir.types import strides_of

_TYPES = {
    ("c64", "c64"): "CUFFT_C2C",
    ("f32", "c64"): "CUFFT_R2C",
    ("c64", "f32"): "CUFFT_C2R",
    ("c128", "c128"): "CUFFT_Z2Z",
    ("f64", "c128"): "CUFFT_D2Z",
    ("c128", "f64"): "CUFFT_Z2D",
}
_IS_INVERSE = {"FFT": False, "RFFT": False, "IFFT": True, "IRFFT": True}


def _fft(f: FunctionBuilder, op: Op) -> None:
    operand, output = op.operands
    given, result = shape_of(operand), shape_of(output)
    inverse, lengths = keyword(op, "fft_type", _IS_INVERSE), integers(op, "fft_length")
    require((given.dtype, result.dtype) in _TYPES, f"cuFFT cannot transform {given} to {result}")
    require(lengths and min(lengths) >= 0, f"there is no fft_length {list(lengths)}")
    if not given.size or not result.size:
        f.fill(f.buffer(output), 0)
        return
    plan = f.from_context(
        "tfrt_gpu.fft.create",
        type=_TYPES[given.dtype, result.dtype],
        batch=math.prod(given.dims[: -len(lengths)]),
        dims=list(lengths),
        in_strides=_strides(given, len(lengths)),
        out_strides=_strides(result, len(lengths)),
    )
    source = f.buffer(operand)
    if result.kind == "float":  # this transform overwrites its input
        source, original = f.allocate(given.nbytes), source
        f.copy(source, original)
    workspace = f.allocate(f.value("tfrt_gpu.fft.get_workspace_size", plan))
    direction = "CUFFT_INVERSE" if inverse else "CUFFT_FORWARD"
    f.effect("tfrt_gpu.fft.execute", f.stream, plan, source, f.buffer(output), workspace, direction=direction)
    if inverse and math.prod(lengths) > 1:
        scale_in_place(f, output, 1 / math.prod(lengths))


def _strides(shape: Shape, rank: int) -> list[int]:
    """Returns the distance between batches, and then the strides of the transformed dimensions."""
    return list(strides_of((1, *shape.dims[-rank:])))


LOWERINGS: dict[str, Lowering] = {"lmhlo.fft": _fft}
