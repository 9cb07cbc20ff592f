"""The attention schedules: their configs, the work that they skip, their machine code, and what they refuse."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import hlod_compiler
from hlod_compiler import Options
from hlod_ir.diagnostics import InvalidModule
from hlod_runtime import Executable
from hlod_targets import TARGETS
from tests.attention.support import agrees, assert_close, attention, causal, in_f32, positions
from tests.attention.test_forms import gradients, qkv, shapes
from tests.support import compile_bundle, device_named, executable, hlo_of, launched, lower, normal, run

pytestmark = pytest.mark.usefixtures("attention_of_any_size")


def causal_attention(q, k, v):
    return attention(q, k, v, causal)


def test_every_candidate_gives_the_same_answer(device):
    args, opened = qkv(140, 140, heads=1), device_named(device)
    text, expected = hlo_of(causal_attention, *args), in_f32(causal_attention, args)

    def build(configs=None):
        return hlod_compiler.build(hlod_compiler.prepare(text, Options(opened.target)), configs=configs)

    (kernel,) = build().tunable
    assert len(kernel.configs) > 3
    for config in kernel.configs:
        bundle = build({kernel.problem["digest"]: config}).bundle
        assert_close(Executable(bundle, opened).run(args).outputs, expected, args[0].dtype)


def traffic(change, *others, size=16):
    """Gives that of the attention kernel over 512 tokens."""
    args = *qkv(512, 512, size, heads=1), *others
    loaded = executable(hlo_of(lambda q, k, v, *x: attention(q, k, v, lambda s: change(s, *x)), *args), "emulator")
    with device_named("emulator").counting_traffic() as launches:
        loaded.run(args)
    return max(launches, key=lambda launch: launch.wavefronts)


def keeping(predicate):
    return lambda s, *others: jnp.where(predicate(*positions(s), *others), s, -1e30)


SEGMENTS = np.arange(512, dtype=np.int32) // 128
MASKS = {  # with the most of the 64 tiles that may count
    "causal": (causal, (), 36),
    "added": (lambda s: s + (1 - jnp.tri(512)) * -1e9, (), 36),
    "in bf16": (lambda s: causal(s.astype(jnp.bfloat16), -1e9), (), 36),
    "window": (keeping(lambda i, j: (j <= i) & (j > i - 64)), (), 15),
    "first keys and a window": (keeping(lambda i, j: (j <= i) & ((j < 4) | (j > i - 64))), (), 21),
    "length": (keeping(lambda i, j, length: j < length), (np.int32(100),), 16),
    "padding": (keeping(lambda i, j, real: real > 0), ((SEGMENTS == 0).astype(np.float32),), 16),
    "segments": (keeping(lambda i, j, ids: ids[:, None] == ids), (SEGMENTS,), 16),
}


@pytest.fixture(scope="module")
def unmasked_wavefronts():
    return traffic(lambda s: s).wavefronts


@pytest.mark.parametrize("name", MASKS)
def test_tiles_that_a_mask_rules_out_are_skipped(unmasked_wavefronts, name):
    change, others, tiles = MASKS[name]
    assert traffic(change, *others).wavefronts < unmasked_wavefronts * (tiles + 6) / 64


SPELLINGS = {
    "subtracted": lambda s, keep, bias: s - 1e9 * (1 - keep.astype(s.dtype)),
    "multiplied": lambda s, keep, bias: s * keep - 1e4 * (1 - keep.astype(s.dtype)),
    "a minimum": lambda s, keep, bias: jnp.minimum(s, jnp.where(keep, np.inf, -np.inf)),
    "a logarithm": lambda s, keep, bias: s + jnp.log(keep.astype(s.dtype)),
    "added to a bias": lambda s, keep, bias: s + (bias + jnp.where(keep, 0, -1e9)),
    "chosen in a bias": lambda s, keep, bias: s + jnp.where(keep, bias, -1e9),
    "clamped": lambda s, keep, bias: jnp.maximum(s + jnp.where(keep, 0, -np.inf), -1e30),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_a_mask_is_known_by_any_spelling(name):
    def function(q, k, v, bias):
        return attention(q, k, v, lambda s: SPELLINGS[name](s.astype(q.dtype), jnp.tri(100, dtype=bool), bias))

    text = agrees(function, *qkv(100, 100, heads=1), normal(100, 100, dtype=jnp.bfloat16), device="host")
    (schedule,) = launched(text)
    assert len(schedule.form.conditions) == 1


@pytest.mark.parametrize("size", [64, 128])
def test_shared_memory_has_no_bank_conflicts(size):
    assert traffic(causal, size=size).bank_conflicts == 0


@pytest.mark.parametrize(("target", "size"), [("sm_80", 64), ("sm_90", 128), ("sm_80", 256)])
def test_training_kernels_fit_every_later_card_and_do_not_spill(target, size):
    dims = (4, 16, 2048, size)
    kernels = compile_bundle(hlo_of(gradients(causal_attention), *shapes(dims, dims, dims)), target).manifest.kernels
    assert [kernel.spill_bytes for kernel in kernels] == [0] * len(kernels)
    assert max(kernel.shared_bytes for kernel in kernels) <= TARGETS["sm_120"].shared_bytes


def test_huge_scores_do_not_overflow(device):
    def function(q, k, v):
        return attention(q * 2.0**16, k * 2.0**16, v)

    agrees(function, *qkv(64, 128, 24, heads=1), device=device)


def two_arrays_of_values(q, k, v):
    weights = jax.nn.softmax(jnp.einsum("bhqd,bhkd->bhqk", q, k) / 16)
    return weights @ v, weights @ k


def three_products(q, k, v):
    scores = sum(jnp.einsum("bhqd,bhkd->bhqk", *pair) for pair in ((q, k), (k + 1, v), (v + 1, q)))
    return jax.nn.softmax(scores / 32) @ (v * v)


@pytest.mark.parametrize(("function", "is_fused"), [(two_arrays_of_values, True), (three_products, False)])
def test_attention_too_wide_for_the_usual_blocks_is_not_refused(function, is_fused):
    schedules = launched(hlo_of(function, *qkv(40, 40, 256)), "sm_86")
    assert any(schedule.name == "attention" for schedule in schedules) == is_fused


@pytest.fixture(scope="module")
def lmhlo():
    return lower(hlo_of(causal_attention, *qkv()), "lmhlo")


def test_the_printed_fusion_is_a_program_with_or_without_its_schedule(device, lmhlo):
    expected = in_f32(causal_attention, qkv())
    for text in (lmhlo, lmhlo.replace('{schedule = "attention"}', "")):
        assert_close(run(text, qkv(), device, language="lmhlo"), expected, np.dtype(jnp.bfloat16))


@pytest.mark.parametrize(
    ("pattern", "replacement", "message"),
    [
        ('"attention"', '"fastest"', "schedule must be one of"),
        ("mhlo.exponential", "mhlo.tanh", "only multiples of the weights"),
        (r"-3\.40282\w*\+38", "0.0", "lowest finite"),
    ],
)
def test_a_fusion_that_is_not_in_the_form_is_refused(lmhlo, pattern, replacement, message):
    with pytest.raises(InvalidModule, match=message):
        lower(re.sub(pattern, replacement, lmhlo), "gpu", language="lmhlo")


def test_any_other_fusion_that_names_the_schedule_is_refused():
    text = lower(hlo_of(jax.nn.softmax, np.ones((8, 64), np.float32)), "lmhlo")
    named = text.replace("}) : () -> ()", '}) {schedule = "attention"} : () -> ()')
    with pytest.raises(InvalidModule, match="attention needs a product"):
        lower(named, "gpu", language="lmhlo")


@pytest.mark.parametrize("size", [16, 192])
@pytest.mark.parametrize("keys", [50, 64, 200])
@pytest.mark.parametrize("queries", [2, 8, 9])
def test_few_queries_and_few_keys_even_with_a_row_that_is_masked_whole(queries, keys, size):
    def padded(q, k, v, lengths):
        return attention(q, k, v, keeping(lambda _, j: j < lengths[:, None]))

    args = *qkv(queries, keys, size), np.arange(queries, dtype=np.int32) * 11
    assert "attention" in [schedule.name for schedule in launched(hlo_of(padded, *args))]
    agrees(padded, *args, device="emulator")


def self_attention(x):
    scores = jnp.einsum("bqd,bkd->bqk", x, x, preferred_element_type=jnp.float32) / 16
    return jax.nn.softmax(scores).astype(x.dtype) @ x


@pytest.mark.parametrize(
    "function", [self_attention, jax.grad(lambda x: (self_attention(x).astype(jnp.float32) ** 2).sum())]
)
@pytest.mark.parametrize("tokens", [50, 64])
def test_one_tile_that_is_both_queries_and_keys_is_copied_once(function, tokens):
    text = agrees(function, normal(2, tokens, 16, dtype=jnp.bfloat16), device="emulator")
    layouts = [schedule.layout for schedule in launched(text) if schedule.name == "attention"]
    assert any(set(layout.resident.values()) & set(layout.streamed.values()) for layout in layouts)
