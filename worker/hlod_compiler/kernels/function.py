"""Writes a kernel's schedules as one `gpu.func`."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from hlod_compiler.hlo.graph import Computation
from hlod_compiler.hlo.shapes import Shape
from hlod_compiler.kernels import folds, movement
from hlod_compiler.kernels.buffers import Buffer, choose_buffers, flat_memref
from hlod_compiler.kernels.builder import Builder
from hlod_compiler.kernels.emitter import Emitter
from hlod_compiler.kernels.equivalence import canonical_form, flat_shape
from hlod_compiler.kernels.indices import ZERO, Index, variable
from hlod_compiler.kernels.numbers import when
from hlod_compiler.kernels.positions import lies_in, opaque
from hlod_compiler.kernels.schedules.config import Machine
from hlod_compiler.kernels.schedules.grid import Part, Schedule, Thread
from hlod_ir import core
from hlod_ir.core import Op
from hlod_ir.diagnostics import Fault, Faults, Location, require
from hlod_ir.types import INDEX

_RULES = {**movement.RULES, **folds.RULES}
_LARGEST_32_BIT_INDEX = (1 << 31) - (1 << 16)  # leaves room for the spare threads of the last block
_MOST_STATIC_SHARED_BYTES = 48 << 10  # on every GPU; a launch must ask for more


class Argument(NamedTuple):
    shape: Shape
    alignment: int
    exclusive: bool  # whether no other argument overlaps it where either is written

    @property
    def key(self) -> Hashable:
        """Gives all that a kernel's code can depend on."""
        return flat_shape(self.shape), self.alignment, self.exclusive


@dataclass(frozen=True)
class Kernel:
    """One launch's kernel.

    All that the launch needs is known from the start, and the body is only written for a kernel that no cache has.
    """

    opcode: str  # of the dominant op
    digest: str  # of everything that the body depends on
    machine: Machine
    inputs: Sequence[Argument]
    outputs: Sequence[Argument]
    schedules: Sequence[Schedule]  # each takes its own range of blocks
    computation: Computation  # what it computes, alone or with other kernels; parameter i is inputs[i]
    location: Location

    @cached_property
    def name(self) -> str:
        return f"{self.opcode.replace('-', '_')}_{self.digest[:12]}"

    @cached_property
    def blocks(self) -> int:
        return sum(schedule.blocks for schedule in self.schedules)

    @property
    def threads(self) -> int:
        return self.schedules[0].threads

    @cached_property
    def shared_bytes(self) -> int:
        """Gives the dynamic shared memory that a launch must ask for. It is 0 where a static buffer is enough."""
        needed: int = max(getattr(schedule, "shared_bytes", 0) for schedule in self.schedules)
        return needed if needed > _MOST_STATIC_SHARED_BYTES and not self.machine.is_host else 0

    @property
    def uses_tensor_cores(self) -> bool:
        return any(getattr(schedule, "tensor_cores", False) for schedule in self.schedules)

    def function(self) -> Op:
        arguments = [*self.inputs, *self.outputs]
        builder, faults = Builder([flat_memref(argument.shape) for argument in arguments], self.shared_bytes), Faults()
        with faults.at(self.location):
            try:
                self._emit(builder, arguments)
            except RecursionError:  # the emitter recurses along operands
                raise Fault("this chain of ops is too long for one kernel; split the fusion") from None
            if not self.machine.is_host:
                self._check_shared_memory(builder.shared_bytes)
        faults.raise_any()
        largest = max(builder.largest_index, self.blocks * self.threads, *[x.type.size for x in builder.arguments])
        function = core.function(self.name, builder.finish(), op_name="gpu.func")
        function.attrs |= {
            "arg_attrs": [
                {"llvm.align": x.alignment} | ({"llvm.noalias": True} if x.exclusive else {}) for x in arguments
            ],
            "index_bitwidth": 32 if largest <= _LARGEST_32_BIT_INDEX else 64,
            "blocks": self.blocks,
            "threads": self.threads,
        }
        if resident := getattr(self.schedules[0], "resident_blocks", 0):
            function.attrs["resident_blocks"] = resident
        return function

    def _check_shared_memory(self, used: int) -> None:
        target, given = self.machine.target, self.shared_bytes or _MOST_STATIC_SHARED_BYTES
        needs = f"this kernel needs {used} bytes of shared memory"
        require(used <= given, f"{needs}, and its launch provides {given}")
        require(self.shared_bytes <= target.shared_bytes, f"{needs}, and {target.name} has {target.shared_bytes}")

    def _emit(self, builder: Builder, arguments: Sequence[Argument]) -> None:
        pairs = zip(builder.arguments, arguments, strict=True)
        buffers = [Buffer(builder, memref, argument.shape, self.machine.is_host) for memref, argument in pairs]
        block = variable(builder.pure("gpu.block_id", (), INDEX), self.blocks) if self.blocks > 1 else ZERO
        number = variable(builder.pure("gpu.thread_id", (), INDEX), self.threads) if self.threads > 1 else ZERO
        for schedule, parts in self._distinct_schedules(arguments):
            blocks = schedule.blocks * len(parts)
            with when(lies_in(builder, block, blocks)):
                part, own_block = divmod(opaque(builder, block, blocks, known=True), schedule.blocks)
                own_block = opaque(builder, own_block, schedule.blocks, known=True)
                schedule.emit(self._thread(builder, choose_buffers(buffers, parts, part), own_block, number))
            block -= blocks

    def _distinct_schedules(self, arguments: Sequence[Argument]) -> list[tuple[Schedule, list[list[int]]]]:
        """Gives the first of each set of parts that differ only in their buffers, and the arguments that each takes.

        Such are the steps of an optimiser for many small weights. Their code is written once.
        """
        if len(self.schedules) == 1:
            return [(self.schedules[0], [list(range(len(arguments)))])]
        found: dict[Hashable, tuple[Schedule, list[list[int]]]] = {}
        for schedule in self.schedules:
            assert isinstance(schedule, Part)
            form = canonical_form([op for op, _ in schedule.results])
            used = [*form.parameters, *(len(self.inputs) + output for _, output in schedule.results)]
            key = schedule.name, schedule.config, schedule.blocks, form.key, *(arguments[n].key for n in used)
            found.setdefault(key, (schedule, []))[1].append(used)
        return list(found.values())

    def _thread(self, builder: Builder, buffers: Sequence[Buffer], block: Index, number: Index) -> Thread:
        inputs, outputs = buffers[: len(self.inputs)], buffers[len(self.inputs) :]
        emitter = Emitter(builder, _RULES, lambda parameter, position: inputs[parameter].load(position))
        return Thread(emitter, inputs, outputs, block, number, self.threads)
