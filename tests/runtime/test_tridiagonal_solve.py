"""`cusparse_gtsv2_ffi`, on the device under test and from JAX. Its stand-ins for cuSPARSE are here too."""

from functools import partial

import numpy as np
import pytest

from hlod_ir.diagnostics import Fault
from hlod_ir.library.calls import GTSV2
from hlod_runtime.dtypes import DTYPES
from tests.runtime.library_calls import on_stand_ins, run_call
from tests.runtime.programs import DEVICE_NAME, assert_close, exact, random

WORK_BYTES = 999


def dense(dl, d, du):
    return sum(exact(x)[..., None] * np.eye(d.shape[-1], k=offset) for offset, x in ((-1, dl), (0, d), (1, du)))


def system(dtype, *batch, m=7, n=2):
    """Its corners, which lie outside the matrix, are not zero."""
    dl, d, du = random(dtype, 3, *batch, m)
    return dl, d + 8, du, random(dtype, *batch, m, n)


@pytest.fixture(scope="module", autouse=True)
def cusparse_calls(request):
    """Where the other libraries have stand-ins, cuSPARSE gets them too, as its manual describes it."""
    calls = []
    if not on_stand_ins(request):
        return calls
    from nvmath.bindings import cusparse

    from tests.runtime.cuda import libraries, machine

    def solve(dtype, c, offset, b):
        dl, d, du = (machine.on_device(address + offset, dtype, c.m) for address in (c.dl, c.d, c.du))
        assert c.m >= 3 and dl[0] == du[-1] == 0 and c.p_buffer % 128 == 0
        machine.on_device(c.p_buffer, "u8", WORK_BYTES)[:] = 0xFF
        b[:] = np.linalg.solve(dense(dl, d, du), b)

    @libraries.later
    def gtsv2(dtype, c):
        calls.append("one")
        solve(dtype, c, 0, libraries.matrix(c.b, dtype, c.m, c.n, c.ldb))

    @libraries.later
    def strided_batch(dtype, c):
        calls.append("batch")
        assert c.batch_stride >= c.m
        for offset in np.arange(c.batch_count) * c.batch_stride * DTYPES[dtype].itemsize:
            solve(dtype, c, int(offset), machine.on_device(c.x + int(offset), dtype, c.m))

    machine.replace(
        cusparse,
        create=lambda c: machine.create(),
        destroy=machine.destroy,
        set_stream=lambda c: setattr(machine.objects[c.handle], "stream", c.stream_id),
    )
    for prefix, (dtype, _) in libraries.PREFIXES.items():
        for name, routine in ((f"{prefix}gtsv2", gtsv2), (f"{prefix}gtsv2strided_batch", strided_batch)):
            sizing = {f"{name}_buffer_size_ext": lambda c: WORK_BYTES}
            machine.replace(cusparse, **{name: partial(routine, dtype)}, **sizing)
    return calls


@pytest.mark.parametrize("dtype", GTSV2.dtypes)
@pytest.mark.parametrize(("batch", "n", "calls"), [((), 1, ["one"]), ((3,), 2, ["one"] * 3), ((2, 3), 1, ["batch"])])
def test_it_solves_each_system(dtype, batch, n, calls, cusparse_calls, request):
    *diagonals, b = system(dtype, *batch, n=n)
    cusparse_calls.clear()
    (x,) = run_call(GTSV2, *diagonals, b)
    assert_close(x, np.linalg.solve(dense(*diagonals), b), dtype)
    assert cusparse_calls == (2 * calls if on_stand_ins(request) else [])  # a GPU's first run begins with a warm-up


def test_one_system_is_pivoted():
    dl, d, du, b = system("f64", m=4)
    assert_close(run_call(GTSV2, dl, 0 * d, du, b)[0], np.linalg.solve(dense(dl, 0 * d, du), b), "f64")


def test_no_right_sides_are_no_failure():
    assert run_call(GTSV2, *system("f32", n=0))[0].shape == (7, 0)


def test_a_system_too_small_for_cusparse_is_refused_on_every_device():
    with pytest.raises(Fault, match="needs m >= 3, but has m = 2"):
        run_call(GTSV2, *system("f32", m=2))


@pytest.mark.skipif(DEVICE_NAME != "host", reason="cuSPARSE does not report a singular system")
def test_host_gives_nans_for_a_singular_system_and_solves_the_others():
    dl, d, du, b = system("f32", 2)
    dl[0, 3] = d[0, 3] = du[0, 3] = 0
    (x,) = run_call(GTSV2, dl, d, du, b)
    assert np.isnan(x[0]).all()
    assert_close(x[1], np.linalg.solve(dense(dl, d, du)[1], b[1]), "f32")


def test_host_agrees_with_jax_on_a_solve_and_its_gradient():
    jax = pytest.importorskip("jax")
    from tests.support import agrees_with_jax

    loss = jax.value_and_grad(lambda *arrays: (jax.lax.linalg.tridiagonal_solve(*arrays) ** 2).sum(), (0, 1, 2, 3))
    agrees_with_jax(loss, *system("f32", 2))
