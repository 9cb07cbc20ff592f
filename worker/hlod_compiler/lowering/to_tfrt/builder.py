"""Builds a tfrt_gpu program: its shared parts, and each function's chain, stream and buffers."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

from hlod_compiler.lowering.buffers_of import extent
from hlod_ir import core
from hlod_ir.attributes import Symbol
from hlod_ir.core import Op, Region, Value
from hlod_ir.diagnostics import Fault, Faults, require
from hlod_ir.dialects import tfrt
from hlod_runtime.bundle import CONSTANTS

Lowering = Callable[["FunctionBuilder", Op], None]
Maker = Callable[["Emitter", Value], Value]

_CONSTANT_ALIGNMENT = 256
_SMALL_CONSTANT_ALIGNMENT = 16


class ProgramBuilder:
    def __init__(self, source: Op, lowerings: Mapping[str, Lowering], kernel_suffix: str, tf32: bool) -> None:
        self.module = core.module(source.attrs.get("sym_name"))
        self.lowerings = lowerings
        self.kernel_suffix = kernel_suffix
        self.tf32 = tf32
        self.faults = Faults()
        self.globals = core.symbols(source, "memref.global")
        self.constants = bytearray()
        self.constant_offsets: dict[bytes, int] = {}
        self.makers: dict[Hashable, Op] = {}  # the functions that `tfrt.once` calls, by what they make
        self.lowered: dict[Op, list[Op]] = {}  # the ops that each op of the source became
        self._names = set(core.symbols(source))
        self._suffixes: dict[str, Iterator[int]] = defaultdict(lambda: itertools.count(1))

    def define(self, name: str, body: Region, results: Sequence[Value]) -> Op:
        body.add("tfrt.return", results)
        function = core.function(name, body, [result.type for result in results])
        self.module.body.ops.append(function)
        return function

    def define_helper(self, stem: str, body: Region, results: Sequence[Value]) -> Op:
        name = stem
        while name in self._names:
            name = f"{stem}_{next(self._suffixes[stem])}"
        self._names.add(name)
        return self.define(name, body, results)

    def place_constant(self, data: bytes) -> int:
        """Adds the data to the file of constants, unless it is there already, and returns its offset."""
        if data not in self.constant_offsets:
            alignment = _CONSTANT_ALIGNMENT if len(data) >= _CONSTANT_ALIGNMENT else _SMALL_CONSTANT_ALIGNMENT
            self.constants += bytes(-len(self.constants) % alignment)
            self.constant_offsets[data] = len(self.constants)
            self.constants += data
        return self.constant_offsets[data]


class Emitter:
    """Adds ops to one function."""

    def __init__(self, body: Region) -> None:
        self.body = body
        self._shared_constants: dict[tuple[str, complex], Value] = {}
        self._of_earlier_ops: dict[Hashable, Value] = {}
        self._of_this_op: dict[Hashable, Value] = {}

    def value(self, op_name: str, /, *operands: Value, **attrs: Any) -> Value:
        return self.body.add(op_name, operands, tfrt.FORMS[op_name].results or (), attrs).result

    def reused(self, op_name: str, /, *operands: Value, **attrs: Any) -> Value:
        """Works like `value`, but takes an equal one that an earlier op of the source has left.

        The specification has each of a call's constants on a line of its own, even where two are equal.
        """
        key = op_name, operands, repr(attrs)
        if (found := self._of_earlier_ops.get(key)) is None:
            found = self._of_this_op[key] = self.value(op_name, *operands, **attrs)
        return found

    def constant(self, type_name: str, number: complex) -> Value:
        return self.reused(f"tfrt.constant.{type_name}", value=number)

    def shared_constant(self, type_name: str, number: complex) -> Value:
        if (type_name, number) not in self._shared_constants:
            self._shared_constants[type_name, number] = self.constant(type_name, number)
        return self._shared_constants[type_name, number]

    def size(self, number: int) -> Value:
        require(0 <= number < 1 << 31, f"the size {number} is out of the libraries' range, 0 to 2^31 - 1")
        return self.constant("i32", number)


class FunctionBuilder(Emitter):
    """A function of (chain, stream, buffers...). Each root, a memref that is not a view, has one buffer."""

    def __init__(self, program: ProgramBuilder, roots: Sequence[Value], rng_state: Value | None = None) -> None:
        super().__init__(Region([tfrt.CHAIN, tfrt.STREAM, *[tfrt.BUFFER] * len(roots)]))
        self.program = program
        self.chain, self.stream, *buffers = self.body.arguments
        self.roots = dict(zip(roots, buffers, strict=True))
        self.rng_state = rng_state  # one of the roots, in a function that draws random numbers
        self._views: dict[tuple[Value, int, int], Value] = {}
        self._made: dict[Hashable, Value] = {}

    def lower(self, region: Region) -> None:
        for op in region.ops:
            self._of_earlier_ops |= self._of_this_op
            self._of_this_op = {}
            try:
                require(op.name in self.program.lowerings, f"{op.name} cannot stand here")
                start = len(self.body.ops)
                self.program.lowerings[op.name](self, op)
                self.program.lowered[op] = self.body.ops[start:]
            except Fault as fault:
                self.program.faults.add(op.location, str(fault))

    def effect(self, op_name: str, /, *operands: Value, **attrs: Any) -> None:
        """Adds an op that takes the latest chain after its other operands, and gives the next."""
        self.chain = self.value(op_name, *operands, self.chain, **attrs)

    def call(self, op_name: str, function: Op, operands: Sequence[Value]) -> list[Value]:
        attrs = {"callee": Symbol(function.attrs["sym_name"])}
        return self.body.add(op_name, operands, function.attrs["result_types"], attrs).results

    def once(self, stem: str, argument: Value, make: Maker, key: Hashable = None) -> Value:
        """Returns what `make` gives, computed in a function of its own that runs only once.

        Calls with equal stems and keys share that function.
        """
        identity = (stem, key)
        if identity not in self.program.makers:
            maker = Emitter(Region([argument.type]))
            made = make(maker, maker.body.arguments[0])
            self.program.makers[identity] = self.program.define_helper(stem, maker.body, [made])
        if identity not in self._made:
            (self._made[identity],) = self.call("tfrt.once", self.program.makers[identity], [argument])
        return self._made[identity]

    def from_context(self, op_name: str, /, **attrs: Any) -> Value:
        """Returns the result of an op that takes just the context, such as a library's handle."""
        return self.once(op_name, self.context, lambda f, context: f.value(op_name, context, **attrs), repr(attrs))

    @cached_property
    def context(self) -> Value:
        return self.value("tfrt_gpu.stream.get_context", self.stream)

    def buffer(self, memref: Value) -> Value:
        return self.part_of(memref, 0, memref.type.nbytes)

    def buffers(self, memrefs: Iterable[Value]) -> list[Value]:
        return [self.buffer(memref) for memref in memrefs]

    def part_of(self, memref: Value, start: int, nbytes: int) -> Value:
        root, offset, _ = extent(memref)
        if root.op and root.op.name == "memref.get_global":
            return self.constant_buffer(self._global_data(root.op), offset + start, nbytes)
        require(root in self.roots, f"{memref.type} is not an argument, a global or a view of one")
        if (offset + start, nbytes) == (0, root.type.nbytes):
            return self.roots[root]
        return self._view(self.roots[root], offset + start, nbytes)

    def constant_buffer(self, data: bytes, start: int, nbytes: int) -> Value:
        constants = self.from_context("tfrt_gpu.mem.upload", file=CONSTANTS)
        return self._view(constants, self.program.place_constant(data) + start, nbytes)

    def allocate(self, nbytes: int | Value) -> Value:
        size = nbytes if isinstance(nbytes, Value) else self.shared_constant("i64", nbytes)
        allocator = self.from_context("tfrt_gpu.allocator.create")
        return self.value("tfrt_gpu.mem.allocate", allocator, self.stream, size, self.chain)

    def copy(self, target: Value, source: Value) -> None:
        if target is not source:
            self.effect("tfrt_gpu.mem.copy", target, source, self.stream)

    def fill(self, target: Value, bits: int) -> None:
        self.effect("tfrt_gpu.mem.set", target, self.shared_constant("ui32", bits), self.stream)

    def overwritable(self, output: Value, source: Value) -> Value:
        """Copies the source into the output's buffer and returns that, for a library that works in place."""
        target = self.buffer(output)
        self.copy(target, self.buffer(source))
        return target

    def _view(self, buffer: Value, offset: int, nbytes: int) -> Value:
        require(offset >= 0, f"a view starts {-offset} bytes before its buffer")
        if (buffer, offset, nbytes) not in self._views:
            bounds = [self.shared_constant("ui64", number) for number in (offset, nbytes)]
            self._views[buffer, offset, nbytes] = self.value("tfrt_gpu.mem.view", buffer, *bounds)
        return self._views[buffer, offset, nbytes]

    def _global_data(self, get_global: Op) -> bytes:
        name = get_global.attrs["name"].name
        require(name in self.program.globals, f"there is no global @{name}")
        data: bytes = self.program.globals[name].attrs["initial_value"].expanded
        return data
