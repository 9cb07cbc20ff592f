"""Runs the gpu stage, in which LMHLO's fusions become launches of kernels in the gpu dialect."""

from hlod_compiler.kernels.function import Kernel
from hlod_compiler.kernels.launches import add_gpu_module, launch_kernels

__all__ = ["Kernel", "add_gpu_module", "launch_kernels"]
