"""Constants that stand in a kernel's code."""

import numpy as np
import pytest

from hlod_runtime.dtypes import DTYPES
from tests.support import run

FUSION = """
func.func @main(%output: memref<{type}>) {{
  "lmhlo.fusion"() ({{
    %table = mhlo.constant dense<"0x{digits}"> : tensor<{type}>
    memref.tensor_store %table, %output : memref<{type}>
    "lmhlo.terminator"() : () -> ()
  }}) : () -> ()
  "lmhlo.terminator"() : () -> ()
}}"""


@pytest.mark.parametrize("dtype", ["f8e4m3fn", "f8e5m2", "bf16", "f16", "f32", "f64"])
def test_nans_of_both_signs_in_one_kernel(device, dtype):
    text = f"""
        which = pred[2] parameter(0)
        plus = {dtype}[] constant(nan)
        minus = {dtype}[] constant(-nan)
        pluses = {dtype}[2] broadcast(plus), dimensions={{}}
        minuses = {dtype}[2] broadcast(minus), dimensions={{}}
        ROOT chosen = {dtype}[2] select(which, pluses, minuses)"""
    (chosen,) = run(text, [np.array([True, False])], device)
    assert chosen.tobytes() == np.array([np.nan, -np.nan]).astype(DTYPES[dtype]).tobytes()


@pytest.mark.parametrize(
    ("type", "digits"),
    [
        ("2xf8E5M2", "7DFF"),
        ("2xbf16", "817FFFFF"),
        ("2xf16", "017CFFFF"),
        ("2xf32", "0100807FFFFFFFFF"),
        ("2xcomplex<f32>", "0100807F0000803F00000080FFFFFFFF"),
        ("1xcomplex<f64>", "010000000000F07FFFFFFFFFFFFFFFFF"),
    ],
)
def test_a_nan_keeps_its_payload(device, type, digits):
    (table,) = run(FUSION.format(type=type, digits=digits), [], device, language="lmhlo")
    assert table.tobytes() == bytes.fromhex(digits)
