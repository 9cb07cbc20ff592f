"""Small tfrt_gpu programs, written by hand, so that the runtime is tested without the compiler."""

import os
import re
from functools import cache

import numpy as np
import pytest

from hlod_runtime import Bundle, Executable, gpu_count, open_device
from hlod_runtime.bundle import Argument, Manifest, TensorSpec
from hlod_runtime.dtypes import DTYPES
from hlod_runtime.tensors import DTYPE_NAMES

DEVICE_NAME = os.environ.get("HLOD_TEST_DEVICE", "host")
CUDA_TYPES = {
    "f16": "CUDA_R_16F",
    "bf16": "CUDA_R_16BF",
    "f32": "CUDA_R_32F",
    "f64": "CUDA_R_64F",
    "c64": "CUDA_C_32F",
    "c128": "CUDA_C_64F",
}
TOLERANCES = {"f16": 2e-3, "bf16": 2e-2, "f32": 2e-5, "c64": 2e-5, "f64": 1e-12, "c128": 1e-12}
CHAIN, STREAM, BUFFER = "!tfrt.chain", "!tfrt_gpu.stream", "!tfrt_gpu.buffer"
CARRIED = f"{CHAIN}, {STREAM}, {BUFFER}"
OPS = {"N": lambda a: a, "T": lambda a: a.mT, "C": lambda a: a.conj().mT}
M, N, K = 37, 5, 7  # of a gemm, unless a test says otherwise
HANDLES = """
    %context = tfrt_gpu.stream.get_context %stream
    %allocator = tfrt_gpu.allocator.create %context
    %blas = tfrt_gpu.blas.create %stream
    %algo = tfrt_gpu.blas.gemm.algo CUBLAS_GEMM_DEFAULT
    %solver = tfrt_gpu.solver.create %context
    %dnn = tfrt_gpu.dnn.create %context
"""

_CONSTANT = re.compile(r"\b(u?i\d+|f32|f64|complex64|complex128)\(([^)]*)\)")


@cache
def device():
    return open_device(DEVICE_NAME)


def needs_replicas(count):
    return pytest.mark.skipif(DEVICE_NAME.startswith("cuda") and gpu_count() < count, reason=f"needs {count} GPUs")


def function(name, buffers, body, carries="", returns=None):
    """In `body`, `i32(5)` is a constant. Ops are run in order, so they can all take the one chain, `%ch`."""
    constants = []

    def hoist(found):
        constants.append(f"%k{len(constants)} = tfrt.constant.{found[1]} {found[2]}")
        return f"%k{len(constants) - 1}"

    body = _CONSTANT.sub(hoist, body)
    arguments = "".join(f", %{buffer}: {BUFFER}" for buffer in buffers)
    values, types = returns or ("%ch", CHAIN)
    lines = [HANDLES, *constants, body, f"tfrt.return {values} : {types}"]
    head = f"func @{name}(%ch: {CHAIN}, %stream: {STREAM}{arguments}{carries}) -> ({types})"
    return "\n".join([f"{head} {{", *lines, "}\n"])


def bundle(body, buffers, functions="", files=None, **manifest):
    """Each of `buffers`, an array by its name in the program, is both a parameter and a result."""
    specs = tuple(spec_of(array) for array in buffers.values())
    arguments = tuple(Argument(spec.nbytes, number, number) for number, spec in enumerate(specs))
    fields = {"arguments": arguments, "parameters": specs, "results": specs, "target": device().target} | manifest
    text = functions + function("main", buffers, body)
    return Bundle(Manifest({"program": text}, "test", entry="main", **fields), text, files or {})


def run(body, functions="", files=None, **buffers):
    """What the buffers hold afterwards, by name."""
    executable = Executable(bundle(body, buffers, functions, files), device())
    return dict(zip(buffers, executable.run(list(buffers.values())).outputs, strict=True))


def scal(factor, buffer="x"):
    return f"""tfrt_gpu.blas.scal %blas, %stream, i32(1), f32({factor:e}), CUDA_R_32F,
        %{buffer}, CUDA_R_32F, i32(1), CUDA_R_32F, %ch"""


def copy(target, source):
    return f"tfrt_gpu.mem.copy %{target}, %{source}, %stream, %ch : {BUFFER}, {BUFFER}"


def counted_loop(name, trips, work):
    """The body's function, and the op that runs it."""
    body = f"""{work}
        %next = tfrt.add.i64 %i, i64(1)
        %more = tfrt.less.i64 %next, i64({trips})"""
    returns = "%ch, %stream, %x, %next, %more", f"{CARRIED}, i64, i1"
    loop = f"""tfrt.while i1({int(trips > 0)}) @{name}(%ch, %stream, %x, i64(0)) parallel_iterations(1)
        : ({CARRIED}, i64) -> ({CARRIED}, i64)"""
    return function(name, ["x"], body, ", %i: i64", returns), loop


def gemm(dtype, lds, trans="NN", sizes=(M, N, K), alpha=1, beta=0, result=None, op="", strides=(), tail="%algo"):
    a, b, c = (
        f"%{name}, {CUDA_TYPES[type]}, i32({ld})" + (f", i64({strides['abc'.index(name)]})" if strides else "")
        for name, type, ld in zip("abc", (dtype, dtype, result or dtype), lds, strict=True)
    )
    compute = "CUBLAS_COMPUTE_64F" if dtype in ("f64", "c128") else "CUBLAS_COMPUTE_32F"
    count = f"i32({strides[3]}), " if strides else ""
    return f"""%0 = tfrt_gpu.blas.gemm{op} %blas, %stream, CUBLAS_OP_{trans[0]}, CUBLAS_OP_{trans[1]},
        {", ".join(f"i32({size})" for size in sizes)}, {scale(alpha, dtype)}, {a}, {b}, {scale(beta, dtype)}, {c},
        {count}{compute}, {tail}, %ch"""


def spec_of(array):
    return TensorSpec(DTYPE_NAMES[array.dtype], array.shape, tuple(reversed(range(array.ndim))))


def scale(value, dtype):
    """A constant of the type that cuBLAS scales `dtype` by."""
    name = {"f64": "f64", "c64": "complex64", "c128": "complex128"}.get(dtype, "f32")
    return f"{name}({value.real:e}, {value.imag:e})" if dtype[0] == "c" else f"{name}({value.real:e})"


def random(dtype, *shape, seed=0):
    parts = np.random.default_rng([seed, *shape]).standard_normal((2, *shape))
    return np.asarray(parts[0] + 1j * parts[1] if dtype[0] == "c" else parts[0]).astype(DTYPES[dtype])


def nans(dtype, *shape):
    return np.full(shape, np.nan, DTYPES[dtype])


def exact(array):
    return array.astype(np.complex128 if array.dtype.kind == "c" else np.float64)


def assert_close(actual, expected, dtype, slack=1):
    tolerance = slack * TOLERANCES[dtype]
    assert actual.shape == expected.shape
    largest = np.abs(expected).max(initial=0)
    np.testing.assert_allclose(exact(actual), expected, rtol=tolerance, atol=tolerance * largest, equal_nan=False)
