"""Programs for the attention kernels, which are the tensor cores' instructions' first test on a card."""

from typing import Any

import numpy as np

from hlod_runtime.tensors import Array
from hlod_worker.self_check.program import Program, shape

_HEADS, _SCALE, _LOW = 2, 0.125, -1e30
_TOLERANCES = {"bf16": 3e-2, "f16": 4e-3}


def _dot(dims: str, left: str, left_summed: int, right: str, right_summed: int) -> str:
    summed = f"lhs_contracting_dims={{{left_summed}}}, rhs_contracting_dims={{{right_summed}}}"
    return f"{dims} dot({left}, {right}), lhs_batch_dims={{0}}, rhs_batch_dims={{0}}, {summed}"


def _attention(
    name: str, dtype: str, queries: int, keys: int, size: int, shift: int, gradients: bool = False
) -> Program:
    """Query i sees the keys up to i + shift. Where that is none of them, it gets the mean of all the values."""
    of_queries, of_keys = shape(dtype, _HEADS, queries, size), shape(dtype, _HEADS, keys, size)
    scores, halves, positions, mask = (shape(each, _HEADS, queries, keys) for each in ("f32", dtype, "s32", "pred"))
    rows = shape("f32", _HEADS, queries)

    def spread(name: str, value: str, like: str = scores) -> str:
        scalar = like.split("[")[0]
        return f"{name}_1 = {scalar}[] constant({value})\n{name} = {like} broadcast({name}_1), dimensions={{}}"

    def reduced(name: str, x: str, combiner: str, initial: str) -> str:
        return f"""{name}_0 = f32[] constant({initial})
            {name}_1 = {rows} reduce({x}, {name}_0), dimensions={{2}}, to_apply={combiner}_f32
            {name} = {scores} broadcast({name}_1), dimensions={{0,1}}"""

    forward = f"""
        q = {of_queries} parameter(0)
        k = {of_keys} parameter(1)
        v = {of_keys} parameter(2)
        query = {positions} iota(), iota_dimension=1
        key = {positions} iota(), iota_dimension=2
        {spread("shift", str(shift), positions)}
        {spread("scale", str(_SCALE))}
        {spread("low", str(_LOW))}
        last = {positions} add(query, shift)
        seen = {mask} compare(key, last), direction=LE
        products = {_dot(scores, "q", 2, "k", 2)}
        scaled = {scores} multiply(products, scale)
        masked = {scores} select(seen, scaled, low)
        {reduced("highest", "masked", "maximum", "-inf")}
        lowered = {scores} subtract(masked, highest)
        powers = {scores} exponential(lowered)
        {reduced("total", "powers", "add", "0")}
        weights = {scores} divide(powers, total)
        rounded = {halves} convert(weights)
        out = {_dot(of_queries, "rounded", 2, "v", 1)}"""
    backward = f"""
        d_out = {of_queries} parameter(3)
        d_weights = {_dot(scores, "d_out", 2, "v", 2)}
        weighted = {scores} multiply(d_weights, weights)
        {reduced("mean", "weighted", "add", "0")}
        centred = {scores} subtract(d_weights, mean)
        d_scores = {scores} multiply(centred, weights)
        d_rounded = {halves} convert(d_scores)
        out_q = {_dot(of_queries, "d_rounded", 2, "k", 1)}
        out_k = {_dot(of_keys, "d_rounded", 1, "q", 1)}
        out_v = {_dot(of_keys, "rounded", 1, "d_out", 1)}"""

    def expected(q: Array, k: Array, v: Array, d_out: Array | None = None) -> Any:
        masked = np.where(np.tri(queries, keys, shift, dtype=bool), q @ k.swapaxes(1, 2) * _SCALE, _LOW)
        powers = np.exp(masked - masked.max(2, keepdims=True))
        weights = powers / powers.sum(2, keepdims=True)
        if d_out is None:
            return weights @ v
        d_weights = d_out @ v.swapaxes(1, 2)
        d_scores = (d_weights - (d_weights * weights).sum(2, keepdims=True)) * weights
        return weights @ v, d_scores @ k, d_scores.swapaxes(1, 2) @ q, weights.swapaxes(1, 2) @ d_out

    return Program(f"attention: {name}", forward + backward * gradients, expected, tolerance=_TOLERANCES[dtype])


PROGRAMS = [
    _attention("causal, with over 48 KiB of shared memory", "bf16", 200, 200, 128, 0),
    _attention("rows masked whole, and odd sizes", "f16", 70, 150, 20, -5),
    _attention("decoding in pieces", "bf16", 4, 1024, 64, 600),
    _attention("one tile of keys", "bf16", 70, 64, 64, -5),
    _attention("a few wide queries", "bf16", 4, 200, 192, -2),
    _attention("gradients", "bf16", 130, 130, 32, 0, gradients=True),
]
