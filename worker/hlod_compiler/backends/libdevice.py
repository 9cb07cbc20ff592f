"""Links NVIDIA's maths library.

Linking all of it costs more than compiling a kernel, so it is cut up once a process.
"""

import re
from collections.abc import Collection
from functools import cache
from typing import Any

import llvmlite.binding as llvm

from hlod_compiler.backends import machine, toolkit
from hlod_compiler.backends.translator import LIBRARY_FUNCTIONS
from hlod_targets import gpu_targets

TRIPLE = "nvptx64-nvidia-cuda"
PREFIX = "__nv_"
_FUNCTIONS = frozenset(f"{PREFIX}{name}{suffix}" for name in LIBRARY_FUNCTIONS for suffix in ("f", ""))
_DECLARED = re.compile(rf"\ndeclare \w+ @({PREFIX}\w+)")
_COMMON = ("expf", "logf", "log1pf", "tanhf", "rsqrtf", "erff", "powf", "sinf", "cosf")


def link(module: Any, context: Any, text: str) -> None:
    """Gives the module, which was parsed from this text, the bodies of the functions that it calls."""
    names = _DECLARED.findall(text)
    for name in names:
        module.link_in(llvm.parse_bitcode(_function(name), context))
        module.get_function(name).linkage = "internal"
    if names:
        machine.run_passes(module, _oldest_target(), "always_inliner")


def prepare_common_functions() -> None:
    """Prepares the most used functions ahead of time. The others take some 20 ms each when they are first met."""
    for name in _COMMON:
        _function(PREFIX + name)


@cache
def _function(name: str) -> bytes:
    """Returns the bitcode of one function and of what it calls. It is optimised here, so that kernels need not be."""
    with machine.parsed(_used_part()) as (module, _):
        _keep_only(module, [name])
        machine.optimise(module, _oldest_target())
        return bytes(module.as_bitcode())


@cache
def _used_part() -> bytes:
    llvm.set_option("hlod", "-nvvm-reflect-add=__CUDA_PREC_SQRT=1")  # as nvcc has it; __CUDA_FTZ is off already
    with machine.parsed(toolkit.path(toolkit.LIBDEVICE).read_bytes()) as (module, _):
        module.triple, module.data_layout = TRIPLE, str(_oldest_target().target_data)
        _keep_only(module, _FUNCTIONS)
        return bytes(module.as_bitcode())


def _keep_only(module: Any, names: Collection[str]) -> None:
    for function in module.functions:
        if not function.is_declaration and function.name not in names:
            function.linkage = "internal"
    machine.run_passes(module, _oldest_target(), "global_dead_code_eliminate")


@cache
def _oldest_target() -> Any:
    return machine.target(TRIPLE).create_target_machine(cpu=gpu_targets()[0].architecture)
