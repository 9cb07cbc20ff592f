"""Products of many rows of s8 or f8, which a library does in those types."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from hlod_ir.diagnostics import InvalidModule
from tests.products.programs import BF16, F16, F32, expected_of, packed, whole
from tests.support import assert_same, compile_bundle, device_named, hlo_of, lower, run

E4M3, E5M2 = jnp.float8_e4m3fn, jnp.float8_e5m2


def dot(x, w, dtype):
    return jnp.matmul(x, w, preferred_element_type=dtype)


def scaled_before(x, w, s, z):
    return (x.astype(s.dtype) * s) @ (w.astype(z.dtype) / z).T


def powers_of_two(*shape, dtype):
    return (2.0 ** whole(*shape, dtype=F32)).astype(dtype)


def s8(*shape):
    return packed(*shape).view(np.int8)


CASES = {
    "s8": (lambda x, w: dot(x, w.T, jnp.int32), s8(48, 384), s8(144, 384)),
    "s8 of odd sizes, in a batch": (lambda x, w: dot(x, w, jnp.int32), s8(3, 41, 101), s8(3, 101, 99)),
    "s8 widened first": (lambda x, w: x.astype(jnp.int32).T @ w.astype(jnp.int32), s8(200, 70), s8(200, 90)),
    "s8 with a scale for each row and column": (
        scaled_before,
        s8(48, 256),
        s8(112, 256),
        powers_of_two(48, 1, dtype=BF16),
        powers_of_two(112, 1, dtype=BF16),
    ),
    "f8": (lambda x, w: dot(x, w, BF16), whole(50, 200, dtype=E4M3), whole(200, 130, dtype=E4M3)),
    "f8 with scales before": (scaled_before, whole(48, 384, dtype=E5M2), whole(144, 384, dtype=E4M3), F16(0.5), F16(4)),
    "f8 with a scale after, in a batch": (
        lambda x, w, s: (dot(x, w.mT, F32) * s).astype(BF16),
        whole(2, 48, 128, dtype=E4M3),
        whole(2, 96, 128, dtype=E5M2),
        F32(0.25),
    ),
    "f8 with a scale for each column": (
        scaled_before,
        whole(48, 256, dtype=E4M3),
        whole(112, 256, dtype=E4M3),
        F32(2),
        powers_of_two(112, 1, dtype=F32),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_the_answer_is_exact(device, name):
    function, *args = CASES[name]
    text, target = hlo_of(function, *args), device_named(device).target
    is_library_call = name.startswith("s8") or target not in ("host", "sm_80", "sm_86")
    assert (f"hlod_{name[:2]}_matmul" in lower(text, "tfrt_gpu", target)) == is_library_call
    assert_same(run(text, args, device), expected_of(function, *args), rtol=0, atol=0)


def test_operands_that_lie_as_the_library_wants_are_not_copied():
    x, w, scale = (jax.ShapeDtypeStruct(*each) for each in (((2, 512, 4096), E4M3), ((5120, 4096), E4M3), ((), F32)))
    manifest = compile_bundle(
        hlo_of(lambda x, w, s: (dot(x, w.T, F32) * s).astype(BF16), x, w, scale), "sm_90"
    ).manifest
    assert (manifest.kernels, manifest.library_calls, manifest.temp_bytes) == ((), 1, 0)


@pytest.mark.parametrize("target, dtype", [("sm_80", E4M3), ("sm_90", E5M2)])
def test_f8_that_the_card_cannot_multiply_is_widened_to_halves(target, dtype):
    program = lower(hlo_of(lambda x: dot(x, x.T, F32), whole(128, 128, dtype=dtype)), "tfrt_gpu", target)
    assert "CUDA_R_16BF" in program and "hlod_f8_matmul" not in program


def test_a_scale_along_the_depth_stays_in_the_sum():
    args = s8(48, 256), s8(112, 256), powers_of_two(256, dtype=BF16), BF16(1)
    assert "hlod_s8_matmul" not in lower(hlo_of(scaled_before, *args), "tfrt_gpu")


@pytest.mark.parametrize(
    "depth, config, complaint",
    [
        (24, "b_type = 0", "multiples of 16"),
        (32, "b_type = 1", "a or b to be f8e4m3fn"),
        (32, "d_type = 3", "count from 0"),
    ],
)
def test_a_call_that_the_library_would_refuse_is_refused_first(depth, config, complaint):
    text = f"""HloModule by_hand
    ENTRY main {{
      a = f8e5m2[{depth},16] parameter(0)
      b = f8e4m3fn[{depth},5] parameter(1)
      one = f32[] constant(1)
      ROOT d = bf16[16,5] custom-call(a, b, one, one), custom_call_target="hlod_f8_matmul",
        backend_config={{{config} : i64}}
    }}"""
    with pytest.raises(InvalidModule, match=complaint):
        lower(text, "hlo")
