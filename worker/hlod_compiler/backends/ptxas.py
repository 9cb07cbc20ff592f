"""Assembles PTX to cubins, with ptxas.

Starting ptxas costs as much as assembling two usual kernels, so kernels are joined in one file, and its cubin is split.
nvJitLink would save the process too, but it makes relocatable code, for which ptxas stops weighing registers against
occupancy: a column reduction that takes 40 registers here takes 255 there.
"""

import re
import subprocess
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from hlod_compiler.backends import cubin, toolkit
from hlod_runtime.bundle import KernelInfo
from hlod_targets import Target

# A third of a small kernel's time goes on page faults, unless malloc takes its memory in huge pages.
_ENVIRONMENT = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1:glibc.malloc.top_pad=16777216"}
_THROUGH_PIPES = ("--output-file=/dev/stdout", "/dev/stdin")  # given `-`, it would copy its input to /tmp
_MOST_REGISTERS = 255
_RESOURCES = (r"Used (\d+) registers", r"(\d+) bytes smem", r"(\d+) bytes spill stores")
_REPORT_START = re.compile(r"Compiling entry function '(\w+)'")
_END_OF_HEADER = ".address_size 64\n"
# A variable or a function outside the kernel, such as a sine's table or dynamic shared memory.
_DECLARATION = re.compile(r"\n\.(?!visible \.entry |reqntid |minnctapersm )")


class AssemblyError(Exception):
    """ptxas refused a kernel, which is the compiler's own fault."""


class Assembled(NamedTuple):
    cubin: bytes
    info: KernelInfo


def can_join(ptx: str, target: Target) -> bool:
    """Says whether a kernel can share a run of ptxas with others."""
    return target.capability <= cubin.MOST_CAPABILITY and not _DECLARATION.search(ptx, ptx.index(_END_OF_HEADER))


def assemble(kernels: Mapping[str, str], target: Target) -> dict[str, Assembled]:
    """Assembles each kernel's PTX, by its name. What a kernel gets does not depend on the others."""
    assembled, by_header = {}, defaultdict[str, dict[str, str]](dict)
    for name, ptx in kernels.items():
        if can_join(ptx, target):
            header, _, body = ptx.partition(_END_OF_HEADER)
            by_header[header][name] = body
        else:
            assembled[name] = assemble_alone(name, ptx, target)
    for header, bodies in by_header.items():
        image, infos = _run(header + _END_OF_HEADER + "".join(bodies.values()), ", ".join(bodies), target)
        assembled |= {name: Assembled(part, infos[name]) for name, part in cubin.split(image, bodies).items()}
    return {name: _with_fewer_spills(assembled[name], ptx, target) for name, ptx in kernels.items()}


def assemble_alone(name: str, ptx: str, target: Target, *options: str) -> Assembled:
    image, infos = _run(ptx, name, target, *options)
    return Assembled(image, infos[name])


def _with_fewer_spills(first: Assembled, ptx: str, target: Target) -> Assembled:
    """Tries again where ptxas spilled registers to fit one more block on a multiprocessor, and says one is enough."""
    if not first.info.spill_bytes or first.info.registers >= _MOST_REGISTERS:
        return first
    second = assemble_alone(first.info.name, ptx, target, "--minnctapersm=1")
    return second if second.info.spill_bytes < first.info.spill_bytes else first


def _run(ptx: str, names: str, target: Target, *options: str) -> tuple[bytes, dict[str, KernelInfo]]:
    command = [str(toolkit.path(toolkit.PTXAS)), "--verbose", f"--gpu-name={target.architecture}", *options]
    done = subprocess.run([*command, *_THROUGH_PIPES], input=ptx.encode(), capture_output=True, env=_ENVIRONMENT)
    log = done.stderr.decode(errors="replace").strip()
    if done.returncode:
        raise AssemblyError(f"ptxas ended with status {done.returncode} for {names} on {target.architecture}: {log}")
    _, *parts = _REPORT_START.split(log)
    return done.stdout, {
        name: KernelInfo(name, *(sum(map(int, re.findall(pattern, report))) for pattern in _RESOURCES))
        for name, report in zip(parts[::2], parts[1::2], strict=True)
    }
