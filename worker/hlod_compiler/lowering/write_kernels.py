"""Writes the LMHLO ops that become kernels, with their regions of mhlo ops. `regions` reads them back."""

from collections.abc import Iterable, Sequence
from typing import TypeAlias

from hlod_compiler.hlo import build
from hlod_compiler.hlo.graph import Computation, Instruction
from hlod_compiler.hlo.ops import ELEMENTWISE
from hlod_compiler.hlo.shapes import Shape
from hlod_compiler.lowering.mhlo_attributes import CALLEES, NAMES, dense_integers, write_attributes
from hlod_compiler.lowering.value_types import shape_of_type, tensor_of
from hlod_ir.attributes import Dense
from hlod_ir.core import Op, Region, Value
from hlod_ir.diagnostics import NOWHERE, Location

# These are written as an op of their own on buffers. Any other stands in a fusion, even alone.
_LONE_OPCODES = ELEMENTWISE | {"iota", "reduce", "scatter", "select-and-scatter", "sort"}

_Tree: TypeAlias = "Value | list[_Tree]"
_MHLO_NAMES = {opcode: f"mhlo.{name}" for opcode, name in NAMES.items()}


def kernel_op(op: Instruction, inputs: Sequence[Value], outputs: Sequence[Value]) -> Op:
    if op.opcode in _LONE_OPCODES:
        attrs, regions = write_attributes(op.opcode, op.attrs), _regions_of(op)
        return Op(f"lmhlo.{NAMES[op.opcode]}", [*inputs, *outputs], (), attrs, regions, op.location)
    if op.opcode == "fusion":
        computation = op.attrs["calls"]
        attrs = {"parts": dense_integers(op.attrs["parts"])} if op.attrs["parts"] else {}
        attrs |= {"schedule": op.attrs["schedule"]} if op.attrs["schedule"] else {}
    else:
        computation, attrs = build.computation("", [x.shape for x in op.operands], lambda *given: op.copy(given)), {}
    body = Region()
    tensors = [_load(body, memref, op.location) for memref in inputs]
    for result, memref in zip(_write_ops(body, computation, tensors, op.location), outputs, strict=True):
        body.add("memref.tensor_store", [result, memref], location=op.location)
    body.add("lmhlo.terminator")
    return Op("lmhlo.fusion", (), (), attrs, [body], op.location)


def scalar_region(computation: Computation) -> Region:
    region = Region([tensor_of(parameter.shape) for parameter in computation.parameters])
    region.add("mhlo.return", _write_ops(region, computation, region.arguments, NOWHERE))
    return region


def _regions_of(op: Instruction) -> Sequence[Region]:
    return [scalar_region(op.attrs[name]) for name in CALLEES[op.opcode]] if op.opcode in CALLEES else ()


def _load(body: Region, memref: Value, location: Location) -> Value:
    shape = shape_of_type(memref.type)
    attrs = {"xla_shape": shape.text()} if shape.layout else {}
    return body.add("bufferization.to_tensor", [memref], [tensor_of(shape)], attrs, (), location).result


def _write_ops(region: Region, computation: Computation, arguments: Iterable[Value], around: Location) -> list[Value]:
    """Writes a computation's ops into a region, and gives the root's leaves.

    Tuples are not written: an op has one result for each leaf.
    """
    remaining = iter(arguments)

    def assemble(shape: Shape) -> _Tree:
        return [assemble(element) for element in shape.elements] if shape.is_tuple else next(remaining)

    values: dict[Instruction, _Tree] = {parameter: assemble(parameter.shape) for parameter in computation.parameters}
    for op in computation.instructions():
        operands = [values[operand] for operand in op.operands]
        if op.opcode == "tuple":
            values[op] = operands
        elif op.opcode == "get-tuple-element":
            values[op] = operands[0][op.attrs["index"]]  # type: ignore[index]
        elif op.opcode != "parameter":
            results = _write_op(region, op, operands, around if op.location is NOWHERE else op.location)  # type: ignore[arg-type]
            values[op] = list(results) if op.shape.elements else results[0]
    return _leaves(values[computation.root])


def _write_op(region: Region, op: Instruction, operands: list[Value], location: Location) -> list[Value]:
    types = [tensor_of(shape) for shape in op.shape.elements or (op.shape,)]
    if op.opcode == "constant":
        attrs = {"value": Dense(types[0], op.attrs["literal"])}
    else:
        attrs = write_attributes(op.opcode, op.attrs) if op.attrs else {}
    return region.add(_MHLO_NAMES[op.opcode], operands, types, attrs, _regions_of(op), location).results


def _leaves(tree: _Tree) -> list[Value]:
    return [tree] if isinstance(tree, Value) else [leaf for branch in tree for leaf in _leaves(branch)]
