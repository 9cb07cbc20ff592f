"""Replaces each LMHLO op that computes by launches, copies and fills."""

import hashlib
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from hlod_compiler.hlo import build
from hlod_compiler.hlo.graph import Computation, Instruction, postorder
from hlod_compiler.hlo.printer import Digests
from hlod_compiler.hlo.shapes import ELEMENT_TYPES
from hlod_compiler.kernels.function import Argument, Kernel
from hlod_compiler.kernels.schedules import launches_for_update, schedules_for
from hlod_compiler.kernels.schedules.grid import VECTOR_BYTES, Machine, Schedule
from hlod_compiler.lowering.buffers_of import extent
from hlod_compiler.lowering.regions import KernelSource, is_kernel, read_kernel
from hlod_compiler.lowering.value_types import memref_of, shape_of_type
from hlod_compiler.passes.expand.sorts import without_ties
from hlod_compiler.passes.fusion.in_place import parts_of, results_of, updated_count, updater_of
from hlod_compiler.passes.fusion.reductions import accumulate_in_f32
from hlod_compiler.passes.fusion.spaces import is_relabelling, reduction_of
from hlod_compiler.passes.rewrite import rewrite
from hlod_ir.attributes import Symbol
from hlod_ir.core import Op, Region, Value
from hlod_ir.diagnostics import Fault, Faults, Location, require
from hlod_targets import Target

_MOST_ARGUMENTS = 512  # CUDA passes 4 KiB
_MOST_BLOCKS = (1 << 31) - 1


def launch_kernels(functions: Iterable[Op], target: Target, configs: Mapping[str, Mapping[str, int]]) -> list[Kernel]:
    """Changes the functions in place, and gives the distinct kernels that they now launch."""
    launcher = _Launcher(target.is_host)
    for function in functions:
        launcher.replace_in(function.body)
    launcher.faults.raise_any()
    return list({kernel.name: kernel for kernels in launcher.planned.values() for kernel in kernels}.values())


def add_gpu_module(module: Op, functions: Iterable[Op]) -> None:
    body = Region()
    body.ops = list(functions)
    module.body.add("gpu.module", attrs={"sym_name": "kernels"}, regions=[body])


class _Launcher:
    def __init__(self, is_host: bool) -> None:
        self.is_host, self.faults = is_host, Faults()
        self.planned: dict[str, list[Kernel]] = {}

    def replace_in(self, region: Region) -> None:
        ops, region.ops = region.ops, []
        for op in ops:
            if is_kernel(op):
                with self.faults.at(op.location):
                    region.ops += self.lower(read_kernel(op), op.location)
                continue
            region.ops.append(op)
            for inner in op.regions:
                self.replace_in(inner)

    def lower(self, source: KernelSource, location: Location) -> list[Op]:
        body, ops = source.computation, []
        if not any(output.type.size for output in source.outputs):
            return []
        if body.root.opcode == "sort" and body.root.attrs["is_stable"]:  # only in LMHLO that a user wrote
            body.root = without_ties(body.root)
            added = body.root.operands[len(source.outputs) :]
            ops += [Op("memref.alloc", (), [memref_of(x.shape)], location=location) for x in added]
            source = source._replace(outputs=[*source.outputs, *(op.result for op in ops)])
        body.root = build.one_or_tuple(build.leaves(body.root))
        rewrite(body, accumulate_in_f32)
        if len(source.outputs) == 1 and (plain := _copy_or_fill(source, location)) is not None:
            return plain
        if updater := updater_of(body):
            for operand, output in zip(updater.operands[: updated_count(updater)], source.outputs, strict=True):
                before = Computation(body.name, body.parameters, operand)
                ops += self.lower(KernelSource(before, source.inputs, [output]), location)
        for kernel in self.kernels_for(source, updater, location):
            attrs = {"kernel": Symbol(kernel.name), "blocks": kernel.blocks, "threads": kernel.threads}
            ops.append(Op("gpu.launch_func", [*source.inputs, *source.outputs], attrs=attrs, location=location))
        return ops

    def kernels_for(self, source: KernelSource, updater: Instruction | None, location: Location) -> list[Kernel]:
        inputs, outputs = _arguments(source)
        identity = repr((Digests().of(source.computation), source.parts, inputs, outputs, self.is_host))
        if identity not in self.planned:
            machine = Machine(self.is_host, all(argument.alignment == VECTOR_BYTES for argument in (*inputs, *outputs)))
            launches = _launches(machine, source, updater)
            opcode = (updater or _dominant_op(source.computation)).opcode
            distinct: dict[tuple[Schedule, ...], Kernel] = {}
            for schedules in dict.fromkeys(launches):
                digest = hashlib.sha256(f"{identity} {len(distinct)}".encode()).hexdigest()
                distinct[schedules] = Kernel(
                    opcode, digest, machine, inputs, outputs, schedules, source.computation, location
                )
                require(distinct[schedules].blocks <= _MOST_BLOCKS, "this array is too large for one kernel's grid")
            self.planned[identity] = [distinct[schedules] for schedules in launches]
        return self.planned[identity]


def _launches(machine: Machine, source: KernelSource, updater: Instruction | None) -> list[tuple[Schedule, ...]]:
    if updater:
        return [(schedule,) for schedule in launches_for_update(machine, updater) if schedule.blocks]
    outputs = iter(range(len(source.outputs)))
    parts = [[(op, next(outputs)) for op in part] for part in parts_of(source.computation, source.parts)]
    return [tuple(schedules_for(machine, parts))]


def _dominant_op(body: Computation) -> Instruction:
    return next((op for op in postorder([body.root]) if reduction_of(op)), results_of(body)[0])


def _copy_or_fill(source: KernelSource, location: Location) -> list[Op] | None:
    """What takes no kernel."""
    op, (output,) = source.computation.root, source.outputs
    while op.opcode == "copy" or (is_relabelling(op) and not output.type.strides):
        op = op.operands[0]
    if op.opcode == "parameter":
        given = source.inputs[op.attrs["number"]]
        if given.type.strides != output.type.strides:
            return None
        return [] if extent(given) == extent(output) else [Op("gpu.memcpy", [output, given], location=location)]
    op = op.operands[0] if op.opcode == "broadcast" else op
    if op.opcode != "constant" or op.dims:
        return None
    literal: bytes = op.attrs["literal"]
    word = (literal * 4)[:4]
    if any(literal) and (len(literal) > 4 or output.type.nbytes % 4 or extent(output)[1] % 4):
        return None
    return [Op("gpu.memset", [output], attrs={"bits": int.from_bytes(word, "little")}, location=location)]


def _arguments(source: KernelSource) -> tuple[list[Argument], list[Argument]]:
    memrefs, first_output = [*source.inputs, *source.outputs], len(source.inputs)
    require(len(memrefs) <= _MOST_ARGUMENTS, f"a kernel takes at most {_MOST_ARGUMENTS} buffers, not {len(memrefs)}")
    shared, arguments = _overlapping(memrefs, first_output), []
    for number, memref in enumerate(memrefs):
        shape, alignment = shape_of_type(memref.type), math.gcd(extent(memref)[1], VECTOR_BYTES)
        if alignment < ELEMENT_TYPES[shape.dtype].nbytes:
            raise Fault(f"a view as {memref.type} must start at a whole element")
        arguments.append(Argument(shape, alignment, number not in shared))
    return arguments[:first_output], arguments[first_output:]


def _overlapping(memrefs: Sequence[Value], first_output: int) -> set[int]:
    """The numbers of those that share bytes with another, where one of the two is an output."""
    spans: dict[Value, list[tuple[int, int, int]]] = defaultdict(list)
    found: set[int] = set()
    for number, (root, start, size) in enumerate(map(extent, memrefs)):
        for other, other_start, other_end in spans[root] if number >= first_output else ():
            if start < other_end and other_start < start + size:
                found |= {number, other}
        spans[root].append((number, start, start + size))
    return found
