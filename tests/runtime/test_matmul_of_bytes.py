"""The library calls that multiply s8 and f8, on the device under test."""

import numpy as np
import pytest

from hlod_ir.library.calls import F8_MATMUL, F8_RESULTS, F8_TYPES, S8_MATMUL
from hlod_runtime.dtypes import DTYPES
from tests.runtime.library_calls import run_call


def operands(a_type, b_type, batch, largest):
    generator = np.random.default_rng(0)
    shapes = (a_type, (*batch, 48, 32)), (b_type, (*batch, 48, 7))
    return [generator.integers(-largest, largest, dims).astype(DTYPES[dtype]) for dtype, dims in shapes]


@pytest.mark.parametrize("batch", [(), (3,)])
def test_s8(batch):
    a, b = operands("s8", "s8", batch, 128)
    np.testing.assert_array_equal(run_call(S8_MATMUL, a, b)[0], a.astype(np.int32).mT @ b.astype(np.int32))


@pytest.mark.parametrize("a_type, b_type, d_type, batch", [(0, 0, 0, ()), (0, 1, 1, ()), (1, 0, 2, (3,))])
def test_f8_with_both_scales(a_type, b_type, d_type, batch):
    a, b = operands(F8_TYPES[a_type], F8_TYPES[b_type], batch, 4)
    (d,) = run_call(F8_MATMUL, a, b, np.array(4, np.float32), np.array(-0.5, np.float32), b_type=b_type, d_type=d_type)
    expected = -2 * a.astype(np.float32).mT @ b.astype(np.float32)
    np.testing.assert_array_equal(d, expected.astype(DTYPES[F8_RESULTS[d_type]]), strict=True)
