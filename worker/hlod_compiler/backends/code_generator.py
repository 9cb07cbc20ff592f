"""Takes LLVM IR to machine code in the background, while the compiler's Python goes on.

LLVM has one thread, since llvmlite admits one at a time. Its PTX collects in a batch, which goes to ptxas when it is
large enough to be worth a process. How kernels fall into batches changes none of their bytes.
"""

import os
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import Self

from hlod_compiler.backends import nvptx, ptxas, x86
from hlod_compiler.backends.compiled import CompiledKernel
from hlod_runtime.bundle import KernelInfo
from hlod_targets import Target

_BATCH_BYTES = 96 << 10  # of PTX: some thirty times the work of starting ptxas
_MOST_ASSEMBLERS = 4  # LLVM cannot feed more


class CodeGenerator:
    def __init__(self, target: Target) -> None:
        self._target = target
        self._llvm = ThreadPoolExecutor(1, "hlod-llvm")
        self._assemblers = ThreadPoolExecutor(min(_MOST_ASSEMBLERS, len(os.sched_getaffinity(0))), "hlod-ptxas")
        self._generating: list[Future[None]] = []
        # Only LLVM's thread changes these.
        self._batch: dict[str, tuple[str, str]] = {}  # each kernel's LLVM IR and PTX
        self._assembling: list[Future[list[CompiledKernel]]] = []
        self._objects: list[CompiledKernel] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for threads in (self._llvm, self._assemblers):
            threads.shutdown(cancel_futures=True)

    def add(self, name: str, llvm_text: str) -> None:
        generate = self._generate_object if self._target.is_host else self._generate_ptx
        self._generating.append(self._llvm.submit(generate, name, llvm_text))

    def close_batch(self) -> None:
        """Has the last kernels assembled, however few they are."""
        self._generating.append(self._llvm.submit(self._start_last_batches))

    def wait_for_llvm(self) -> None:
        for generating in self._generating:
            generating.result()

    def kernels(self) -> list[CompiledKernel]:
        """Waits for all the kernels that were added before `close_batch`."""
        self.wait_for_llvm()
        return self._objects + [kernel for assembling in self._assembling for kernel in assembling.result()]

    def _generate_object(self, name: str, text: str) -> None:
        files = {f"kernels/{name}.o": x86.compile_object(text, x86.this_cpu())}
        self._objects.append(CompiledKernel(KernelInfo(name), files))

    def _generate_ptx(self, name: str, text: str) -> None:
        ptx = nvptx.compile_ptx(text, self._target.architecture)
        if not ptxas.can_join(ptx, self._target):
            self._assembling.append(self._assemblers.submit(self._assemble, {name: (text, ptx)}))
            return
        self._batch[name] = text, ptx
        if self._batch_bytes() >= _BATCH_BYTES:
            self._start_batch()

    def _batch_bytes(self) -> int:
        return sum(len(ptx) for _, ptx in self._batch.values())

    def _start_last_batches(self) -> None:
        """Halves what is left if that is worth a second process, since nothing else would keep a second core busy."""
        if self._batch_bytes() >= _BATCH_BYTES // 2 and len(self._batch) > 1:
            half = {name: self._batch.pop(name) for name in list(self._batch)[::2]}
            self._assembling.append(self._assemblers.submit(self._assemble, half))
        self._start_batch()

    def _start_batch(self) -> None:
        batch, self._batch = self._batch, {}
        if batch:
            self._assembling.append(self._assemblers.submit(self._assemble, batch))

    def _assemble(self, batch: dict[str, tuple[str, str]]) -> list[CompiledKernel]:
        assembled, kernels = ptxas.assemble({name: ptx for name, (_, ptx) in batch.items()}, self._target), []
        for name, (text, ptx) in batch.items():
            image, info = assembled[name]
            info = replace(info, shared_bytes=info.shared_bytes + nvptx.dynamic_shared_bytes(text))
            files = {"cubin": image, "ptx": ptx.encode(), "ll": text.encode()}
            kernels.append(CompiledKernel(info, {f"kernels/{name}.{suffix}": data for suffix, data in files.items()}))
        return kernels
