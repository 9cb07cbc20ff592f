"""cuBLAS's calls, on the host."""

import itertools
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from hlod_runtime.devices.calls import Action, Buffer, Gemm, Matrices, Trsm
from hlod_runtime.devices.host import elementwise, fortran, threads
from hlod_runtime.devices.host.memory import stack_of
from hlod_runtime.devices.host.native import in_order
from hlod_runtime.tensors import DTYPE_NAMES, Array

_NARROW = ("f16", "bf16")
_PRODUCTS_A_THREAD = 1 << 23  # a few times what handing work to a thread costs
_FEWEST_LINES = 8  # a GEMM with fewer rows or columns is bound by memory, and takes as long as with this many


class Split(NamedTuple):
    """Says how a GEMM is cut up: first among threads, and then into one call of BLAS for each tile."""

    threads: int
    axis: int  # that the threads share: 0 for the batch, 1 for the rows of c, and 2 for its columns
    tile_m: int = 0  # 0 leaves a dimension whole
    tile_n: int = 0
    tile_k: int = 0

    @classmethod
    def among(cls, wanted: int, count: int, m: int, n: int) -> "Split":
        """Gives up to `wanted` threads the batch or, if that is too short, the longer side of c."""
        wanted = max(1, min(wanted, threads.CORES))
        return cls(wanted, 0 if count >= wanted else 1 if m > n else 2)

    @classmethod
    def usual(cls, count: int, m: int, n: int, k: int) -> "Split":
        """Returns the split of a GEMM that has no plan."""
        return cls.among(count * max(m, _FEWEST_LINES) * max(n, _FEWEST_LINES) * k // _PRODUCTS_A_THREAD, count, m, n)


class HostBlas:
    def __init__(self, workspace: Callable[[int], Buffer]) -> None:
        self._workspace = workspace

    def gemm(self, call: Gemm) -> Action:
        return gemm(call, self._workspace(workspace_bytes(call)))

    def trsm(self, call: Trsm) -> Action:
        a, b = call.a, call.b
        flags = "L" if call.left else "R", "L" if call.lower else "U", call.trans, "U" if call.unit_diagonal else "N"
        return fortran.call("trsm", b.dtype, b.count, *flags, b.rows, b.columns, complex(call.alpha), a, a.ld, b, b.ld)

    def scal(self, x: Matrices, alpha: complex) -> Action:
        if x.dtype in _NARROW:
            return partial(np.multiply, stack_of(x), alpha.real, stack_of(x), dtype=np.float32, casting="unsafe")
        # BLAS would multiply by a real scale as a complex one, which makes NaNs of infinities.
        values = stack_of(x)[..., np.newaxis]
        parts = values if alpha.imag else values.view(values.real.dtype)
        return partial(np.multiply, parts, alpha if alpha.imag else alpha.real, parts, casting="unsafe")


def gemm(call: Gemm, workspace: Buffer, split: Split | None = None) -> Action:
    """Binds a GEMM. BLAS has no 16-bit types, so their product is of f32 copies, and is rounded once."""
    given = [call.a, call.b, call.c]
    a, b, c = wide = _widened(given, workspace)
    read = zip(wide, given if call.beta else given[:2], strict=False)
    actions: list[Action] = [
        elementwise.apply("a", _columns(copy), _columns(narrow)) for copy, narrow in read if copy != narrow
    ]
    operands = _Operand.of(a, call.trans_a), _Operand.of(b, call.trans_b), _Operand.of(c, "N")
    actions.append(_multiply(*operands, call.alpha, call.beta, split))
    if call.bias:
        formula = elementwise.WITH_BIAS[call.activation]
        actions.append(elementwise.apply(formula, _columns(call.c), _columns(c), _columns(call.bias)))
    elif c != call.c:
        actions.append(elementwise.apply("a", _columns(call.c), _columns(c)))
    return in_order(actions)


def workspace_bytes(call: Gemm) -> int:
    return sum(map(_widened_bytes, (call.a, call.b, call.c)))


def _widened_bytes(matrices: Matrices) -> int:
    return 4 * matrices.rows * matrices.columns * matrices.count if matrices.dtype in _NARROW else 0


def _widened(given: list[Matrices], workspace: Buffer) -> list[Matrices]:
    """Returns the same matrices, but for 16-bit ones, which get a place in the workspace."""
    sizes = list(map(_widened_bytes, given))
    return [
        Matrices.packed(workspace.view(sum(sizes[:n]), sizes[n]), "f32", each.rows, each.columns, each.count)
        if each.dtype in _NARROW
        else each
        for n, each in enumerate(given)
    ]


class _Operand(NamedTuple):
    stack: Array  # indexed by matrix, row and column, as the product reads it
    trans: str
    ld: int

    @classmethod
    def of(cls, matrices: Matrices, trans: str) -> "_Operand":
        return cls(stack_of(matrices) if trans == "N" else stack_of(matrices).mT, trans, matrices.ld)

    @classmethod
    def from_strides(cls, stack: Array) -> "_Operand":
        _, rows, columns = stack.shape
        down, across = (stride // stack.itemsize for stride in stack.strides[1:])
        return cls(stack, "N", across if columns > 1 else rows) if down == 1 or rows == 1 else cls(stack, "T", down)


def matmul(a: Array, b: Array, out: Array, alpha: float = 1.0, beta: float = 0.0) -> Action:
    """Binds out = alpha a b + beta out, for stacks of matrices whose rows or whose columns are contiguous."""
    if _Operand.from_strides(out).trans == "T":
        a, b, out = b.mT, a.mT, out.mT
    return _multiply(_Operand.from_strides(a), _Operand.from_strides(b), _Operand.from_strides(out), alpha, beta)


def _multiply(
    a: _Operand, b: _Operand, c: _Operand, alpha: complex, beta: complex, split: Split | None = None
) -> Action:
    (count, m, n), k, whole = c.stack.shape, a.stack.shape[2], slice(None)
    split = split or Split.usual(count, m, n, k)

    def tiles(left: Array, right: Array, out: Array) -> Action:
        calls = []
        cuts = map(_cuts, (*out.shape[1:], k), (split.tile_m, split.tile_n, split.tile_k))
        for rows, columns, terms in itertools.product(*cuts):
            x, y, z = left[:, rows, terms], right[:, terms, columns], out[:, rows, columns]
            tile = a._replace(stack=x), b._replace(stack=y), c._replace(stack=z)
            calls.append(_product(*tile, complex(alpha), complex(1 if terms.start else beta)))
        return in_order(calls)

    parts = []
    for share in threads.shares(c.stack.shape[split.axis], split.threads):
        batch, rows, columns = (share if each == split.axis else whole for each in range(3))
        parts.append(tiles(a.stack[batch, rows], b.stack[batch, :, columns], c.stack[batch, rows, columns]))
    return threads.together(parts)


def _product(a: _Operand, b: _Operand, c: _Operand, alpha: complex, beta: complex) -> Action:
    """Binds one call of BLAS. With a vector it is `gemv`, which reads the matrix once, where `gemm` would copy it."""
    (count, m, n), k, dtype = c.stack.shape, a.stack.shape[2], DTYPE_NAMES[c.stack.dtype]
    if 1 not in (m, n) or dtype.startswith("c"):
        operands = alpha, a.stack, a.ld, b.stack, b.ld, beta, c.stack, c.ld
        return fortran.call("gemm", dtype, count, a.trans, b.trans, m, n, k, *operands)
    # A row times a matrix is that matrix, transposed, times a column.
    matrix, vector, length = (a, b, m) if n == 1 else (b, a, n)
    is_plain, is_dense = ((each.trans == "N") == (n == 1) for each in (matrix, vector))
    form = ("N", length, k) if is_plain else ("T", k, length)
    source, target = (vector.stack, 1 if is_dense else vector.ld), (c.stack, 1 if n == 1 else c.ld)
    return fortran.call("gemv", dtype, count, *form, alpha, matrix.stack, matrix.ld, *source, beta, *target)


def _cuts(size: int, tile: int) -> list[slice]:
    return [slice(start, start + tile) for start in range(0, size, tile)] if tile else [slice(0, size)]


def _columns(matrices: Matrices) -> Array:
    """Returns a view that is indexed by matrix, column and row, which is the order of memory."""
    return stack_of(matrices).mT
