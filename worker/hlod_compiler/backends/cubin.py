"""Assembles PTX to a cubin, with ptxas.

nvJitLink would save starting a process, but it makes relocatable code, for which ptxas stops weighing registers
against occupancy: a column reduction that takes 40 registers here takes 255 there.
"""

import re
import subprocess

from hlod_compiler.backends import toolkit
from hlod_runtime.bundle import KernelInfo

# A third of a small kernel's time goes on page faults, unless malloc takes its memory in huge pages.
_ENVIRONMENT = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1:glibc.malloc.top_pad=16777216"}
_THROUGH_PIPES = ("--output-file=/dev/stdout", "/dev/stdin")  # given `-`, it would copy its input to /tmp
_MOST_REGISTERS = 255
_RESOURCES = (r"Used (\d+) registers", r"(\d+) bytes smem", r"(\d+) bytes spill stores")


class AssemblyError(Exception):
    """ptxas refused a kernel, which is the compiler's own fault."""


def assemble(name: str, ptx: str, target: str) -> tuple[bytes, KernelInfo]:
    """Returns a kernel's cubin and its use of resources.

    ptxas may spill a few registers to fit one more block on a multiprocessor. It is then run again, and told that one
    block is enough.
    """
    image, info = _run_ptxas(name, ptx, target)
    if info.spill_bytes and info.registers < _MOST_REGISTERS:
        retried = _run_ptxas(name, ptx, target, "--minnctapersm=1")
        return retried if retried[1].spill_bytes < info.spill_bytes else (image, info)
    return image, info


def _run_ptxas(name: str, ptx: str, target: str, *options: str) -> tuple[bytes, KernelInfo]:
    command = [str(toolkit.path(toolkit.PTXAS)), "--verbose", f"--gpu-name={target}", *options, *_THROUGH_PIPES]
    done = subprocess.run(command, input=ptx.encode(), capture_output=True, env=_ENVIRONMENT)
    log = done.stderr.decode(errors="replace").strip()
    if done.returncode:
        raise AssemblyError(f"ptxas ended with status {done.returncode} for {name} on {target}: {log}")
    return done.stdout, KernelInfo(name, *(sum(map(int, re.findall(pattern, log))) for pattern in _RESOURCES))
