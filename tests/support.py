"""Compiles and runs modules in this process, and compares the results with JAX's."""

import os
from functools import cache

import numpy as np

import hlod_compiler
from hlod_compiler import Options
from hlod_compiler.stages import STAGES
from hlod_runtime import Executable, open_device

os.environ.setdefault("JAX_PLATFORMS", "cpu")

device_named = cache(open_device)


def compile_bundle(text, target="host", **options):
    return hlod_compiler.build(hlod_compiler.prepare(text, Options(target, verify_passes=True, **options))).bundle


def lower(text, stage, target="sm_90", **options):
    return hlod_compiler.lower(text, stage, Options(target, verify_passes=True, **options))


def executable(text, device="host", **options):
    opened = device_named(device)
    return Executable(compile_bundle(text, opened.target, **{"precision": "highest", **options}), opened)


def run(text, inputs=(), device="host", **options):
    """The module's results, as a list of arrays."""
    return list(executable(text, device, **options).run([np.asarray(x) for x in inputs]).outputs)


def hlo_of(function, *args, **jit_options):
    """The text that a user of JAX sends."""
    import jax

    traced = jax.jit(function, keep_unused=True, **jit_options).trace(*args)
    return traced.lower(lowering_platforms=("cuda",)).as_text("hlo")


def launched(text, target="sm_90"):
    """The first schedule of each launch. No kernel's code is written."""
    compilation = hlod_compiler.prepare(text, Options(target)).compilation
    for stage in ("hlo", "lmhlo", "gpu"):
        STAGES[stage].run(compilation)
    kernels = {kernel.name: kernel for kernel in compilation.kernels}
    launches = [op for op in compilation.mlir.walk() if op.name == "gpu.launch_func"]
    return [kernels[op.attrs["kernel"].name].schedules[0] for op in launches]


def spec(*shape, dtype=np.float32):
    import jax

    return jax.ShapeDtypeStruct(shape, dtype)


def assert_same(actual, expected, rtol=1e-5, atol=1e-5):
    assert [(x.dtype, x.shape) for x in actual] == [(x.dtype, x.shape) for x in expected]
    for got, wanted in zip(actual, expected, strict=True):
        if "int" in wanted.dtype.name or wanted.dtype == bool:
            np.testing.assert_array_equal(got, wanted)
        else:
            np.testing.assert_allclose(got.astype(np.complex128), wanted.astype(np.complex128), rtol, atol)


def agrees_with_jax(function, *args, device="host", rtol=1e-5, atol=1e-5, **options):
    import jax

    with jax.default_device(jax.devices("cpu")[0]):
        expected = [np.asarray(x) for x in jax.tree.leaves(jax.jit(function)(*args))]
    assert_same(run(hlo_of(function, *args), jax.tree.leaves(args), device, **options), expected, rtol, atol)


def normal(*shape, dtype=np.float32, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)
