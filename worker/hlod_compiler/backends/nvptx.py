"""Translates a kernel for the GPU targets, to LLVM IR for NVPTX and from that to PTX."""

import re
from collections.abc import Sequence
from functools import cache
from typing import Any

from hlod_compiler.backends import libdevice, machine, narrow_weights
from hlod_compiler.backends.narrow_floats import F16
from hlod_compiler.backends.translator import WIDEST_ACCESS, Address, Arithmetic, Memory, Translator
from hlod_compiler.backends.writer import Operand, constant
from hlod_ir.core import Op, Value
from hlod_ir.floats import FORMATS, Format
from hlod_ir.types import F32, Type, vector

_GLOBAL, _SHARED = "ptr addrspace(1)", "ptr addrspace(3)"
_NATIVE_FLOATS = narrow_weights.HALVES  # the f8 instructions of sm_89 saturate, which XLA's convert does not
_ALL_LANES, _LAST_LANE = constant(-1, "i32"), constant(31, "i32")
_WHOLE_COPY = constant(16, "i32")
_DYNAMIC_SIZE = re.compile(r"^@shared\d+ = external .* ; (\d+) bytes$", re.MULTILINE)
_CALL_NUMBER = re.compile(r" // callseq .*")  # LLVM counts calls through all the kernels of a process
# They take a quarter of LLVM's time to find sums that positions.py has already put in order.
_NEEDLESS_PASSES = ("slsr", "nary-reassociate")


class NvptxTranslator(Translator):
    atomic_order = 'syncscope("device") monotonic'

    def __init__(self, kernel: Op) -> None:
        super().__init__(kernel)
        self.globals: list[str] = []

    def module(self) -> str:
        attributes, out = self.kernel.attrs["arg_attrs"], self.out
        self.bind_arguments([Operand(f"%arg{number}", _GLOBAL) for number in range(len(attributes))])
        self.region(self.kernel.body)
        out.do("ret void")
        parameters = ", ".join(map(self._parameter, self.kernel.body.arguments, attributes))
        bounds = f'"nvvm.reqntid"="{self.kernel.attrs["threads"]}"'
        if resident := self.kernel.attrs.get("resident_blocks"):
            bounds += f' "nvvm.minctasm"="{resident}"'
        header = f'define ptx_kernel void @"{self.name}"({parameters}) nounwind {bounds} {{'
        triple = f'target triple = "{libdevice.TRIPLE}"'
        return "\n".join([triple, *self.globals, "", header, out.text(), "}", *out.declarations.values(), ""])

    def _parameter(self, argument: Value, attrs: dict[str, Any]) -> str:
        memory = self.memories[argument]
        promises = " noalias" * attrs.get("llvm.noalias", False) + " readonly" * memory.constant
        return f"{_GLOBAL}{promises} align {memory.align} {memory.base.name}"

    def is_split(self, type: Type) -> bool:
        """Splits pairs of floats.

        From sm_100 on, LLVM keeps a pair of floats in one 64-bit register, which ptxas then copies at each phi.
        """
        return type is vector(2, F32)

    def scf_for(self, op: Op, lower: Operand, upper: Operand, step: Operand, *initial: Operand) -> None:
        """Writes a loop. One that is marked `rolled` gets the pragma that keeps ptxas from unrolling it."""
        super().scf_for(op, lower, upper, step, *initial)
        if op.attrs.get("rolled"):
            back_edge = max(n for n, line in enumerate(self.out.lines) if line.startswith("  br label %for"))
            name = f"!{len(self.globals)}"
            self.out.lines[back_edge] += f", !llvm.loop {name}"
            self.globals.append(f'{name} = distinct !{{{name}, !{{!"llvm.loop.unroll.disable"}}}}')

    def gpu_block_id(self, op: Op) -> Operand:
        return self._special_register("ctaid", self.kernel.attrs["blocks"])

    def gpu_thread_id(self, op: Op) -> Operand:
        return self._special_register("tid", self.kernel.attrs["threads"])

    def _special_register(self, name: str, limit: int) -> Operand:
        value = self.out.call(f"llvm.nvvm.read.ptx.sreg.{name}.x", (), "i32")
        self.out.lines[-1] += f", !range !{{i32 0, i32 {max(limit, 1)}}}"
        return self.out.resize(value, self.index)

    def gpu_workgroup_buffer(self, op: Op) -> None:
        name, size = f"@shared{len(self.globals)}", op.result.type.nbytes
        self.globals.append(f"{name} = internal addrspace(3) global [{size} x i8] undef, align {WIDEST_ACCESS}")
        self.memories[op.result] = Memory(Operand(name, _SHARED), WIDEST_ACCESS)

    def gpu_dynamic_shared_memory(self, op: Op) -> None:
        """Declares the launch's shared memory, as an external array of no length.

        The comment on it is for `dynamic_shared_bytes`.
        """
        name, size = f"@shared{len(self.globals)}", op.result.type.nbytes
        self.globals.append(f"{name} = external addrspace(3) global [0 x i8], align {WIDEST_ACCESS} ; {size} bytes")
        self.memories[op.result] = Memory(Operand(name, _SHARED), WIDEST_ACCESS)

    def gpu_barrier(self, op: Op) -> None:
        self.out.call("llvm.nvvm.barrier.cta.sync.aligned.all", [constant(0, "i32")], "void")

    def gpu_shuffle(self, op: Op, value: Operand, offset: Operand) -> Operand:
        """Has each lane trade with the one whose number is its own xor the offset, 32 bits at a time."""
        out = self.out

        def exchange(word: Operand) -> Operand:
            return out.call("llvm.nvvm.shfl.sync.bfly.i32", [_ALL_LANES, word, offset, _LAST_LANE], "i32")

        if value.bits == 64:
            moved = self.lane_by_lane(exchange, [out.cast("bitcast", value, "i32", 2)])
        else:
            moved = out.resize(exchange(out.resize(out.as_integer(value), "i32")), f"i{value.bits}")
        return out.cast("bitcast", moved, value.element, 0)

    def nvvm_barrier0_or(self, op: Op, condition: Operand) -> Operand:
        return self.out.call("llvm.nvvm.barrier.cta.red.or.aligned.all", [constant(0, "i32"), condition], "i1")

    def nvvm_mma_sync(self, op: Op, *pairs: Operand) -> None:
        out, is_f16 = self.out, op.operands[0].type.element.text == "f16"
        suffix, register = ("f32.f32", ("half", 2)) if is_f16 else ("bf16", ("i32", 0))
        factors = [out.cast("bitcast", pair, *register) for pair in pairs[:6]]
        addends = [out.extract(pair, lane) for pair in pairs[6:] for lane in range(2)]
        sums = self._call_warp(f"llvm.nvvm.mma.m16n8k16.row.col.{suffix}", [*factors, *addends], "float")
        self.values.update(zip(op.results, (out.gather(sums[:2]), out.gather(sums[2:])), strict=True))

    def nvgpu_ldmatrix(self, op: Op, index: Operand) -> None:
        name = f"llvm.nvvm.ldmatrix.sync.aligned.m8n8.x4{'.trans' * op.attrs.get('transpose', False)}.b16.p3"
        words = self._call_warp(name, [self.address(op.operands[0], index).pointer], "i32")
        for result, word in zip(op.results, words, strict=True):
            self.values[result] = self.out.cast("bitcast", word, *self.type(result.type))

    def _call_warp(self, name: str, arguments: Sequence[Operand], element: str) -> list[Operand]:
        """Calls an intrinsic that the whole warp runs together, and gives its four results."""
        results = self.out.call(name, arguments, f"{{{', '.join([element] * 4)}}}")
        self.out.lines[-1] += " convergent"  # or LLVM would be free to move it into a branch that some lanes skip
        return [self.out.assign(f"extractvalue {results}, {number}", element) for number in range(4)]

    def nvvm_cp_async_shared_global(self, op: Op, at: Operand, index: Operand, bytes_read: Operand) -> None:
        name = "llvm.nvvm.cp.async.cg.shared.global.16"
        pointers = [self.address(op.operands[0], at).pointer, self.address(op.operands[2], index).pointer]
        if bytes_read.name == _WHOLE_COPY.name:
            self.out.call(name, pointers, "void")
        else:
            self.out.call(f"{name}.s", [*pointers, bytes_read], "void")

    def nvvm_cp_async_commit_group(self, op: Op) -> None:
        self.out.call("llvm.nvvm.cp.async.commit.group", (), "void")

    def nvvm_cp_async_wait_group(self, op: Op) -> None:
        self.out.call("llvm.nvvm.cp.async.wait.group", [constant(op.attrs["pending"], "i32")], "void")

    def fast_exp2(self, x: Operand) -> Operand:
        return self.lane_by_lane(lambda lane: self.out.intrinsic("nvvm.ex2.approx.ftz", lane), [x])

    def library(self, name: str, arguments: Sequence[Operand]) -> Operand:
        return self.call_scalar(libdevice.PREFIX, name, arguments)

    def widen(self, code: Operand, narrow: Format) -> Operand:
        if narrow in _NATIVE_FLOATS:
            return self.out.cast("fpext", self.out.cast("bitcast", code, _NATIVE_FLOATS[narrow]), "float")
        return super().widen(code, narrow)

    def round_to(self, value: Operand, narrow: Format) -> Operand:
        if narrow in _NATIVE_FLOATS:
            return self.out.as_integer(self.out.cast("fptrunc", value, _NATIVE_FLOATS[narrow]))
        return super().round_to(value, narrow)

    def arith_sitofp(self, op: Op, value: Operand) -> Operand:
        field = _is_in_pairs(op) and narrow_weights.field_of(op.operands[0], signed=op.name == "arith.sitofp")
        if not field:
            return super().arith_sitofp(op, value)
        half = FORMATS.get(op.result.type.element.text, F16)
        return self._as_result(op, narrow_weights.from_integers(self.out, self.values[field.source], field, half), half)

    def arith_extf(self, op: Op, value: Operand) -> Operand:
        narrow = FORMATS.get(op.operands[0].type.element.text)
        if not narrow or narrow not in (narrow_weights.E4M3, narrow_weights.E5M2) or not _is_in_pairs(op):
            return super().arith_extf(op, value)
        half = F16 if narrow.bias == F16.bias else FORMATS.get(op.result.type.element.text, F16)
        return self._as_result(op, narrow_weights.from_f8(self.out, value, narrow, half), half)

    def _as_result(self, op: Op, codes: Operand, half: Format) -> Operand:
        wanted = FORMATS.get(op.result.type.element.text)
        if wanted is half:
            return codes
        return self.round_to(self.widen(codes, half), wanted) if wanted else self.widen(codes, half)

    def narrow_arithmetic(self, compute: Arithmetic, codes: Sequence[Operand], narrow: Format) -> Operand:
        """Computes on f16 and bf16 directly, where one instruction does two lanes and nothing is converted."""
        if narrow in _NATIVE_FLOATS:
            return self.out.as_integer(compute([self.out.cast("bitcast", x, _NATIVE_FLOATS[narrow]) for x in codes]))
        return super().narrow_arithmetic(compute, codes, narrow)

    def add_narrow(self, address: Address, value: Operand, narrow: Format) -> None:
        self.atomic("fadd", address, self.out.cast("bitcast", value, _NATIVE_FLOATS[narrow]))


def _is_in_pairs(op: Op) -> bool:
    """Says whether a conversion gives a vector of whole pairs of bf16, f16 or f32."""
    return op.result.type.size % 2 == 0 and op.result.type.element.text in ("bf16", "f16", "f32")


def dynamic_shared_bytes(text: str) -> int:
    """Reads from a kernel's LLVM IR how much shared memory its launch provides, which ptxas cannot know."""
    return sum(map(int, _DYNAMIC_SIZE.findall(text)))


def compile_ptx(text: str, target: str) -> str:
    with machine.parsed(text) as (module, context):
        libdevice.link(module, context, text)
        return _CALL_NUMBER.sub("", _target_machine(target).emit_assembly(module))


@cache
def _target_machine(target: str) -> Any:
    machine.disable_passes(*_NEEDLESS_PASSES)
    return machine.target(libdevice.TRIPLE).create_target_machine(cpu=target, opt=1, codemodel="default")
