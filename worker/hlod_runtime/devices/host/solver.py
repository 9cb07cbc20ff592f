"""cuSOLVER's calls, on the host."""

from collections.abc import Callable

import numpy as np
from scipy.linalg import get_lapack_funcs

from hlod_runtime.devices.calls import Action, Buffer, Matrices, Svd
from hlod_runtime.devices.host import fortran
from hlod_runtime.devices.host.memory import allocate, stack_of
from hlod_runtime.dtypes import DTYPES

_PANEL = 64  # columns that LAPACK's blocked QR may work on at once


class HostSolver:
    def __init__(self, workspace: Callable[[int], Buffer]) -> None:
        self._workspace = workspace

    def potrf(self, a: Matrices, lower: bool, info: Matrices) -> Action:
        return fortran.call("potrf", a.dtype, a.count, "L" if lower else "U", a.rows, a, a.ld, info)

    def getrf(self, a: Matrices, pivots: Matrices, info: Matrices) -> Action:
        return fortran.call("getrf", a.dtype, a.count, a.rows, a.columns, a, a.ld, pivots, info)

    def geqrf(self, a: Matrices, tau: Matrices) -> Action:
        return fortran.call("geqrf", a.dtype, a.count, a.rows, a.columns, a, a.ld, tau, *self._qr_scratch(a))

    def orgqr(self, a: Matrices, tau: Matrices) -> Action:
        routine = "ungqr" if a.dtype.startswith("c") else "orgqr"
        return fortran.call(routine, a.dtype, a.count, a.rows, a.columns, tau.rows, a, a.ld, tau, *self._qr_scratch(a))

    # The iterative routines need not end on input that is not finite, so they are never shown any.

    def syevd(self, a: Matrices, lower: bool, values: Matrices, info: Matrices) -> Action:
        routine = get_lapack_funcs("heevd" if a.dtype.startswith("c") else "syevd", dtype=DTYPES[a.dtype])
        triangle = np.tril if lower else np.triu
        stacks = stack_of(a), stack_of(values), stack_of(info)

        def run() -> None:
            for matrix, eigenvalues, status in zip(*stacks, strict=True):
                found = routine(matrix, lower=lower) if np.isfinite(triangle(matrix)).all() else (np.nan, np.nan, 1)
                eigenvalues[:, 0], matrix[:], status[:] = found

        return run

    def gesvd(self, call: Svd) -> Action:
        routine = get_lapack_funcs("gesdd", dtype=DTYPES[call.a.dtype])
        a, values, info = stack_of(call.a), stack_of(call.values), stack_of(call.info)
        vectors = [stack_of(matrices) for matrices in call.vectors or ()]
        full = all(stack.shape[1] == stack.shape[2] for stack in vectors)

        def run() -> None:
            for number, matrix in enumerate(a):
                u, sigma, vh, status = np.nan, np.nan, np.nan, 1
                if np.isfinite(matrix).all():
                    u, sigma, vh, status = routine(matrix, compute_uv=bool(vectors), full_matrices=full)
                values[number, :, 0], info[number] = sigma, status
                if vectors:
                    vectors[0][number], vectors[1][number] = u, np.conj(vh).T

        return run

    def _qr_scratch(self, a: Matrices) -> tuple[Buffer, int, Buffer]:
        """The work array, its length, and a place for a status that valid arguments leave 0."""
        length = a.columns * _PANEL
        return self._workspace(length * DTYPES[a.dtype].itemsize), length, allocate(4)
