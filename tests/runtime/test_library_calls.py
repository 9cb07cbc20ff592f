"""How `tfrt_gpu.library.call` is bound. test_solver.py has the numbers that the solvers give."""

from importlib import import_module

import numpy as np
import pytest

from hlod_ir.library.calls import GESVDJ, GETRF, LIBRARY_CALLS
from hlod_runtime import BadBundle
from tests.runtime.library_calls import op_text, run_call
from tests.runtime.programs import DEVICE_NAME, assert_close, exact, random, run

LU = {"target": GETRF.target, "dtype": "f32", "count": 2, "buffers": ["a", "pivots", "info"], "m": 4, "n": 3}


def test_the_device_implements_exactly_the_calls_that_have_records():
    kind = "cuda" if DEVICE_NAME.startswith("cuda") else "host"
    assert import_module(f"hlod_runtime.devices.{kind}.library_calls").IMPLEMENTATIONS.keys() == LIBRARY_CALLS.keys()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"m": 5}, "needs 120 bytes from offset 0 of a buffer that has 96"),
        ({"count": 3}, "needs 144 bytes"),
        ({"dtype": "f64"}, "needs 192 bytes"),
        ({"buffers": ["a", "info", "info"]}, "needs 24 bytes from offset 0 of a buffer that has 8"),
        ({"buffers": ["a", "pivots"]}, r"takes the buffers \(a, pivots, info\), but has 2"),
        ({"m": -4}, "out of the libraries' range"),
        ({"m": 1 << 31, "count": 0}, "out of the libraries' range"),
        ({"m": 4.0}, r"takes the parameters \(m: int, n: int\)"),
        ({"k": 1}, "takes the parameters"),
        ({"dtype": "f16"}, "takes f32, f64, c64, c128, not f16"),
        ({"target": "system"}, "no library call 'system'"),
    ],
)
def test_a_call_that_does_not_fit_its_record_or_its_buffers_is_refused(changes, message):
    buffers = {"a": random("f32", 2, 3, 4), "pivots": np.zeros((2, 3), np.int32), "info": np.zeros(2, np.int32)}
    with pytest.raises(BadBundle, match=message):
        run(op_text(**LU | changes), **buffers)


def test_a_result_that_is_not_asked_for_is_zeros():
    a = random("f64", 2, 5, 3)
    _, values, u, v, info = run_call(GESVDJ, a, compute_uv=False)
    assert_close(values, np.linalg.svdvals(exact(a)), "f64")
    assert (u.shape, v.shape) == ((2, 5, 5), (2, 3, 3)) and not (u.any() or v.any() or info.any())


def test_empty_matrices_succeed_with_no_call():
    assert run_call(GETRF, random("c64", 2, 0, 3))[2].tolist() == [0, 0]
