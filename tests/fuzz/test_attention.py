"""Attention of random sizes, layouts, masks and spellings, forward and backward."""

import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, note
from hypothesis import strategies as st

from tests.attention.support import agrees
from tests.fuzz.settings import examples

pytestmark = pytest.mark.slow

LENGTHS = (1, 3, 16, 33, 48, 64, 70, 128, 131, 200, 256)
CACHES = (384, 390, 512, 1024)
HEAD_SIZES = (8, 16, 16, 20, 32, 32, 40, 64, 64, 7, 80, 128, 256)


class Case:
    """All choices are made here, so that tracing the function twice gives the same program."""

    def __init__(self, seed):
        rng, self.numbers = random.Random(seed), np.random.default_rng(seed)
        self.dtype = rng.choice([jnp.bfloat16, jnp.float16])
        queries = rng.choice(LENGTHS)
        keys = rng.choice([queries, queries, *LENGTHS[3:], *(CACHES * 2 if queries < 20 else ())])
        size = rng.choice(HEAD_SIZES)
        self.sizes = {"b": rng.choice([1, 2]), "h": rng.choice([1, 2]), "g": rng.choice([1, 1, 3]), "q": queries}
        self.sizes |= {"k": keys, "d": size, "e": rng.choice([size, size, 24])}
        self.of_q, self.of_out = (rng.choice([f"bqhg{x}", f"bhgq{x}", f"qbhg{x}", f"bhg{x}q"]) for x in "de")
        self.of_k, self.of_v = (rng.choice([f"bkh{x}", f"bhk{x}", f"bh{x}k"]) for x in "de")
        self.masks = rng.sample(MASKS, rng.choice([0, 1, 1, 2]))
        self.changes = rng.sample(CHANGES, rng.choice([0, 0, 1, 2]))
        self.repeats, self.scales_queries, self.adds_mask = (rng.random() < 0.4 for _ in range(3))
        self.low, self.window = rng.choice([-1e9, -1e30, np.finfo(np.float32).min, -np.inf]), rng.choice([5, 40, 100])
        self.ending, self.summed_as = rng.choice(ENDINGS), rng.choice([None, jnp.float32])
        self.gradients = rng.choice([(), (), (0, 1, 2), (0, 1, 2), (rng.randrange(3),)])
        self.inputs = [self.normal(each) for each in (self.of_q, self.of_k, self.of_v, self.of_out, "hgqk")]
        self.inputs += [self.integers("b", keys + 1), np.sort(self.integers("bk", 3)), self.integers("bqk", 5) > 0]

    def normal(self, letters):
        return self.numbers.standard_normal([self.sizes[x] for x in letters]).astype(self.dtype)

    def integers(self, letters, limit):
        return self.numbers.integers(0, limit, [self.sizes[x] for x in letters], np.int32)

    def __call__(self, q, k, v, cotangent, *others):
        def loss(*qkv):
            return (self.forward(*qkv, *others)[0].astype(jnp.float32) * cotangent).sum()

        return jax.grad(loss, self.gradients)(q, k, v) if self.gradients else self.forward(q, k, v, *others)

    def forward(self, q, k, v, bias, lengths, segments, dense):
        self.bias, self.lengths, self.segments, self.dense = bias, lengths, segments, dense
        self.key = jnp.arange(self.sizes["k"])
        self.query = jnp.arange(self.sizes["q"])[:, None] + max(self.sizes["k"] - self.sizes["q"], 0)
        scale = self.sizes["d"] ** -0.5
        scores = self.product(self.of_q, self.of_k, "bhgqk", q * scale if self.scales_queries else q, k, self.summed_as)
        scores = scores.astype(jnp.float32) * (1 if self.scales_queries else scale)
        for change in self.changes:
            scores = change(self, scores)
        if self.masks:
            mask = jnp.logical_and(*[mask(self) for mask in self.masks * 2][:2])
            if self.adds_mask or self.low == -np.inf:  # a row that is masked whole then has no exact meaning, or is NaN
                mask |= self.key == 0
            scores = scores + jnp.where(mask, 0, self.low) if self.adds_mask else jnp.where(mask, scores, self.low)
        return self.ending(self, scores, lambda w: self.product("bhgqk", self.of_v, self.of_out, w.astype(v.dtype), v))

    def product(self, left, right, result, x, shared, dtype=None):
        if self.repeats:
            shared = jnp.repeat(shared, self.sizes["g"], right.index("h"))
            right = right.replace("h", "hg")
            shared = shared.reshape([self.sizes[letter] for letter in right])
        return jnp.einsum(f"{left},{right}->{result}", x, shared, preferred_element_type=dtype)


def by_batch(x):
    return x[:, None, None]


def divided_late(case, scores, times_values):
    weights = jnp.exp(scores - jax.lax.stop_gradient(scores.max(-1, keepdims=True)))
    total = jnp.einsum(f"bhgqe->{case.of_out}", weights.sum(-1, keepdims=True))
    return [times_values(weights) / total]


def with_log_sum(case, scores, times_values):
    return [times_values(jax.nn.softmax(scores)), jnp.maximum(jax.nn.logsumexp(scores, -1), -50)]


def with_extra_logit(case, scores, times_values):
    extra = jnp.broadcast_to(case.bias[..., :1, :1], (*scores.shape[:-1], 1))
    return [times_values(jax.nn.softmax(jnp.concatenate([scores, extra], -1))[..., :-1])]


MASKS = [
    lambda case: case.query >= case.key,
    lambda case: abs(case.query - case.key) < case.window,
    lambda case: case.query // case.window >= case.key // case.window,
    lambda case: (case.key < 2) | (case.query - case.key < case.window),
    lambda case: by_batch(case.key < case.lengths[:, None, None]),
    lambda case: by_batch(case.query < case.lengths[:, None, None]),
    lambda case: by_batch(case.segments[:, None] == case.segments[:, case.query % case.sizes["k"]]),
    lambda case: by_batch(case.segments[:, None].astype(jnp.float32) * (case.query >= case.key) > 0),
    lambda case: by_batch(case.dense),
]
CHANGES = [
    lambda case, scores: scores + case.bias,
    lambda case, scores: jnp.tanh(scores / 3) * 3,
    lambda case, scores: scores - abs(case.query - case.key) * (jnp.arange(case.sizes["g"])[:, None, None] / 64),
    lambda case, scores: -scores,
]
ENDINGS = [
    *[lambda case, scores, times_values: [times_values(jax.nn.softmax(scores))]] * 3,
    lambda case, scores, times: [times(jnp.where(by_batch(case.dense), jax.nn.softmax(scores) / 0.8, 0))],
    lambda case, scores, times_values: [times_values(jnp.exp(jax.nn.log_softmax(scores)))],
    divided_late,
    with_log_sum,
    with_extra_logit,
]


@examples(quick=6)
@given(seed=st.integers(0, 1 << 32))
def test_random_attention_agrees_with_jax_in_f32(device, attention_of_any_size, seed):
    case = Case(seed)
    note(vars(case))
    agrees(case, *case.inputs, device=device)
