"""Rewrites a kernel's NVPTX IR for the CPU. The arithmetic and the control flow stay exactly as they are.

NVVM's intrinsics become calls of the emulator, shared buffers become arguments, and a check goes before each access.
This reads the IR as hlod's compiler writes it, one instruction a line.
"""

import re
from dataclasses import dataclass, field
from typing import NamedTuple

from hlod_runtime.bundle import BadBundle

ENTRY = "emulated_kernel"
BUILTINS = {
    "emulator_tid": "i32 @{}()",
    "emulator_ctaid": "i32 @{}()",
    "emulator_stop": "void @{}(i64)",
    "emulator_bfly": "i32 @{}(i64, i32, i32)",
    "emulator_global": "void @{}(ptr, i64, i64, i64, i64)",
    "emulator_shared": "void @{}(ptr, i64, i64, i64, i64, i64)",
    "emulator_any": "i1 @{}(i64, i1)",
    "emulator_ex2_ftz": "float @{}(float)",
    "emulator_mma_bf16": f"<4 x float> @{{}}(i64{', i32' * 6}{', float' * 4})",
    "emulator_mma_f16": f"<4 x float> @{{}}(i64{', <2 x half>' * 6}{', float' * 4})",
    "emulator_ldmatrix": "<4 x i32> @{}(i64, ptr, i64, i1)",
    "emulator_copy": "void @{}(i64, ptr, i64, ptr, i64, i32)",
    "emulator_commit": "void @{}()",
    "emulator_wait": "void @{}(i32)",
}

_POINTER = r"ptr addrspace\(\d\) ([%@]\w+)"
_TYPE = r"(?:<(\d+) x )?(\w+)>?"
_HEADER = re.compile(r'define ptx_kernel void @[^(]+\((.*)\) [^(]*"nvvm.reqntid"="(\d+)"')
_PARAMETER = re.compile(r"ptr addrspace\(1\)( noalias)?(?: readonly)? align (\d+) (%\w+)")
_SHARED = re.compile(r"@(\w+) = (internal|external) addrspace\(3\) global \[(\d+) x i8\]")
_OFFSET = re.compile(rf"  (%\w+) = getelementptr [^,]+, {_POINTER}")
_CHOICE = re.compile(r"  (%\w+) = phi ptr addrspace\(1\) (.*)")
_CHOSEN = re.compile(r"(?<=\[)%\w+")
_OPCODE = re.compile(r"  (?:%\w+ = )?(load atomic|load|store|atomicrmw|cmpxchg) ")
_VALUE_FIRST = re.compile(_TYPE)
_VALUE_SECOND = re.compile(rf"[^,]*, {_TYPE}")
_PLACE = re.compile(rf"{_POINTER}.*, align (\d+)")
_NVVM_CALLS = [
    (re.compile(r"@llvm\.nvvm\.read\.ptx\.sreg\.(tid|ctaid)\.x\(\).*"), r"@emulator_\1()"),
    (re.compile(r"@llvm\.nvvm\.barrier\.cta\.sync\.aligned\.all\(i32 0\)"), "@emulator_stop(i64 {})"),
    (re.compile(r"@llvm\.nvvm\.shfl\.sync\.bfly\.i32\(i32 -1, (.*), i32 31\)"), r"@emulator_bfly(i64 {}, \1)"),
    (re.compile(r"@llvm\.nvvm\.barrier\.cta\.red\.or\.aligned\.all\(i32 0,"), "@emulator_any(i64 {},"),
    (re.compile(r"@llvm\.nvvm\.ex2\.approx\.ftz\.f32"), "@emulator_ex2_ftz"),
    (re.compile(r"@llvm\.nvvm\.mma\.m16n8k16\.row\.col\.bf16\("), "@emulator_mma_bf16(i64 {}, "),
    (re.compile(r"@llvm\.nvvm\.mma\.m16n8k16\.row\.col\.f32\.f32\("), "@emulator_mma_f16(i64 {}, "),
    (re.compile(r"@llvm\.nvvm\.cp\.async\.commit\.group"), "@emulator_commit"),
    (re.compile(r"@llvm\.nvvm\.cp\.async\.wait\.group"), "@emulator_wait"),
]
_LDMATRIX = re.compile(rf"@llvm\.nvvm\.ldmatrix\.sync\.aligned\.m8n8\.x4(\.trans)?\.b16\.p3\({_POINTER}\)")
_COPY = re.compile(rf"@llvm\.nvvm\.cp\.async\.cg\.shared\.global\.16(?:\.s)?\({_POINTER}, {_POINTER}(?:, i32 (\S+))?\)")
_WARP_WIDE = re.compile(r"@llvm\.nvvm\.(shfl|mma|ldmatrix)\.")
# The emulator gives four results as a vector, since x86 would return part of a struct on the x87 stack.
_FIELD_OF_FOUR = re.compile(r"extractvalue \{(\w+), \1, \1, \1\} (%\w+), (\d)")
_CALL_FOR_FOUR = re.compile(r"call \{(\w+), \1, \1, \1\}")
_FOR_THE_CPU = {
    " addrspace(1)": "",
    " addrspace(3)": "",
    ' syncscope("device")': "",
    "getelementptr inbounds": "getelementptr",
    "@shared": "%shared",
    "@__nv_rsqrt": "@emulator_rsqrt",
    "@__nv_": "@",
}
_BYTES = {"i8": 1, "i16": 2, "half": 2, "bfloat": 2, "i32": 4, "float": 4, "i64": 8, "double": 8}


class Parameter(NamedTuple):
    noalias: bool
    align: int


class Regions(NamedTuple):
    """The regions of memory that a pointer may be for. Parameters come first, and then shared buffers."""

    numbers: tuple[int, ...]
    operand: str  # the one that it is for: a constant, or a register if a branch chooses among parameters


class Access(NamedTuple):
    regions: tuple[int, ...]
    bytes: int
    align: int
    writes: bool


@dataclass
class Instrumented:
    lines: list[str]  # of the original. A site is the number of one, from 1
    text: str = ""
    threads: int = 0
    parameters: list[Parameter] = field(default_factory=list)
    shared_sizes: list[int | None] = field(default_factory=list)  # None for a dynamic buffer, which the launch sizes
    accesses: dict[int, Access] = field(default_factory=dict)  # by site; a copy's source is under the negative of it
    has_barriers: bool = False
    needs_whole_warps: bool = False


def instrument(name: str, text: str) -> Instrumented:
    kernel, header = Instrumented(text.splitlines()), _HEADER.search(text)
    if not header:
        raise BadBundle(f"the LLVM IR of {name} holds no kernel")
    parameters, shared = _PARAMETER.findall(header[1]), _SHARED.findall(text)
    kernel.threads = int(header[2])
    kernel.parameters = [Parameter(bool(noalias), int(align)) for noalias, align, _ in parameters]
    kernel.shared_sizes = [int(size) if linkage == "internal" else None for _, linkage, size in shared]
    kernel.has_barriers, kernel.needs_whole_warps = "@llvm.nvvm.barrier" in text, bool(_WARP_WIDE.search(text))
    bases = [*(pointer for _, _, pointer in parameters), *(f"@{buffer}" for buffer, _, _ in shared)]
    try:
        kernel.text = "\n".join(_rewrite(kernel, bases))
    except (KeyError, ValueError) as error:
        raise BadBundle(f"the emulator cannot follow the LLVM IR of {name}: {error}") from error
    for old, new in _FOR_THE_CPU.items():
        kernel.text = kernel.text.replace(old, new)
    kernel.text = _CALL_FOR_FOUR.sub(r"call <4 x \1>", kernel.text)
    kernel.text = _FIELD_OF_FOUR.sub(r"extractelement <4 x \1> \2, i32 \3", kernel.text)
    return kernel


def _rewrite(kernel: Instrumented, bases: list[str]) -> list[str]:
    regions = {pointer: Regions((region,), str(region)) for region, pointer in enumerate(bases)}
    output = [f"declare {signature.format(name)}" for name, signature in BUILTINS.items()]
    for site, line in enumerate(kernel.lines, 1):
        if line.startswith("define"):
            output += _prologue(bases)
        elif "@llvm.nvvm" in line:
            output += [] if line.startswith("declare") else [_call_emulator(kernel, regions, line, site)]
        elif opcode := _OPCODE.match(line):
            output += [_check(kernel, regions, opcode, site), line.partition(", !invariant.load")[0]]
        elif not line.startswith(("target", "@")):
            if offset := _OFFSET.match(line):
                regions[offset[1]] = regions[offset[2]]
            elif choice := _CHOICE.match(line):
                output.append(_choose_region(regions, *choice.groups()))
            output.append(line)
    return output


def _choose_region(regions: dict[str, Regions], pointer: str, arms: str) -> str:
    """Gives a phi of regions, to go beside a phi of pointers."""
    numbers = tuple(number for each in _CHOSEN.findall(arms) for number in regions[each].numbers)
    regions[pointer] = Regions(numbers, f"{pointer}_region")
    return f"  {pointer}_region = phi i64 {_CHOSEN.sub(lambda each: regions[each[0]].operand, arms)}"


def _prologue(bases: list[str]) -> list[str]:
    lines = [f"define void @{ENTRY}(ptr %regions) nounwind {{"]
    for region, pointer in enumerate(bases):
        lines.append(f"  %region{region} = getelementptr [2 x ptr], ptr %regions, i64 {region}")
        lines.append(f"  {pointer} = load ptr, ptr %region{region}")
    return [*lines, "  br label %entry"]


def _call_emulator(kernel: Instrumented, regions: dict[str, Regions], line: str, site: int) -> str:
    def place(key: int, pointer: str, writes: bool) -> str:
        kernel.accesses[key] = Access(regions[pointer].numbers, 16, 16, writes)
        return f"ptr {pointer}, i64 {regions[pointer].operand}"

    if load := _LDMATRIX.search(line):
        return line.replace(
            load[0], f"@emulator_ldmatrix(i64 {site}, {place(site, load[2], False)}, i1 {bool(load[1]):d})"
        )
    if copy := _COPY.search(line):
        places = f"{place(site, copy[1], True)}, {place(-site, copy[2], False)}"
        return line.replace(copy[0], f"@emulator_copy(i64 {site}, {places}, i32 {copy[3] or 16})")
    for pattern, replacement in _NVVM_CALLS:
        if pattern.search(line):
            return pattern.sub(replacement.format(site), line)
    raise ValueError(line.strip())


def _check(kernel: Instrumented, regions: dict[str, Regions], opcode: re.Match[str], site: int) -> str:
    line = opcode.string
    value = (_VALUE_SECOND if opcode[1] in ("atomicrmw", "cmpxchg") else _VALUE_FIRST).match(line, opcode.end())
    place = _PLACE.search(line)
    if not value or not place:
        raise ValueError(line.strip())
    size, (numbers, region) = int(value[1] or 1) * _BYTES[value[2]], regions[place[1]]
    access = kernel.accesses[site] = Access(numbers, size, int(place[2]), not opcode[1].startswith("load"))
    arguments = f"ptr {place[1]}, i64 {region}, i64 {size}, i64 {access.align}, i64 {site}"
    if numbers[0] < len(kernel.parameters):
        return f"  call void @emulator_global({arguments})"
    is_plain_load = opcode[1] == "load"  # an atomic one counts as a write, since atomics do not race with each other
    return f"  call void @emulator_shared({arguments}, i64 {not is_plain_load:d})"
