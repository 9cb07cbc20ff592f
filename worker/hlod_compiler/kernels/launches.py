"""Replaces each LMHLO op that computes by launches, copies and fills."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence

from hlod_compiler.hlo.graph import Computation
from hlod_compiler.hlo.printer import Digests
from hlod_compiler.hlo.shapes import ELEMENT_TYPES
from hlod_compiler.kernels.cudnn_attention import Candidate, candidate_for
from hlod_compiler.kernels.function import Argument, Kernel
from hlod_compiler.kernels.planning import Fusion
from hlod_compiler.kernels.schedules.config import BUFFER_ALIGNMENT
from hlod_compiler.lowering.buffers_of import extent
from hlod_compiler.lowering.regions import KernelSource, is_kernel, read_kernel
from hlod_compiler.lowering.value_types import memref_of, shape_of_type
from hlod_compiler.passes.fusion.in_place import updated_values
from hlod_compiler.passes.fusion.spaces import is_relabelling
from hlod_compiler.passes.kernel_form import to_kernel_form
from hlod_ir.attributes import Symbol
from hlod_ir.core import Op, Region, Value
from hlod_ir.diagnostics import Fault, Faults, Location, require
from hlod_targets import Target

_MOST_ARGUMENTS = 512  # CUDA passes 4 KiB


Configs = Mapping[str, Mapping[str, int]]  # tuned ones, by their fusions' digests


def launch_kernels(functions: Iterable[Op], target: Target, configs: Configs) -> tuple[list[Fusion], list[Kernel]]:
    """Replaces the functions' fusions by launches, in place.

    Gives their distinct fusions, and the distinct kernels that they now launch.
    """
    launcher = _Launcher(target, configs)
    for function in functions:
        launcher.replace_in(function.body)
    launcher.faults.raise_any()
    kernels = {kernel.name: kernel for _, kernels in launcher.planned.values() for kernel in kernels}
    kernels |= {kernel.name: kernel for each in launcher.candidates.values() for kernel in each.kernels.values()}
    return [fusion for fusion, _ in launcher.planned.values()], list(kernels.values())


def add_gpu_module(module: Op, functions: Iterable[Op]) -> None:
    body = Region()
    body.ops = list(functions)
    module.body.add("gpu.module", attrs={"sym_name": "kernels"}, regions=[body])


class _Launcher:
    def __init__(self, target: Target, configs: Configs) -> None:
        self.target, self.configs, self.faults = target, configs, Faults()
        self.planned: dict[Hashable, tuple[Fusion, list[Kernel]]] = {}
        self.candidates: dict[str, Candidate] = {}  # by the names of the attention kernels that cuDNN can replace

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
        if added := to_kernel_form(body, source.schedule):
            ops += [Op("memref.alloc", (), [memref_of(shape)], location=location) for shape in added]
            source = source._replace(outputs=[*source.outputs, *(op.result for op in ops)])
        if len(source.outputs) == 1 and (plain := _copy_or_fill(source, location)) is not None:
            return plain
        for number, operand in ({} if source.schedule else updated_values(body, source.parts)).items():
            before = Computation(body.name, body.parameters, operand)
            ops += self.lower(KernelSource(before, source.inputs, [source.outputs[number]]), location)
        for kernel in self.kernels_for(source, location):
            attrs = {"kernel": Symbol(kernel.name), "blocks": kernel.blocks, "threads": kernel.threads}
            attrs |= {"dynamic_shared_memory_size": kernel.shared_bytes} if kernel.shared_bytes else {}
            if candidate := self.candidates.get(kernel.name):
                attrs["attention"] = candidate.attrs_beside(kernel)
            ops.append(Op("gpu.launch_func", [*source.inputs, *source.outputs], attrs=attrs, location=location))
        return ops

    def kernels_for(self, source: KernelSource, location: Location) -> list[Kernel]:
        inputs, outputs = _arguments(source)
        identity = Digests().of(source.computation), source.parts, source.schedule, tuple(inputs), tuple(outputs)
        if identity not in self.planned:
            fusion = Fusion(self.target, source.computation, *identity, location)
            self.planned[identity] = fusion, fusion.kernels(self.configs.get(fusion.digest))
            if candidate := candidate_for(fusion):
                self.candidates[self.planned[identity][1][0].name] = candidate
        return self.planned[identity][1]


def _copy_or_fill(source: KernelSource, location: Location) -> list[Op] | None:
    """Returns a memcpy, a memset or no ops at all, if that does the work. Returns None if a kernel is needed."""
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
        shape, alignment = shape_of_type(memref.type), math.gcd(extent(memref)[1], BUFFER_ALIGNMENT)
        if alignment < ELEMENT_TYPES[shape.dtype].nbytes:
            raise Fault(f"a view as {memref.type} must start at a whole element")
        arguments.append(Argument(shape, alignment, number not in shared))
    return arguments[:first_output], arguments[first_output:]


def _overlapping(memrefs: Sequence[Value], first_output: int) -> set[int]:
    """Returns the numbers of the memrefs that share bytes with another, where one of the two is an output."""
    spans: dict[Value, list[tuple[int, int, int]]] = defaultdict(list)
    found: set[int] = set()
    for number, (root, start, size) in enumerate(map(extent, memrefs)):
        for other, other_start, other_end in spans[root] if number >= first_output else ():
            if start < other_end and other_start < start + size:
                found |= {number, other}
        spans[root].append((number, start, start + size))
    return found
