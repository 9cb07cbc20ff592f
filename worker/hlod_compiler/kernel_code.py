"""Takes each kernel to machine code once. A later module, or an edit of this one, pays only for new kernels."""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from hlod_compiler import backends, kernel_cache
from hlod_compiler.backends import CodeGenerator, CompiledKernel
from hlod_compiler.kernel_cache import Entry, KernelCache
from hlod_compiler.kernels import Kernel
from hlod_compiler.versions import compiler_version
from hlod_targets import Target


class KernelCode:
    """The machine code of some kernels, by their names. It is made in the background between `start` and `finish`."""

    def __init__(self, target: Target, cache: KernelCache | None, generator: CodeGenerator) -> None:
        self._target, self._cache, self._generator = target, cache, generator
        self._kernels: dict[str, Kernel] = {}
        self._compiled: dict[str, CompiledKernel] = {}
        self._llvm_digests: dict[str, str] = {}  # of the kernels that the cache lacks, or has from another compiler

    def start(self, kernels: Sequence[Kernel]) -> None:
        """Writes the LLVM IR of each kernel that the cache cannot vouch for, and hands it on at once."""
        self._kernels = {kernel.name: kernel for kernel in kernels}
        entries = {} if self._cache is None else kernel_cache.read(self._cache, kernels, self._target)
        for name, kernel in self._kernels.items():
            if (entry := entries.get(name)) and entry.compiler == compiler_version():
                self._compiled[name] = entry.kernel
                continue
            text = backends.llvm_ir(kernel.function(), self._target)
            self._llvm_digests[name] = hashlib.sha256(text.encode()).hexdigest()
            if entry and entry.llvm_digest == self._llvm_digests[name]:
                self._compiled[name] = entry.kernel
            else:
                self._generator.add(name, text)
        self._generator.close_batch()

    def wait_for_llvm(self) -> None:
        self._generator.wait_for_llvm()

    def finish(self) -> None:
        self._compiled |= {kernel.info.name: kernel for kernel in self._generator.kernels()}
        if self._cache is not None:
            entries = (
                (self._kernels[name], Entry(compiler_version(), digest, self._compiled[name]))
                for name, digest in self._llvm_digests.items()
            )
            kernel_cache.write(self._cache, entries, self._target)

    def compiled(self) -> list[CompiledKernel]:
        return [self._compiled[name] for name in self._kernels]


@contextmanager
def machine_code(target: Target, cache: KernelCache | None) -> Iterator[KernelCode]:
    """Gives a `KernelCode`, whose work in the background does not outlast the block."""
    with CodeGenerator(target) as generator:
        yield KernelCode(target, cache, generator)
