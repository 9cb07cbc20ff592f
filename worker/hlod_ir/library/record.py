"""Defines the record of a library call, and works out what follows from it for one use of the call."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any, NamedTuple

from hlod_ir.diagnostics import Fault, require

# An array's element type is one of HLO's, such as `s32`, or one of these, which follow from the first operand's.
SAME, REAL, COMPLEX = "same", "real", "complex"
_RELATED_TYPES = {REAL: {"c64": "f32", "c128": "f64"}, COMPLEX: {"f32": "c64", "f64": "c128"}}
REAL_TYPES, COMPLEX_TYPES = ("f32", "f64"), ("c64", "c128")
_LARGEST_SIZE = (1 << 31) - 1  # the libraries take sizes as 32-bit integers

# A record's functions get the call's `dtype`, sizes and attributes as fields of one object: `lambda p: p.m * p.n`.
Formula = Callable[[SimpleNamespace], Any]


class Array(NamedTuple):
    """An operand or a result: one number, vector or matrix for each member of the call's batch."""

    name: str  # under which a device's implementation receives it
    dims: tuple[str, ...] = ()  # the names of the sizes that follow the batch dimensions; at most two
    dtype: str = SAME  # or one of the record's `type_choices`
    written_if: str | None = None  # an attribute. Where it is false, this result is zeros and the device gets None
    is_batched: bool = True  # an operand that is not has no batch dimensions, and serves every member


class ArrayType(NamedTuple):
    dtype: str
    dims: tuple[int, ...]

    def __str__(self) -> str:
        return f"{self.dtype}[{','.join(map(str, self.dims))}]"


@dataclass(frozen=True)
class LibraryCall:
    """All that the compiler and the runtime know of one custom call.

    Every array starts with the same batch dimensions and is packed, and its matrices are column-major. An array that
    is both an operand and a result is overwritten in place.
    """

    target: str
    runs_as: str  # for the manual
    operands: tuple[Array, ...]
    results: tuple[Array, ...]
    operations: Formula  # the additions and multiplications for one real matrix, roughly
    attributes: Mapping[str, bool | int] = field(default_factory=dict)  # fields of the backend_config, with defaults
    dtypes: tuple[str, ...] = REAL_TYPES + COMPLEX_TYPES  # that the first operand may have
    derived_sizes: Mapping[str, Formula] = field(default_factory=dict)  # those that only results have
    checks: Mapping[str, Formula] = field(default_factory=dict)  # what must hold, by its words in an error message
    # If the call can be restated on the transposes of its matrices, this gives the sizes and attributes that change.
    # It then takes row-major matrices too.
    transposed: Formula | None = None
    type_choices: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # by the attribute that picks one of them
    may_wait: bool = True  # for the device, which keeps the call out of a CUDA graph
    on_tensor_cores: bool = False

    @property
    def arrays(self) -> tuple[Array, ...]:
        """Lists the operands, and then the results that overwrite none of them. Each has one buffer at run time."""
        return tuple(dict.fromkeys(self.operands + self.results))

    @property
    def overwrites(self) -> dict[int, int]:
        """Maps the number of each result that overwrites an operand to the number of that operand."""
        return {at: self.operands.index(array) for at, array in enumerate(self.results) if array in self.operands}

    def applied_to(self, operands: Sequence[ArrayType], attributes: Mapping[str, int]) -> "Invocation":
        """Reads the sizes from the operands' types. Raises a Fault if the operands do not fit the record."""
        if len(operands) != len(self.operands):
            names = ", ".join(array.name for array in self.operands)
            raise Fault(f"{self.target} takes the operands ({names}), but has {len(operands)}")
        sizes: dict[str, int] = {}
        for array, given in zip(self.operands, operands, strict=True):
            if len(given.dims) < len(array.dims):
                raise self._mismatch(array, operands)
            sizes = dict(zip(reversed(array.dims), reversed(given.dims), strict=False)) | sizes
        first = operands[0]
        batch = first.dims[: len(first.dims) - len(self.operands[0].dims)]
        invocation = Invocation(self, first.dtype, batch, {**sizes, **attributes})
        for array, given in zip(self.operands, operands, strict=True):
            if given != invocation.type_of(array):
                raise self._mismatch(array, operands)
        return invocation

    def _mismatch(self, array: Array, operands: Sequence[ArrayType]) -> Fault:
        wanted = (f"{each.name}[{','.join(('...', *each.dims))}]" for each in self.operands)
        given = f"{', '.join(map(str, operands))}, of which {array.name} has the wrong type or sizes"
        return Fault(f"{self.target} takes {', '.join(wanted)}, but has {given}")


class Invocation:
    """One use of a library call, with its element type, sizes and attributes. Making one checks them."""

    def __init__(self, call: LibraryCall, dtype: str, batch: Sequence[int], parameters: Mapping[str, Any]) -> None:
        """Takes the operands' sizes and the attributes as `parameters`. An attribute may be left to its default."""
        self.call, self.dtype, self.batch, self.count = call, dtype, tuple(batch), math.prod(batch)
        self.parameters = {**call.attributes, **parameters}
        self._check_parameters()
        self._values = SimpleNamespace(dtype=dtype, **self.parameters)
        for words, holds in call.checks.items():
            found = ", ".join(f"{name} = {value}" for name, value in sorted(self.parameters.items()))
            require(holds(self._values), f"{call.target} needs {words}, but has {found}")
        for name, formula in call.derived_sizes.items():
            setattr(self._values, name, formula(self._values))

    @property
    def attributes(self) -> dict[str, int]:
        return {name: self.parameters[name] for name in self.call.attributes}

    @property
    def result_types(self) -> list[ArrayType]:
        return [self.type_of(array) for array in self.call.results]

    @property
    def operations(self) -> int:
        """Estimates the real additions and multiplications of the whole batch. A complex one is about four."""
        return round(self.count * float(self.call.operations(self._values)) * (4 if self.dtype in COMPLEX_TYPES else 1))

    def dims_of(self, array: Array) -> tuple[int, ...]:
        """Returns the array's sizes without those of the batch."""
        return tuple(getattr(self._values, name) for name in array.dims)

    def type_of(self, array: Array) -> ArrayType:
        related = array.dtype == SAME or array.dtype in _RELATED_TYPES
        dtype = _RELATED_TYPES.get(array.dtype, {}).get(self.dtype, self.dtype) if related else array.dtype
        if dtype in self.call.type_choices:
            dtype = self.call.type_choices[dtype][self.parameters[dtype]]
        return ArrayType(dtype, self.batch * array.is_batched + self.dims_of(array))

    def transposed(self) -> "Invocation":
        """Returns the same call on the transposes of its matrices, which is how a library sees row-major ones."""
        assert self.call.transposed
        return Invocation(self.call, self.dtype, self.batch, self.parameters | self.call.transposed(self._values))

    def _check_parameters(self) -> None:
        call = self.call
        require(self.dtype in call.dtypes, f"{call.target} takes {', '.join(call.dtypes)}, not {self.dtype}")
        sizes = [name for array in call.operands for name in array.dims]
        kinds = dict.fromkeys(sizes, int) | {name: type(default) for name, default in call.attributes.items()}
        if {name: type(value) for name, value in self.parameters.items()} != kinds:
            wanted = ", ".join(f"{name}: {kind.__name__}" for name, kind in kinds.items())
            raise Fault(f"{call.target} takes the parameters ({wanted})")
        for name, dtypes in call.type_choices.items():
            require(0 <= self.parameters[name] < len(dtypes), f"{name} must count from 0 in {', '.join(dtypes)}")
        for size in (self.count, *(self.parameters[name] for name in sizes)):
            require(0 <= size <= _LARGEST_SIZE, f"the size {size} is out of the libraries' range, 0 to 2^31 - 1")
