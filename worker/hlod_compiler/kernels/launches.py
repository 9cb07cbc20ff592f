"""Replaces each LMHLO op that computes by launches, copies and fills."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple

from hlod_compiler.hlo.graph import Computation
from hlod_compiler.hlo.printer import Digests
from hlod_compiler.hlo.shapes import ELEMENT_TYPES, Shape, inverse, pick
from hlod_compiler.kernels.cudnn_attention import Candidate, candidate_for
from hlod_compiler.kernels.equivalence import canonical_form
from hlod_compiler.kernels.function import Argument, Kernel
from hlod_compiler.kernels.planning import Fusion
from hlod_compiler.kernels.schedules.config import BUFFER_ALIGNMENT
from hlod_compiler.lowering.buffers_of import extent
from hlod_compiler.lowering.regions import is_kernel, read_kernel
from hlod_compiler.lowering.repeats import REPEAT
from hlod_compiler.lowering.value_types import memref_of, shape_of_type
from hlod_compiler.passes.fusion.in_place import results_of, updated_values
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
    kernels = {kernel.name: kernel for planned in launcher.planned.values() for kernel in planned.kernels}
    kernels |= {kernel.name: kernel for each in launcher.candidates.values() for kernel in each.kernels.values()}
    return [planned.fusion for planned in launcher.planned.values()], list(kernels.values())


def add_gpu_module(module: Op, functions: Iterable[Op]) -> None:
    body = Region()
    body.ops = list(functions)
    module.body.add("gpu.module", attrs={"sym_name": "kernels"}, regions=[body])


class _Body(NamedTuple):
    """What a kernel op computes, whatever its buffers."""

    computation: Computation  # in the form that kernels are written for
    structure: str  # a hash of it
    parts: tuple[int, ...]
    schedule: str
    added: list[Shape]  # results that the form has added, which need buffers
    updated: dict[int, "_Body"]  # what a result's buffer must hold before the kernel starts, by the result's number


class _Planned(NamedTuple):
    fusion: Fusion
    kernels: list[Kernel]
    order: list[int]  # of the fusion's inputs, as `canonical_form` has them


class _Launcher:
    def __init__(self, target: Target, configs: Configs) -> None:
        self.target, self.configs, self.faults = target, configs, Faults()
        self.planned: dict[Hashable, _Planned] = {}  # the first of each set of equivalent fusions
        self._launches: dict[Hashable, tuple[list[Kernel], list[int]]] = {}
        self.candidates: dict[str, Candidate] = {}  # by the names of the attention kernels that cuDNN can replace
        self._bodies: dict[Op, tuple[_Body, int]] = {}  # with their counts of inputs

    def replace_in(self, region: Region) -> None:
        ops, region.ops = region.ops, []
        for op in ops:
            if op.name == REPEAT or is_kernel(op):
                with self.faults.at(op.location):
                    region.ops += self._replacement(op)
                continue
            region.ops.append(op)
            for inner in op.regions:
                self.replace_in(inner)

    def _replacement(self, op: Op) -> list[Op]:
        if op.name != REPEAT:
            source = read_kernel(op)
            body = _body(source.computation, source.parts, source.schedule)
            inputs, outputs = source.inputs, source.outputs
            self._bodies[op] = body, len(inputs)
        elif op.attrs["of"] in self._bodies:
            body, count = self._bodies[op.attrs["of"]]
            inputs, outputs = list(op.operands[:count]), list(op.operands[count:])
        else:
            assert self.faults.found, "a repeat must follow its first op"
            return []
        return self._lower(body, inputs, outputs, op.location)

    def _lower(self, body: _Body, inputs: list[Value], outputs: list[Value], location: Location) -> list[Op]:
        if not any(output.type.size for output in outputs):
            return []
        ops = [Op("memref.alloc", (), [memref_of(shape)], location=location) for shape in body.added]
        outputs = outputs + [op.result for op in ops]
        if len(outputs) == 1 and (plain := _copy_or_fill(body.computation, inputs, outputs[0], location)) is not None:
            return plain
        for number, before in body.updated.items():
            ops += self._lower(before, inputs, [outputs[number]], location)
        kernels, passed = self._kernels_for(body, inputs, outputs, location)
        arguments = [*[inputs[number] for number in passed], *outputs]
        for kernel in kernels:
            attrs = {"kernel": Symbol(kernel.name), "blocks": kernel.blocks, "threads": kernel.threads}
            attrs |= {"dynamic_shared_memory_size": kernel.shared_bytes} if kernel.shared_bytes else {}
            if candidate := self.candidates.get(kernel.name):
                attrs["attention"] = candidate.attrs_beside(kernel)
            ops.append(Op("gpu.launch_func", list(arguments), attrs=attrs, location=location))
        return ops

    def _kernels_for(
        self, body: _Body, inputs: list[Value], outputs: list[Value], location: Location
    ) -> tuple[list[Kernel], list[int]]:
        """Gives the kernels, which may be an equivalent fusion's, and the order in which they take the inputs."""
        identity = body.structure, body.parts, body.schedule, *_arguments(inputs, outputs)
        if identity not in self._launches:
            fusion = Fusion(self.target, body.computation, *identity, location)
            form = canonical_form(results_of(body.computation))
            order = list(dict.fromkeys([*form.parameters, *range(len(inputs))]))
            arguments = [*[fusion.inputs[number] for number in order], *fusion.outputs]
            key = form.key, body.parts, body.schedule, fusion.grids, *[argument.key for argument in arguments]
            if key not in self.planned:
                self.planned[key] = _Planned(fusion, fusion.kernels(self.configs.get(fusion.digest)), order)
                if candidate := candidate_for(fusion):
                    self.candidates[self.planned[key].kernels[0].name] = candidate
            planned = self.planned[key]
            self._launches[identity] = planned.kernels, list(pick(order, inverse(planned.order)))
        return self._launches[identity]


def _body(computation: Computation, parts: tuple[int, ...] = (), schedule: str = "") -> _Body:
    added = to_kernel_form(computation, schedule)
    updated = {
        number: _body(Computation(computation.name, computation.parameters, operand))
        for number, operand in ({} if schedule else updated_values(computation, parts)).items()
    }
    return _Body(computation, Digests().of(computation), parts, schedule, added, updated)


def _copy_or_fill(
    computation: Computation, inputs: Sequence[Value], output: Value, location: Location
) -> list[Op] | None:
    """Returns a memcpy, a memset or no ops at all, if that does the work. Returns None if a kernel is needed."""
    op = computation.root
    while op.opcode == "copy" or (is_relabelling(op) and not output.type.strides):
        op = op.operands[0]
    if op.opcode == "parameter":
        given = inputs[op.attrs["number"]]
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


def _arguments(inputs: list[Value], outputs: list[Value]) -> tuple[tuple[Argument, ...], tuple[Argument, ...]]:
    memrefs, first_output = inputs + outputs, len(inputs)
    require(len(memrefs) <= _MOST_ARGUMENTS, f"a kernel takes at most {_MOST_ARGUMENTS} buffers, not {len(memrefs)}")
    extents, arguments = list(map(extent, memrefs)), []
    shared = _overlapping(extents, first_output)
    for number, memref in enumerate(memrefs):
        shape, alignment = shape_of_type(memref.type), math.gcd(extents[number][1], BUFFER_ALIGNMENT)
        if alignment < ELEMENT_TYPES[shape.dtype].nbytes:
            raise Fault(f"a view as {memref.type} must start at a whole element")
        arguments.append(Argument(shape, alignment, number not in shared))
    return tuple(arguments[:first_output]), tuple(arguments[first_output:])


def _overlapping(extents: Sequence[tuple[Value, int, int]], first_output: int) -> set[int]:
    """Returns the numbers of the memrefs that share bytes with another, where one of the two is an output."""
    spans: dict[Value, list[tuple[int, int, int]]] = defaultdict(list)
    found: set[int] = set()
    for number, (root, start, size) in enumerate(extents):
        for other, other_start, other_end in spans[root] if number >= first_output else ():
            if start < other_end and other_start < start + size:
                found |= {number, other}
        spans[root].append((number, start, start + size))
    return found
