"""Ops, values and regions. Every region has exactly one block, so there is no class for blocks."""

from collections.abc import Iterator, Sequence
from typing import Any

from hlod_ir.diagnostics import NOWHERE, Location
from hlod_ir.types import Type


class Value:
    __slots__ = ("op", "type")

    def __init__(self, type: Type, op: "Op | None" = None) -> None:
        self.type = type
        self.op = op  # None for a region's argument


class Op:
    __slots__ = ("attrs", "location", "name", "operands", "regions", "results")

    def __init__(
        self,
        name: str,
        operands: Sequence[Value] = (),
        result_types: Sequence[Type] = (),
        attrs: dict[str, Any] | None = None,
        regions: Sequence["Region"] = (),
        location: Location = NOWHERE,
    ) -> None:
        self.name = name
        self.operands = operands
        if len(result_types) == 1:  # most ops, and a comprehension would double what they cost
            self.results = [Value(result_types[0], self)]
        else:
            self.results = [Value(result, self) for result in result_types] if result_types else []
        self.attrs = {} if attrs is None else attrs
        self.regions = regions
        self.location = location

    @property
    def result(self) -> Value:
        return self.results[0]

    @property
    def body(self) -> "Region":
        return self.regions[0]

    def walk(self) -> Iterator["Op"]:
        """Yields every op inside this one, in the order of the text."""
        for region in self.regions:
            for op in region.ops:
                yield op
                if op.regions:
                    yield from op.walk()


class Region:
    __slots__ = ("arguments", "ops")

    def __init__(self, argument_types: Sequence[Type] = ()) -> None:
        self.arguments = [Value(argument) for argument in argument_types]
        self.ops: list[Op] = []

    def add(
        self,
        name: str,
        operands: Sequence[Value] = (),
        result_types: Sequence[Type] = (),
        attrs: dict[str, Any] | None = None,
        regions: Sequence["Region"] = (),
        location: Location = NOWHERE,
    ) -> Op:
        op = Op(name, operands, result_types, attrs, regions, location)
        self.ops.append(op)
        return op


def module(name: str | None = None, attrs: dict[str, Any] | None = None) -> Op:
    return Op("builtin.module", attrs={**({"sym_name": name} if name else {}), **(attrs or {})}, regions=[Region()])


def function(name: str, body: Region, result_types: Sequence[Type] = (), op_name: str = "func.func") -> Op:
    """Makes a function op. Its `arg_attrs` holds one dictionary for each argument, or none at all."""
    return Op(op_name, attrs={"sym_name": name, "result_types": list(result_types), "arg_attrs": []}, regions=[body])


def symbols(parent: Op, op_name: str = "func.func") -> dict[str, Op]:
    return {op.attrs["sym_name"]: op for op in parent.body.ops if op.name == op_name}
