"""What the kernel cache saves, and that it never changes a bundle."""

import jax.numpy as jnp
import pytest

import hlod_compiler
from benchmarks.compiling import KernelCache
from hlod_compiler import backends, kernel_cache, kernel_code
from hlod_compiler.kernels import Kernel
from tests.support import hlo_of, spec


class CountingCache(KernelCache):
    reads = writes = 0

    def get_many(self, keys):
        self.reads += 1
        return super().get_many(keys)

    def put_many(self, kernels):
        self.writes += 1
        super().put_many(kernels)


def bundle(cache, last=jnp.tanh, target="sm_90"):
    text = hlo_of(lambda x, w: last(jnp.exp(x) @ w), spec(32, 32), spec(32, 32))
    return hlod_compiler.build(hlod_compiler.prepare(text, hlod_compiler.Options(target)), cache).bundle.to_bytes()


@pytest.fixture
def work(monkeypatch):
    """Lists the kernels whose code is written, and those that go to LLVM."""
    done, write, add = {"written": [], "compiled": []}, Kernel.function, backends.CodeGenerator.add
    monkeypatch.setattr(Kernel, "function", lambda kernel: done["written"].append(kernel.opcode) or write(kernel))
    monkeypatch.setattr(backends.CodeGenerator, "add", lambda *given: done["compiled"].append(given[1]) or add(*given))

    def taken():
        counts = tuple(len(each) for each in done.values())
        for each in done.values():
            each.clear()
        return counts

    return taken


@pytest.mark.parametrize("target", ["host", "sm_90"])
def test_an_edit_compiles_only_the_kernel_that_it_touches(work, target):
    bundle(cache := CountingCache(), target=target)
    assert (work(), cache.reads, cache.writes) == ((2, 2), 1, 1)
    edited = bundle(cache, jnp.log, target)
    assert (work(), cache.reads, cache.writes) == ((1, 1), 2, 2)
    assert bundle(cache, jnp.log, target) == edited
    assert (work(), cache.reads, cache.writes) == ((0, 0), 3, 2)
    assert bundle(None, jnp.log, target) == edited


def test_a_release_keeps_the_kernels_that_it_does_not_change(work, monkeypatch):
    fresh = bundle(cache := KernelCache())
    work()
    monkeypatch.setattr(kernel_code, "compiler_version", lambda: "next")
    assert (bundle(cache), work()) == (fresh, (2, 0))
    assert (bundle(cache), work()) == (fresh, (0, 0))


def test_a_release_compiles_again_the_kernels_that_it_changes(work, monkeypatch):
    old, llvm_ir = bundle(cache := KernelCache()), backends.llvm_ir
    work()
    with monkeypatch.context() as release:
        release.setattr(kernel_code, "compiler_version", lambda: "next")
        release.setattr(backends, "llvm_ir", lambda *given: llvm_ir(*given).replace("__nv_tanhf", "__nv_sinhf"))
        new = bundle(cache)
        assert work() == (2, 1)
        assert old != new == bundle(None)
    assert bundle(cache) == old  # as in a fleet that runs both releases


def test_another_back_end_shares_no_kernel(work, monkeypatch):
    bundle(cache := KernelCache())
    monkeypatch.setattr(kernel_cache, "backend_fingerprint", lambda target: {"ptxas": "next"})
    bundle(cache)
    assert (work(), len(cache)) == ((4, 4), 4)


@pytest.mark.parametrize("kept", [slice(-9), slice(20), slice(0)])
def test_a_damaged_kernel_is_compiled_again(kept):
    fresh = bundle(cache := KernelCache(), target="host")
    damaged = KernelCache({key: data[kept] for key, data in cache.items()})
    assert (bundle(damaged, target="host"), damaged) == (fresh, cache)
