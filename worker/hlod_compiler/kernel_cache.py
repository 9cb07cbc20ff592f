"""Keeps compiled kernels for later modules, and for later releases of the compiler.

A kernel's key has its digest and the versions of the back end, but not the compiler's own. The entry says which
compiler wrote it, and of what LLVM IR. The same compiler takes the entry as it is. Another one first writes the
kernel's LLVM IR, which is the cheap part, and takes the entry if that has not changed.
"""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple, Protocol

from hlod_compiler.backends import CompiledKernel
from hlod_compiler.kernels import Kernel
from hlod_compiler.versions import backend_fingerprint
from hlod_targets import Target


class KernelCache(Protocol):
    """A store of compiled kernels, whose keys are 64 hex digits."""

    def get_many(self, keys: Sequence[str], /) -> Mapping[str, bytes]:
        """Returns those of the kernels that the store has."""

    def put_many(self, kernels: Mapping[str, bytes], /) -> None:
        """Stores the kernels, in place of any that have the same keys."""


class Entry(NamedTuple):
    compiler: str  # its version
    llvm_digest: str
    kernel: CompiledKernel


def read(cache: KernelCache, kernels: Iterable[Kernel], target: Target) -> dict[str, Entry]:
    """Gives the kernels' entries by their names. A damaged one is left out."""
    names, entries = {_key(kernel, target): kernel.name for kernel in kernels}, {}
    for key, data in cache.get_many(list(names)).items():
        with suppress(ValueError):
            compiler, llvm_digest, kernel = data.split(b" ", 2)
            entries[names[key]] = Entry(compiler.decode(), llvm_digest.decode(), CompiledKernel.from_bytes(kernel))
    return entries


def write(cache: KernelCache, entries: Iterable[tuple[Kernel, Entry]], target: Target) -> None:
    stored = {
        _key(kernel, target): f"{entry.compiler} {entry.llvm_digest} ".encode() + entry.kernel.to_bytes()
        for kernel, entry in entries
    }
    if stored:
        cache.put_many(stored)


def _key(kernel: Kernel, target: Target) -> str:
    return hashlib.sha256(f"{kernel.digest} {backend_fingerprint(target.name)}".encode()).hexdigest()
