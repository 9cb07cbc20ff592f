"""Programs for the solvers, each on one matrix and on a batch, since a library has other routines for a batch.

Factors are unique only up to signs and pivots, so what is compared is the matrix that they multiply back to.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from hlod_runtime.tensors import Array
from hlod_worker.self_check.program import Program, shape

_ORDER, _ROWS = 12, 19
_REAL_PART = {"c64": "f32", "c128": "f64"}
_TOLERANCES = {"f32": 2e-4, "f64": 1e-11}  # a factorisation rounds many times over


def _adjoint(a: Array) -> Array:
    return np.conj(np.swapaxes(a, -1, -2))


def _positive_definite(run: int, a: Array) -> Any:
    return a @ _adjoint(a) + _ORDER * np.eye(_ORDER)


def _identities(like: Array) -> Array:
    return np.broadcast_to(np.eye(_ORDER), (*like.shape[:-2], _ORDER, _ORDER))


def _call(routine: str, operands: str, config: str = "") -> str:
    options = f", backend_config={{{config}}}" if config else ""
    return f'custom-call({operands}), custom_call_target="cusolver_{routine}_ffi"{options}'


def _unpivoted(lu: Array, pivots: Array, info: Array) -> Any:
    product = (np.tril(lu, -1) + np.eye(_ORDER, dtype=lu.dtype)) @ np.triu(lu)
    for matrix, swaps in zip(product.reshape(-1, _ORDER, _ORDER), pivots.reshape(-1, _ORDER), strict=True):
        for row, other in reversed(list(enumerate((swaps - 1).clip(0, _ORDER - 1)))):
            matrix[[row, other]] = matrix[[other, row]]
    return product, info


def _columns(a: Array, order: Array) -> Array:
    return np.take_along_axis(a, (order[..., None, :] - 1).clip(0, _ORDER - 1), -1)


def _programs(dtype: str, *batch: int) -> list[Program]:
    real = _REAL_PART.get(dtype, dtype)
    square, tall = shape(dtype, *batch, _ORDER, _ORDER), shape(dtype, *batch, _ROWS, _ORDER)
    values, info, no_errors = shape(real, *batch, _ORDER), shape("s32", *batch), np.zeros(batch, np.int32)
    pivots, tau, wide = shape("s32", *batch, _ORDER), shape(dtype, *batch, _ORDER), shape(dtype, *batch, 5, _ROWS)

    def program(name: str, body: str, expected: Any, **options: Any) -> Program:
        which = f"a batch of {dtype}" if batch else f"one {dtype} matrix"
        return Program(f"solver: {name}, {which}", body, expected, tolerance=_TOLERANCES[real], **options)

    return [
        program(
            "Cholesky",
            f"""
            a = {square} parameter(0)
            out = {square} cholesky(a), lower=true""",
            np.linalg.cholesky,
            inputs=_positive_definite,
        ),
        program(
            "LU",
            f"""
            a = {square} parameter(0)
            out = ({square}, {pivots}, {info}) {_call("getrf", "a")}""",
            lambda a: (a, no_errors),
            observe=_unpivoted,
        ),
        program(
            "QR",
            f"""
            a = {tall} parameter(0)
            factors = ({tall}, {tau}) {_call("geqrf", "a")}
            out_r = {tall} get-tuple-element(factors), index=0
            tau = {tau} get-tuple-element(factors), index=1
            out_q = {tall} {_call("orgqr", "out_r, tau")}""",
            lambda a: (a, _identities(a)),
            observe=lambda r, q: (q @ np.triu(r[..., :_ORDER, :]), _adjoint(q) @ q),
        ),
        program(
            "QR with pivoting, and products with its Q",
            f"""
            a = {tall} parameter(0)
            b = {wide} parameter(1)
            free = {pivots} broadcast(s32[] constant(0)), dimensions={{}}
            factors = ({tall}, {pivots}, {tau}) custom-call(a, free), custom_call_target="cuhybrid_geqp3"
            out_r = {tall} get-tuple-element(factors), index=0
            out_order = {pivots} get-tuple-element(factors), index=1
            tau = {tau} get-tuple-element(factors), index=2
            out_qa = {tall} {_call("ormqr", "out_r, tau, a", "left = true, transpose = true")}
            out_bq = {wide} {_call("ormqr", "out_r, tau, b", "left = false, transpose = false")}""",
            lambda a, b: (np.ones_like(a), b @ a),
            observe=lambda r, order, qa, bq: (_columns(qa, order) - np.triu(r) + 1, bq @ qa),
        ),
        program(
            "eigenvalues",
            f"""
            a = {square} parameter(0)
            out = ({square}, {values}, {info}) {_call("syevd", "a", "lower = true")}""",
            lambda a: (np.linalg.eigvalsh(a), a, no_errors),
            inputs=_positive_definite,
            observe=lambda v, w, info: (w, v * w[..., None, :] @ _adjoint(v), info),
        ),
        program(
            "SVD",
            f"""
            a = {tall} parameter(0)
            out = ({tall}, {values}, {tall}, {square}, {info}) {_call("gesvdj", "a", "full_matrices = false")}""",
            lambda a: (np.linalg.svd(a, compute_uv=False), a, no_errors),
            observe=lambda a, s, u, v, info: (s, u * s[..., None, :] @ _adjoint(v), info),
        ),
    ]


def _lu_solve(name: str, count: int) -> Program:
    """This is how JAX writes `jnp.linalg.solve`."""
    a, b, rows = f"f32[{count},{_ORDER},{_ORDER}]", f"f32[{count},{_ORDER},3]", f"s32[{count},{_ORDER}]"
    return Program(
        f"solver: an LU solve with its pivots, {name}",
        f"""
        a = {a} parameter(0)
        b = {b} parameter(1)
        factors = ({a}, {rows}, s32[{count}]) {_call("getrf", "a")}
        lu = {a} get-tuple-element(factors), index=0
        from_one = {rows} get-tuple-element(factors), index=1
        one = s32[] constant(1)
        ones = {rows} broadcast(one), dimensions={{}}
        pivots = {rows} subtract(from_one, ones)
        order = {rows} custom-call(pivots), custom_call_target="cu_lu_pivots_to_permutation"
        permuted = {b} gather(b, order), offset_dims={{2}}, collapsed_slice_dims={{1}}, start_index_map={{1}},
            operand_batching_dims={{0}}, start_indices_batching_dims={{0}}, index_vector_dim=2, slice_sizes={{1,1,3}}
        y = {b} triangular-solve(lu, permuted), left_side=true, lower=true, unit_diagonal=true
        out = {b} triangular-solve(lu, y), left_side=true, lower=false""",
        np.linalg.solve,
        # The large elements lie off the diagonal, so the matrix is well conditioned and its rows must be swapped.
        inputs=lambda run, a, b: (a + 20 * np.roll(np.eye(_ORDER), 5 + run, 0), b),
        tolerance=_TOLERANCES["f32"],
    )


def _tridiagonal_solve(name: str, dtype: str, count: int, right_sides: int) -> Program:
    diagonal, b = shape(dtype, count, _ROWS), shape(dtype, count, _ROWS, right_sides)

    def expected(dl: Array, d: Array, du: Array, b: Array) -> Any:
        a = sum(each[..., None] * np.eye(_ROWS, k=offset) for offset, each in ((-1, dl), (0, d), (1, du)))
        return np.linalg.solve(a, b)

    return Program(
        f"solver: tridiagonal, {name}",
        f"""
        dl = {diagonal} parameter(0)
        d = {diagonal} parameter(1)
        du = {diagonal} parameter(2)
        b = {b} parameter(3)
        out = {b} custom-call(dl, d, du, b), custom_call_target="cusparse_gtsv2_ffi"
        """,
        expected,
        inputs=lambda run, dl, d, du, b: (dl, d + 10, du, b),  # a heavy diagonal needs no pivoting
    )


def _eigenproblems(name: str, *batch: int) -> list[Program]:
    real, complex = (shape(dtype, *batch, _ORDER, _ORDER) for dtype in ("f64", "c128"))
    parts, values, info = shape("f64", *batch, _ORDER), shape("c128", *batch, _ORDER), shape("s32", *batch)
    reduced = f"{parts}, {shape('f64', *batch, _ORDER - 1)}, {shape('c128', *batch, _ORDER - 1)}"

    def spectrum(a: Array, d: Array, e: Array, tau: Array, info: Array) -> Any:
        below = np.concatenate([e, 0 * d[..., :1]], -1)[..., None, :] * np.eye(_ORDER, k=-1)
        return np.linalg.eigvalsh(d[..., None] * np.eye(_ORDER) + below), info

    def rebuilt(*results: Array) -> Any:
        (wr, wi, _, vr, _), (w, _, v, _), (_, packed_w, *_) = results[:5], results[5:9], results[9:]
        products = (x * each[..., None, :] @ np.linalg.inv(x) for each, x in ((wr + 1j * wi, vr), (w, v)))
        return *products, np.sort(abs(packed_w))

    return [
        Program(
            f"solver: tridiagonal form, {name}",
            f"""
            a = {complex} parameter(0)
            out = ({complex}, {reduced}, {info}) {_call("sytrd", "a", "lower = true")}""",
            lambda a: (np.linalg.eigvalsh(a), np.zeros(batch, np.int32)),
            inputs=_positive_definite,
            observe=spectrum,
            tolerance=_TOLERANCES["f64"],
        ),
        Program(
            f"solver: general eigenvalues, {name}",
            f"""
            a = {real} parameter(0)
            z = {complex} parameter(1)
            out_a = ({parts}, {parts}, {complex}, {complex}, {info}) custom-call(a),
                custom_call_target="cuhybrid_eig_real", backend_config={{right = true}}
            out_z = ({values}, {complex}, {complex}, {info}) custom-call(z),
                custom_call_target="cuhybrid_eig_comp", backend_config={{right = true}}
            out_packed = ({real}, {values}, {real}, {real}, {info}) {_call("geev", "a")}""",
            lambda a, z: (a, z, np.sort(abs(np.linalg.eigvals(a)))),
            observe=rebuilt,
            tolerance=_TOLERANCES["f64"],
        ),
    ]


_SOLVERS = [
    *_programs("f32"),
    *_programs("f32", 6),
    *_programs("c128"),
    *_programs("c128", 6),
    _lu_solve("one matrix", 1),
    _lu_solve("a batch", 6),
    _tridiagonal_solve("one c128 system", "c128", 1, 3),
    _tridiagonal_solve("a batch of f32", "f32", 6, 1),
    *_eigenproblems("one matrix"),
    *_eigenproblems("a batch", 3),
]
PROGRAMS = [replace(program, essential=False) for program in _SOLVERS]
