"""Attention in the forms that cuDNN has. On a GPU these run on cuDNN's engine, once it has agreed with our kernel."""

import numpy as np

from hlod_runtime.tensors import Array
from hlod_worker.self_check.program import Program

_SCORES = "f32[3,2,40,48]"
_MASKED = -1e30


def _body(changes: str) -> str:
    """Gives a softmax's product with the values. `changes` makes `scores` from `scaled`, `key` and `masked`."""
    return f"""
        q = bf16[3,40,2,32] parameter(0)
        k = bf16[3,48,2,32] parameter(1)
        v = bf16[3,48,2,32] parameter(2)
        products = {_SCORES} dot(q, k), lhs_batch_dims={{0,2}}, lhs_contracting_dims={{3}},
            rhs_batch_dims={{0,2}}, rhs_contracting_dims={{3}}
        scale = f32[] constant(0.25)
        scales = {_SCORES} broadcast(scale), dimensions={{}}
        scaled = {_SCORES} multiply(products, scales)
        low = f32[] constant({_MASKED})
        masked = {_SCORES} broadcast(low), dimensions={{}}
        key = s32[3,2,40,48] iota(), iota_dimension=3
        {changes}
        lowest = f32[] constant(-inf)
        maximum = f32[3,2,40] reduce(scores, lowest), dimensions={{3}}, to_apply=maximum_f32
        maxima = {_SCORES} broadcast(maximum), dimensions={{0,1,2}}
        shifted = {_SCORES} subtract(scores, maxima)
        weights = {_SCORES} exponential(shifted)
        zero = f32[] constant(0)
        total = f32[3,2,40] reduce(weights, zero), dimensions={{3}}, to_apply=add_f32
        totals = {_SCORES} broadcast(total), dimensions={{0,1,2}}
        shares = {_SCORES} divide(weights, totals)
        rounded = bf16[3,2,40,48] convert(shares)
        out = bf16[3,2,40,32] dot(rounded, v), lhs_batch_dims={{0,1}}, lhs_contracting_dims={{3}},
            rhs_batch_dims={{0,2}}, rhs_contracting_dims={{1}}"""


def _attention(q: Array, k: Array, v: Array, is_seen: Array, bias: Array | float = 0) -> tuple[Array, Array]:
    """Gives the output and each row's maximum."""
    scores = np.where(is_seen, np.einsum("bqhd,bkhd->bhqk", q, k) / 4 + bias, _MASKED)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return np.einsum("bhqk,bkhd->bhqd", weights / weights.sum(-1, keepdims=True), v), scores.max(-1)


PROGRAMS = [
    Program(
        "cuDNN's attention: causal, with each row's maximum",
        _body(
            f"""
            query = s32[3,2,40,48] iota(), iota_dimension=2
            is_seen = pred[3,2,40,48] compare(key, query), direction=LE
            scores = {_SCORES} select(is_seen, scaled, masked)"""
        )
        + "\nout_maximum = f32[3,2,40] copy(maximum)",
        lambda q, k, v: _attention(q, k, v, np.tri(40, 48, dtype=bool)),
        through_cudnn=True,
        essential=False,
    ),
    Program(
        "cuDNN's attention: a bias, and lengths that are out of range",
        _body(
            f"""
            bias = bf16[2,40,48] parameter(3)
            length = s32[3] parameter(4)
            wide = f32[2,40,48] convert(bias)
            biases = {_SCORES} broadcast(wide), dimensions={{1,2,3}}
            biased = {_SCORES} add(scaled, biases)
            lengths = s32[3,2,40,48] broadcast(length), dimensions={{0}}
            is_seen = pred[3,2,40,48] compare(key, lengths), direction=LT
            scores = {_SCORES} select(is_seen, biased, masked)"""
        ),
        lambda q, k, v, bias, lengths: _attention(q, k, v, np.arange(48) < lengths[:, None, None, None], bias)[0],
        inputs=lambda run, *drawn: (*drawn[:-1], np.roll([21, -5, 1000], run)),
        through_cudnn=True,
        essential=False,
    ),
]
