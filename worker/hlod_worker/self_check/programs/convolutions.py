"""Programs for each kind of convolution. They are tuned afresh, and their plans are not stored."""

from typing import Any

import numpy as np

from hlod_runtime.tensors import Array
from hlod_worker.self_check.program import Program

# As in tuning, these leave room for the rounding of Winograd's and the FFT's engines.
_TOLERANCES = {"f64": 1e-9, "f32": 5e-4, "tf32": 1e-2, "f16": 1e-2, "bf16": 5e-2}
_SAME = "window={size=3x3 pad=1_1x1_1}"


def _windows(x: Array) -> Array:
    """Gives the padded 3 x 3 window around each pixel of an NHWC array, as two more dimensions."""
    return np.lib.stride_tricks.sliding_window_view(np.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0))), (3, 3), (1, 2))


def _convolve(x: Array, w: Array) -> Any:
    return np.einsum("bhwiyx,yxio->bhwo", _windows(x), w)


def _program(name: str, arithmetic: str, body: str, expected: Any) -> Program:
    precision = "default" if arithmetic == "tf32" else "highest"
    return Program(
        f"convolution: {name}, {arithmetic}", body, expected, precision=precision, tolerance=_TOLERANCES[arithmetic]
    )


def _forward(arithmetic: str) -> Program:
    dtype = arithmetic.replace("tf32", "f32")
    body = f"""
        x = {dtype}[2,10,12,8] parameter(0)
        w = {dtype}[3,3,8,16] parameter(1)
        out = {dtype}[2,10,12,16] convolution(x, w), {_SAME}, dim_labels=b01f_01io->b01f"""
    return _program("forward", arithmetic, body, _convolve)


PROGRAMS = [
    *map(_forward, ("tf32", "bf16", "f64")),
    _program(
        "forward with channels first and a stride",
        "f32",
        """
        x = f32[2,8,10,12] parameter(0)
        w = f32[16,8,3,3] parameter(1)
        out = f32[2,16,5,6] convolution(x, w), window={size=3x3 stride=2x2 pad=1_1x1_1}, dim_labels=bf01_oi01->bf01""",
        lambda x, w: _convolve(x.transpose(0, 2, 3, 1), w.transpose(2, 3, 1, 0))[:, ::2, ::2].transpose(0, 3, 1, 2),
    ),
    _program(
        "depthwise",
        "f32",
        f"""
        x = f32[2,10,12,8] parameter(0)
        w = f32[3,3,1,8] parameter(1)
        out = f32[2,10,12,8] convolution(x, w), {_SAME}, dim_labels=b01f_01io->b01f, feature_group_count=8""",
        lambda x, w: _convolve(x, w * np.eye(8)),
    ),
    _program(
        "fused with a bias, a side input and ReLU",
        "f16",
        f"""
        x = f16[2,10,12,8] parameter(0)
        w = f16[3,3,8,16] parameter(1)
        bias = f16[16] parameter(2)
        side = f16[2,10,12,16] parameter(3)
        y = f16[2,10,12,16] convolution(x, w), {_SAME}, dim_labels=b01f_01io->b01f
        biases = f16[2,10,12,16] broadcast(bias), dimensions={{3}}
        biased = f16[2,10,12,16] add(y, biases)
        sum = f16[2,10,12,16] add(biased, side)
        zero = f16[] constant(0)
        zeros = f16[2,10,12,16] broadcast(zero), dimensions={{}}
        out = f16[2,10,12,16] maximum(sum, zeros)""",
        lambda x, w, bias, side: np.maximum(_convolve(x, w) + bias + side, 0),
    ),
    _program(
        "the input's gradient",
        "f32",
        f"""
        dy = f32[2,10,12,16] parameter(0)
        w = f32[3,3,8,16] parameter(1)
        reversed = f32[3,3,8,16] reverse(w), dimensions={{0,1}}
        out = f32[2,10,12,8] convolution(dy, reversed), {_SAME}, dim_labels=b01f_01oi->b01f""",
        lambda dy, w: _convolve(dy, w[::-1, ::-1].swapaxes(2, 3)),
    ),
    _program(
        "the filter's gradient",
        "f32",
        """
        x = f32[2,10,12,8] parameter(0)
        dy = f32[2,10,12,16] parameter(1)
        out = f32[3,3,8,16] convolution(x, dy), window={size=10x12 pad=1_1x1_1}, dim_labels=f01b_i01o->01bf""",
        lambda x, dy: np.einsum("bhwiyx,bhwo->yxio", _windows(x), dy),
    ),
]
