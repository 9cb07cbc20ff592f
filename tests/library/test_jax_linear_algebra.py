"""JAX's rarer linear algebra, lowered for CUDA, against XLA:CPU."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src.lax.linalg import geqp3
from jax.lax import linalg

from hlod_ir.diagnostics import InvalidModule
from tests.support import agrees_with_jax, assert_same, hlo_of, lower, normal, run


def complex_normal(*shape):
    return normal(*shape) + 1j * normal(*shape, seed=1)


def products_with_q(a, c):
    reflectors, tau = jnp.linalg.qr(a, mode="raw")
    multiply = partial(linalg.ormqr, reflectors.mT, tau)
    return [
        multiply(c if left else c.mT, left=left, transpose=adjoint)
        for left in (True, False)
        for adjoint in (True, False)
    ]


perturbed = partial(linalg.tridiagonal_solve, perturb_singular=True)
CASES = {
    "syrk": (partial(linalg.symmetric_product, alpha=2.0, beta=0.5), normal(2, 5, 3), normal(2, 5, 5)),
    "cholesky_update": (linalg.cholesky_update, np.triu(normal(5, 5)), normal(5) * np.float32([0, 1, 1, 1, 1])),
    "ormqr": (products_with_q, normal(6, 4), normal(6, 3)),
    "ormqr, wide and complex": (products_with_q, complex_normal(2, 4, 6), complex_normal(2, 4, 3)),
    "qr with pivoting": (partial(jax.scipy.linalg.qr, pivoting=True), normal(6, 4)),
    "geqp3 with leading columns": (geqp3, complex_normal(2, 3, 5), np.int32([[0, 0, 0, 1, 0], [1, 0, 1, 1, 1]])),
    "perturbed solve": (perturbed, *normal(3, 2, 7), normal(2, 7, 3)),
    "perturbed solve, complex": (perturbed, *complex_normal(3, 2), complex_normal(2, 1)),
    "perturbed solve, singular": (perturbed, *np.float32([[0, 1, 0], [1, 1, 2], [1, 0, 0]]), normal(3, 1)),
}


@pytest.mark.parametrize("name", CASES)
def test_it_agrees_with_xla(name):
    agrees_with_jax(*CASES[name], rtol=1e-4)


@pytest.mark.parametrize("name", ["cholesky_update", "perturbed solve"])
def test_the_loops_agree_as_gpu_kernels(name):
    agrees_with_jax(*CASES[name], rtol=1e-4, device="emulator")


def test_the_polar_svd():
    a = normal(6, 4)
    u, s, vt = run(hlo_of(partial(linalg.svd, full_matrices=False, algorithm=linalg.SvdAlgorithm.POLAR), a), [a])
    np.testing.assert_allclose(u * s @ vt, a, atol=1e-5)


def test_xlas_own_names_for_factorisations():
    def factors(a):
        values = linalg.eigh(a[:, :4], lower=False, symmetrize_input=False)[1]
        return jnp.linalg.qr(a), linalg.lu(a), values

    a = normal(2, 6, 4)
    text = jax.jit(factors).trace(a).lower(lowering_platforms=("tpu",)).as_text("hlo")
    assert all(f'"{name}"' in text for name in ("Qr", "Eigh", "LuDecomposition"))
    assert_same(run(text, [a]), [np.asarray(x) for x in jax.tree.leaves(factors(a))])


@pytest.mark.parametrize(
    ("target", "operands", "message"),
    [
        ("cusolver_syrk_ffi", "f32[3,2], f32[2,2], f32[], f32[]", "the product and C must agree"),
        ("cu_cholesky_update_ffi", "f32[3,2], f32[3]", "is square"),
        ("cu_tridiagonal_solve_perturbed", "f32[3], f32[3], f32[2], f32[3,1]", "the diagonals must agree"),
        ("cusolver_ormqr_ffi", "f32[3,2], f32[2], f32[2,2]", "m = rows if left"),
        ("__op$block_scaled_dot", "f32[2,8], f32[2,8], f32[2,3], f32[2,2]", "one scale for each block"),
    ],
)
def test_operands_that_do_not_fit_are_refused(target, operands, message):
    with pytest.raises(InvalidModule, match=message):
        lower(f'f32[2,2] custom-call({operands}), custom_call_target="{target}"', "hlo")
