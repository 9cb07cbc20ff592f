"""Turns a dot into a cuBLAS call, which absorbs the transposes around it, and the scale, sums and activation after."""

from typing import NamedTuple

from hlod_compiler.hlo import build
from hlod_compiler.hlo.attributes import DotDimensions, GemmConfig
from hlod_compiler.hlo.custom_calls import GEMM, GEMM_EPILOGUE
from hlod_compiler.hlo.graph import Instruction
from hlod_compiler.hlo.rules.reductions import dot_dimensions
from hlod_compiler.hlo.shapes import REAL_PART, Shape, inverse, pick
from hlod_compiler.hlo.strided import Grouping, Strided, dot_groupings, group_sizes
from hlod_compiler.passes.library_calls.dots_as_sums import matrix_times_vector, multiply_and_sum
from hlod_compiler.passes.library_calls.editor import Editor
from hlod_compiler.passes.library_calls.element_types import HALVES, library_types
from hlod_compiler.passes.library_calls.epilogue import Epilogue, is_stored
from hlod_compiler.passes.library_calls.gemm_plan import Arrangement, arrange
from hlod_compiler.passes.library_calls.views import View, moves_after, view_of
from hlod_targets import HOST

_LARGEST_SIZE = (1 << 31) - 1
# Many matrices far smaller than one of cuBLAS's tiles are better left to a kernel, a thread an element.
_MANY_MATRICES, _TINY_PRODUCT = 256, 8 * 8 * 8
# No library takes integers. A thread an element suits them too, unless a few threads would each have a long sum.
_LONGEST_SUM_ALONE, _THREADS_PER_BLOCK = 128, 128
_LARGE_MATRIX_BYTES = 1 << 20
_EPILOGUE_TYPES = (*HALVES, "f32")


class _Operand(NamedTuple):
    """A row-major array of two or three dimensions."""

    array: Instruction
    batch: tuple[int, ...]
    contracting: tuple[int, ...]


def dot_to_library(editor: Editor, dot: Instruction) -> None:
    lhs, rhs = dot.operands
    groupings = dot_groupings(dot_dimensions(dot), lhs.shape.rank, rhs.shape.rank)
    (count, m, k), (_, _, n) = group_sizes(lhs.dims, groupings[0]), group_sizes(rhs.dims, groupings[1])
    types = library_types(dot)
    if 0 in (count, m, n, k):
        return
    if not types:
        if (
            dot.dtype != "pred"
            and k > _LONGEST_SUM_ALONE
            and count * m * n < editor.options.machine.enough_blocks * _THREADS_PER_BLOCK
        ):
            editor.replace(dot, multiply_and_sum(dot, dot.dtype), dot)
    elif k == 1 or m == n == 1:
        editor.replace(dot, multiply_and_sum(dot, "f32" if types[0] in HALVES else types[0]), dot)
    elif min(m, n) == 1 and _would_write_matrix(editor, dot, groupings, types[0]):
        editor.replace(dot, matrix_times_vector(dot, "f32" if types[0] in HALVES else types[0]), dot)
    elif count < _MANY_MATRICES or m * n * k > _TINY_PRODUCT:
        _to_gemm(editor, dot, groupings, *types)


def _would_write_matrix(editor: Editor, dot: Instruction, groupings: tuple[Grouping, ...], dtype: str) -> bool:
    """Says whether a large matrix would be written out only for cuBLAS to multiply it by a vector.

    That triples the bytes moved, where a reduction converts, slices or transposes the matrix as it reads it.
    """
    side = max((0, 1), key=lambda side: dot.operands[side].shape.size)
    matrix = dot.operands[side]
    if editor.options.target == HOST or matrix.shape.nbytes < _LARGE_MATRIX_BYTES or dtype in REAL_PART:
        return False
    source, strided = view_of(matrix)
    is_converted = matrix.dtype != dtype or source.opcode == "convert"
    return is_converted or not is_stored(editor, source) or not strided.matrices(groupings[side])


def _to_gemm(editor: Editor, dot: Instruction, groupings: tuple[Grouping, ...], dtype: str, sum_dtype: str) -> None:
    lhs, rhs = (view_of(build.convert(x, dtype)) for x in dot.operands)
    moves, destination = moves_after(editor, dot)
    left, right, output = plan = arrange((lhs.strided, rhs.strided, destination), groupings)
    if any(max(*part.stack.dims, *part.stack.strides[1:]) > _LARGEST_SIZE for part in plan if part.stack):
        return
    operands = [_operand(lhs, left, contracting=2), _operand(rhs, right, contracting=1)]
    if output.stack and dot.dtype == sum_dtype:
        _write_in_place(editor, dot, operands, output.stack, Epilogue(moves[-1] if moves else dot))
        return
    grouping = _keeping_minor(destination, output.grouping)
    order, stack = sum(grouping, ()), Strided.of(Shape(sum_dtype, group_sizes(dot.dims, grouping)))
    operands = operands if grouping == output.grouping else operands[::-1]
    call = _call(operands, _result_shape(sum_dtype, stack), Epilogue(dot), editor.precision(dot))
    result = build.transpose(build.reshape(call, pick(dot.dims, order)), inverse(order))
    editor.replace(dot, build.convert(result, dot.dtype), dot)


def _write_in_place(
    editor: Editor, dot: Instruction, operands: list[_Operand], stack: Strided, epilogue: Epilogue
) -> None:
    """Makes a call that writes the product in the order in which the epilogue's first step holds it."""
    is_column = stack.dims[2] == stack.strides[1] == 1
    if is_column or not stack.is_contiguous(2):  # the transpose of a product is that of the transposes
        operands, stack = operands[::-1], stack.transposed((0, 2, 1))
    count, m, n = stack.dims
    fusible = count == 1 and operands[0].array.dtype == dot.dtype and dot.dtype in _EPILOGUE_TYPES
    epilogue.absorb_sums(editor, addend=True, features=(m, n, 1) if fusible else None)
    if fusible:
        epilogue.absorb_activation(editor, gelu=True)
    call = _call(operands, _result_shape(dot.dtype, stack), epilogue, editor.precision(dot))
    last = epilogue.last
    editor.replace(last, _viewed(call, last.shape) if call.shape.layout else build.reshape(call, last.dims), dot)


def _operand(view: View, arrangement: Arrangement, contracting: int) -> _Operand:
    """Makes one operand of the call, with a copy if it needs one.

    `contracting` is the dimension of the stack, (batch, rows, columns), that is summed over.
    """
    source, stack = view.source, arrangement.stack
    if stack is None:
        source, stack = _copied(view, arrangement)
    order = [d for d in stack.major_to_minor if d or stack.dims[0] > 1]
    array = _viewed(source, Shape(source.dtype, pick(stack.dims, order)))
    return _Operand(array, (order.index(0),) if 0 in order else (), (order.index(contracting),))


def _copied(view: View, arrangement: Arrangement) -> tuple[Instruction, Strided]:
    source, strided = view
    order, stored = sum(_keeping_minor(strided, arrangement.grouping), ()), strided.major_to_minor
    copy = build.transpose(build.reshape(source, pick(strided.dims, stored)), pick(inverse(stored), order))
    stack = Strided.of(copy.shape).transposed(inverse(order)).matrices(arrangement.grouping)
    assert stack
    return copy, stack


def _keeping_minor(array: Strided, grouping: Grouping) -> Grouping:
    """Chooses the order of a packed copy. A transpose that leaves the minor dimension where it is needs no tiles."""
    batch, rows, columns = grouping
    minor = [d for d in array.major_to_minor if array.dims[d] > 1][-1]
    return (batch, columns, rows) if minor in rows else grouping


def _result_shape(dtype: str, stack: Strided) -> Shape:
    """Returns the shape of the call's result.

    The stack is row-major, except that its matrices may be interleaved row by row.
    """
    (count, m, n), (batch_stride, row_stride, _) = stack
    if count == 1:
        return Shape(dtype, (m, n))
    return Shape(dtype, stack.dims).with_layout(
        stack.major_to_minor[::-1] if m > 1 and batch_stride < row_stride else None
    )


def _call(operands: list[_Operand], shape: Shape, epilogue: Epilogue, precision: tuple[str, str]) -> Instruction:
    lhs, rhs = operands
    arrays, target, suffix = [lhs.array, rhs.array], GEMM, "DEFAULT"
    if epilogue.addend:
        arrays.append(_viewed(epilogue.addend, shape))
    if epilogue.bias or epilogue.activation:
        arrays.append(epilogue.bias_or_zeros(shape.dims[-1]))
        target, suffix = GEMM_EPILOGUE, f"BIAS_{epilogue.activation}" if epilogue.activation else "BIAS"
    numbers = DotDimensions(lhs.batch, rhs.batch, lhs.contracting, rhs.contracting)
    config = GemmConfig(numbers, complex(epilogue.scale), float(epilogue.addend_scale), None, precision, suffix)
    return build.op("custom-call", *arrays, shape=shape, custom_call_target=target, backend_config=config)


def _viewed(x: Instruction, shape: Shape) -> Instruction:
    """Views the same bytes as another shape. Unlike a reshape, a bitcast is never fused into a second copy of `x`."""
    return x if x.shape == shape else build.op("bitcast", x, shape=shape)
