"""Products of many rows whose operands are both s8 or both f8 go to cuBLASLt in those types, with their scales.

A scale that does not vary along the depth can be taken out of the sum. The product is then of the numbers as they are
stored, and skips the roundings that the module has between scaling and multiplying.
"""

from typing import NamedTuple

from hlod_compiler.hlo import build
from hlod_compiler.hlo.attributes import Padding, Slice
from hlod_compiler.hlo.graph import Instruction
from hlod_compiler.hlo.shapes import Shape
from hlod_compiler.passes.library_calls.editor import Editor
from hlod_compiler.passes.library_calls.views import MOVES, view_of
from hlod_compiler.passes.matrices import Matrices, half_holding, matrices_of
from hlod_ir.library.calls import F8_MATMUL, F8_RESULTS, F8_TYPES, MATMUL_ALIGNMENT, S8_MATMUL
from hlod_targets import Target

_SMALL_INTEGERS = ("s8", "s4", "u4", "s2", "u2")
_NARROW = (*_SMALL_INTEGERS, *F8_TYPES)
_HOLD_THEM_ALL = ("bf16", "f16", "f32", "s16", "s32")
_LEAST_SIZE, _LEAST_WORK = 5, 1 << 20
_LONGEST_DEPTH = (1 << 17) - MATMUL_ALIGNMENT  # a longer sum of products of s8 could overflow
_LONGEST_CHAIN = 8


class Quantised(NamedTuple):
    """Describes an operand as narrow numbers times some scales. All have the operand's dimensions."""

    values: Instruction
    scales: tuple[Instruction, ...] = ()  # in f32


def is_quantised(op: Instruction) -> bool:
    """Says whether an op is a dot whose operands may both come from narrow numbers."""
    return op.opcode == "dot" and all(map(_unscaled, op.operands))


def is_worth_a_call(batch: int, rows: int, depth: int, columns: int) -> bool:
    """Says whether a product of bytes is large enough for the library."""
    return min(rows, depth, columns) >= _LEAST_SIZE and batch * rows * depth * columns >= _LEAST_WORK


def quantised_to_library(editor: Editor, dot: Instruction) -> None:
    (lhs, rhs, _), target = matrices_of(dot), editor.options.machine
    (batch, rows, depth), columns = lhs.sizes, rhs.sizes[2]
    sides = lhs, rhs.transposed()
    found = [each for side in sides if (each := _unscaled(side.array)) and _are_outside_the_sum(each.scales, side)]
    if len(found) < 2 or not is_worth_a_call(batch, rows, depth, columns):
        return
    x, w = (Matrices(each.values, side.grouping).stacked() for each, side in zip(found, sides, strict=True))
    scales = [
        (_along_rows(Matrices(scale, side.grouping)), axis)
        for each, side, axis in zip(found, sides, (1, 2), strict=True)
        for scale in each.scales
    ]
    if _suits_s8(dot, x, w):
        call = _call(S8_MATMUL.target, build.convert(x, "s8"), build.convert(w, "s8"), "s32")
        editor.replace(dot, _scaled(call, scales, dot.shape), dot)
    elif _suits_f8(dot, x, w, target):
        _to_f8_call(editor, dot, x, w, scales)
    elif not target.is_host and (half := half_holding(*(x.dtype for x in dot.operands))) and dot.dtype in (half, "f32"):
        editor.replace(dot, dot.copy(build.convert(x, half) for x in dot.operands), dot)


def _unscaled(x: Instruction, room: int = _LONGEST_CHAIN) -> Quantised | None:
    if x.dtype in _NARROW:
        return Quantised(x)
    if not room or x.dtype not in _HOLD_THEM_ALL:
        return None
    if x.opcode in MOVES and (inner := _unscaled(x.operands[0], room - 1)):
        values, *scales = (x.copy([each], Shape(each.dtype, x.dims)) for each in (inner.values, *inner.scales))
        return Quantised(values, tuple(scales))
    if x.opcode == "convert" and (x.shape.kind == "float" or x.operands[0].shape.kind != "float"):
        return _unscaled(x.operands[0], room - 1)
    if x.opcode in ("multiply", "divide") and x.shape.kind == "float":
        for values, scale in (x.operands, x.operands[::-1])[: 1 + (x.opcode == "multiply")]:
            if scale.opcode == "broadcast" and (inner := _unscaled(values, room - 1)):
                return Quantised(inner.values, (*inner.scales, _as_factor(scale, x.opcode)))
    return None


def _as_factor(scale: Instruction, opcode: str) -> Instruction:
    wide = build.convert(scale.operands[0], "f32")
    return scale.copy([wide if opcode == "multiply" else build.apply("divide", 1, wide)], Shape("f32", scale.dims))


def _varying_dimensions(scale: Instruction) -> set[int]:
    dims, strides = view_of(scale, (*MOVES, "broadcast")).strided
    return {d for d, size in enumerate(dims) if size > 1 and strides[d]}


def _are_outside_the_sum(scales: tuple[Instruction, ...], side: Matrices) -> bool:
    return all(_varying_dimensions(scale).isdisjoint(side.grouping[2]) for scale in scales)


def _along_rows(scale: Matrices) -> Instruction:
    """Gives a scale as a scalar if it is one, and otherwise as [batch, rows]."""
    is_scalar = not _varying_dimensions(scale.array)
    parts = (Slice(0, 1 if is_scalar or d in scale.grouping[2] else n) for d, n in enumerate(scale.array.dims))
    first = Matrices(build.op("slice", scale.array, slice=tuple(parts)), scale.grouping).stacked()
    return build.reshape(first, () if is_scalar else scale.sizes[:2])


def _suits_s8(dot: Instruction, x: Instruction, w: Instruction) -> bool:
    """Says whether the s8 call gives the dot's result. A dot of integers wraps as the call does, at any depth."""
    if x.dtype not in _SMALL_INTEGERS or w.dtype not in _SMALL_INTEGERS:
        return False
    if dot.shape.kind == "float":
        return dot.dtype != "f64" and x.dims[2] <= _LONGEST_DEPTH
    return dot.dtype in ("s8", "s16", "s32") and all(each.shape.kind != "float" for each in dot.operands)


def _suits_f8(dot: Instruction, x: Instruction, w: Instruction, target: Target) -> bool:
    are_f8 = x.dtype in F8_TYPES and w.dtype in F8_TYPES and not x.dtype == w.dtype == "f8e5m2"
    return are_f8 and "f8" in target.features and dot.dtype in (*F8_RESULTS, *F8_TYPES)


def _to_f8_call(
    editor: Editor, dot: Instruction, x: Instruction, w: Instruction, scales: list[tuple[Instruction, int]]
) -> None:
    """Makes the call, which takes the scalar scales before and after the dot. Other scales follow it in f32."""
    scalars, vectors = [scale for scale, _ in scales if not scale.dims], [each for each in scales if each[0].dims]
    last = dot
    while (user := editor.sole_user(last)) and user.dtype in F8_RESULTS and last.dtype in F8_RESULTS:
        other = user.operands[-1 if user.operands[0] is last else 0]
        if user.opcode == "multiply" and other.opcode == "broadcast" and not other.operands[0].dims:
            scalars.append(build.convert(other.operands[0], "f32"))
        elif user.opcode != "convert" or last.dtype != "f32":
            break
        last = user
    while len(scalars) != 2:
        scalars.append(
            build.op("multiply", scalars.pop(), scalars.pop()) if len(scalars) > 2 else build.constant("f32", 1)
        )
    dtype = last.dtype if last.dtype in F8_RESULTS and not vectors else "f32"
    config = f"b_type = {F8_TYPES.index(x.dtype)} : i64, d_type = {F8_RESULTS.index(dtype)} : i64"
    call = _call(F8_MATMUL.target, x, w, dtype, *scalars, config=config)
    editor.replace(last, _scaled(call, vectors, last.shape), dot)


def _call(
    target: str, x: Instruction, w: Instruction, dtype: str, *scales: Instruction, config: str = ""
) -> Instruction:
    """Multiplies x[batch, rows, depth] by w[batch, columns, depth], which the library sees as column-major b and a."""
    (batch, rows, depth), columns = x.dims, w.dims[1]
    more_depth, more_columns = (Padding(0, -size % MATMUL_ALIGNMENT) for size in (depth, columns))
    a, b = (
        build.transpose(build.pad(each, build.constant(each.dtype, 0), padding), (0, 2, 1))
        for each, padding in ((w, {1: more_columns, 2: more_depth}), (x, {2: more_depth}))
    )
    shape = Shape(dtype, (batch, a.dims[2], rows))
    call = build.op("custom-call", a, b, *scales, shape=shape, custom_call_target=target, backend_config=config)
    return build.slice_along(build.transpose(call, (0, 2, 1)), 2, 0, columns)


def _scaled(product: Instruction, scales: list[tuple[Instruction, int]], shape: Shape) -> Instruction:
    for scale, axis in scales:
        spread = build.broadcast(scale, product.dims, (0, axis) if scale.dims else ())
        product = build.op("multiply", build.convert(product, "f32"), spread)
    return build.reshape(build.convert(product, shape.dtype), shape.dims)
