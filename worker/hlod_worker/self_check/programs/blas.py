"""Programs for matrix products and triangular solves."""

from collections.abc import Callable
from typing import Any

import numpy as np

from hlod_runtime.tensors import Array
from hlod_worker.self_check.program import Program, shape

_DOT = "dot(a, b), lhs_contracting_dims={1}, rhs_contracting_dims={0}"
_TF32 = 2e-3  # its operands keep 10 bits
_FAST_TANH = 1e-3  # cuBLASLt's GELU may use the hardware's tanh, which is good to 11 bits


def _product(name: str, dtype: str, m: int, k: int, n: int, result: str = "", **options: Any) -> Program:
    body = f"""
        a = {dtype}[{m},{k}] parameter(0)
        b = {dtype}[{k},{n}] parameter(1)
        out = {result or dtype}[{m},{n}] {_DOT}"""
    return Program(f"gemm: {name}", body, np.matmul, **options)


def _with_epilogue(epilogue: str, dtype: str, activation: Callable[[Array], Array], **options: Any) -> Program:
    numbers = '{"lhs_contracting_dimensions": [1], "rhs_contracting_dimensions": [0]}'
    body = f"""
        a = {dtype}[72,48] parameter(0)
        b = {dtype}[48,40] parameter(1)
        bias = {dtype}[40] parameter(2)
        out = {dtype}[72,40] custom-call(a, b, bias), custom_call_target="__cublas$lt$matmul",
            backend_config={{"alpha_real": 0.25, "dot_dimension_numbers": {numbers}, "epilogue": "{epilogue}"}}"""
    name = f"gemm: {dtype} with the epilogue {epilogue}"
    return Program(name, body, lambda a, b, bias: activation(a @ b / 4 + bias), **options)


def _gelu(x: Array) -> Any:
    return x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))


def _triangular_solve(name: str, dtype: str, *batch: int) -> Program:
    body = f"""
        a = {shape(dtype, *batch, 33, 33)} parameter(0)
        b = {shape(dtype, *batch, 33, 7)} parameter(1)
        out = {shape(dtype, *batch, 33, 7)} triangular-solve(a, b), left_side=true, lower=true"""
    return Program(
        f"trsm: {name}",
        body,
        lambda a, b: np.linalg.solve(np.tril(a), b),
        inputs=lambda run, a, b: (a + 20 * np.eye(33), b),
    )


PROGRAMS = [
    *(_product(dtype, dtype, 72, 136, 40) for dtype in ("f32", "f64", "f16", "bf16", "c64", "c128")),
    _product("tf32", "f32", 72, 136, 40, precision="default", tolerance=_TF32),
    _product("bf16 with an f32 result", "bf16", 72, 136, 40, result="f32"),
    _product("odd sizes of bf16", "bf16", 130, 1001, 259),
    _product("odd sizes of tf32", "f32", 130, 1001, 259, precision="default", tolerance=_TF32),
    _product("a matrix and a vector", "bf16", 1, 512, 384),
    Program(
        "gemm: transposed, scaled and added to a matrix",
        """
        a = f32[48,72] parameter(0)
        b = f32[40,48] parameter(1)
        c = f32[72,40] parameter(2)
        product = f32[72,40] dot(a, b), lhs_contracting_dims={0}, rhs_contracting_dims={1}
        half = f32[] constant(0.5)
        halves = f32[72,40] broadcast(half), dimensions={}
        scaled = f32[72,40] multiply(product, halves)
        out = f32[72,40] add(scaled, c)""",
        lambda a, b, c: a.T @ b.T / 2 + c,
    ),
    *(
        Program(
            f"gemm: a batch of {dtype}",
            f"""
            a = {dtype}[5,24,40] parameter(0)
            b = {dtype}[5,40,16] parameter(1)
            out = {dtype}[5,24,16] dot(a, b), lhs_batch_dims={{0}}, rhs_batch_dims={{0}},
                lhs_contracting_dims={{2}}, rhs_contracting_dims={{1}}""",
            np.matmul,
        )
        for dtype in ("f32", "bf16")
    ),
    _with_epilogue("BIAS", "f32", lambda x: x),
    _with_epilogue("BIAS_RELU", "f16", lambda x: np.maximum(x, 0)),
    _with_epilogue("BIAS_GELU", "bf16", _gelu),
    _with_epilogue("BIAS_GELU", "f32", _gelu, tolerance=_FAST_TANH),
    _with_epilogue("BIAS_GELU", "f64", _gelu, essential=False),  # on a GPU, a kernel of the runtime's own
    _triangular_solve("one f32 matrix", "f32"),
    _triangular_solve("a batch of c128", "c128", 6),
]
