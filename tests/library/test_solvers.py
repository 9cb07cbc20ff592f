"""Factors are unique only up to signs, so these compare what the factors multiply back to."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.lax import linalg

from tests.library.stages import arrays
from tests.support import assert_same, compile_bundle, hlo_of, run

TYPES = pytest.mark.parametrize("dtype", [np.float32, np.complex64])
MODES = pytest.mark.parametrize("optimize", [True, False])


def adjoint(x):
    return jnp.conj(jnp.swapaxes(x, -1, -2))


def assert_gives(expected, function, *arguments, device="host", **options):
    (found,) = run(hlo_of(function, *arguments), list(arguments), device, **options)
    np.testing.assert_allclose(found, expected, atol=2e-4, rtol=2e-4)


def through_svd(algorithm):
    def product(a):
        u, values, vh = linalg.svd(a, full_matrices=False, algorithm=algorithm)
        return (u * values[..., None, :]) @ vh

    return product


def through_full_svd(a):
    u, values, vh = linalg.svd(a, algorithm=linalg.SvdAlgorithm.QR)
    return (u[..., :3] * values[..., None, :]) @ vh[..., :3, :]


def through_lu(a):
    return jnp.vectorize(lambda a: jnp.linalg.multi_dot(jax.scipy.linalg.lu(a)), signature="(m,n)->(m,n)")(a)


GENERAL = {
    "qr": lambda a: jnp.matmul(*jnp.linalg.qr(a)),
    "lu": through_lu,
    "jacobi svd": through_svd(linalg.SvdAlgorithm.JACOBI),
    "qr svd": through_svd(linalg.SvdAlgorithm.QR),
    "full svd": through_full_svd,
}


@TYPES
@pytest.mark.parametrize("shape", [(2, 5, 3), (3, 4)])
@pytest.mark.parametrize("name", GENERAL)
def test_factors_multiply_back(name, shape, dtype):
    (a,) = arrays(shape, dtype=dtype)
    assert_gives(a, GENERAL[name], a)


@pytest.mark.parametrize("algorithm", [linalg.SvdAlgorithm.JACOBI, linalg.SvdAlgorithm.QR])
def test_singular_values_alone(algorithm, device):
    (a,) = arrays((2, 3, 5))
    expected = np.linalg.svd(a, compute_uv=False)
    assert_gives(expected, lambda a: linalg.svd(a, compute_uv=False, algorithm=algorithm), a, device=device)


@TYPES
@MODES
def test_hermitian_factors_multiply_back(dtype, optimize, device):
    (root,) = arrays((2, 4, 4), dtype=dtype)
    a = np.asarray(root @ adjoint(root) + np.eye(4, dtype=dtype))

    def both(a):
        factor, (values, vectors) = jnp.linalg.cholesky(a), jnp.linalg.eigh(a)
        return factor @ adjoint(factor) + (vectors * values[..., None, :]) @ adjoint(vectors)

    assert_gives(2 * a, both, a, device=device, optimize=optimize)


@MODES
@pytest.mark.parametrize("left_side", [True, False])
@pytest.mark.parametrize("lower", [True, False])
@pytest.mark.parametrize(("transpose_a", "conjugate_a"), [(False, False), (True, False), (True, True)])
def test_triangular_solve(left_side, lower, transpose_a, conjugate_a, optimize):
    a, b = arrays((2, 3, 3), (2, 3, 5) if left_side else (2, 5, 3), dtype=np.complex64)
    a += 4 * np.eye(3)

    def solve(a, b):
        return linalg.triangular_solve(
            a, b, left_side=left_side, lower=lower, transpose_a=transpose_a, conjugate_a=conjugate_a
        )

    assert_gives(solve(a, b), solve, a, b, optimize=optimize)


@pytest.mark.parametrize(
    "transform",
    [jnp.fft.fft2, jnp.fft.ifftn, jnp.fft.rfft2, lambda x: jnp.fft.irfft2(y := x + 1j * x, (4, 9)) + y[..., :1].real],
)
def test_fft(transform, device):
    (x,) = arrays((3, 4, 5))
    assert_gives(transform(x), transform, x, device=device)


@pytest.mark.parametrize("device", ["host", "emulator"])
def test_pivots_become_a_permutation_in_one_kernel(device):
    pivots = np.random.default_rng(0).integers(0, 40, (3, 5, 32), dtype=np.int32)
    text = hlo_of(lambda pivots: jax.lax.linalg.lu_pivots_to_permutation(pivots, 40), pivots)
    expected = np.tile(np.arange(40, dtype=np.int32), (3, 5, 1))
    for at in np.ndindex(pivots.shape):
        expected[at[:2]][[at[2], pivots[at]]] = expected[at[:2]][[pivots[at], at[2]]]
    assert_same(run(text, [pivots], device), [expected])
    bundle = compile_bundle(text, "sm_90")
    assert (bundle.manifest.launches, "tfrt.while" in bundle.program) == (1, False)
