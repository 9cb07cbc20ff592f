"""The blas ops. Buffers are row-major arrays, so each holds the transpose of the matrix that cuBLAS sees."""

import itertools

import numpy as np
import pytest

from hlod_runtime import BadBundle
from tests.runtime.programs import CUDA_TYPES, OPS, K, M, N, assert_close, exact, gemm, nans, random, run, scale

WIDE = ["f32", "f64", "c64", "c128"]


@pytest.mark.parametrize("trans", ["NN", "NT", "TN", "CC"])
@pytest.mark.parametrize("dtype", CUDA_TYPES)
def test_gemm_works_within_its_leading_dimensions(dtype, trans):
    a, b, c = random(dtype, 40, 41), random(dtype, 9, 10), random(dtype, N, 43)
    alpha, beta = (0.5 + 2j, -1j) if dtype[0] == "c" else (0.5, -2)
    expected = exact(c).T
    product = OPS[trans[0]](exact(a).T)[:M, :K] @ OPS[trans[1]](exact(b).T)[:K, :N]
    expected[:M] = alpha * product + beta * expected[:M]
    assert_close(run(gemm(dtype, (41, 10, 43), trans, alpha=alpha, beta=beta), a=a, b=b, c=c)["c"].T, expected, dtype)


@pytest.mark.parametrize("dtype", ["f16", "bf16"])
def test_half_inputs_give_an_f32_result_and_an_unscaled_c_is_not_read(dtype):
    a, b = random(dtype, K, M), random(dtype, N, K)
    c = run(gemm(dtype, (M, K, M), result="f32"), a=a, b=b, c=nans("f32", N, M))["c"]
    assert_close(c, exact(b) @ exact(a), "f32")


@pytest.mark.parametrize("dtype", ["f16", "bf16"])
def test_every_half_value_survives_and_results_round_to_even(dtype):
    like = random(dtype, 1)
    a = np.arange(1 << 16, dtype=np.uint16).view(like.dtype)
    with np.errstate(all="ignore"):
        a = a[~(abs(exact(a)) < 1e-37)]  # a library may flush what is subnormal in f32
        expected = (a.astype(np.float32) * 1.5).astype(a.dtype)
        c = run(gemm(dtype, (a.size, 1, a.size), sizes=(a.size, 1, 1)), a=a, b=np.full_like(like, 1.5), c=a)["c"]
        np.testing.assert_array_equal(exact(c), exact(expected))


@pytest.mark.parametrize("beta", [0, 3])
@pytest.mark.parametrize("dtype", ["f32", "bf16"])
def test_an_empty_sum_leaves_beta_c(dtype, beta):
    c, empty = random(dtype, N, M), random(dtype, 0)
    body = gemm(dtype, (0, 0, M), sizes=(M, N, 0), beta=beta)
    assert_close(run(body, a=empty, b=empty, c=c if beta else nans(dtype, N, M))["c"], beta * exact(c), dtype)


@pytest.mark.parametrize("dtype", ["f32", "f16", "c128"])
def test_batches_may_be_interleaved_or_shared(dtype):
    a, b = random(dtype, K, 3, M), random(dtype, N, K)
    body = gemm(dtype, (3 * M, K, M), op=".batch", strides=(M, 0, M * N, 3))
    assert_close(run(body, a=a, b=b, c=nans(dtype, 3, N, M))["c"], exact(b) @ exact(a).swapaxes(0, 1), dtype)


ACTIVATIONS = {
    "BIAS": lambda x: x,
    "RELU_BIAS": lambda x: np.maximum(x, 0),
    "GELU_BIAS": lambda x: x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))),
}


@pytest.mark.parametrize("epilogue", ACTIVATIONS)
@pytest.mark.parametrize("dtype", ["f16", "bf16", "f32", "f64"])
def test_an_epilogue_adds_a_bias_and_activates(dtype, epilogue):
    a, b, c, bias = random(dtype, K, M), random(dtype, N, K), random(dtype, N, M), random(dtype, M)
    body = gemm(dtype, (M, K, M), alpha=2, beta=0.5, op=".epilogue", tail=f"%bias, CUBLASLT_EPILOGUE_{epilogue}")
    expected = ACTIVATIONS[epilogue](2 * exact(b) @ exact(a) + exact(c) / 2 + exact(bias))
    assert_close(run(body, a=a, b=b, c=c, bias=bias)["c"], expected, dtype)


def test_gelu_is_right_far_from_zero():
    bias = np.float32([-1e30, -1e4, -20, -9, -1e-20, 0, 9, 20, 1e4, 1e30, np.inf, np.nan])
    body = gemm("f32", (12, 1, 12), sizes=(12, 1, 1), op=".epilogue", tail="%bias, CUBLASLT_EPILOGUE_GELU_BIAS")
    c = run(body, a=np.zeros(12, np.float32), b=np.zeros(1, np.float32), c=bias, bias=bias)["c"]
    np.testing.assert_allclose(c, ACTIVATIONS["GELU_BIAS"](exact(bias)), rtol=1e-6, atol=1e-12)


def test_gelu_in_f64_is_right_over_its_whole_range_and_keeps_to_its_matrix():
    far = np.geomspace(1e-300, 1e300, 41)
    bias = np.concatenate([np.linspace(-25, 25, 401), far, -far, [0, np.inf, np.nan]])
    m, before = bias.size, np.full((2, bias.size + 3), -1.0)
    body = gemm("f64", (m, 1, m + 3), sizes=(m, 2, 1), op=".epilogue", tail="%bias, CUBLASLT_EPILOGUE_GELU_BIAS")
    c = run(body, a=np.zeros(m), b=np.zeros(2), c=before, bias=bias)["c"]
    with np.errstate(over="ignore"):
        expected = ACTIVATIONS["GELU_BIAS"](bias.astype(np.longdouble)).astype(np.float64)
    np.testing.assert_allclose(c[:, :m], [expected, expected], rtol=1e-14, atol=1e-15)
    assert (c[:, m:] == -1).all()


def test_a_gemm_cannot_reach_past_its_buffers():
    body = gemm("f32", (M, K, M), op=".batch", strides=(M * K, 0, 0, 42))
    with pytest.raises(BadBundle, match=r"gemm\.batch: it needs 43512 bytes"):
        run(body, a=random("f32", K, M), b=random("f32", N, K), c=random("f32", N, M))


@pytest.mark.parametrize(("dtype", "count"), [("f32", 1), ("f64", 3), ("c64", 3), ("c128", 1)])
def test_trsm_solves_from_either_side(dtype, count):
    for side, fill, trans, diag in itertools.product(("LEFT", "RIGHT"), ("LOWER", "UPPER"), OPS, ("UNIT", "NON_UNIT")):
        order = K if side == "LEFT" else N
        a, b = random(dtype, count, order, order) + 4 * np.eye(order, dtype="i1"), random(dtype, count, N, K)
        body = f"""%0 = tfrt_gpu.blas.trsm.batch %blas, %stream, CUBLAS_SIDE_{side}, CUBLAS_FILL_MODE_{fill},
            CUBLAS_OP_{trans}, CUBLAS_DIAG_{diag}, i32({K}), i32({N}), {CUDA_TYPES[dtype]}, {scale(2, dtype)},
            %a, i32({order}), %b, i32({K}), i32({count}), %ch"""
        x = exact(run(body, a=a, b=b)["b"]).mT
        triangle = (np.tril if fill == "LOWER" else np.triu)(exact(a).mT)
        matrix = OPS[trans](np.where(np.eye(order), 1, triangle) if diag == "UNIT" else triangle)
        assert_close(matrix @ x if side == "LEFT" else x @ matrix, 2 * exact(b).mT, dtype, slack=10)


@pytest.mark.parametrize("dtype", CUDA_TYPES)
def test_scal_steps_by_its_increment(dtype):
    x, real = random(dtype, 9), "f64" if dtype in ("f64", "c128") else "f32"
    compute = dtype if dtype in WIDE else "f32"
    body = f"""%0 = tfrt_gpu.blas.scal %blas, %stream, i32(4), {scale(0.3, real)}, {CUDA_TYPES[real]},
        %x, {CUDA_TYPES[dtype]}, i32(2), {CUDA_TYPES[compute]}, %ch"""
    assert_close(run(body, x=x)["x"], exact(x) * [0.3, 1, 0.3, 1, 0.3, 1, 0.3, 1, 1], dtype)


@pytest.mark.parametrize("beta", [0, -2])
@pytest.mark.parametrize("trans", ["NN", "NT", "TN", "CC"])
@pytest.mark.parametrize(("m", "n"), [(M, 1), (1, N), (1, 1)])
def test_a_product_with_a_vector_keeps_to_its_strides_and_does_not_read_an_unscaled_c(m, n, trans, beta):
    a, b, c = random("f32", 40, 41), random("f32", 9, 10), random("f32", N, 43)
    expected = exact(c).T
    product = OPS[trans[0]](exact(a).T)[:m, :K] @ OPS[trans[1]](exact(b).T)[:K, :n]
    expected[:m, :n] = 0.5 * product + beta * expected[:m, :n]
    c[:n, :m] += 0 if beta else np.nan
    result = run(gemm("f32", (41, 10, 43), trans, (m, n, K), alpha=0.5, beta=beta), a=a, b=b, c=c)["c"]
    assert_close(result.T, expected, "f32")
