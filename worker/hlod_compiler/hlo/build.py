"""Makes new instructions for passes. Each takes its shape from its op's rule, and is row-major."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from hlod_compiler.hlo.attributes import Padding, Slice
from hlod_compiler.hlo.graph import Computation, Instruction
from hlod_compiler.hlo.literals import literal_of
from hlod_compiler.hlo.ops import OPS
from hlod_compiler.hlo.shapes import UNKNOWN, Shape, tuple_of

Operand = Instruction | int | float


def op(opcode: str, *operands: Instruction, shape: Shape = UNKNOWN, **attrs: Any) -> Instruction:
    definition = OPS[opcode]
    made = Instruction(opcode, shape, operands, {**definition.attrs, **attrs})
    if shape is UNKNOWN:
        made.shape = definition.rule(made)
    return made


def apply(opcode: str, *operands: Operand, **attrs: Any) -> Instruction:
    """Makes an elementwise op. A Python number stands for an array like the last operand that is an array."""
    model = [operand for operand in operands if isinstance(operand, Instruction)][-1]
    arrays = (x if isinstance(x, Instruction) else full(model.dtype, model.dims, x) for x in operands)
    return op(opcode, *arrays, **attrs)


def compare(lhs: Operand, direction: str, rhs: Operand) -> Instruction:
    return apply("compare", lhs, rhs, direction=direction)


def parameter(number: int, shape: Shape) -> Instruction:
    return Instruction("parameter", shape, (), {"number": number})


def constant(dtype: str, value: complex) -> Instruction:
    return op("constant", shape=Shape(dtype), literal=literal_of(value, dtype))


def full(dtype: str, dims: Sequence[int], value: complex) -> Instruction:
    return broadcast(constant(dtype, value), dims)


def iota(dtype: str, dims: Sequence[int], dimension: int) -> Instruction:
    return op("iota", shape=Shape(dtype, tuple(dims)), iota_dimension=dimension)


def convert(x: Instruction, dtype: str) -> Instruction:
    return x if x.dtype == dtype else Instruction("convert", Shape(dtype, x.shape.dims), (x,), {})


def reshape(x: Instruction, dims: Sequence[int]) -> Instruction:
    dims = tuple(dims)
    return x if x.shape.dims == dims else Instruction("reshape", Shape(x.shape.dtype, dims), (x,), {})


def broadcast(x: Instruction, dims: Sequence[int], dimensions: Iterable[int] = ()) -> Instruction:
    if not dims:
        return x
    return Instruction("broadcast", Shape(x.shape.dtype, tuple(dims)), (x,), {"dimensions": tuple(dimensions)})


def transpose(x: Instruction, order: Sequence[int]) -> Instruction:
    return x if list(order) == sorted(order) else op("transpose", x, dimensions=tuple(order))


def slice_along(x: Instruction, dimension: int, start: int, limit: int) -> Instruction:
    return op(
        "slice", x, slice=tuple(Slice(start, limit) if d == dimension else Slice(0, n) for d, n in enumerate(x.dims))
    )


def pad(x: Instruction, value: Instruction, padding: dict[int, Padding]) -> Instruction:
    if not any(map(any, padding.values())):
        return x
    return op("pad", x, value, padding=tuple(padding.get(d, Padding()) for d in range(x.shape.rank)))


def concatenate(parts: Sequence[Instruction], dimension: int) -> Instruction:
    return parts[0] if len(parts) == 1 else op("concatenate", *parts, dimensions=(dimension,))


def total(x: Instruction, dimensions: Iterable[int]) -> Instruction:
    adder = computation("add", [Shape(x.dtype)] * 2, lambda a, b: op("add", a, b))
    return op("reduce", x, constant(x.dtype, 0), dimensions=tuple(dimensions), to_apply=adder)


def make_tuple(elements: Iterable[Instruction]) -> Instruction:
    operands = tuple(elements)
    return Instruction("tuple", tuple_of([operand.shape for operand in operands]), operands, {})


def one_or_tuple(elements: Sequence[Instruction]) -> Instruction:
    return elements[0] if len(elements) == 1 else make_tuple(elements)


def element(x: Instruction, index: int) -> Instruction:
    if x.opcode == "tuple":
        return x.operands[index]
    return Instruction("get-tuple-element", x.shape.elements[index], (x,), {"index": index})


def elements(x: Instruction) -> list[Instruction]:
    return [element(x, index) for index in range(len(x.shape.elements))]


def leaves(x: Instruction) -> list[Instruction]:
    """Returns the arrays and tokens in a value, depth first."""
    if not x.shape.is_tuple:
        return [x]
    return [leaf for part in elements(x) for leaf in leaves(part)]


def assemble(shape: Shape, parts: Iterable[Instruction]) -> Instruction:
    """Builds a value of this shape from its leaves, which is the inverse of `leaves`."""
    remaining: Iterator[Instruction] = iter(parts)
    return make_tuple([assemble(inner, remaining) for inner in shape.elements]) if shape.is_tuple else next(remaining)


def map_leaves(x: Instruction, change: Callable[[Instruction], Instruction]) -> Instruction:
    return assemble(x.shape, [change(leaf) if leaf.shape.is_array else leaf for leaf in leaves(x)])


def computation(name: str, shapes: Iterable[Shape], body: Callable[..., Instruction]) -> Computation:
    parameters = [parameter(number, shape) for number, shape in enumerate(shapes)]
    return Computation(name, parameters, body(*parameters))


def repeat(count: int, initial: Sequence[Instruction], step: Callable[..., Sequence[Instruction]]) -> list[Instruction]:
    """Makes a `while` that calls `step(counter, *values)` for the counters from 0 to `count` - 1."""
    start = make_tuple([constant("s32" if count < 1 << 31 else "s64", 0), *initial])

    def body(state: Instruction) -> Instruction:
        counter, *values = leaves(state)
        return make_tuple([apply("add", counter, 1), *step(counter, *values)])

    condition = computation("more", [start.shape], lambda state: compare(element(state, 0), "LT", count))
    return leaves(op("while", start, condition=condition, body=computation("step", [start.shape], body)))[1:]
