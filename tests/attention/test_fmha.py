"""JAX's calls of cuDNN's attention mean what its plain attention means, and are fused as that is."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src.cudnn import fused_attention_stablehlo as cudnn

from hlod_compiler.passes.expand import fmha
from hlod_ir.diagnostics import InvalidModule
from tests.support import compile_bundle, hlo_of, lower, normal, run

BF16, MaskType = jnp.bfloat16, cudnn.MaskType
LENGTHS = {"query_seq_lengths": np.int32([40, 17, 40]), "key_value_seq_lengths": np.int32([33, 48, 0])}


@pytest.fixture(autouse=True)
def as_if_on_a_gpu(monkeypatch):
    monkeypatch.setattr(cudnn, "check_cudnn_version", lambda: 91900)
    monkeypatch.setattr(cudnn, "check_compute_capability", lambda capability: True)


def arrays(batch=3, queries=40, keys=48, heads=4, key_heads=4, size=16, value_size=16, dtype=BF16):
    """Gives q, k, v and the output's gradient, as [batch, tokens, heads, features]."""
    shapes = (
        (queries, heads, size),
        (keys, key_heads, size),
        (keys, key_heads, value_size),
        (queries, heads, value_size),
    )
    return [normal(batch, *shape, dtype=dtype, seed=seed) for seed, shape in enumerate(shapes)]


def with_gradients(function):
    def both(gradient, *inputs):
        output, pullback = jax.vjp(function, *inputs)
        return output, *pullback(gradient.astype(output.dtype))

    return both


def assert_close(found, expected):
    for got, wanted in zip(found, expected, strict=True):
        wanted = np.asarray(wanted, np.float32)
        np.testing.assert_allclose(got.astype(np.float32), wanted, 0, 0.02 * abs(wanted[np.isfinite(wanted)]).max())


def agree(function, reference, inputs, device="host", **options):
    """The reference runs in f32. Attention of this size is fused in the emulator, and not on the host."""
    text = hlo_of(function, *inputs)
    assert "__cudnn$fmha" in text
    widened = [x.astype(np.float32) if jnp.issubdtype(x.dtype, jnp.floating) else x for x in inputs]
    found = run(text, inputs, device, **options)
    assert_close(found, jax.tree.leaves(jax.jit(reference)(*widened)))
    return found


def jax_attention(implementation, **options):
    def attend(q, k, v, bias=None):
        output = jax.nn.dot_product_attention(q, k, v, bias, implementation=implementation, **options)
        if implementation == "xla" and "key_value_seq_lengths" in options:  # it gives the values' mean for no keys
            return output * (options["key_value_seq_lengths"] > 0)[:, None, None, None]
        return output

    return attend


def agrees_with_xla(inputs, bias=(), device="host", **options):
    *qkv, gradient = inputs
    functions = (with_gradients(jax_attention(each, **options)) for each in ("cudnn", "xla"))
    return agree(*functions, [gradient, *qkv, *bias], device)


@pytest.mark.parametrize(
    ("sizes", "options", "device"),
    [
        ({"dtype": np.float16}, {"scale": 0.4}, "host"),
        ({"key_heads": 2}, {"is_causal": True, **LENGTHS}, "emulator"),
        ({"key_heads": 1}, LENGTHS, "host"),
        ({}, {"local_window_size": (9, 0)}, "host"),
    ],
    ids=["a scale in f16", "grouped, causal and padded", "one head of keys, padded", "a window"],
)
def test_the_output_and_the_gradients_are_those_of_plain_attention(sizes, options, device):
    agrees_with_xla(arrays(**sizes), device=device, **options)


@pytest.mark.parametrize(("leading", "most_scores"), [((1, 4), 1 << 24), ((3, 1), 4000), ((3, 4), 8000)])
def test_a_bias_gets_its_gradient_in_one_turn_or_several(monkeypatch, leading, most_scores):
    monkeypatch.setattr(fmha, "_MOST_SCORES_A_TURN", most_scores)
    agrees_with_xla(arrays(key_heads=2), [normal(*leading, 40, 48, dtype=BF16)], is_causal=True)


def test_heads_may_come_before_tokens_and_values_may_have_another_size():
    def reference(q, k, v):
        return jax.nn.softmax(jnp.einsum("bnth,bnsh->bnts", q, k) / 4) @ v

    *qkv, gradient = (x.swapaxes(1, 2) for x in arrays(value_size=8))
    attend = partial(cudnn.dot_product_attention, scale=0.25, qkv_layout="BNTH")
    agree(with_gradients(attend), with_gradients(reference), [gradient, *qkv])


def reference_with_statistics(q, k, v, bias):
    scores = jnp.einsum("btnh,bsnh->bnts", q, k) + bias
    statistics = jax.nn.logsumexp(scores, -1)
    weights = jnp.where(scores > -np.inf, jnp.exp(scores - statistics[..., None]), 0)
    return jnp.einsum("bnts,bsnh->btnh", weights, v), statistics


@pytest.mark.parametrize("optimize", [True, False])
def test_a_query_that_sees_no_key_gives_zeros_and_statistics_of_minus_infinity(optimize):
    bias = normal(1, 1, 40, 48, dtype=BF16)
    bias[:, :, 5] = -np.inf
    attend = partial(cudnn.dot_product_attention, return_residual=True)
    output, statistics = agree(attend, reference_with_statistics, [*arrays()[:3], bias], optimize=optimize)
    assert not output[:, 5].any() and (statistics[..., 5] == -np.inf).all()


@pytest.mark.parametrize("lengths", [None, np.int32([20, 100, -3])])
def test_a_window_may_lie_wholly_beyond_the_keys(lengths):
    padding = {} if lengths is None else {"q_seqlen": np.int32([60, 99, 60]), "kv_seqlen": lengths}
    mask_type = MaskType.PADDING_CAUSAL if padding else MaskType.CAUSAL
    query, key = np.ogrid[:60, :48]
    is_seen = (key <= query) & (key > query - 4) & (key < (48 if lengths is None else lengths[:, None, None, None]))
    agree(
        partial(
            cudnn.dot_product_attention, mask_type=mask_type, sliding_window_length=4, return_residual=True, **padding
        ),
        partial(reference_with_statistics, bias=np.where(is_seen, 0, -np.inf)),
        arrays(queries=60)[:3],
    )


def test_alibi_is_causal_and_has_the_papers_slopes():
    query, key = np.ogrid[:40, :48]
    slopes = 2.0 ** -np.array([2, 4, 6, 8, 1, 3])
    bias = np.where(key <= query, slopes[:, None, None] * (key - query), -np.inf)
    attend = partial(cudnn.dot_product_attention, mask_type=MaskType.ALIBI, return_residual=True)
    agree(attend, partial(reference_with_statistics, bias=bias), arrays(heads=6, key_heads=6)[:3])


def test_paged_keys_and_values_are_read_through_their_tables():
    (q, k, v, _), lengths = arrays(queries=2, key_heads=2), np.int32([48, 7, 30])
    tables = [np.random.default_rng(seed).permutation(9).astype(np.int32).reshape(3, 1, 3, 1) for seed in (0, 1)]

    def paged(q, k, v):
        return cudnn.paged_attention(q, k, v, np.int32([2, 2, 2]), lengths, *tables, mask_type=MaskType.PADDING)

    def reference(q, *pages):
        k, v = (x[table.ravel()].reshape(3, 48, 2, 16) for x, table in zip(pages, tables, strict=True))
        return jax.nn.dot_product_attention(q, k, v, scale=1.0, key_value_seq_lengths=lengths)

    agree(paged, reference, [q, k.reshape(9, 16, 2, 16), v.reshape(9, 16, 2, 16)])


def layers(implementation):
    """In the gradient of a scan, the backward call is in another computation than the forward one."""
    attend = jax_attention(implementation, is_causal=True)
    return with_gradients(lambda q, k, v: jax.lax.scan(lambda x, _: (attend(x, k, v), None), q, length=2)[0])


def test_a_backward_call_works_from_its_statistics_alone():
    *qkv, gradient = arrays(batch=1, key_heads=2)
    agree(layers("cudnn"), layers("xla"), [gradient, *qkv], "emulator")


def large(*dims, dtype=BF16):
    return jax.ShapeDtypeStruct(dims, dtype)


Q, KV, BIAS = large(2, 4096, 8, 64), large(2, 4096, 2, 64), large(1, 1, 4096, 4096)


@pytest.mark.parametrize(
    ("function", "inputs", "target"),
    [
        (with_gradients(jax_attention("cudnn", key_value_seq_lengths=np.int32([5, 9]))), [Q, Q, KV, KV], "sm_90"),
        (lambda *inputs: with_gradients(jax_attention("cudnn"))(*inputs)[:4], [Q, Q, Q, Q, BIAS], "host"),
        (with_gradients(partial(cudnn.dot_product_attention, mask_type=MaskType.ALIBI)), [Q, Q, KV, KV], "sm_90"),
        (layers("cudnn"), [Q, Q, KV, KV], "host"),
    ],
    ids=["lengths", "a bias", "ALiBi", "in loops"],
)
def test_three_kernels_do_it_all_and_no_scores_are_written(function, inputs, target):
    text = lower(hlo_of(function, *inputs), "hlo", target)
    assert text.count('"schedule": "attention"') == 3 and "__cublas" not in text


def test_a_bias_gradient_takes_a_fraction_of_the_scores_memory():
    text = lower(hlo_of(with_gradients(jax_attention("cudnn")), Q, Q, Q, Q, BIAS), "lmhlo")
    assert text.count('schedule = "attention"') == 3
    largest = max(int(size) for size in re.findall(r"memref<(\d+)xi8>", text))
    assert largest < 2 * 8 * 4096 * 4096 * 4 / 4


def refusal(text):
    with pytest.raises(InvalidModule) as raised:
        compile_bundle(text)
    return str(raised.value)


def test_what_only_cudnn_could_compute_is_refused_with_advice():
    q, lengths, offsets = large(2, 128, 2, 128), large(2, 2, dtype=np.int32), large(2, 3, dtype=np.int32)
    dropout = partial(cudnn.dot_product_attention, dropout_rate=0.1)
    assert "random numbers of its dropout" in refusal(hlo_of(dropout, q, q, q))

    def packed(q, lengths, offsets):
        return cudnn.dot_product_attention(q, q, q, None, None, lengths, lengths, offsets, offsets)

    assert "packed sequences" in refusal(hlo_of(packed, q, lengths, offsets))
    scales = dict.fromkeys(cudnn.fp8_params_keys, np.ones((1, 1, 1, 1), np.float32))
    in_f8 = partial(cudnn.dot_product_attention, fp8_params=scales, use_fp8=True)
    assert "bf16 and f16 calls" in refusal(hlo_of(in_f8, *[large(*q.shape, dtype=jnp.float8_e4m3fn)] * 3))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("NO_MASK", "PADDING", "takes (q, k, v, q_lengths, kv_lengths), not 3 operands"),
        ("NO_MASK", "DIAGONAL", "mask_type must be one of"),
        ("fmha_scale", "scale", "cannot be read"),
        ("bf16", "f32", "takes bf16 or f16"),
        ("[3,48,4,16]", "[3,48,3,16]", "4 heads of queries cannot share 3"),
        ("[3,48,4,16]", "[2,48,4,16]", "k must be bf16[3,48,4,16]"),
        ("[3,48,4,16]", "[3,0,4,16]", "not be empty"),
        ("(bf16[3,4,40,16]", "(f16[3,4,40,16]", "this attention gives (bf16[3,4,40,16], f32[3,4,40])"),
    ],
)
def test_an_unsound_call_is_refused(old, new, message):
    assert message in refusal(hlo_of(cudnn.dot_product_attention, *arrays()[:3]).replace(old, new))
