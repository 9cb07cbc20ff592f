"""The shape rules of the ops and custom calls for linear algebra that are expanded into plain ops."""

from collections.abc import Sequence

from hlod_compiler.hlo.backend_config import flag
from hlod_compiler.hlo.rules import reductions
from hlod_compiler.hlo.rules.checks import array_operands, check_same, declared_array, shapes
from hlod_compiler.hlo.rules.protocols import InstructionLike
from hlod_compiler.hlo.shapes import Shape, tuple_of
from hlod_ir.diagnostics import require
from hlod_ir.library.record import COMPLEX_TYPES, REAL_TYPES


def _check_matrices(op: InstructionLike, x: Shape, dtypes: tuple[str, ...] = REAL_TYPES + COMPLEX_TYPES) -> None:
    wanted = f"{op.attrs['custom_call_target']} takes matrices of {', '.join(dtypes)}"
    require(x.rank >= 2 and x.dtype in dtypes, f"{wanted}, not {x}")


def syrk(op: InstructionLike) -> Shape:
    a, c, *scales = array_operands(op, 4)
    _check_matrices(op, a)
    order = a.dims[-1 if flag(op.attrs["backend_config"], "transpose", default=False) else -2]
    check_same("the product and C", [Shape(a.dtype, (*a.dims[:-2], order, order)), c])
    check_same("a scalar, alpha and beta", [Shape(a.dtype), *scales])
    return c


def cholesky_update(op: InstructionLike) -> Shape:
    r, w = array_operands(op, 2)
    _check_matrices(op, r, REAL_TYPES)
    require(r.dims[-1] == r.dims[-2], f"a Cholesky factor is square, and {r} is not")
    check_same("a row of the factor and the vector", [Shape(r.dtype, r.dims[:-1]), w])
    return tuple_of((r, w))


def perturbed_solve(op: InstructionLike) -> Shape:
    *diagonals, b = array_operands(op, 4)
    _check_matrices(op, b)
    check_same("a right side and the diagonals", [Shape(b.dtype, b.dims[:-1]), *diagonals])
    return b


def _check_scales(operands: Sequence[Shape]) -> None:
    """Checks that after two operands come their scales: a scalar, or one for each block of elements."""
    for x, scales in zip(operands[:2], operands[2:4], strict=True):
        divides = all(count and size % count == 0 for size, count in zip(x.dims, scales.dims, strict=False))
        require(scales.rank in (0, x.rank) and divides, f"{scales} must have one scale for each block of {x}")


def scaled_dot(op: InstructionLike) -> Shape:
    _check_scales(shapes(op))
    require(declared_array(op).kind == "float", "a scaled product is of floats")
    return reductions.dot(op.copy(op.operands[:2]))


def block_scaled_dot(op: InstructionLike) -> Shape:
    lhs, rhs, *scales = operands = array_operands(op, 4, 5)
    require(all(x.kind == "float" for x in (*operands, declared_array(op))), "a scaled product is of floats")
    sound = lhs.rank == rhs.rank >= 2 and (*lhs.dims[:-2], lhs.dims[-1]) == (*rhs.dims[:-2], rhs.dims[-1])
    require(sound, f"{lhs} and {rhs} must differ only in their numbers of rows")
    _check_scales(operands)
    require(not any(each.dims for each in scales[2:]), "the scale of the whole product must be a scalar")
    return Shape(op.shape.dtype, (*lhs.dims[:-1], rhs.dims[-2]))
