"""The native half of the emulator. A process has one, and it runs one launch at a time."""

import ctypes
import mmap
import threading
from collections.abc import Mapping
from functools import cache, lru_cache
from importlib.resources import files
from typing import Any, NamedTuple

import llvmlite.binding as llvm
import numpy as np

from hlod_runtime.bundle import BadBundle
from hlod_runtime.devices.emulator.instrument import BUILTINS, ENTRY, Instrumented, instrument
from hlod_runtime.devices.host import linker, native
from hlod_runtime.errors import DeviceUnavailable
from hlod_runtime.tensors import Array
from hlod_targets import gpu_targets

MOST_THREADS = 1024
_FIBER_STACK, _SCHEDULER_STACK = 256 << 10, 8 << 20  # a kernel that needs no fibers runs on the scheduler's
_SOURCES = ("scheduler.ll", "copies.ll", "builtins.ll", "matrices.ll")
_COPY_WORDS = 5  # of a record in copies.ll
_ANONYMOUS = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
_CPU_FEATURES = ("f16c", "fma")
_FUNCTIONS = (*BUILTINS, "emulator_rsqrt", "emulator_rsqrtf", "__truncsfbf2")
_VARIABLES = (
    "kernel regions blocks threads first_turn end_turn cooperative shared_bytes stack_tops trace trace_end "
    "fault fault_site fault_detail checked_region block thread shared shadow copies"
)

lock = threading.RLock()


class LoadedKernel(NamedTuple):
    name: str
    code: Instrumented
    function: native.Function


class Machine:
    """The .ll files of this package, loaded. Its items are their global variables."""

    def __init__(self) -> None:
        if missing := set(_CPU_FEATURES) - native.features():
            raise DeviceUnavailable(f"the emulator needs an x86-64 CPU with {' and '.join(sorted(missing))}")
        llvm.initialize_native_asmparser()
        self._quick_target = _target_machine(0)  # a kernel takes longer to optimise than a test takes to run it
        source = "".join(files(__package__).joinpath(name).read_text() for name in _SOURCES)
        image = _compile(source, _target_machine(2), inline=True)
        self._library = linker.link(image, "launch", *_FUNCTIONS, *_VARIABLES.split())
        self._variables = {name: ctypes.c_int64.from_address(self._library[name]) for name in _VARIABLES.split()}
        self._launch = ctypes.CFUNCTYPE(None)(self._library["launch"])
        self._stacks, self._stack_tops = _map_stacks()
        self._variables["stack_tops"].value = self._stack_tops.ctypes.data
        most = max(target.shared_bytes for target in gpu_targets())
        sizes = {"shared": most, "shadow": most * 16, "copies": most // 16 * _COPY_WORDS * 8}
        self._tables = {name: mmap.mmap(-1, size, _ANONYMOUS) for name, size in sizes.items()}
        for name, table in self._tables.items():
            self._variables[name].value = _address_of(table)

    def __getitem__(self, name: str) -> int:
        return self._variables[name].value

    def run(self, settings: Mapping[str, int]) -> None:
        """Runs a launch. The caller holds `lock` until it has read what it wants of the outcome."""
        for name, value in settings.items():
            self._variables[name].value = value
        self._launch()

    def load(self, name: str, text: str) -> LoadedKernel:
        code = instrument(name, text)
        try:
            imports = {symbol: self._library[symbol] for symbol in _FUNCTIONS}
            library = linker.link(_compile(code.text, self._quick_target), ENTRY, **imports)
        except RuntimeError as error:
            raise BadBundle(f"the LLVM IR of {name} does not load: {error}") from error
        return LoadedKernel(name, code, native.Function(library[ENTRY], library))


@cache
def the_machine() -> Machine:
    """Returns the process's one emulated machine. The caller must hold `lock`."""
    return Machine()


@lru_cache(1024)
def load_kernel(name: str, text: str) -> LoadedKernel:
    with lock:
        return the_machine().load(name, text)


def _target_machine(level: int) -> Any:
    """Returns LLVM's target for a plainer CPU than this one.

    AVX-512's bf16 conversion flushes subnormal numbers, and a GPU's does not.
    """
    features = ",".join(f"+{feature}" for feature in _CPU_FEATURES)
    return llvm.Target.from_default_triple().create_target_machine("x86-64", features, level, "pic", "small")


def _compile(text: str, target_machine: Any, inline: bool = False) -> bytes:
    with llvm.create_context() as context, llvm.parse_assembly(text, context) as module:
        module.triple = target_machine.triple
        module.verify()
        if inline:
            passes = llvm.create_new_module_pass_manager()
            passes.add_always_inliner_pass()
            passes.run(module, llvm.create_pass_builder(target_machine, llvm.create_pipeline_tuning_options()))
        return bytes(target_machine.emit_object(module))


def _address_of(memory: mmap.mmap) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(memory))


def _map_stacks() -> tuple[mmap.mmap, Array]:
    """Maps the threads' stacks, each with a guard page at its low end.

    Their tops are staggered, or they would all share one set of the cache.
    """
    sizes = np.array([*[_FIBER_STACK] * MOST_THREADS, _SCHEDULER_STACK])
    memory = mmap.mmap(-1, int(sizes.sum()), _ANONYMOUS)
    ends = _address_of(memory) + sizes.cumsum()
    protect = ctypes.CDLL(None).mprotect
    for start in ends - sizes:
        protect(ctypes.c_void_p(int(start)), ctypes.c_size_t(mmap.PAGESIZE), 0)
    return memory, ends - np.arange(len(sizes)) * 320 % mmap.PAGESIZE
