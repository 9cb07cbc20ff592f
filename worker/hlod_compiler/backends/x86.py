"""Compiles a kernel for the host, to an x86-64 `void NAME(void** arguments, int64 first_block, int64 end_block)`."""

import ctypes
import platform
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import llvmlite.binding as llvm

from hlod_compiler.backends import machine
from hlod_compiler.backends.narrow_floats import F16
from hlod_compiler.backends.translator import PURE, WIDEST_ACCESS, Address, Memory, Translator
from hlod_compiler.backends.writer import Operand, constant, like
from hlod_ir.core import Op
from hlod_ir.floats import Format

TRIPLE = "x86_64-unknown-linux-gnu"
_VECTOR_ABI_LETTERS = {128: "b", 256: "d", 512: "e"}
_EXP_IS_ZERO_BELOW = {"float": -104.0, "double": -746.0}
_EXP2_IS_SUBNORMAL_BELOW = -126.0
_COMBINERS = {"max": "smax", "min": "smin", "umax": "umax", "umin": "umin"}

# The psABI's levels, each with the features that it adds. Machines of one level share their executables.
_LEVELS = {
    "x86-64": "",
    "x86-64-v2": "cx16 popcnt sahf sse3 ssse3 sse4.1 sse4.2",
    "x86-64-v3": "avx avx2 bmi bmi2 f16c fma lzcnt movbe xsave",
    "x86-64-v4": "avx512f avx512bw avx512cd avx512dq avx512vl",
}


class Cpu(NamedTuple):
    level: str
    features: tuple[str, ...]  # LLVM's names, and `libmvec`

    @property
    def is_x86(self) -> bool:
        return self.level in _LEVELS

    @property
    def vector_bits(self) -> int:
        return 512 if "avx512f" in self.features else 256 if "avx2" in self.features else 128


def cpu_of_level(level: str) -> Cpu:
    return Cpu(level, tuple(" ".join(list(_LEVELS.values())[: list(_LEVELS).index(level) + 1]).split()))


@cache
def this_cpu() -> Cpu:
    if (architecture := platform.machine()) != "x86_64":
        return Cpu(architecture, ())
    present = llvm.get_host_cpu_features()
    cpu = next(cpu for cpu in map(cpu_of_level, reversed(_LEVELS)) if all(map(present.get, cpu.features)))
    return Cpu(cpu.level, (*cpu.features, "libmvec")) if _has_vector_maths() else cpu


def _has_vector_maths() -> bool:
    try:
        return hasattr(ctypes.CDLL("libmvec.so.1"), "_ZGVbN4v_tanhf")  # before glibc 2.35 it had only five functions
    except OSError:
        return False


class X86Translator(Translator):
    def __init__(self, kernel: Op, cpu: Cpu) -> None:
        super().__init__(kernel)
        self.cpu = cpu
        self.block_id = constant(0, self.index)
        self.allocas: list[str] = []  # they go before the loop over blocks
        self.alone = kernel.attrs["blocks"] == 1  # so no other thread runs it, and atomics need no locks

    def module(self) -> str:
        out = self.out
        slots = range(len(self.kernel.body.arguments))
        addresses = [out.assign(f"getelementptr ptr, ptr %arguments, i64 {slot}", "ptr") for slot in slots]
        self.bind_arguments([out.assign(f"load ptr, {address}", "ptr") for address in addresses])
        first, end = (out.resize(Operand(name, "i64"), self.index) for name in ("%first_block", "%end_block"))
        self.loop(first, end, constant(1, self.index), (), self._block)
        out.do("ret void")
        out.lines[1:1] = self.allocas
        width = f'"min-legal-vector-width"="{self.cpu.vector_bits}" "prefer-vector-width"="{self.cpu.vector_bits}"'
        header = f'define void @"{self.name}"(ptr %arguments, i64 %first_block, i64 %end_block) nounwind {width} {{'
        return "\n".join([f'target triple = "{TRIPLE}"', "", header, out.text(), "}", *out.declarations.values(), ""])

    def _block(self, counters: Sequence[Operand]) -> Sequence[Operand]:
        self.block_id = counters[0]
        return self.region(self.kernel.body)

    def gpu_block_id(self, op: Op) -> Operand:
        return self.block_id

    def gpu_thread_id(self, op: Op) -> Operand:
        return constant(0, self.index)

    def gpu_workgroup_buffer(self, op: Op) -> None:
        buffer = self.out.register("ptr")
        self.allocas.append(f"  {buffer.name} = alloca [{op.result.type.nbytes} x i8], align 64")
        self.memories[op.result] = Memory(buffer, WIDEST_ACCESS)

    def nvvm_barrier0_or(self, op: Op, condition: Operand) -> Operand:
        return condition  # a block has one thread

    def fast_exp2(self, x: Operand) -> Operand:
        return self._zero_below(_EXP2_IS_SUBNORMAL_BELOW, x, lambda rest: self.library("exp2", [rest]))

    def library(self, name: str, arguments: Sequence[Operand]) -> Operand:
        first = arguments[0]
        if name == "rsqrt":
            return self.out.binary("fdiv", like(first, 1.0), self.out.intrinsic("sqrt", first))
        if not first.lanes or name == "fmod" or "libmvec" not in self.cpu.features:
            return self.call_scalar("", name, arguments)
        if name != "exp":
            return self._call_vector(name, arguments)
        return self._zero_below(_EXP_IS_ZERO_BELOW[first.element], first, lambda rest: self._call_vector(name, [rest]))

    def _zero_below(self, limit: float, x: Operand, function: Callable[[Operand], Operand]) -> Operand:
        """Applies a function, but gives zero for lanes below the limit.

        A masked softmax is full of lanes that underflow, and libmvec would do those one at a time.
        """
        vanishes = self.out.compare("olt", x, limit)
        return self.out.select(vanishes, 0.0, function(self.out.select(vanishes, 0.0, x)))

    def _call_vector(self, name: str, arguments: Sequence[Operand]) -> Operand:
        """Calls libmvec, one register at a time. A shorter vector is padded, and a longer one goes in pieces."""
        out, element, lanes, bits = self.out, arguments[0].element, arguments[0].lanes, arguments[0].bits
        register = min(self.cpu.vector_bits, max(128, 1 << (lanes * bits - 1).bit_length()))
        width, suffix = register // bits, "f" * (element == "float")
        symbol = f"_ZGV{_VECTOR_ABI_LETTERS[register]}N{width}{'v' * len(arguments)}_{name}{suffix}"
        pieces = []
        for start in range(0, lanes, width):
            chosen = [min(lane, lanes - 1) for lane in range(start, start + width)]
            pieces.append(out.call(symbol, [out.pick(value, chosen) for value in arguments], element, width, PURE))
        while len(pieces) > 1:
            pairs = zip(pieces[::2], [*pieces[1::2], pieces[-1]], strict=False)
            pieces = [out.shuffle(low, high, range(2 * low.lanes)) for low, high in pairs]
        return out.pick(pieces[0], range(lanes))

    def widen(self, code: Operand, narrow: Format) -> Operand:
        if narrow is F16 and "f16c" in self.cpu.features:
            return self.out.cast("fpext", self.out.cast("bitcast", code, "half"), "float")
        return super().widen(code, narrow)

    def round_to(self, value: Operand, narrow: Format) -> Operand:
        if narrow is F16 and "f16c" in self.cpu.features:
            return self.out.as_integer(self.out.cast("fptrunc", value, "half"))
        return super().round_to(value, narrow)

    def atomic(self, opcode: str, address: Address, value: Operand) -> None:
        if not self.alone:
            super().atomic(opcode, address, value)
        elif opcode in _COMBINERS:
            self.update(address, lambda old: self.out.intrinsic(_COMBINERS[opcode], old, value))
        else:
            self.update(address, lambda old: self.out.binary(opcode, old, value))

    def update(self, address: Address, change: Callable[[Operand], Operand]) -> None:
        if self.alone:
            old = self.out.assign(f"load {address.element}, {address.pointer}, {address.suffix}", address.element)
            self.out.do(f"store {change(old)}, {address.pointer}, {address.suffix}")
        else:
            super().update(address, change)


def compile_object(text: str, cpu: Cpu) -> bytes:
    with machine.parsed(text) as (module, _):
        return bytes(_target_machine(cpu.level).emit_object(module))


@cache
def _target_machine(level: str) -> Any:
    return machine.target(TRIPLE).create_target_machine(cpu=level, opt=1, reloc="pic", codemodel="small")
