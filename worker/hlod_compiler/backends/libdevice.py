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

TRIPLE = "nvptx64-nvidia-cuda"
PREFIX = "__nv_"
_OLDEST = "sm_80"  # named here, since a cached kernel's key covers this source and not the list of targets
_FUNCTIONS = frozenset(f"{PREFIX}{name}{suffix}" for name in LIBRARY_FUNCTIONS for suffix in ("f", ""))
_DECLARED = re.compile(rf"\ndeclare \w+ @({PREFIX}\w+)")
_COMMON = ("expf", "logf", "log1pf", "tanhf", "rsqrtf", "erff", "powf", "sinf", "cosf")
_PERIODIC = [PREFIX + name for name in ("sinf", "cosf", "tanf")]
# Reducing a huge angle takes six times the code of all the rest, which a kernel would otherwise have for each lane. The
# test is libdevice's own, so the optimiser drops that code from the first branch. Both give the same result.
_WITH_A_CALL_FOR_HUGE_ANGLES = """
define float @{name}(float %x) alwaysinline {{
  %size = call float @llvm.nvvm.fabs.f32(float %x)
  %is_usual = fcmp ult float %size, 105615.0
  br i1 %is_usual, label %usual, label %huge
usual:
  %inlined = call float @{name}_inline(float %x)
  ret float %inlined
huge:
  %called = call float @{name}_huge(float %x)
  ret float %called
}}
define float @{name}_huge(float %x) noinline cold {{
  %y = call float @{name}_inline(float %x)
  ret float %y
}}
declare float @{name}_inline(float)
declare float @llvm.nvvm.fabs.f32(float)
"""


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
    with machine.parsed(_used_part()) as (module, context):
        if name in _PERIODIC:
            module.get_function(name).name = f"{name}_inline"
            module.link_in(llvm.parse_assembly(_WITH_A_CALL_FOR_HUGE_ANGLES.format(name=name), context))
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
    return machine.target(TRIPLE).create_target_machine(cpu=_OLDEST)
