import json
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from ml_dtypes import bfloat16

from tests.library.stages import arrays, steps
from tests.support import agrees_with_jax, hlo_of, lower

X, W, ROW, FULL = (3, 5), (5, 7), (7,), (3, 7)
GEMM, ADDED, FUSED = {"gemm": 1}, {"gemm_bias": 1}, {"gemm_bias_activation": 1}


def einsum(formula):
    return lambda *operands: jnp.einsum(formula, *operands)


def gelu_as_pytorch_writes_it(x):
    return 0.5 * x * (1 + jnp.tanh(0.7978845608 * (x + 0.044715 * x * x * x)))


def nearly_gelu(x):
    return 0.5 * x * (1 + jnp.tanh(0.7978845608 * (x + 0.04 * x * x * x)))


CASES = {
    "transposed operands": (lambda x, w: x.T @ w.T, [(5, 3), (7, 5)], GEMM),
    "transposed result": (lambda x, w: (x @ w).T, [X, W], GEMM),
    "merged dimensions": (einsum("abcd,cde->abe"), [(2, 3, 4, 5), (4, 5, 7)], GEMM),
    "interleaved heads": (einsum("qhd,khd->hqk"), [(3, 2, 5), (7, 2, 5)], GEMM),
    "interleaved result": (lambda p, v: jnp.einsum("hqk,khd->qhd", p, v).reshape(3, 10), [(2, 3, 7), (7, 2, 5)], GEMM),
    "batch in two places": (einsum("bqhd,bhkd->bhqk"), [(2, 3, 4, 5), (2, 4, 7, 5)], GEMM | {"kernel": 1}),
    "sums in two orders": (einsum("acd,dce->ae"), [(3, 4, 5), (5, 4, 7)], GEMM | {"kernel": 1}),
    "matrix and vector": (jnp.dot, [X, (5,)], GEMM),
    "matrix, vector and bias": (lambda w, x, b: jax.nn.relu(w @ x + b), [X, (5,), (3,)], FUSED),
    "many tiny matrices": (jnp.matmul, [(300, 2, 3), (300, 3, 4)], {"kernel": 1}),
    "outer product": (lambda x, y: jnp.tanh(x @ y), [(3, 1), (1, 7)], {"kernel": 1}),
    "inner products": (einsum("bk,bk->b"), [X, X], {"kernel": 1}),
    "scale": (lambda x, w: 3 * (x @ w), [X, W], GEMM),
    "matrix": (lambda x, w, c: x @ w + c, [X, W, FULL], ADDED),
    "scaled matrix": (lambda x, w, c: 2 * c + (x @ w) * 0.5, [X, W, FULL], ADDED),
    "batched matrix": (lambda x, w, c: x @ w + c, [(2, *X), (2, *W), (2, *FULL)], ADDED),
    "another product": (lambda x, w, y, v, b: x @ w + y @ v + b, [X, W, (3, 4), (4, 7), ROW], GEMM | FUSED),
    "bias": (lambda x, w, b: x @ w + b, [(2, *X), W, ROW], FUSED),
    "bias of the transpose": (lambda x, w, b: (x @ w).T + b, [X, W, (3,)], FUSED),
    "bias along the rows": (lambda x, w, b: x @ w + b[:, None], [X, W, (3,)], GEMM | {"kernel": 1}),
    "relu alone": (lambda x, w: jax.nn.relu(x @ w), [X, W], FUSED),
    "everything": (lambda x, w, b, c: jax.nn.relu(x @ w * 2 + b + c), [X, W, ROW, FULL], FUSED),
    "scale after the bias": (lambda x, w, b: (x @ w + b) * 2, [X, W, ROW], FUSED | {"kernel": 1}),
    "floor that is not zero": (lambda x, w: jnp.maximum(x @ w, 0.5), [X, W], GEMM | {"kernel": 1}),
    "gelu": (lambda x, w, b: jax.nn.gelu(x @ w + b), [(2, *X), W, ROW], FUSED),
    "gelu in another order": (lambda x, w: gelu_as_pytorch_writes_it(x @ w), [X, W], FUSED),
    "not quite gelu": (lambda x, w: nearly_gelu(x @ w), [X, W], GEMM | {"kernel": 1}),
    "gelu whose input is needed": (lambda x, w: (jax.nn.gelu(y := x @ w), y), [X, W], GEMM | {"kernel": 1}),
    "product that is needed": (lambda x, w, b: ((y := x @ w) + b, y), [X, W, ROW], GEMM | {"kernel": 1}),
    "product added to itself": (lambda x, w: (y := x @ w) + y, [X, W], GEMM | {"kernel": 1}),
}


@pytest.mark.parametrize(("function", "shapes", "expected"), CASES.values(), ids=CASES)
def test_becomes_the_fewest_calls(function, shapes, expected, device):
    assert steps(function, *arrays(*shapes)) == expected
    agrees_with_jax(function, *arrays(*shapes), device=device)


@pytest.mark.parametrize("seed", range(25))
def test_any_order_of_dimensions(seed):
    random = np.random.default_rng(seed)
    sizes = dict(zip("abmnpqkl", random.choice([1, 2, 3, 4], 8), strict=True))
    dropped = set(random.choice(list("abnql"), 2))
    lhs, rhs, result = (
        "".join(random.permutation([name for name in names if name not in dropped]))
        for names in ("abmnkl", "abpqkl", "abmnpq")
    )
    operands = arrays(*([sizes[name] for name in names] for names in (lhs, rhs, result)))
    agrees_with_jax(lambda x, w, c: jnp.einsum(f"{lhs},{rhs}->{result}", x, w) + c, *operands)


@pytest.mark.parametrize(
    ("operands", "result", "expected"),
    [
        (bfloat16, np.float32, GEMM),
        (np.float16, np.float16, GEMM),
        (np.complex64, np.complex64, GEMM),
        (np.int8, np.int32, {"kernel": 1}),
    ],
)
def test_element_types(operands, result, expected, device):
    def product(x, w):
        return jnp.dot(x, w, preferred_element_type=result)

    assert steps(product, *arrays(X, W, dtype=operands)) == expected
    agrees_with_jax(product, *arrays(X, W, dtype=operands), device=device)


def test_a_transpose_that_must_stay_keeps_the_minor_dimension():
    operands = arrays((2, 4, 3, 7), (2, 4, 7, 5))
    text = lower(hlo_of(einsum("bhqk,bhkd->bqhd"), *operands), "hlo")
    assert re.findall(r"transpose\(.*dimensions=(\S+)", text) == ["{0,2,1,3}"]
    agrees_with_jax(einsum("bhqk,bhkd->bqhd"), *operands)


def test_tf32_is_allowed_unless_the_dot_or_the_caller_forbids_it():
    usual = hlo_of(jnp.dot, *arrays(X, W))
    exact = hlo_of(lambda x, w: jnp.dot(x, w, precision="highest"), *arrays(X, W))
    assert "TF32" in lower(usual, "tfrt_gpu")
    assert "TF32" not in lower(usual, "tfrt_gpu", precision="highest") + lower(exact, "tfrt_gpu")


@pytest.mark.parametrize(("algorithm", "allows_tf32"), [("dot_f32_f32_f32", False), ("dot_tf32_tf32_f32", True)])
def test_an_algorithm_decides_tf32_in_every_form_of_product(algorithm, allows_tf32):
    numbers = {"lhs_contracting_dimensions": [1], "rhs_contracting_dimensions": [0]}
    precision = {"operand_precision": ["DEFAULT"] * 2, "algorithm": f"ALG_{algorithm.upper()}"}
    config = json.dumps({"gemm_backend_config": {"dot_dimension_numbers": numbers, "precision_config": precision}})
    operands = "x = f32[512,256] parameter(0)  w = f32[256,128] parameter(1)  g = f32[2,256,128] parameter(2)"
    for line in (
        f"dot(x, w), lhs_contracting_dims={{1}}, rhs_contracting_dims={{0}}, algorithm={algorithm}",
        f'custom-call(x, w), custom_call_target="__cublas$gemm", backend_config={config}',
        "ragged-dot(x, g, n), lhs_contracting_dims={1}, rhs_contracting_dims={1}, lhs_ragged_dims={0}, "
        f"rhs_group_dims={{0}}, algorithm={algorithm}",
    ):
        program = lower(f"{operands}  n = s32[2] parameter(3)  y = f32[512,128] {line}", "tfrt_gpu")
        assert "blas.gemm" in program and ("TF32" in program) == allows_tf32
