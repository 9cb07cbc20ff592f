"""The costs of library calls, from their arrays' shapes. They may be hlod's calls or another compiler's."""

import math
from collections.abc import Sequence

from hlod_compiler.estimate.cost import Cost, matrix_rate, scalar_rate, step_cost
from hlod_compiler.hlo.attributes import DimLabels, DotDimensions
from hlod_compiler.hlo.shapes import ELEMENT_TYPES, REAL_PART, Shape, pick
from hlod_compiler.hlo.strided import Grouping, Strided, dot_groupings
from hlod_ir.library.record import Invocation
from hlod_targets import Target

# docs/estimate.md says what each of these was fitted to.
_UNALIGNED_RATE_SHARE, _UNALIGNED_BANDWIDTH_SHARE = 1 / 8, 1 / 3
_CONVOLUTION_SHARE = 0.65  # of a GEMM's rate
_FEWEST_CHANNELS = 8  # that fill a tensor core's operand


def gemm_cost(target: Target, arrays: Sequence[Shape], numbers: DotDimensions, tf32: bool) -> Cost:
    """Gives the cost of a GEMM. `arrays` are its two factors, then any addend or bias, and last its result."""
    lhs, rhs, *_, result = arrays
    flops = _real(lhs.dtype, 2 * result.size * math.prod(pick(lhs.dims, numbers.lhs_contracting)))
    nbytes, rate = _nbytes(arrays), matrix_rate(target, lhs.dtype, tf32)
    matrices = zip((lhs, rhs, result), dot_groupings(numbers, lhs.rank, rhs.rank), strict=True)
    on_tensor_cores = not target.is_host and rate > scalar_rate(target, lhs.dtype)
    if on_tensor_cores and not all(_is_aligned(shape, grouping, target) for shape, grouping in matrices):
        rate = max(_UNALIGNED_RATE_SHARE * rate, scalar_rate(target, lhs.dtype))
        return step_cost(target, nbytes, flops, flops / rate, nbytes / _UNALIGNED_BANDWIDTH_SHARE)
    return step_cost(target, nbytes, flops, flops / rate)


def _is_aligned(shape: Shape, grouping: Grouping, target: Target) -> bool:
    """Says whether each row, or each column, of these matrices starts where a vector can be loaded."""
    stack = Strided.of(shape).matrices(grouping) if sum(map(len, grouping)) == shape.rank else None
    if not stack or min(stack.dims[1:]) <= 1:
        return True
    return max(stack.strides[1:]) * ELEMENT_TYPES[shape.dtype].nbytes % target.vector_bytes == 0


def convolution_cost(target: Target, arrays: Sequence[Shape], labels: DimLabels, tf32: bool) -> Cost:
    """Gives the cost of a convolution or of either gradient.

    `arrays` are the forward convolution's input, filter and output, and then any bias or side input.
    """
    x, w, y, *_ = arrays
    flops = 2 * y.size * (w.size // max(w.dims[labels.kernel.index("o")], 1))
    has_few_channels = w.dims[labels.kernel.index("i")] < _FEWEST_CHANNELS
    rate = _CONVOLUTION_SHARE * (
        scalar_rate(target, x.dtype) if has_few_channels else matrix_rate(target, x.dtype, tf32)
    )
    return step_cost(target, _nbytes(arrays), flops, flops / rate)


def fft_cost(target: Target, given: Shape, result: Shape, lengths: Sequence[int]) -> Cost:
    """Gives the cost of a Fourier transform, which takes 5 log2(n) operations for each complex element."""
    flops = int(5 * min(given.size, result.size) * math.log2(max(math.prod(lengths), 1)))
    nbytes, passes = given.nbytes + result.nbytes, len(lengths)  # cuFFT launches a kernel for each dimension
    return step_cost(target, nbytes, flops, flops / scalar_rate(target, given.dtype), passes * nbytes)


def triangular_solve_cost(target: Target, a: Shape, b: Shape) -> Cost:
    flops = _real(b.dtype, b.size * a.dims[-1])
    return step_cost(target, a.nbytes + 2 * b.nbytes, flops, flops / scalar_rate(target, b.dtype))


def record_cost(target: Target, invocation: Invocation, arrays: Sequence[Shape]) -> Cost:
    """Gives the cost of a library call whose record counts its operations."""
    flops, dtype = invocation.operations, invocation.dtype
    rate = matrix_rate(target, dtype, tf32=False) if invocation.call.on_tensor_cores else scalar_rate(target, dtype)
    return step_cost(target, _nbytes(arrays), flops, flops / rate)


def call_cost(target: Target, arrays: Sequence[Shape]) -> Cost:
    """Gives the cost of any other call, for which only the bytes count."""
    return step_cost(target, _nbytes(arrays))


def _nbytes(arrays: Sequence[Shape]) -> int:
    return sum(array.nbytes for array in arrays)


def _real(dtype: str, operations: int) -> int:
    """Turns a count of complex multiplications and additions into one of real ones."""
    return 4 * operations if dtype in REAL_PART else operations
