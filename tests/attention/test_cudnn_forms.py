"""Which attention is offered to cuDNN, and that its call then computes what our kernel does."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import hlod_compiler
from hlod_compiler.stages import stages_for
from hlod_runtime import Executable, open_device
from hlod_runtime.devices.attention import CUDNN
from hlod_runtime.problems import problem_key
from tests.attention.support import assert_close, attention, causal, positions
from tests.runtime.attention import NumpyAttention
from tests.support import compile_bundle, hlo_of, normal

BF16 = jnp.bfloat16
Q, K, V = (normal(2, 4, 48, 16, dtype=BF16, seed=seed) for seed in range(3))
BIAS, LENGTHS = normal(4, 48, 48, dtype=BF16), np.int32([20, 48])


def problems(function, *args, target="sm_90"):
    """Stops before any kernel's code is written."""
    compilation = hlod_compiler.prepare(hlo_of(function, *args), hlod_compiler.Options(target)).compilation
    for stage in stages_for(compilation, "tfrt_gpu").values():
        stage.run(compilation)
    assert any(fusion.schedule == "attention" for fusion in compilation.fusions)
    return [problem for problem in compilation.program.problems if problem["kind"] == "attention"]


def masked(is_seen, low=-1e30):
    """Gives attention that takes one more argument, which `is_seen(query, key, argument)` may use."""
    return lambda q, k, v, x: attention(q, k, v, lambda scores: jnp.where(is_seen(*positions(scores), x), scores, low))


def changed(change):
    return lambda q, k, v, x: attention(q, k, v, lambda scores: change(scores, x))


def by_sequence(x):
    return x[:, None, None, None]


def as_flax(query, key, lengths):
    return jnp.logical_and((query >= key).astype(BF16), (key < by_sequence(lengths)).astype(BF16))


@pytest.mark.parametrize(
    ("function", "argument", "form"),
    [
        (masked(lambda query, key, _: ~(key >= query + 1), -np.inf), 0, {"causal": True}),
        (masked(lambda query, key, _: ~((key > query) | (query - key > 6))), 0, {"causal": True, "window": 7}),
        (masked(lambda query, key, position: key <= position), np.int32(3), {"lengths": True}),
        (masked(as_flax), LENGTHS, {"causal": True, "lengths": True}),
        (changed(lambda scores, _: scores + causal(jnp.zeros((48, 48)), -1e9)), 0, {"causal": True}),
    ],
    ids=["causal", "a window", "a position", "as Flax", "an added mask"],
)
def test_a_mask_is_known_by_its_meaning(function, argument, form):
    (problem,) = problems(function, Q, K, V, argument)
    plain = {"causal": False, "window": 0, "lengths": False, "bias": None, "statistics": False}
    assert {name: problem[name] for name in plain} == plain | form


NEAR_MISSES = {
    "a diagonal that is one off": (masked(lambda query, key, _: key < query), 0),
    "the upper triangle": (masked(lambda query, key, _: key >= query), 0),
    "a mask that is not low enough": (masked(lambda query, key, _: key <= query, -20), 0),
    "either of two masks": (masked(lambda query, key, x: (key <= query) | (key < by_sequence(x))), LENGTHS),
    "padding on the left": (masked(lambda query, key, x: key >= by_sequence(x)), LENGTHS),
    "a length for each query": (masked(lambda query, key, x: key < x[:, None]), np.arange(48, dtype=np.int32)),
    "a diagonal that moves": (masked(lambda query, key, x: key <= query + x), np.int32(3)),
    "a mask from memory": (masked(lambda query, key, x: x), np.tri(48, dtype=bool)),
    "a scaled bias": (changed(lambda scores, bias: (scores + bias) * 2), BIAS),
    "a transposed bias": (changed(lambda scores, bias: scores + bias.mT), BIAS),
    "a soft cap": (changed(lambda scores, _: jnp.tanh(scores)), 0),
    "a negative scale": (changed(lambda scores, _: scores * -1), 0),
    "heads of 12": (lambda q, k, v, _: attention(q[..., :12], k[..., :12], v), 0),
    "a start that is not aligned": (lambda q, k, v, _: attention(q[..., 4:12], k[..., :8], v), 0),
    "features that are apart": (lambda q, k, v, _: attention(q[..., ::2], k[..., :8], v), 0),
    "a result that is stored transposed": (lambda q, k, v, _: attention(q, k, v).mT, 0),
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_a_near_miss_is_no_candidate(name):
    function, argument = NEAR_MISSES[name]
    assert not problems(function, Q, K, V, argument)


def test_the_host_has_no_such_problems(attention_of_any_size):
    assert not problems(attention, Q, K, V, target="host")


def test_only_the_forward_kernel_of_a_gradient_is_a_problem():
    gradient = jax.grad(lambda *qkv: jax.nn.dot_product_attention(*qkv).astype(np.float32).var(), (0, 1, 2))
    (problem,) = problems(gradient, *(x.swapaxes(1, 2) for x in (Q, K, V)))
    assert problem["statistics"]


def grouped_from_one_array(x):
    q, k, v = jnp.split(x.reshape(1, 48, 8, 16), [4, 6], axis=2)
    return jax.nn.dot_product_attention(q, k, v, is_causal=True)


def test_the_problem_has_the_strides_of_the_arrays_as_they_lie():
    (problem,) = problems(grouped_from_one_array, normal(48, 128, dtype=BF16))
    assert [(problem[name]["dims"], problem[name]["strides"][1:]) for name in "qko"] == [
        ([1, 4, 48, 16], [16, 128, 1]),
        ([1, 2, 48, 16], [16, 128, 1]),
        ([1, 4, 48, 16], [16, 64, 1]),
    ]


def padded(q, k, v, lengths):
    """Its rows come in another order than cuDNN's. A query that is padding gets the mean of the values."""
    is_seen = (jnp.arange(48) <= by_sequence(lengths[0])) & (jnp.arange(48)[:, None] < by_sequence(lengths[1]))
    q, k, v = (x.swapaxes(1, 2) for x in (q * 0.5, k[:, :2], v[:, 2:]))
    return jax.nn.dot_product_attention(q, k, v, mask=is_seen)


def with_low_rows(bias):
    bias = bias.copy()
    bias[1, 7], bias[2, 40] = -np.inf, jnp.finfo(BF16).min
    return bias


@pytest.mark.parametrize(
    ("function", "args"),
    [
        (grouped_from_one_array, [normal(48, 128, dtype=BF16)]),
        (padded, [Q, K, V, np.int32([[-7, 2**31 - 1], [48, 37]])]),
        (changed(lambda scores, bias: causal(scores + bias, -np.inf)), [Q, K, V, with_low_rows(BIAS)]),
    ],
    ids=["grouped heads in one array", "lengths", "a bias"],
)
def test_the_call_gives_what_the_program_means_even_where_rows_are_masked_whole(function, args):
    bundle, device = compile_bundle(hlo_of(function, *args), "sm_90"), open_device("emulator")
    device.attention = NumpyAttention()
    device.known_engines[problem_key(bundle.manifest.problems[0])] = CUDNN
    outputs = Executable(bundle, device).run(args).outputs
    assert device.attention.calls == 1
    assert_close(outputs, [np.asarray(jax.jit(function)(*args), np.float32)], Q.dtype)


def test_equivalent_attentions_share_one_problem_and_each_gets_its_own_arrays():
    def twice(q, k, v, flat):
        return attention(q, k, v, causal), attention(flat.reshape(Q.shape), v, k, causal)

    args = [Q, K, V, -Q.reshape(-1)]
    bundle, device = compile_bundle(hlo_of(twice, *args), "sm_90"), open_device("emulator")
    (problem,) = (problem for problem in bundle.manifest.problems if problem["kind"] == "attention")
    device.attention, device.known_engines[problem_key(problem)] = NumpyAttention(), CUDNN
    outputs = Executable(bundle, device).run(args).outputs
    assert device.attention.calls == 2
    assert_close(outputs, [np.asarray(x, np.float32) for x in jax.jit(twice)(*args)], Q.dtype)
