"""Loads object files into this process, and gives back all their memory when they are freed."""

import ctypes
import gc
import threading
import weakref
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite.binding as llvm

from hlod_runtime.errors import TooMuchCode

# llvmlite unloads a library's code, but its tables stay until the whole JIT is freed. So a JIT takes only so many.
_LINKS_A_JIT = 64
_MAPPINGS_A_LIBRARY = 4  # code, constants and variables, and one more to leave some for the rest of the process
_USUAL_MOST_MAPPINGS = 65530


class Library:
    """A loaded object file. Its items are the addresses of its exports."""

    def __init__(self, addresses: Mapping[str, int]) -> None:
        self._addresses = addresses

    def __getitem__(self, name: str) -> int:
        return self._addresses[name]


class _Linker:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._jit: Any = None
        self._links = 0
        self.loaded: weakref.WeakSet[Library] = weakref.WeakSet()

    def link(self, builder: Any, exports: tuple[str, ...]) -> Library:
        with self._lock:
            self._check_room()
            if self._links % _LINKS_A_JIT == 0:
                # JITLink keeps an object's sections together. The default maps each apart, and aborts past 2 GiB.
                self._jit = llvm.create_lljit_compiler(use_jit_link=True)
            self._links += 1
            tracker = builder.link(self._jit, f"library{self._links}")
            library = Library({name: tracker[name] for name in exports})
            weakref.finalize(library, _unload, tracker, self._jit).atexit = False
            self.loaded.add(library)
            return library

    def _check_room(self) -> None:
        """Refuses a library before the process runs out of mappings, since LLVM would then abort it."""
        if len(self.loaded) >= most_libraries():
            gc.collect()
        if len(self.loaded) >= most_libraries():
            raise TooMuchCode(f"a process can load {most_libraries():,} kernels; vm.max_map_count sets that limit")


_linker = _Linker()


def link(image: bytes, *exports: str, **imports: int) -> Library:
    """Loads an object file, which may call the C and maths libraries. It is unloaded when the result is freed."""
    initialize()
    builder = llvm.JITLibraryBuilder().add_object_img(image).add_current_process()
    for name in exports:
        builder.export_symbol(name)
    for name, address in imports.items():
        builder.import_symbol(name, address)
    return _linker.link(builder, exports)


@cache
def most_libraries() -> int:
    with suppress(OSError, ValueError):
        return int(Path("/proc/sys/vm/max_map_count").read_text()) // _MAPPINGS_A_LIBRARY
    return _USUAL_MOST_MAPPINGS // _MAPPINGS_A_LIBRARY


@cache
def initialize() -> None:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    ctypes.CDLL("libm.so.6", ctypes.RTLD_GLOBAL)
    load_vector_maths()


@cache
def load_vector_maths() -> bool:
    try:
        library = ctypes.CDLL("libmvec.so.1", ctypes.RTLD_GLOBAL)
    except OSError:
        return False
    return hasattr(library, "_ZGVbN4v_tanhf")  # before glibc 2.35 it had few of the functions


def _unload(tracker: Any, jit: Any) -> None:
    """Frees a library's code. The JIT is an argument so that it lives until then."""
    tracker.close()
