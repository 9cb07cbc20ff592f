"""Reads and writes a kernel's arrays in memory, by their elements' row-major positions."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from hlod_compiler.hlo.shapes import REAL_PART, Shape
from hlod_compiler.kernels.builder import Builder
from hlod_compiler.kernels.conversions import wrapped
from hlod_compiler.kernels.indices import Index, coordinates, weighted_sum
from hlod_compiler.kernels.numbers import REGISTER_TYPES, Complex, Element, Number, numbers_in
from hlod_compiler.kernels.positions import lies_in, number_of
from hlod_ir.core import Value
from hlod_ir.types import I8, Type, memref, vector

_SHARED_ALIGNMENT = 16  # bytes; what the widest loads, ldmatrix and cp.async need


def flat_memref(shape: Shape) -> Type:
    element = I8 if shape.dtype == "pred" else REGISTER_TYPES[REAL_PART.get(shape.dtype, shape.dtype)]
    return memref((shape.size * (2 if shape.kind == "complex" else 1),), element)


@dataclass(slots=True)
class Buffer:
    builder: Builder
    memref: Value
    shape: Shape
    unaligned: bool = False  # whether a vector may be read from anywhere, and not only a multiple of its length
    start: int = 0  # in the memref

    @property
    def is_shared(self) -> bool:
        return self.memref.op is not None and self.memref.op.name == "memref.reinterpret_cast"

    def load(self, position: Index) -> Element:
        dtype = REAL_PART.get(self.shape.dtype, self.shape.dtype)
        values = [self._load(offset) for offset in self.offsets(position)]
        if dtype == "pred":
            return Number(self.builder, values[0], "u8").ne(0)
        numbers = [wrapped(Number(self.builder, value, dtype), dtype) for value in values]
        return Complex(*numbers) if len(numbers) == 2 else numbers[0]

    def store(self, position: Index, element: Element) -> None:
        for offset, number in zip(self.offsets(position), numbers_in([element]), strict=True):
            self._store(offset, stored_form(number).value)

    def offsets(self, position: Index) -> list[Index]:
        """Says where an element is in the flat memref. A complex one is in two places."""
        if self.shape.layout:
            position = weighted_sum(zip(coordinates(position, self.shape.dims), self.shape.strides, strict=True))
        offsets = [position * 2, position * 2 + 1] if self.shape.kind == "complex" else [position]
        return [offset + self.start for offset in offsets]

    def _load(self, offset: Index) -> Value:
        builder, element = self.builder, self.memref.type.element
        if (first := offset.first_lane()) and ((aligned := bool(offset.chunk())) or self.unaligned):
            operands = [self.memref, number_of(builder, first).value]
            attrs: dict[str, Any] = {} if aligned else {"unaligned": True}
            return builder.add("vector.load", operands, [vector(offset.lanes, element)], **attrs).result
        loads = [builder.add("memref.load", [self.memref, at], [element]).result for at in self._each_lane(offset)]
        return builder.from_lanes(loads)

    def _store(self, offset: Index, value: Value) -> None:
        builder = self.builder
        if chunk := offset.chunk():
            first = number_of(builder, chunk * offset.lanes).value
            builder.add("vector.store", [builder.spread(value, offset.lanes), self.memref, first])
        else:
            for lane, at in enumerate(self._each_lane(offset)):
                builder.add("memref.store", [builder.lane(value, lane), self.memref, at])

    def _each_lane(self, offset: Index) -> list[Value]:
        if first := offset.first_lane():
            return [number_of(self.builder, first + lane).value for lane in range(offset.lanes)]
        return [self.builder.lane(number_of(self.builder, offset).value, lane) for lane in range(offset.lanes)]


def choose_buffers(buffers: Sequence[Buffer], choices: Sequence[Sequence[int]], chosen: Index) -> list[Buffer]:
    """Gives the buffers, with those of the chosen list of numbers in place of those of the first list.

    The choice is made as the kernel runs, by halves, so a thread reads just its own arguments. Selects would read all.
    """
    if not (differing := [numbers for numbers in zip(*choices, strict=True) if len(set(numbers)) > 1]):
        return list(buffers)
    builder = buffers[0].builder

    def among(start: int, end: int) -> Sequence[Value]:
        if end - start == 1:
            return [buffers[numbers[start]].memref for numbers in differing]
        middle = (start + end) // 2
        is_early = lies_in(builder, chosen, middle).value
        sides = [builder.region((), partial(among, *half)) for half in ((start, middle), (middle, end))]
        return builder.add("scf.if", [is_early], [x.type for x in sides[0].ops[-1].operands], sides).results

    memrefs = {numbers[0]: found for numbers, found in zip(differing, among(0, len(choices)), strict=True)}
    return [replace(buffer, memref=memrefs.get(n, buffer.memref)) for n, buffer in enumerate(buffers)]


def shared_buffers(builder: Builder, dtypes: Iterable[str], size: int) -> list[Buffer]:
    """Lays out one buffer of `size` elements for each type, as `shared_arrays` does."""
    return shared_arrays(builder, [Shape(dtype, (size,)) for dtype in dtypes])


def shared_arrays(builder: Builder, shapes: Iterable[Shape]) -> list[Buffer]:
    """Lays out a buffer of each shape in shared memory, one after the other and each aligned to 16 bytes.

    They take the place of any that were made before, so a barrier must come between the uses.
    """
    buffers, used = [], 0
    for shape in shapes:
        flat = flat_memref(shape)
        start = used // flat.element.nbytes
        memory = builder.shared_memory(memref((start + flat.size,), flat.element))
        buffers.append(Buffer(builder, memory, shape, start=start))
        used += shared_bytes_of([shape])
    return buffers


def shared_bytes_of(shapes: Iterable[Shape]) -> int:
    """Gives the shared memory that `shared_arrays` takes for these shapes, without writing a kernel."""
    return sum(-(-flat_memref(shape).nbytes // _SHARED_ALIGNMENT) * _SHARED_ALIGNMENT for shape in shapes)


def stored_form(number: Number) -> Number:
    """Returns a number as memory holds it.

    A pred is a byte of 0 or 1, and a narrow integer leaves its byte's high bits clear.
    """
    if number.kind == "pred":
        return number.resized("u8")
    return number & (1 << number.bits) - 1 if number.bits < 8 and number.kind != "float" else number
