"""The table of library calls. Most are custom calls that JAX writes for a GPU, and their names are LAPACK's.

The counts of operations are the leading terms for LAPACK's algorithms. Those of iterative routines are typical ones.
"""

from dataclasses import replace
from types import SimpleNamespace

from hlod_ir.library.record import COMPLEX, COMPLEX_TYPES, REAL, REAL_TYPES, SAME, Array, LibraryCall

_MATRIX, _SQUARE = Array("a", ("m", "n")), Array("a", ("n", "n"))
_TAU = Array("tau", ("k",))  # the scales of Householder reflectors
_INFO = Array("info", dtype="s32")  # 0 for each matrix that succeeded


def _shorter(p: SimpleNamespace) -> int:
    return int(min(p.m, p.n))


POTRF = LibraryCall(
    "cusolver_potrf_ffi",
    "cuSOLVER: Cholesky factor",
    operands=(_SQUARE,),
    results=(_SQUARE, _INFO),
    attributes={"lower": True},
    operations=lambda p: p.n**3 / 3,
    transposed=lambda p: {"lower": not p.lower},
)
GETRF = LibraryCall(
    "cusolver_getrf_ffi",
    "cuSOLVER: LU factors, and pivots that count from 1",
    operands=(_MATRIX,),
    results=(_MATRIX, Array("pivots", ("k",), "s32"), _INFO),
    derived_sizes={"k": _shorter},
    operations=lambda p: p.k**2 * (max(p.m, p.n) - p.k / 3),
)
GEQRF = LibraryCall(
    "cusolver_geqrf_ffi",
    "cuSOLVER: QR reflectors",
    operands=(_MATRIX,),
    results=(_MATRIX, _TAU),
    derived_sizes={"k": _shorter},
    operations=lambda p: 2 * p.k**2 * (max(p.m, p.n) - p.k / 3),
)
ORGQR = LibraryCall(
    "cusolver_orgqr_ffi",
    "cuSOLVER: Q from reflectors",
    operands=(_MATRIX, _TAU),
    results=(_MATRIX,),
    checks={"m >= n >= k": lambda p: p.m >= p.n >= p.k},
    operations=lambda p: 4 * p.m * p.n * p.k - 2 * (p.m + p.n) * p.k**2 + 4 * p.k**3 / 3,
)
_MULTIPLIED = Array("c", ("rows", "columns"))
ORMQR = LibraryCall(
    "cusolver_ormqr_ffi",
    "cuSOLVER: a product with Q or its adjoint, from reflectors",
    operands=(_MATRIX, _TAU, _MULTIPLIED),
    results=(_MULTIPLIED,),
    attributes={"left": True, "transpose": False},
    checks={
        "k <= min(m, n)": lambda p: p.k <= _shorter(p),
        "m = rows if left, and else m = columns": lambda p: p.m == (p.rows if p.left else p.columns),
    },
    operations=lambda p: 2 * p.k * (2 * p.m - p.k) * (p.columns if p.left else p.rows),
)
_ORDER = Array("order", ("n",), "s32")  # of the columns, from 1. As an operand it marks those that must go first
GEQP3 = replace(
    GEQRF,
    target="cuhybrid_geqp3",
    runs_as="LAPACK, on the CPU: QR reflectors, with column pivoting",
    operands=(_MATRIX, _ORDER),
    results=(_MATRIX, _ORDER, _TAU),
)
SYEVD = LibraryCall(
    "cusolver_syevd_ffi",
    "cuSOLVER: Hermitian eigenvectors",
    operands=(_SQUARE,),
    results=(_SQUARE, Array("values", ("n",), REAL), _INFO),
    attributes={"lower": True},
    operations=lambda p: 9 * p.n**3,
)
GESVDJ = LibraryCall(
    "cusolver_gesvdj_ffi",
    "cuSOLVER: SVD, with V and not its adjoint",
    operands=(_MATRIX,),
    results=(
        _MATRIX,
        Array("values", ("k",), REAL),
        Array("u", ("m", "u_columns"), written_if="compute_uv"),
        Array("v", ("n", "v_columns"), written_if="compute_uv"),
        _INFO,
    ),
    attributes={"compute_uv": True, "full_matrices": True},
    derived_sizes={
        "k": _shorter,
        "u_columns": lambda p: p.m if p.full_matrices else p.k,
        "v_columns": lambda p: p.n if p.full_matrices else p.k,
    },
    operations=lambda p: p.k**2 * (14 * max(p.m, p.n) + 8 * p.k if p.compute_uv else 4 * max(p.m, p.n) - 4 * p.k / 3),
)
_RIGHT_SIDES = Array("b", ("m", "n"))
GTSV2 = LibraryCall(
    "cusparse_gtsv2_ffi",
    "cuSPARSE: tridiagonal solve",
    operands=(Array("dl", ("m",)), Array("d", ("m",)), Array("du", ("m",)), _RIGHT_SIDES),
    results=(_RIGHT_SIDES,),
    checks={"m >= 3": lambda p: p.m >= 3},  # cuSPARSE's limit. JAX solves smaller systems in plain ops
    operations=lambda p: p.m * (3 + 5 * p.n),
)
SYTRD = LibraryCall(
    "cusolver_sytrd_ffi",
    "cuSOLVER: tridiagonal form of a Hermitian matrix",
    operands=(_SQUARE,),
    results=(_SQUARE, Array("d", ("n",), REAL), Array("e", ("k",), REAL), _TAU, _INFO),
    attributes={"lower": True},
    derived_sizes={"k": lambda p: p.n - 1},
    checks={"n >= 1": lambda p: p.n >= 1},
    operations=lambda p: 4 * p.n**3 / 3,
)


def _general_eigenproblem(
    target: str, head: tuple[Array, ...], vector_type: str, dtypes: tuple[str, ...]
) -> LibraryCall:
    """Makes the record of one of JAX's three calls for `eig`.

    They differ in the results that come before the vectors, and in the vectors' type.
    """
    vectors = (Array(name, ("n", "n"), vector_type, side) for name, side in (("vl", "left"), ("vr", "right")))
    return LibraryCall(
        target,
        "LAPACK, on the CPU: eigenvectors of any matrix",
        operands=(_SQUARE,),
        results=(*head, *vectors, _INFO),
        attributes={"left": False, "right": False},
        dtypes=dtypes,
        operations=lambda p: (25 if p.left or p.right else 10) * p.n**3,
    )


_EIGENVALUES = Array("w", ("n",), COMPLEX)
EIG_REAL = _general_eigenproblem("cuhybrid_eig_real", (Array("wr", ("n",)), Array("wi", ("n",))), COMPLEX, REAL_TYPES)
EIG_COMPLEX = _general_eigenproblem("cuhybrid_eig_comp", (_EIGENVALUES,), COMPLEX, COMPLEX_TYPES)
GEEV = _general_eigenproblem("cusolver_geev_ffi", (_SQUARE, _EIGENVALUES), SAME, REAL_TYPES + COMPLEX_TYPES)

# The compiler writes these two itself. cuBLASLt multiplies bytes only with the depth of both operands contiguous.
F8_TYPES, F8_RESULTS = ("f8e4m3fn", "f8e5m2"), ("bf16", "f16", "f32")
MATMUL_ALIGNMENT = 16
_ALIGNED = {"m and k to be positive multiples of 16": lambda p: p.m * p.k > 0 and not (p.m | p.k) % MATMUL_ALIGNMENT}
S8_MATMUL = LibraryCall(
    "hlod_s8_matmul",
    "cuBLASLt: the transpose of a, times b",
    operands=(Array("a", ("k", "m")), Array("b", ("k", "n"))),
    results=(Array("d", ("m", "n"), "s32"),),
    dtypes=("s8",),
    checks=_ALIGNED,
    operations=lambda p: 2 * p.m * p.n * p.k,
    may_wait=False,
    on_tensor_cores=True,
)
_SCALES = (Array(name, dtype="f32", is_batched=False) for name in ("a_scale", "b_scale"))
F8_MATMUL = replace(
    S8_MATMUL,
    target="hlod_f8_matmul",
    runs_as="cuBLASLt: the transpose of a, times b and both scales",
    operands=(Array("a", ("k", "m")), Array("b", ("k", "n"), "b_type"), *_SCALES),
    results=(Array("d", ("m", "n"), "d_type"),),
    dtypes=F8_TYPES,
    attributes={"b_type": 0, "d_type": 0},
    type_choices={"b_type": F8_TYPES, "d_type": F8_RESULTS},
    checks=_ALIGNED | {"a or b to be f8e4m3fn": lambda p: "f8e4m3fn" in (p.dtype, F8_TYPES[p.b_type])},
)

_SOLVERS = (POTRF, GETRF, GEQRF, GEQP3, ORGQR, ORMQR, SYEVD, GESVDJ, GTSV2, SYTRD, EIG_REAL, EIG_COMPLEX, GEEV)
LIBRARY_CALLS = {call.target: call for call in (*_SOLVERS, S8_MATMUL, F8_MATMUL)}
