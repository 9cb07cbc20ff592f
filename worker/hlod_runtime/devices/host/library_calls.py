"""The host's implementation of each library call, with LAPACK. Their records are in hlod_ir/library/calls.py."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from scipy.linalg import get_lapack_funcs

from hlod_ir.library import calls
from hlod_runtime.devices.base import Device
from hlod_runtime.devices.calls import Action, Buffer, Matrices
from hlod_runtime.devices.eigenvalues import eig
from hlod_runtime.devices.host import blas, fortran
from hlod_runtime.devices.host.memory import allocate, array_of, stack_of
from hlod_runtime.devices.pivoted_qr import geqp3
from hlod_runtime.dtypes import DTYPES

_PANEL = 64  # columns that LAPACK's blocked routines may work on at once


def _potrf(device: Device, a: Matrices, info: Matrices, lower: bool) -> Action:
    return fortran.call("potrf", a.dtype, a.count, "L" if lower else "U", a.rows, a, a.ld, info)


def _getrf(device: Device, a: Matrices, pivots: Matrices, info: Matrices) -> Action:
    return fortran.call("getrf", a.dtype, a.count, a.rows, a.columns, a, a.ld, pivots, info)


def _geqrf(device: Device, a: Matrices, tau: Matrices) -> Action:
    return fortran.call("geqrf", a.dtype, a.count, a.rows, a.columns, a, a.ld, tau, *_scratch(device, a))


def _orgqr(device: Device, a: Matrices, tau: Matrices) -> Action:
    routine = "ungqr" if a.dtype.startswith("c") else "orgqr"
    return fortran.call(routine, a.dtype, a.count, a.rows, a.columns, tau.rows, a, a.ld, tau, *_scratch(device, a))


def _ormqr(device: Device, a: Matrices, tau: Matrices, c: Matrices, left: bool, transpose: bool) -> Action:
    """LAPACK writes in the reflectors while it works, so it gets a copy."""
    is_complex, length = a.dtype.startswith("c"), max(c.rows, c.columns) * _PANEL
    size, work_bytes = a.count * a.stride_bytes, length * DTYPES[a.dtype].itemsize
    scratch = device.workspace(work_bytes + size)
    work, reflectors = scratch.view(0, work_bytes), replace(a, buffer=scratch.view(work_bytes, size))
    flags = "L" if left else "R", "N" if not transpose else "C" if is_complex else "T"
    problem = c.rows, c.columns, tau.rows, reflectors, a.ld, tau, c, c.ld, work, length, allocate(4)
    multiply = fortran.call("unmqr" if is_complex else "ormqr", a.dtype, a.count, *flags, *problem)
    copy = device.copy(reflectors.buffer, a.buffer.view(0, size))

    def run() -> None:
        copy()
        multiply()

    return run


def _sytrd(device: Device, a: Matrices, d: Matrices, e: Matrices, tau: Matrices, info: Matrices, lower: bool) -> Action:
    routine, (work, length, _) = "hetrd" if a.dtype.startswith("c") else "sytrd", _scratch(device, a)
    fill = "L" if lower else "U"
    return fortran.call(routine, a.dtype, a.count, fill, a.rows, a, a.ld, d, e, tau, work, length, info)


def _scratch(device: Device, a: Matrices) -> tuple[Buffer, int, Buffer]:
    """Returns the work array, its length, and a place for a status that valid arguments leave 0."""
    length = a.columns * _PANEL
    return device.workspace(length * DTYPES[a.dtype].itemsize), length, allocate(4)


def _gtsv2(device: Device, dl: Matrices, d: Matrices, du: Matrices, b: Matrices) -> Action:
    """LAPACK overwrites the diagonals, so it gets copies. As in JAX on a CPU, a singular system gives NaNs."""
    diagonals, solutions = [stack_of(each)[..., 0] for each in (dl, d, du)], stack_of(b)
    copies = array_of(device.workspace(3 * diagonals[0].nbytes), b.dtype, (3, b.count, b.rows))
    below, on, above, info = *copies, np.zeros(b.count, np.int32)
    solve = fortran.call("gtsv", b.dtype, b.count, b.rows, b.columns, below[:, 1:], on, above, b, b.ld, info)

    def run() -> None:
        np.stack(diagonals, out=copies)
        solve()
        solutions[info != 0] = np.nan

    return run


# The iterative routines need not end on input that is not finite, so they are never shown any.


def _syevd(device: Device, a: Matrices, values: Matrices, info: Matrices, lower: bool) -> Action:
    routine = get_lapack_funcs("heevd" if a.dtype.startswith("c") else "syevd", dtype=DTYPES[a.dtype])
    triangle = np.tril if lower else np.triu
    stacks = stack_of(a), stack_of(values), stack_of(info)

    def run() -> None:
        for matrix, eigenvalues, status in zip(*stacks, strict=True):
            found = routine(matrix, lower=lower) if np.isfinite(triangle(matrix)).all() else (np.nan, np.nan, 1)
            eigenvalues[:, 0], matrix[:], status[:] = found

    return run


def _gesvdj(
    device: Device,
    a: Matrices,
    values: Matrices,
    u: Matrices | None,
    v: Matrices | None,
    info: Matrices,
    **attributes: bool,
) -> Action:
    routine = get_lapack_funcs("gesdd", dtype=DTYPES[a.dtype])  # it names its attributes as JAX does
    matrices, singular_values, statuses = stack_of(a), stack_of(values), stack_of(info)
    vectors = [stack_of(each) for each in (u, v) if each]

    def run() -> None:
        for number, matrix in enumerate(matrices):
            found = routine(matrix, **attributes) if np.isfinite(matrix).all() else (np.nan, np.nan, np.nan, 1)
            left, singular_values[number, :, 0], right_adjoint, statuses[number] = found
            if vectors:
                vectors[0][number], vectors[1][number] = left, np.conj(right_adjoint).T

    return run


def _matmul_of_bytes(device: Device, a: Matrices, b: Matrices, d: Matrices, **rest: Matrices | int) -> Action:
    """BLAS multiplies copies in f64, where sums of products of s8 are exact. They then wrap as s32 does."""
    given, scales = (
        [stack_of(each) for each in (a, b, d)],
        [stack_of(x) for x in rest.values() if isinstance(x, Matrices)],
    )
    ends = np.cumsum([each.size for each in given])
    pieces = np.split(array_of(device.workspace(8 * int(ends[-1])), "f64", (int(ends[-1]),)), ends[:-1])
    left, right, total = (piece.reshape(each.mT.shape).mT for piece, each in zip(pieces, given, strict=True))
    multiply = blas.matmul(left.mT, right, total)

    def run() -> None:
        left[:], right[:] = given[:2]
        multiply()
        with np.errstate(all="ignore"):
            given[2][:] = total * scales[0] * scales[1] if scales else total.astype(np.int64)

    return run


IMPLEMENTATIONS: dict[str, Callable[..., Action]] = {
    calls.POTRF.target: _potrf,
    calls.GETRF.target: _getrf,
    calls.GEQRF.target: _geqrf,
    calls.ORGQR.target: _orgqr,
    calls.ORMQR.target: _ormqr,
    calls.GEQP3.target: geqp3,
    calls.SYEVD.target: _syevd,
    calls.GESVDJ.target: _gesvdj,
    calls.GTSV2.target: _gtsv2,
    calls.SYTRD.target: _sytrd,
    **dict.fromkeys((calls.S8_MATMUL.target, calls.F8_MATMUL.target), _matmul_of_bytes),
    **dict.fromkeys((calls.EIG_REAL.target, calls.EIG_COMPLEX.target, calls.GEEV.target), eig),
}
