"""The solver and fft ops. Matrices go in and come out transposed, which makes them column-major."""

from pathlib import Path

import numpy as np
import pytest
from scipy.linalg import lu_factor

from hlod_ir.library.calls import GEQP3, ORGQR, ORMQR
from hlod_runtime import BadBundle, Bundle, Executable, open_device
from tests.runtime.library_calls import run_call
from tests.runtime.programs import CUDA_TYPES, DEVICE_NAME, assert_close, exact, nans, random, run

REAL = {"f32": "f32", "f64": "f64", "c64": "f32", "c128": "f64"}
each_type = pytest.mark.parametrize("dtype", REAL)
each_count = pytest.mark.parametrize("count", [1, 3])
each_shape = pytest.mark.parametrize(("m", "n"), [(5, 5), (7, 4), (4, 7)])


def solve(op, fields, a, **buffers):
    body = f"%0 = tfrt_gpu.solver.{op}.batch %solver, %stream, {fields}, i32({len(a)}), %ch"
    results = run(body, a=a.mT.copy(), info=np.full(len(a), -9, np.int32), **buffers)
    return {name: exact(array).mT if array.ndim == 3 else array for name, array in results.items()}


def positive_definite(dtype, count, n):
    root = random(dtype, count, n, n)
    return root @ root.conj().mT + n * np.eye(n, dtype="i1")


@each_type
@each_count
@pytest.mark.parametrize("fill", ["LOWER", "UPPER"])
def test_potrf_factors_the_triangle_that_it_is_given(dtype, count, fill):
    a, triangle = positive_definite(dtype, count, 5), np.tril if fill == "LOWER" else np.triu
    found = solve("potrf", f"CUBLAS_FILL_MODE_{fill}, i32(5), {CUDA_TYPES[dtype]}, %a, i32(5), %info", triangle(a))
    assert_close(triangle(found["a"]), np.linalg.cholesky(exact(a), upper=fill == "UPPER"), dtype)
    assert not found["info"].any()


def test_potrf_says_which_matrix_is_not_positive_definite():
    a = positive_definite("f32", 3, 5)
    a[1, 2, 2] = -1
    assert solve("potrf", "CUBLAS_FILL_MODE_LOWER, i32(5), CUDA_R_32F, %a, i32(5), %info", a)["info"].tolist() == [
        0,
        3,
        0,
    ]


@each_type
@each_count
@each_shape
def test_getrf_pivots_count_from_one(dtype, count, m, n):
    a, rank = random(dtype, count, m, n), min(m, n)
    fields = f"i32({m}), i32({n}), {CUDA_TYPES[dtype]}, %a, %pivots, %info"
    found = solve("getrf", fields, a, pivots=np.zeros((count, rank), np.int32))
    for matrix, factors, pivots in zip(exact(a), found["a"], found["pivots"], strict=True):
        for row, pivot in enumerate(pivots - 1):
            matrix[[row, pivot]] = matrix[[pivot, row]]
        assert_close((np.tril(factors, -1) + np.eye(m, n))[:, :rank] @ np.triu(factors)[:rank], matrix, dtype)


@each_type
@each_count
def test_geqrf_and_orgqr_make_q_and_r(dtype, count):
    a, tail = random(dtype, count, 7, 4), f"{CUDA_TYPES[dtype]}, %a, %tau"
    reflectors = solve("geqrf", f"i32(7), i32(4), {tail}", a, tau=nans(dtype, count, 4))
    q = solve("orgqr", f"i32(7), i32(4), i32(4), {tail}", reflectors["a"].astype(a.dtype), tau=reflectors["tau"])["a"]
    assert_close(q @ np.triu(reflectors["a"])[:, :4], exact(a), dtype)
    assert_close(q.conj().mT @ q, np.tile(np.eye(4), (count, 1, 1)), dtype)


@each_type
@each_shape
def test_geqrf_gives_lapacks_reflectors(dtype, m, n):
    a = random(dtype, 3, m, n)
    found = solve("geqrf", f"i32({m}), i32({n}), {CUDA_TYPES[dtype]}, %a, %tau", a, tau=nans(dtype, 3, min(m, n)))
    for matrix, factors, taus in zip(exact(a), found["a"], found["tau"], strict=True):
        product = np.triu(factors)
        for tau, v in reversed(list(zip(taus, (np.tril(factors, -1) + np.eye(m, n)).T, strict=False))):
            product -= tau * np.outer(v, v.conj() @ product)
        assert_close(product, matrix, dtype)


@each_type
def test_no_reflectors_make_the_identity(dtype):
    fields = f"i32(5), i32(3), i32(0), {CUDA_TYPES[dtype]}, %a, %tau"
    assert (solve("orgqr", fields, nans(dtype, 2, 5, 3), tau=nans(dtype, 2, 0))["a"] == np.eye(5, 3)).all()


@each_type
@each_count
@pytest.mark.parametrize("n", [6, 33])  # on either side of a GPU's choice of routine
@pytest.mark.parametrize("fill", ["LOWER", "UPPER"])
def test_syevd_gives_ascending_values_and_their_vectors(dtype, count, n, fill):
    a, triangle = positive_definite(dtype, count, n), np.tril if fill == "LOWER" else np.triu
    fields = f"CUBLAS_FILL_MODE_{fill}, i32({n}), {CUDA_TYPES[dtype]}, %a, %values, %info"
    found = solve("syevd", fields, triangle(a), values=nans(REAL[dtype], count, n))
    assert not found["info"].any()
    assert_close(found["values"], np.linalg.eigvalsh(exact(a)), dtype)
    assert_close(found["a"] * found["values"][:, None] @ found["a"].conj().mT, exact(a), dtype)


@each_type
@pytest.mark.parametrize(("m", "n"), [(5, 5), (7, 4), (4, 7), (33, 4)])
@pytest.mark.parametrize("vectors", ["none", "thin", "full"])
def test_gesvd_gives_v_and_not_its_adjoint(dtype, m, n, vectors):
    a, rank = random(dtype, 2, m, n), min(m, n)
    u, v = (nans(dtype, 2, {"none": 0, "thin": rank, "full": rows}[vectors], rows) for rows in (m, n))
    fields = f"{vectors}, i32({m}), i32({n}), {CUDA_TYPES[dtype]}, %a, %values, %u, %v, %info"
    found = solve("gesvd", fields, a, values=nans(REAL[dtype], 2, rank), u=u, v=v)
    assert_close(found["values"], np.linalg.svdvals(exact(a)), dtype)
    if vectors != "none":
        u, v = found["u"], found["v"]
        assert_close(u[..., :rank] * found["values"][:, None] @ v[..., :rank].conj().mT, exact(a), dtype)
        assert_close(v.conj().mT @ v, np.tile(np.eye(v.shape[2]), (2, 1, 1)), dtype)


@pytest.mark.parametrize("n", [4, 33])
@pytest.mark.parametrize(
    ("op", "fields"),
    [
        ("syevd", "CUBLAS_FILL_MODE_LOWER, i32({n}), CUDA_R_32F, %a, %values, %info"),
        ("gesvd", "none, i32({n}), i32({n}), CUDA_R_32F, %a, %values, %unread, %unread, %info"),
    ],
)
def test_an_iterative_solver_ends_on_nans_and_goes_on_to_the_next_matrix(op, fields, n):
    a = np.stack([nans("f32", n, n), np.eye(n, dtype=np.float32)])
    found = solve(op, fields.format(n=n), a, values=np.zeros((2, n), np.float32), unread=nans("f32", 0))
    assert found["info"][0] > 0 or np.isnan(found["values"][0]).all()
    assert found["info"][1] == 0
    assert_close(found["values"][1], np.ones(n), "f32")


def test_empty_matrices_are_no_failure():
    fields = "CUBLAS_FILL_MODE_LOWER, i32(0), CUDA_R_32F, %a, i32(0), %info"
    assert solve("potrf", fields, random("f32", 2, 0, 0))["info"].tolist() == [0, 0]


def test_a_stored_bundle_with_every_solver_op_still_runs():
    """An earlier release compiled the fixture from the module beside it: never compile it again."""
    stored = Bundle.from_bytes((Path(__file__).parent / "fixtures" / "solver-ops.hlod").read_bytes())
    square, tall = positive_definite("f32", 2, 3), random("c64", 4, 3)
    executable = Executable(stored, open_device("emulator" if DEVICE_NAME == "host" else DEVICE_NAME))
    factor, lu, pivots, eigenvalues, q, r, values, u, v, full_u = executable.run([square, tall]).outputs
    assert_close(np.triu(factor), np.linalg.cholesky(exact(square), upper=True), "f32")
    assert_close(lu[1], lu_factor(exact(square[1]))[0], "f32")
    assert (pivots[1] == lu_factor(square[1])[1] + 1).all()
    assert_close(eigenvalues, np.linalg.eigvalsh(exact(square)), "f32")
    assert_close(q @ np.triu(r[:3]), exact(tall), "c64")
    assert_close(u * values @ v.conj().T, exact(tall), "c64")
    assert_close(full_u @ full_u.conj().T, np.eye(4), "c64")


def fft(type, direction, dims, source, target):
    strides = [[stride // array.itemsize for stride in array.strides] for array in (source, target)]
    body = f"""
        %fft = tfrt_gpu.fft.create %context, CUFFT_{type}, {len(source)}, {list(dims)}, {strides[0]}, {strides[1]}
        %size = tfrt_gpu.fft.get_workspace_size %fft
        %scratch = tfrt_gpu.mem.allocate %allocator, %stream, %size, %ch
        %0 = tfrt_gpu.fft.execute %stream, %fft, %source, %target, %scratch, CUFFT_{direction}, %ch"""
    return run(body, source=source, target=target)["target"]


@pytest.mark.parametrize("dims", [(8,), (6, 5), (3, 4, 7)])
@pytest.mark.parametrize(("real", "complex", "letters"), [("f32", "c64", "RC"), ("f64", "c128", "DZ")])
def test_transforms_are_unscaled(dims, real, complex, letters):
    (r, c), axes = letters, range(1, 1 + len(dims))
    z, x = random(complex, 2, *dims), random(real, 2, *dims)
    assert_close(fft(f"{c}2{c}", "FORWARD", dims, z, z), np.fft.fftn(exact(z), dims, axes), real)
    assert_close(fft(f"{c}2{c}", "INVERSE", dims, z, z), np.fft.ifftn(exact(z), dims, axes) * z[0].size, real)
    half = np.ascontiguousarray(np.fft.rfftn(exact(x), dims, axes))
    assert_close(fft(f"{r}2{c}", "FORWARD", dims, x, nans(complex, *half.shape)), half, real)
    assert_close(fft(f"{c}2{r}", "INVERSE", dims, half.astype(z.dtype), x), exact(x) * x[0].size, real)


@pytest.mark.parametrize("length", [1, 2, 9, 1 << 13])
@pytest.mark.parametrize(("real", "complex", "type"), [("f32", "c64", "C2R"), ("f64", "c128", "Z2D")])
def test_imaginary_parts_that_no_real_signal_has_are_ignored(length, real, complex, type):
    spectrum = random(complex, 3, length // 2 + 1)
    spectrum[:, 0] += 100j
    signal = fft(type, "INVERSE", (length,), spectrum, nans(real, 3, length))
    assert_close(signal, np.fft.irfft(exact(spectrum), length) * length, real)


def test_a_transform_of_strided_data_is_refused():
    with pytest.raises(BadBundle, match="not the strides of a packed array"):
        fft("C2C", "FORWARD", (4,), random("c64", 2, 8), random("c64", 2, 4))


@pytest.mark.parametrize("dtype", ["f32", "c128"])
@pytest.mark.parametrize(("left", "transpose"), [(True, True), (True, False), (False, True), (False, False)])
def test_a_product_with_the_q_of_a_pivoted_qr(dtype, left, transpose):
    a, c = random(dtype, 2, 5, 5), random(dtype, 2, *((5, 3) if left else (3, 5)))
    reflectors, order, tau = run_call(GEQP3, a, np.zeros((2, 5), np.int32))
    (q,) = run_call(ORGQR, reflectors, tau)
    assert_close(exact(q) @ np.triu(reflectors), np.take_along_axis(exact(a), order[:, None] - 1, -1), dtype)
    (product,) = run_call(ORMQR, reflectors, tau, c, left=left, transpose=transpose)
    factor = exact(q).conj().mT if transpose else exact(q)
    assert_close(product, factor @ c if left else c @ factor, dtype)
