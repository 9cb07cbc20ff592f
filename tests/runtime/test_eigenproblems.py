"""The calls behind JAX's `eig` and `tridiagonal`, on the device under test and from JAX."""

from functools import partial

import numpy as np
import pytest
from scipy.linalg import get_lapack_funcs

from hlod_ir.library.calls import EIG_COMPLEX, EIG_REAL, GEEV, SYTRD
from tests.runtime.library_calls import on_stand_ins, run_call
from tests.runtime.programs import assert_close, exact, random


@pytest.fixture(scope="module", autouse=True)
def sytrd_stand_in(request):
    if not on_stand_ins(request):
        return
    from nvmath.bindings import cusolverDn

    from tests.runtime.cuda import libraries, machine

    @libraries.solver
    def sytrd(a, lapack, c):
        a[:], d, e, tau, info = lapack("sytrd" if c.dtype == c.real else "hetrd")(a, lower=c.uplo == 0)
        for address, dtype, values in ((c.d, c.real, d), (c.e, c.real, e), (c.tau, c.dtype, tau)):
            machine.on_device(address, dtype, values.size)[:] = values
        return info

    for prefix, types in libraries.PREFIXES.items():
        name = prefix + ("sytrd" if prefix in "sd" else "hetrd")
        sizing = {f"{name}_buffer_size": lambda c: libraries.WORKSPACE_LENGTH}
        machine.replace(cusolverDn, **{name: partial(sytrd, *types)}, **sizing)


@pytest.mark.parametrize("dtype", SYTRD.dtypes)
@pytest.mark.parametrize("lower", [True, False])
def test_the_tridiagonal_form_has_the_eigenvalues_of_the_given_triangle(dtype, lower):
    a = random(dtype, 2, 5, 5)
    a[:, range(5), range(5)] = a.diagonal(0, 1, 2).real
    _, d, e, _, info = run_call(SYTRD, a, lower=lower)
    reduced = [np.diag(on) + np.diag(below, -1) for on, below in zip(exact(d), exact(e), strict=True)]
    assert_close(np.linalg.eigvalsh(reduced), np.linalg.eigvalsh(exact(a), "L" if lower else "U"), dtype)
    assert not info.any()


@pytest.mark.parametrize("dtype", GEEV.dtypes)
def test_left_and_right_vectors_belong_to_their_eigenvalues(dtype):
    a = random(dtype, 2, 5, 5)
    *parts, vl, vr, info = run_call(EIG_REAL if dtype[0] == "f" else EIG_COMPLEX, a, left=True, right=True)
    w = parts[0] + 1j * parts[1] if dtype[0] == "f" else parts[0]
    assert w.imag.any() and not info.any()
    assert_close(vr * w[:, None], exact(a) @ vr, dtype)
    assert_close(vl * w[:, None].conj(), exact(a).conj().mT @ vl, dtype)
    assert_close(np.linalg.norm(vr, axis=1), np.ones((2, 5)), dtype)


def test_geev_packs_a_real_matrixs_vectors_as_lapack_does():
    a = random("f64", 5, 5)
    wr, wi, _, packed, _ = get_lapack_funcs("geev", dtype=a.dtype)(a, compute_vl=False)
    _, w, _, vr, _ = run_call(GEEV, a, right=True)
    assert wi.any()
    assert_close(w, wr + 1j * wi, "f64")
    assert_close(vr, packed, "f64")


def test_a_matrix_that_is_not_finite_fails_alone():
    a = np.float32([[[1, np.inf], [0, 1]], [[2, 1], [0, 3]]])
    wr, _, _, _, info = run_call(EIG_REAL, a)
    assert info.tolist() == [1, 0] and np.isnan(wr[0]).all() and wr[1].tolist() == [2, 3]


def test_host_agrees_with_jax():
    jax = pytest.importorskip("jax")
    from tests.support import agrees_with_jax

    def spectra(a, z):
        moduli = [abs(jax.numpy.linalg.eigvals(each)).sum(-1) for each in (a, z)]
        return moduli, jax.lax.linalg.tridiagonal(a)[1:], jax.lax.linalg.tridiagonal(a[:, :1, :1])[1]

    agrees_with_jax(spectra, random("f32", 2, 4, 4), random("c64", 4, 4))
