"""Compiles a module to a bundle. The names that are exported here are all that the rest of hlod uses."""

from hlod_compiler import frontends
from hlod_compiler.kernel_cache import KernelCache
from hlod_compiler.options import Limits, Options
from hlod_compiler.pipeline import Compiled, Prepared, build, compile_variant, lower, prepare, warm_up
from hlod_compiler.tunable import TunableKernel
from hlod_compiler.versions import fingerprint

__all__ = [
    "Compiled",
    "KernelCache",
    "Limits",
    "Options",
    "Prepared",
    "TunableKernel",
    "build",
    "compile_variant",
    "fingerprint",
    "frontends",
    "lower",
    "prepare",
    "warm_up",
]
