"""Products of few rows: the spellings that become one kernel, their answers, and what that kernel's code is like."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import hlod_compiler
from hlod_compiler import Options
from hlod_ir.diagnostics import InvalidModule
from hlod_runtime import Executable
from tests.products.programs import BF16, F16, F32, expected_of, launches, packed, whole
from tests.support import assert_same, compile_bundle, device_named, hlo_of, lower, normal, run


def widened(x, w):
    return x @ w.astype(x.dtype)


def nibbles_along_the_depth(x, w, scales):
    weights = jnp.stack([w & 15, w >> 4], 1).reshape(len(scales), -1, w.shape[1]).astype(x.dtype) - 8
    return x @ (weights * scales[:, None]).reshape(-1, w.shape[1])


def nibbles_along_a_row(x, w):
    return x @ jnp.stack([w << 4 >> 4, w >> 4], -1).reshape(len(w), -1).astype(x.dtype).T


def nibbles_in_words(x, w):
    fields = (w[..., None] >> jnp.arange(0, 32, 4, dtype=jnp.uint32)) & 15
    return x @ (fields.astype(jnp.int8) - 8).reshape(len(w), -1).astype(x.dtype)


def rms_norm(x, gain):
    wide = x.astype(F32)
    return (wide * lax.rsqrt((wide * wide).mean(-1, keepdims=True) + 1e-5)).astype(x.dtype) * gain


def layer_norm(x):
    centred = x - x.mean(-1, keepdims=True)
    return centred * lax.rsqrt((centred * centred).mean(-1, keepdims=True) + 1e-5)


def gate_in_one_matrix(x, w):
    gate, up = jnp.split(widened(x, w), 2, -1)
    return jax.nn.relu(gate) * up


EXACT = {
    "int8 with a scale before": (
        lambda x, w, s: x @ (w.astype(BF16) * s),
        whole(5, 384),
        packed(384, 144).view(np.int8),
        whole(144),
    ),
    "int8 whose rows are the outputs": (
        lambda x, w: widened(x, w.T),
        whole(17, 512, dtype=F16),
        packed(80, 512).view(np.int8),
    ),
    "uint8 on the left": (lambda x, w: w.astype(BF16) @ x, whole(256, 3), packed(136, 256)),
    "the int4 type": (widened, whole(9, 320), whole(320, 112, dtype=jnp.int4, low=-8, high=8)),
    "nibbles along the depth": (nibbles_along_the_depth, whole(1, 384), packed(192, 144), whole(3, 144)),
    "nibbles along a row": (nibbles_along_a_row, whole(2, 448), packed(80, 224).view(np.int8)),
    "nibbles in words": (nibbles_in_words, whole(1, 128, dtype=F16), packed(128, 32, dtype=np.uint32)),
    "f8 on both sides": (
        lambda x, w: jnp.dot(x, w, preferred_element_type=BF16),
        whole(32, 256, dtype=jnp.float8_e4m3fn),
        whole(256, 128, dtype=jnp.float8_e4m3fn),
    ),
    "f32 cast to halves": (widened, whole(1, 256), whole(256, 132, dtype=F32)),
    "one of a stack": (lambda x, w, at: x @ w[at], whole(4, 256), whole(3, 256, 128), np.int32(2)),
    "gathered experts": (
        lambda x, w, at: jnp.einsum("ek,ekn->en", x, w[at]),
        whole(2, 128),
        whole(5, 128, 128),
        np.int32([4, 1]),
    ),
    "odd sizes": (widened, whole(3, 301), whole(301, 131, dtype=np.int8)),
    "several dimensions": (
        lambda x, w: jnp.einsum("bthd,hdo->bto", x, w.astype(BF16)),
        whole(2, 3, 6, 40),
        whole(6, 40, 144, dtype=np.int8),
    ),
    "f32 rows": (widened, whole(3, 260, dtype=F32), whole(260, 136, dtype=np.int8)),
    "integers": (
        lambda x, w: jnp.dot(x, w.T, preferred_element_type=jnp.int32),
        packed(2, 272).view(np.int8),
        packed(130, 272).view(np.int8),
    ),
    "a gate in one matrix": (gate_in_one_matrix, whole(2, 256), whole(256, 288, dtype=np.int8)),
    "a bias and a residual": (lambda x, w, b: x + (x @ w + b), whole(7, 384), whole(384, 384), whole(384)),
}


@pytest.mark.parametrize("name", EXACT)
def test_a_spelling_is_one_kernel_with_the_exact_answer(name):
    function, *args = EXACT[name]
    text = hlo_of(function, *args)
    assert launches(text) == ["few_rows"]
    assert_same(run(text, args, "emulator"), expected_of(function, *args), rtol=0, atol=0)


@pytest.mark.parametrize("norm", [rms_norm, lambda x, gain: layer_norm(x.astype(F32)).astype(BF16) + gain])
def test_siblings_share_their_norm_and_a_launch(norm):
    def block(x, gain, gate, up, other):
        x = norm(x, gain)
        return jax.nn.silu(x @ gate) * (x @ up), widened(x, other.T)

    gate, up = (normal(512, 272, dtype=BF16, seed=seed) / 16 for seed in (0, 1))
    args = normal(11, 512, dtype=BF16), normal(512, dtype=BF16), gate, up, whole(72, 512, dtype=np.int8)
    text = hlo_of(block, *args)
    assert launches(text) == ["few_rows"]
    for got, wanted in zip(run(text, args, "emulator"), expected_of(block, *args), strict=True):
        assert_same([got], [wanted], rtol=0.02, atol=0.005 * float(abs(wanted).max()))


def test_a_sibling_that_needs_another_waits_for_it():
    def chain(x, first, second, third):
        y = x @ first
        return y * y.max() + x @ second, (y @ third) + y

    args = whole(2, 384, low=-1, high=2), *(whole(384, 384, low=-1, high=2, seed=seed) for seed in range(3))
    assert_same(run(hlo_of(chain, *args), args, "emulator"), expected_of(chain, *args), rtol=0, atol=0)


def test_a_decoder_layer_takes_five_launches_beside_its_attention():
    def layer(x, gain, q, k, v, o, gate, up, down, keys, values, at):
        def rope(y):
            return jnp.concatenate([y[..., :128] - y[..., 128:], y[..., :128] + y[..., 128:]], -1)

        normed = rms_norm(x, gain)
        keys = lax.dynamic_update_slice(keys, rope(normed @ k), (at, np.uint32(0)))
        values = lax.dynamic_update_slice(values, normed @ v, (at, np.uint32(0)))
        attended, keys, values = lax.optimization_barrier((rope(normed @ q), keys, values))
        x += attended @ o
        normed = rms_norm(x, gain)
        return x + (jax.nn.silu(normed @ gate) * (normed @ up)) @ down, keys, values

    dims = [(1, 512), (512,), *[(512, 256)] * 3, (256, 512), *[(512, 512)] * 3, *[(64, 256)] * 2]
    text = hlo_of(layer, *(whole(*each) for each in dims), np.uint32(3), donate_argnums=(9, 10))
    assert len(launches(text)) == 5 and launches(text).count("few_rows") == 4
    assert "memcpy" not in lower(text, "gpu")


@pytest.mark.parametrize("donated", [(), (0, 1)])
def test_updates_share_a_launch(device, donated):
    def sliced(keys, values, new, at):
        starts = (at, np.uint32(0)), (at + 1, np.uint32(0))
        return *map(lax.dynamic_update_slice, (keys, values), (-new, new), starts), new + 1

    args = whole(9, 64), whole(7, 64), whole(1, 64), np.uint32(2)
    text = hlo_of(sliced, *args, donate_argnums=donated)
    assert len(launches(text)) == 1
    assert_same(run(text, args, device), expected_of(sliced, *args), rtol=0, atol=0)


@pytest.mark.parametrize(
    "function, args",
    [
        (widened, (whole(33, 512), whole(512, 512, dtype=np.int8))),
        (widened, (whole(8, 512, dtype=F32), whole(512, 512, dtype=F32))),
        (widened, (whole(4, 128), whole(128, 128))),
        (widened, (whole(4, 32768), whole(32768, 32))),
    ],
)
def test_other_products_stay_with_cublas(function, args):
    assert "gemm" in launches(hlo_of(function, *args))


def test_every_candidate_gives_the_same_answer():
    args = whole(10, 2048), whole(2048, 96, dtype=np.int8)
    text, expected = hlo_of(widened, *args), expected_of(widened, *args)
    prepared = lambda: hlod_compiler.prepare(text, Options("sm_90"))  # noqa: E731
    (kernel,) = hlod_compiler.build(prepared()).tunable
    assert len(kernel.configs) >= 3
    for config in kernel.configs:
        bundle = hlod_compiler.build(prepared(), configs={kernel.problem["digest"]: config}).bundle
        assert_same(Executable(bundle, device_named("emulator")).run(args).outputs, expected, rtol=0, atol=0)


@pytest.mark.parametrize("transposed", [False, True])
def test_the_weights_are_read_once_in_vectors_and_no_banks_conflict(transposed):
    args = whole(16, 256), whole(*((2816, 256) if transposed else (256, 2048)), dtype=np.int8)
    device = device_named("emulator")
    bundle = compile_bundle(hlo_of(lambda x, w: widened(x, w.T if transposed else w), *args), device.target)
    with device.counting_traffic() as counted:
        Executable(bundle, device).run(args)
    (traffic,) = counted
    assert args[1].nbytes in traffic.read and traffic.bank_conflicts == 0
    assert traffic.wide >= args[1].nbytes if transposed else traffic.used > 0.95 * traffic.moved


@pytest.mark.parametrize("target", ["sm_80", "sm_90"])
def test_a_large_product_has_no_spills_conversions_or_temporaries(target):
    shapes = [jax.ShapeDtypeStruct(*each) for each in (((16, 4096), BF16), ((4096, 14336), np.int8))]
    bundle = compile_bundle(hlo_of(widened, *shapes), target)
    (kernel,) = bundle.manifest.kernels
    assert kernel.spill_bytes == 0 == bundle.manifest.temp_bytes
    (ptx,) = (data.decode() for path, data in bundle.files.items() if path.endswith(".ptx"))
    assert "mma.sync" in ptx and not re.search(r"cvt\.rn\.f32\.[su]", ptx)


def test_its_lmhlo_runs_on_the_host_too():
    def normed(x, w):
        return widened(x - x.max(-1, keepdims=True), w)

    args = whole(3, 256), whole(256, 136, dtype=np.int8)
    lmhlo = lower(hlo_of(normed, *args), "lmhlo")
    assert_same(run(lmhlo, args, "host", language="lmhlo"), expected_of(normed, *args), rtol=0, atol=0)


def test_a_body_in_another_form_is_refused():
    lmhlo = lower(hlo_of(lambda x: jnp.exp(x) + x, whole(8, 64)), "lmhlo")
    named = re.sub(r"\n( *\}\)) :", r'\n\1 {schedule = "few-rows"} :', lmhlo)
    with pytest.raises(InvalidModule, match="must be computed from a dot"):
        compile_bundle(named, "sm_90", language="lmhlo")
