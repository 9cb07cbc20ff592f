"""Programs for products with narrow weights, for ragged ones, and for cuBLASLt's products of bytes."""

from typing import Any

import numpy as np

from hlod_runtime.tensors import Array
from hlod_worker.self_check.program import Program

_BATCHED = "lhs_batch_dims={0}, rhs_batch_dims={0}, lhs_contracting_dims={2}, rhs_contracting_dims={2}"


def _whole(run: int, *arrays: Array) -> Any:
    """Gives small whole numbers in place of floats, so that sums are exact in any order."""
    return tuple(array if array.dtype.kind == "i" else (2 * array).round() for array in arrays)


def _few_rows(dtype: str, stored: str, rows: int, along: int) -> Program:
    dims = ("520,136", "136,520")[along]
    body = f"""
        x = {dtype}[{rows},520] parameter(0)
        w = {stored}[{dims}] parameter(1)
        wide = {dtype}[{dims}] convert(w)
        out = {dtype}[{rows},136] dot(x, wide), lhs_contracting_dims={{1}}, rhs_contracting_dims={{{along}}}"""
    name = f"product: {dtype}[{rows},520] by {stored}"
    return Program(name, body, lambda x, w: x @ (w.T if along else w), inputs=_whole, tolerance=0)


def _gated(x: Array, packed: Array, up: Array) -> Array:
    centred, gate = x - x.max(1, keepdims=True), np.stack([packed & 15, packed >> 4], 1).reshape(len(up), -1)
    return np.asarray(np.maximum(centred @ gate, -9000) + centred @ up)


def _by_group(x: Array, w: Array, y: Array, sizes: Array) -> tuple[Array, Array]:
    groups = np.searchsorted(sizes.cumsum(), np.arange(len(x)), side="right")
    rows = x * (groups == np.arange(len(sizes))[:, None])[..., None]
    return (rows @ w).sum(0), rows.mT @ y


def _of_s8(count: int) -> Program:
    body = f"""
        x = s8[{count},70,200] parameter(0)
        w = s8[{count},90,200] parameter(1)
        out = s32[{count},70,90] dot(x, w), {_BATCHED}"""
    return Program(f"product: s8, a batch of {count}", body, lambda x, w: x @ w.mT, essential=False)


def _of_f8(count: int, left: str, right: str, dtype: str) -> Program:
    body = f"""
        x = {left}[{count},70,200] parameter(0)
        w = {right}[{count},90,200] parameter(1)
        scale = {dtype}[] parameter(2)
        product = {dtype}[{count},70,90] dot(x, w), {_BATCHED}
        scales = {dtype}[{count},70,90] broadcast(scale), dimensions={{}}
        out = {dtype}[{count},70,90] multiply(product, scales)"""
    name = f"product: {left} by {right} to {dtype}, a batch of {count}"
    return Program(name, body, lambda x, w, scale: x @ w.mT * scale, tolerance=1e-2, essential=False)


PROGRAMS = [
    _few_rows("bf16", "s8", 19, along=0),
    _few_rows("f16", "s8", 1, along=1),
    _few_rows("bf16", "f8e4m3fn", 5, along=0),
    _few_rows("f32", "s8", 3, along=0),
    Program(
        "product: a reduction before, packed nibbles and a gate",
        """
        x = bf16[6,256] parameter(0)
        packed = u8[128,1,144] parameter(1)
        up = s8[256,144] parameter(2)
        lowest = bf16[] constant(-inf)
        top = bf16[6] reduce(x, lowest), dimensions={1}, to_apply=maximum_bf16
        tops = bf16[6,256] broadcast(top), dimensions={0}
        centred = bf16[6,256] subtract(x, tops)
        fifteen = u8[] constant(15)
        four = u8[] constant(4)
        masks = u8[128,1,144] broadcast(fifteen), dimensions={}
        shifts = u8[128,1,144] broadcast(four), dimensions={}
        low = u8[128,1,144] and(packed, masks)
        high = u8[128,1,144] shift-right-logical(packed, shifts)
        both = u8[128,2,144] concatenate(low, high), dimensions={1}
        gate = u8[256,144] reshape(both)
        first = f32[6,144] dot(centred, gate), lhs_contracting_dims={1}, rhs_contracting_dims={0}
        second = f32[6,144] dot(centred, up), lhs_contracting_dims={1}, rhs_contracting_dims={0}
        floor = f32[] constant(-9000)
        floors = f32[6,144] broadcast(floor), dimensions={}
        gated = f32[6,144] maximum(first, floors)
        out = f32[6,144] add(gated, second)""",
        _gated,
        inputs=_whole,
        tolerance=0,
    ),
    Program(
        "product: ragged rows, and a ragged sum",
        """
        x = bf16[300,104] parameter(0)
        w = bf16[4,104,136] parameter(1)
        y = bf16[300,136] parameter(2)
        sizes = s32[4] parameter(3)
        out_rows = bf16[300,136] ragged-dot(x, w, sizes), lhs_contracting_dims={1}, rhs_contracting_dims={1},
            lhs_ragged_dims={0}, rhs_group_dims={0}
        out_sums = bf16[4,104,136] ragged-dot(x, y, sizes), lhs_contracting_dims={0}, rhs_contracting_dims={0},
            lhs_ragged_dims={0}""",
        _by_group,
        inputs=lambda run, *arrays: (*_whole(run, *arrays[:3]), ([200, 0, 90, 1], [7, 133, 30, 130])[run]),
        tolerance=0,
    ),
    _of_s8(1),
    _of_s8(3),
    _of_f8(1, "f8e4m3fn", "f8e4m3fn", "bf16"),
    _of_f8(1, "f8e4m3fn", "f8e5m2", "f16"),
    _of_f8(3, "f8e5m2", "f8e4m3fn", "f32"),
]
