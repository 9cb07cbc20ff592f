"""Takes each kernel to machine code once. A later module, or an edit of this one, pays only for new kernels."""

import hashlib
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from typing import Protocol

from hlod_compiler import backends
from hlod_compiler.backends import CompiledKernel
from hlod_compiler.kernels import Kernel
from hlod_ir.core import Op
from hlod_targets import Target


class KernelCache(Protocol):
    """A store of compiled kernels, whose keys are 64 hex digits."""

    def get_many(self, keys: Sequence[str], /) -> Mapping[str, bytes]:
        """Returns those of the kernels that the store has."""

    def put_many(self, kernels: Mapping[str, bytes], /) -> None: ...


class KernelCode:
    """The code of some kernels at each stage, by their names. A kernel that the cache has skips all the stages."""

    def __init__(self, target: Target) -> None:
        self.functions: list[Op] = []
        self.llvm: dict[str, str] = {}
        self.ptx: dict[str, str] = {}
        self._target = target
        self._cache: KernelCache | None = None
        self._versions: Mapping[str, str] | None = None  # None while the code is only to be printed
        self._keys: dict[str, str] = {}
        self._assembling: list[Future[CompiledKernel]] = []
        self._compiled: dict[str, CompiledKernel] = {}

    def enable_machine_code(self, cache: KernelCache | None, versions: Mapping[str, str]) -> None:
        """Asks for machine code, and not just text to print.

        `versions` names all that the code depends on besides the kernel.
        """
        self._cache, self._versions = cache, versions

    def emit(self, kernels: Sequence[Kernel]) -> None:
        for kernel in kernels:
            self._keys[kernel.name] = hashlib.sha256(f"{kernel.digest} {self._versions}".encode()).hexdigest()
        found = {} if self._cache is None else self._cache.get_many([self._keys[kernel.name] for kernel in kernels])
        for kernel in kernels:
            if data := found.get(self._keys[kernel.name]):
                with suppress(ValueError):  # a damaged one is compiled again
                    self._compiled[kernel.name] = CompiledKernel.from_bytes(data)
        self.functions = [kernel.function() for kernel in kernels if kernel.name not in self._compiled]

    def translate(self) -> None:
        self.llvm = {each.attrs["sym_name"]: backends.llvm_ir(each, self._target) for each in self.functions}

    def generate_ptx(self) -> None:
        """Makes each kernel's PTX.

        ptxas starts on each kernel at once, on another thread, while LLVM works on the next.
        """
        for name, text in self.llvm.items():
            self.ptx[name] = backends.ptx(text, self._target)
            if self._versions is not None:
                self._assembling.append(backends.start_assembling(name, text, self.ptx[name], self._target))

    def collect_cubins(self) -> None:
        self._keep([assembling.result() for assembling in self._assembling])

    def generate_objects(self) -> None:
        self._keep([backends.host_kernel(name, text) for name, text in self.llvm.items()])

    def compiled(self) -> list[CompiledKernel]:
        return [self._compiled[name] for name in self._keys]

    def compile(self, kernels: Sequence[Kernel]) -> list[CompiledKernel]:
        """Runs all the stages, for kernels that belong to no module."""
        self.emit(list({kernel.name: kernel for kernel in kernels}.values()))
        self._keep([backends.compile_kernel(function, self._target) for function in self.functions])
        return self.compiled()

    def _keep(self, kernels: Sequence[CompiledKernel]) -> None:
        self._compiled.update((kernel.info.name, kernel) for kernel in kernels)
        if self._cache is not None:
            self._cache.put_many({self._keys[kernel.info.name]: kernel.to_bytes() for kernel in kernels})
