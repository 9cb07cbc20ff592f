"""The CUDA device's implementation of each library call. Their records are in hlod_ir/library/calls.py.

A batch goes to a batched routine where there is one, and otherwise a matrix at a time.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from nvmath.bindings import cublas, cusolver, cusolverDn, cusparse

from hlod_ir.library import calls
from hlod_runtime.devices.base import ALIGNMENT, Device
from hlod_runtime.devices.calls import Action, Gemm, Matrices, Svd
from hlod_runtime.devices.cuda import memsets
from hlod_runtime.devices.cuda.batched_solver import routine_for
from hlod_runtime.devices.cuda.blas import fill_mode
from hlod_runtime.devices.cuda.libraries import Libraries
from hlod_runtime.devices.cuda.resources import Argument, Call, Handle, one_by_one
from hlod_runtime.devices.eigenvalues import eig
from hlod_runtime.devices.pivoted_qr import geqp3
from hlod_runtime.dtypes import DTYPES


def _potrf(libraries: Libraries, a: Matrices, info: Matrices, lower: bool) -> Action:
    if a.count > 1:
        return libraries.batched.potrf(a, lower, info)
    return libraries.solve_each("potrf", a, [fill_mode(lower), a.rows, a, a.ld], [info])


def _getrf(libraries: Libraries, a: Matrices, pivots: Matrices, info: Matrices) -> Action:
    problem: list[Argument] = [a.rows, a.columns, a, a.ld]
    workspace, _ = libraries.workspace("getrf", a, problem)
    loop = libraries.loop("getrf", a, [*problem, workspace, pivots, info])
    return libraries.batched.getrf(a, pivots, info, loop)


def _geqrf(libraries: Libraries, a: Matrices, tau: Matrices) -> Action:
    problem: list[Argument] = [a.rows, a.columns, a, a.ld]
    loop = libraries.loop("geqrf", a, [*problem, tau, *libraries.workspace("geqrf", a, problem), libraries.unread_info])
    return libraries.batched.geqrf(a, tau, loop)


def _orgqr(libraries: Libraries, a: Matrices, tau: Matrices) -> Action:
    if tau.empty:
        return _identity(libraries, a)
    name = "ungqr" if a.dtype.startswith("c") else "orgqr"
    return libraries.solve_each(name, a, [a.rows, a.columns, tau.rows, a, a.ld, tau], [libraries.unread_info])


def _identity(libraries: Libraries, a: Matrices) -> Action:
    """Writes the identity as Q. Given no reflectors cuSOLVER writes nothing, so it gets one that reflects nothing."""
    device = libraries.device
    zero = device.reserve(DTYPES[a.dtype].itemsize)
    device.clear(zero)()
    tau = Matrices(zero, a.dtype, 1, 1, 1, 0, a.count)
    return one_by_one([device.clear(a.buffer.holding(a.count * a.stride, a.dtype)), _orgqr(libraries, a, tau)])


def _ormqr(libraries: Libraries, a: Matrices, tau: Matrices, c: Matrices, left: bool, transpose: bool) -> Action:
    if tau.empty:
        return one_by_one([])
    name, adjoint = ("unmqr", cublas.Operation.C) if a.dtype.startswith("c") else ("ormqr", cublas.Operation.T)
    side, operation = (
        cublas.SideMode.LEFT if left else cublas.SideMode.RIGHT,
        adjoint if transpose else cublas.Operation.N,
    )
    problem: list[Argument] = [side, operation, c.rows, c.columns, tau.rows, a, a.ld, tau, c, c.ld]
    return libraries.solve_each(name, a, problem, [libraries.unread_info])


def _syevd(libraries: Libraries, a: Matrices, values: Matrices, info: Matrices, lower: bool) -> Action:
    name = "heevd" if a.dtype.startswith("c") else "syevd"
    problem: list[Argument] = [cusolver.EigMode.VECTOR, fill_mode(lower), a.rows, a, a.ld, values]
    loop = libraries.loop(name, a, [*problem, *libraries.workspace(name, a, problem), info], on_nans=info)
    return libraries.batched.syevd(a, lower, values, info, loop)


def _gesvdj(
    libraries: Libraries,
    a: Matrices,
    values: Matrices,
    u: Matrices | None,
    v: Matrices | None,
    info: Matrices,
    **_: bool,
) -> Action:
    """Binds an SVD by Jacobi's method, which unlike cuSOLVER's `gesvd` takes wide matrices and gives V."""
    call = Svd(a, values, (u, v) if u and v else None, info)
    job = cusolver.EigMode.VECTOR if call.vectors else cusolver.EigMode.NOVECTOR
    u, v = call.vectors or [_unread_vectors(libraries.device, a, rows) for rows in (a.rows, a.columns)]
    thin = u.rows != u.columns or v.rows != v.columns
    problem: list[Argument] = [job, int(thin), a.rows, a.columns, a, a.ld, values, u, u.ld, v, v.ld]
    settings = Handle(cusolverDn.create_gesvdj_info(), cusolverDn.destroy_gesvdj_info)
    workspace = libraries.workspace("gesvdj", a, [*problem, settings])
    loop = libraries.loop("gesvdj", a, [*problem, *workspace, info, settings], on_nans=info)
    return libraries.batched.gesvd(call, loop)


def _unread_vectors(device: Device, a: Matrices, rows: int) -> Matrices:
    """Returns scratch memory for U or V, which `gesvdj` works in even where they are not wanted."""
    rank = min(a.rows, a.columns)
    return Matrices(device.reserve(rows * rank * DTYPES[a.dtype].itemsize), a.dtype, rows, rank, rows, 0, a.count)


def _gtsv2(libraries: Libraries, dl: Matrices, d: Matrices, du: Matrices, b: Matrices) -> Action:
    """Binds a tridiagonal solve.

    As in jaxlib, a batch of systems with one right side each goes to the batched routine, which does not pivot.
    """
    device, handle, batched = libraries.device, libraries.handle(cusparse), b.count > 1 and b.columns == 1
    name = "gtsv2strided_batch" if batched else "gtsv2"

    def problem(*arrays: Matrices) -> list[Argument]:
        return [handle, b.rows, *arrays, b.count, b.stride] if batched else [handle, b.rows, b.columns, *arrays, b.ld]

    work_bytes = Call(routine_for(f"{name}_buffer_size_ext", b, cusparse), *problem(dl, d, du, b))()
    size, itemsize = d.count * d.stride_bytes, DTYPES[d.dtype].itemsize
    room = size + -size % ALIGNMENT
    scratch = device.workspace(2 * room + work_bytes)
    below, above, work = scratch.view(0, size), scratch.view(room, size), scratch.view(2 * room, work_bytes)
    # cuSPARSE wants zeros in the two elements that lie outside the matrix, whatever the caller has there.
    corners = below.view(0, itemsize), above.view(d.stride_bytes - itemsize, itemsize)
    steps = [device.copy(below, dl.buffer.view(0, size)), device.copy(above, du.buffer.view(0, size))]
    steps += [memsets.clear_column(corner, d.stride_bytes, d.count, libraries.stream) for corner in corners]
    arrays = replace(dl, buffer=below), d, replace(du, buffer=above), b
    systems = [arrays] if batched else [[each.part(number, 1) for each in arrays] for number in range(b.count)]
    return one_by_one([*steps, *(Call(routine_for(name, b, cusparse), *problem(*each), work) for each in systems)])


def _sytrd(
    libraries: Libraries, a: Matrices, d: Matrices, e: Matrices, tau: Matrices, info: Matrices, lower: bool
) -> Action:
    name = "hetrd" if a.dtype.startswith("c") else "sytrd"
    return libraries.solve_each(name, a, [fill_mode(lower), a.rows, a, a.ld, d, e, tau], [info])


def _eig(libraries: Libraries, **arguments: Any) -> Action:
    return eig(libraries.device, **arguments)


def _s8_matmul(libraries: Libraries, a: Matrices, b: Matrices, d: Matrices) -> Action:
    return libraries.blas.gemm_of_bytes(Gemm(a, b, d, "T", "N", 1, 0, "32I"))


def _f8_matmul(
    libraries: Libraries, a: Matrices, b: Matrices, a_scale: Matrices, b_scale: Matrices, d: Matrices, **_: int
) -> Action:
    return libraries.blas.gemm_of_bytes(Gemm(a, b, d, "T", "N", 1, 0, "32F", operand_scales=(a_scale, b_scale)))


IMPLEMENTATIONS: dict[str, Callable[..., Action]] = {
    calls.POTRF.target: _potrf,
    calls.GETRF.target: _getrf,
    calls.GEQRF.target: _geqrf,
    calls.ORGQR.target: _orgqr,
    calls.ORMQR.target: _ormqr,
    calls.GEQP3.target: lambda libraries, **arrays: geqp3(libraries.device, **arrays),
    calls.SYEVD.target: _syevd,
    calls.GESVDJ.target: _gesvdj,
    calls.GTSV2.target: _gtsv2,
    calls.SYTRD.target: _sytrd,
    calls.S8_MATMUL.target: _s8_matmul,
    calls.F8_MATMUL.target: _f8_matmul,
    **dict.fromkeys((calls.EIG_REAL.target, calls.EIG_COMPLEX.target, calls.GEEV.target), _eig),
}
