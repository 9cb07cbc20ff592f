"""The shared memory that a schedule states reaches its launch, even when the kernel comes from the cache."""

import numpy as np

import hlod_compiler
from benchmarks.compiling import KernelCache
from hlod_compiler import Options
from hlod_compiler.kernels.function import Kernel
from hlod_compiler.kernels.schedules.transpose import TiledTranspose
from hlod_runtime import Executable
from tests.backends.kernels import device_named

TRANSPOSE = """
HloModule m
ENTRY main {
  x = f32[64,96] parameter(0)
  ROOT y = f32[96,64] transpose(x), dimensions={1,0}
}"""


def test_from_a_schedule_to_the_device(gpu, monkeypatch):
    device, cache, x = device_named(gpu), KernelCache(), np.arange(64 * 96, dtype=np.float32).reshape(64, 96)

    def build():
        return hlod_compiler.build(hlod_compiler.prepare(TRANSPOSE, Options(device.target)), cache)

    monkeypatch.setattr(TiledTranspose, "shared_bytes", 80_000, raising=False)
    fresh = build()
    monkeypatch.delattr(Kernel, "function")
    cached = build()
    assert (cached.bundle.program, cached.bundle.files) == (fresh.bundle.program, fresh.bundle.files)
    assert [kernel.shared_bytes for kernel in cached.bundle.manifest.kernels] == [80_000]
    np.testing.assert_array_equal(Executable(cached.bundle, device).run([x]).outputs[0], x.T)


def test_a_tuner_is_told_it(monkeypatch):
    monkeypatch.setattr(TiledTranspose, "shared_bytes", 80_000, raising=False)
    (kernel,) = hlod_compiler.build(hlod_compiler.prepare(TRANSPOSE, Options("sm_90"))).tunable
    assert [launch.shared_bytes for launch in kernel.variant(kernel.configs[1]).launches] == [80_000]
