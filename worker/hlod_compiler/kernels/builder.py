"""Writes the ops of one kernel. An op that is asked for twice is written once."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from hlod_ir.core import Op, Region, Value
from hlod_ir.diagnostics import Fault
from hlod_ir.types import I8, Type, memref, vector

_MOST_OPS = 200_000  # our own fusions stay far below; one written by hand may read a value in 2^n ways


def lanes_of(value: Value) -> int:
    return value.type.shape[0] if value.type.kind == "vector" else 1


class Builder:
    def __init__(self, argument_types: Sequence[Type], dynamic_shared_bytes: int = 0) -> None:
        """Starts a kernel.

        With `dynamic_shared_bytes`, the block's shared buffer is the memory that the launch provides.
        """
        self.known: dict[Hashable, Any] = {}  # whatever has been computed, and is in scope
        self.largest_index = 0
        self._region = self._body = Region(argument_types)
        self._prologue = Region()
        self._constants: dict[Hashable, Value] = {}
        kind = "gpu.dynamic_shared_memory" if dynamic_shared_bytes else "gpu.workgroup_buffer"
        self._shared = Op(kind, (), [memref((dynamic_shared_bytes,), I8)])
        self._used: set[Value] = set()
        self._count = 0

    @property
    def arguments(self) -> list[Value]:
        return self._body.arguments

    @property
    def shared_bytes(self) -> int:
        return self._shared.result.type.size

    def finish(self) -> Region:
        self._body.add("gpu.return")
        self._body.ops[:0] = [op for op in self._prologue.ops if op.result in self._used]
        return self._body

    def constant(self, value: float, type: Type) -> Value:
        key = (repr(value), type)  # tells -0.0 from 0.0, and finds a NaN again
        if key not in self._constants:
            self._constants[key] = self._prologue.add("arith.constant", (), [type], {"value": value}).result
        return self._constants[key]

    def shared_memory(self, type: Type) -> Value:
        """Returns the start of the block's one shared buffer, which grows to fit."""
        if self._shared.result not in self._used:
            self._prologue.ops.append(self._shared)
        self._shared.result.type = memref((max(self.shared_bytes, type.nbytes),), I8)
        return self.pure("memref.reinterpret_cast", [self._shared.result], type)

    def add(
        self,
        name: str,
        operands: Sequence[Value] = (),
        result_types: Sequence[Type] = (),
        regions: Sequence[Region] = (),
        **attrs: Any,
    ) -> Op:
        self._used.update(operands)
        self._count += 1
        if self._count > _MOST_OPS:
            raise Fault(f"this would make a kernel of over {_MOST_OPS} ops; split the fusion")
        return self._region.add(name, operands, result_types, attrs, regions)

    def pure(self, name: str, operands: Sequence[Value], type: Type, **attrs: Any) -> Value:
        key = (name, type, *operands, *attrs.values())
        found: Value | None = self.known.get(key)
        if found is None:
            found = self.known[key] = self.add(name, operands, [type], **attrs).result
        return found

    def lanewise(self, name: str, operands: Sequence[Value], element: Type, **attrs: Any) -> Value:
        """Writes an op on scalars, or on vectors if any operand is one."""
        for operand in operands:
            if operand.type.kind == "vector":
                lanes = operand.type.shape[0]
                return self.pure(name, [self.spread(x, lanes) for x in operands], vector(lanes, element), **attrs)
        return self.pure(name, operands, element, **attrs)

    def spread(self, value: Value, lanes: int) -> Value:
        if lanes == 1 or value.type.kind == "vector":
            return value
        if value.op and value.op.name == "arith.constant":
            return self.constant(value.op.attrs["value"], vector(lanes, value.type))
        return self.pure("vector.broadcast", [value], vector(lanes, value.type))

    def lane(self, value: Value, position: int) -> Value:
        if value.type.kind != "vector":
            return value
        if value.op and value.op.name == "vector.from_elements":
            return value.op.operands[position]
        return self.pure("vector.extract", [value], value.type.element, position=position)

    def from_lanes(self, values: Sequence[Value]) -> Value:
        if all(value is values[0] for value in values):
            return values[0]
        return self.pure("vector.from_elements", values, vector(len(values), values[0].type))

    def region(self, argument_types: Sequence[Type], body: Callable[..., Sequence[Value]]) -> Region:
        """Makes a region that yields what `body` makes of its arguments."""
        region = Region(argument_types)
        with self._inside(region):
            self.add("scf.yield", body(*region.arguments))
        return region

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        region = Region()
        with self._inside(region):
            yield
            self.add("scf.yield")
        self.add("scf.if", [condition], regions=[region])

    def barrier(self) -> None:
        self.add("gpu.barrier")

    @contextmanager
    def _inside(self, region: Region) -> Iterator[None]:
        outer, in_scope = self._region, len(self.known)
        self._region = region
        yield
        self._region = outer
        while len(self.known) > in_scope:
            self.known.popitem()
