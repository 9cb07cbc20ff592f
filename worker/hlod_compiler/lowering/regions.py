"""Reads LMHLO's kernel ops back as verified HLO computations. The LMHLO may be a user's, and so may hold anything.

It must have passed `hlod_ir.verifier.verify_forms`, which checks the kinds of operands and attributes.
"""

from collections.abc import Sequence
from typing import NamedTuple

from hlod_compiler.hlo import build
from hlod_compiler.hlo.graph import Computation, Instruction
from hlod_compiler.hlo.shapes import Shape, one_or_tuple
from hlod_compiler.hlo.verifier import verify
from hlod_compiler.lowering.fields import integers
from hlod_compiler.lowering.mhlo_attributes import CALLEES, OPCODES, read_attributes
from hlod_compiler.lowering.value_types import shape_of_type, tensor_of
from hlod_ir.core import Op, Region, Value
from hlod_ir.diagnostics import Fault, Faults, Location, require
from hlod_ir.dialects import FORMS

_LONE_KERNELS = {
    f"lmhlo.{name}": opcode for name, opcode in {**OPCODES, "dot": "dot"}.items() if f"lmhlo.{name}" in FORMS
}
_TENSOR_OPS = {f"mhlo.{name}": opcode for name, opcode in OPCODES.items()}


class KernelSource(NamedTuple):
    computation: Computation  # parameter i is inputs[i], with its layout. The root's leaves go to the outputs
    inputs: list[Value]
    outputs: list[Value]
    parts: tuple[int, ...] = ()
    schedule: str = ""  # named where the ops alone do not decide it


def is_kernel(op: Op) -> bool:
    return op.name == "lmhlo.fusion" or op.name in _LONE_KERNELS


def read_kernel(op: Op) -> KernelSource:
    """Reads a fusion or a lone op as a computation and its buffers. Raises InvalidModule if it is unsound."""
    reader = _Reader(op.location)
    try:
        return reader.fusion(op) if op.name == "lmhlo.fusion" else reader.lone(op)
    except Fault as fault:
        faults = Faults()
        faults.add(reader.location, str(fault))
        faults.raise_any()
        raise


def read_computation(region: Region) -> Computation:
    """Reads a region of scalars, such as a combiner. Raises a Fault, for the caller to locate."""
    return _Reader(Location()).scalar_region(region)


class _Reader:
    def __init__(self, location: Location) -> None:
        self.location = location  # of the op that is being read
        self.values: dict[Value, Instruction] = {}

    def lone(self, op: Op) -> KernelSource:
        form = FORMS[op.name]
        groups = zip(form.operands, form.group(op).values(), strict=True)
        count = sum(len(group) if operand.variadic else 1 for operand, group in groups if not operand.written)
        inputs, outputs = list(op.operands[:count]), list(op.operands[count:])
        parameters = [self.parameter(number, memref) for number, memref in enumerate(inputs)]
        root = self.instruction(_LONE_KERNELS[op.name], op, parameters, outputs)
        return KernelSource(Computation(op.name, parameters, root), inputs, outputs)

    def fusion(self, fusion: Op) -> KernelSource:
        require(not fusion.body.arguments, "the region of a fusion takes no arguments")
        inputs, parameters = list[Value](), list[Instruction]()
        outputs, results, stored = list[Value](), list[Instruction](), set[Value]()
        for op in _before_terminator(fusion.body, "lmhlo.terminator"):
            self.location = op.location
            if op.name == "bufferization.to_tensor":
                require(len(op.results) == 1, "to_tensor gives one tensor")
                _check_access(op.operands[0], op.result, stored)
                self.values[op.result] = self.parameter(len(inputs), op.operands[0])
                parameters.append(self.values[op.result])
                inputs.append(op.operands[0])
            elif op.name == "memref.tensor_store":
                _check_access(op.operands[1], op.operands[0], stored)
                results += self.operands(op.operands[:1])
                outputs.append(op.operands[1])
                stored.add(op.operands[1])
            else:
                self.tensor_op(op)
        self.location = fusion.location
        require(results, "a fusion must store a result")
        parts = integers(fusion, "parts") if "parts" in fusion.attrs else ()
        require(not parts or (min(parts) > 0 and sum(parts) == len(results)), "parts must add up to the results")
        computation = Computation("fusion", parameters, _root(results))
        return KernelSource(computation, inputs, outputs, parts, fusion.attrs.get("schedule", ""))

    def scalar_region(self, region: Region) -> Computation:
        outer, self.values, around = self.values, {}, self.location
        parameters = [self.parameter(number, argument) for number, argument in enumerate(region.arguments)]
        self.values.update(zip(region.arguments, parameters, strict=True))
        for op in _before_terminator(region, "mhlo.return"):
            self.location = op.location
            self.tensor_op(op)
        self.location = around
        for value in self.values:
            require(value.type.kind == "tensor" and not value.type.shape, "this op's region works on scalar tensors")
        root = build.one_or_tuple(self.operands(region.ops[-1].operands))
        self.values = outer
        return Computation("region", parameters, root)

    def parameter(self, number: int, value: Value) -> Instruction:
        return Instruction("parameter", shape_of_type(value.type), (), {"number": number}, self.location)

    def operands(self, values: Sequence[Value]) -> list[Instruction]:
        try:
            return [self.values[value] for value in values]
        except KeyError:
            raise Fault("an operand must be a tensor that is defined in this region") from None

    def tensor_op(self, op: Op) -> None:
        if op.name not in _TENSOR_OPS:
            raise Fault(f"{op.name} cannot stand in this region")
        made = self.instruction(_TENSOR_OPS[op.name], op, self.operands(op.operands), op.results)
        if len(op.results) == 1:
            self.values[op.results[0]] = made
        else:
            self.values.update((result, build.element(made, index)) for index, result in enumerate(op.results))

    def instruction(self, opcode: str, op: Op, operands: list[Instruction], results: Sequence[Value]) -> Instruction:
        shape = one_or_tuple([shape_of_type(result.type) for result in results]).plain
        if opcode == "constant":
            return _constant(op, shape)
        attrs = read_attributes(opcode, op)
        for name, region in zip(CALLEES.get(opcode, ()), op.regions, strict=True):
            attrs[name] = self.scalar_region(region)
        made = Instruction(opcode, shape, tuple(operands), attrs, op.location)
        if opcode == "broadcast":
            _drop_stretched_dimensions(made)
        verify(made)
        if opcode in _NORMAL_FORMS:
            _NORMAL_FORMS[opcode](made)
        return made


def _before_terminator(region: Region, terminator: str) -> list[Op]:
    require(region.ops and region.ops[-1].name == terminator, f"this op's region must end with {terminator}")
    return region.ops[:-1]


def _check_access(memref: Value, tensor: Value, stored: set[Value]) -> None:
    require(memref not in stored or not memref.type.size, "a fusion cannot use a buffer again once it has stored to it")
    if (memref.type.shape, memref.type.element, "tensor") != (tensor.type.shape, tensor.type.element, tensor.type.kind):
        raise Fault(f"{memref.type} does not hold a {tensor.type}")


def _root(results: list[Instruction]) -> Instruction:
    """Returns a tuple of the results, or the op itself if they are all the results of one op, in order."""
    if results[0].opcode == "get-tuple-element":
        whole = results[0].operands[0]
        picked = [(result.attrs.get("index"), *result.operands) for result in results]
        if picked == [(index, whole) for index in range(len(whole.shape.elements))]:
            return whole
    return build.one_or_tuple(results)


def _constant(op: Op, shape: Shape) -> Instruction:
    value = op.attrs["value"]
    require(shape.is_array and tensor_of(shape) == value.type, f"this constant's value is a {value.type}")
    if len(value.data) == shape.nbytes:
        return Instruction("constant", shape, (), {"literal": value.data}, op.location)
    return build.broadcast(Instruction("constant", Shape(shape.dtype), (), {"literal": value.data}), shape.dims)


# mhlo allows a little more than the kernels are written for. What we print is already in these forms.


def _drop_stretched_dimensions(broadcast: Instruction) -> None:
    """Reshapes away the dimensions of size 1 that a broadcast stretches, which mhlo allows and HLO does not."""
    dimensions = broadcast.attrs["dimensions"]
    if len(broadcast.operands) == 1 and 1 in (sizes := broadcast.operands[0].dims) and len(sizes) == len(dimensions):
        pairs = zip(dimensions, sizes, strict=True)
        kept = [(d, size) for d, size in pairs if size != 1 or broadcast.dims[d : d + 1] in ((), (1,))]
        broadcast.operands = (build.reshape(broadcast.operands[0], [size for _, size in kept]),)
        broadcast.attrs["dimensions"] = tuple(d for d, _ in kept)


def _spread_scalars(op: Instruction) -> None:
    op.operands = tuple(x if x.dims else build.broadcast(x, op.dims) for x in op.operands)


def _require_scalar_starts(op: Instruction) -> None:
    starts = op.operands[1 if op.opcode == "dynamic-slice" else 2 :]
    require(not any(start.dims for start in starts), "each start index must be a scalar")


_NORMAL_FORMS = {
    **dict.fromkeys(("select", "clamp"), _spread_scalars),
    **dict.fromkeys(("dynamic-slice", "dynamic-update-slice"), _require_scalar_starts),
}
