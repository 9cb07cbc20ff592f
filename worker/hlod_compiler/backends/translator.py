"""Translates a gpu.func to LLVM IR. This holds what all targets share, and each subclass adds what is its own."""

import ctypes
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

from hlod_compiler.backends import narrow_floats
from hlod_compiler.backends.writer import BITS, Operand, Writer, constant, type_suffix, type_text
from hlod_ir.core import Op, Region, Value
from hlod_ir.dialects import FORMS
from hlod_ir.floats import FORMATS, Format
from hlod_ir.types import INDEX, Type


def _pairs(text: str) -> dict[str, str]:
    """Reads words such as `a:b c` as the mapping {a: b, c: c}."""
    return {word.partition(":")[0]: word.rpartition(":")[2] for word in text.split()}


# By the names of ops, less their dialects.
_BINARY = _pairs(
    "addf:fadd subf:fsub mulf:fmul divf:fdiv addi:add subi:sub muli:mul divsi:sdiv divui:udiv remsi:srem remui:urem "
    "andi:and ori:or xori:xor shli:shl shrsi:ashr shrui:lshr"
)
_INTRINSICS = _pairs(
    "maximumf:maximum minimumf:minimum maxsi:smax maxui:umax minsi:smin minui:umin "
    "absf:fabs ceil floor round roundeven sqrt copysign fma ctpop"
)
_LIBRARY = _pairs(
    "remf:fmod powf:pow rsqrt cbrt exp exp2 expm1 log log2 log1p erf atan2 hypot "
    "sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh"
)
_RESIZES = _pairs("extsi:sext extui:zext trunci:zext index_cast:sext index_castui:zext")
_SATURATING = _pairs("fptosi_sat:fptosi.sat fptoui_sat:fptoui.sat")
_ATOMICS = _pairs("addf:fadd addi:add maxs:max maxu:umax mins:min minu:umin andi:and ori:or")
_ON_NARROW_FLOATS = {"addf", "subf", "mulf", "maximumf", "minimumf"}
_EXACT_ON_INDICES = ("add", "sub", "mul")  # saying so lets constant offsets fold into addresses

LIBRARY_FUNCTIONS = tuple(_LIBRARY.values())
PURE = "nounwind willreturn memory(none)"
WIDEST_ACCESS = 16

Arithmetic = Callable[[Sequence[Operand]], Operand]


class Memory(NamedTuple):
    base: Operand
    align: int
    constant: bool = False  # nothing writes it while the kernel runs


class Address(NamedTuple):
    pointer: Operand
    element: str

    @property
    def suffix(self) -> str:
        return f"align {BITS[self.element] // 8}"


class Translator(ABC):
    """Translates one kernel. Each op is handled by the method of its name, or by a table above."""

    atomic_order = "monotonic"

    def __init__(self, kernel: Op) -> None:
        self.kernel = kernel
        self.name: str = kernel.attrs["sym_name"]
        self.index = f"i{kernel.attrs.get('index_bitwidth', 64)}"
        self.out = Writer()
        self.values: dict[Value, Operand] = {}
        self.memories: dict[Value, Memory] = {}
        self._elements = {"index": self.index, "f32": "float", "f64": "double"}
        self._elements |= {name: narrow.storage for name, narrow in FORMATS.items()}

    @abstractmethod
    def module(self) -> str:
        """Returns the kernel's whole LLVM module as text. It may be called only once."""

    @abstractmethod
    def library(self, name: str, arguments: Sequence[Operand]) -> Operand:
        """Calls a function of the maths library, by the name of its form for doubles."""

    @abstractmethod
    def fast_exp2(self, x: Operand) -> Operand:
        """Gives 2 to the power of some floats, with zero in place of a subnormal result."""

    def widen(self, code: Operand, narrow: Format) -> Operand:
        return narrow_floats.widen(self.out, code, narrow)

    def round_to(self, value: Operand, narrow: Format) -> Operand:
        return narrow_floats.round_to(self.out, value, narrow)

    def narrow_arithmetic(self, compute: Arithmetic, codes: Sequence[Operand], narrow: Format) -> Operand:
        """Computes on narrow floats by way of f32.

        f32 has so many more digits that rounding twice gives what rounding once would.
        """
        return self.round_to(compute([self.widen(code, narrow) for code in codes]), narrow)

    # The walk.

    def bind_arguments(self, pointers: Sequence[Operand]) -> None:
        written = _written(self.kernel)
        attributes = self.kernel.attrs["arg_attrs"]
        for argument, pointer, attrs in zip(self.kernel.body.arguments, pointers, attributes, strict=True):
            unchanging = attrs.get("llvm.noalias", False) and argument not in written
            self.values[argument], self.memories[argument] = pointer, Memory(pointer, attrs["llvm.align"], unchanging)

    def region(self, region: Region, arguments: Sequence[Operand] = ()) -> list[Operand]:
        """Translates a region's ops, and returns what it yields."""
        values = self.values
        values.update(zip(region.arguments, arguments, strict=False))
        for op in region.ops:
            name = op.name.partition(".")[2]
            if name in ("yield", "return"):
                return [values[operand] for operand in op.operands]
            operands = [values[operand] for operand in op.operands if operand.type.kind != "memref"]
            if name in _ON_NARROW_FLOATS and (narrow := FORMATS.get(op.result.type.element.text)):
                values[op.result] = self.narrow_arithmetic(partial(self._op, name, op), operands, narrow)
            elif (result := self._op(name, op, operands)) is not None:
                values[op.results[0]] = result
        return []

    def _op(self, name: str, op: Op, operands: Sequence[Operand]) -> Any:
        """Gives the result of an op that has just one, or None."""
        if name in _BINARY:
            return self._binary(_BINARY[name], op, *operands)
        if name in _INTRINSICS:
            return self.out.intrinsic(_INTRINSICS[name], *operands)
        if name == "exp2" and op.attrs.get("fastmath") == "afn":
            return self.fast_exp2(*operands)
        if name in _LIBRARY:
            return self.library(_LIBRARY[name], operands)
        if name in _RESIZES:
            return self.out.resize(operands[0], self.element(op.result.type), _RESIZES[name])
        if name == "bitcast":
            return self.out.cast(name, operands[0], *self.type(op.result.type))
        if name in _SATURATING:
            types = self.type(op.result.type), (operands[0].element, operands[0].lanes)
            suffixes = ".".join(type_suffix(*type) for type in types)
            return self.out.call(f"llvm.{_SATURATING[name]}.{suffixes}", operands, *types[0])
        method: Callable[..., Operand | None] = getattr(self, op.name.replace(".", "_"))
        return method(op, *operands)

    def element(self, type: Type) -> str:
        return self._elements.get(type.element.text, type.element.text)

    def type(self, type: Type) -> tuple[str, int]:
        return self.element(type), type.shape[0] if type.shape else 0

    # Arithmetic.

    def _binary(self, opcode: str, op: Op, left: Operand, right: Operand) -> Operand:
        if op.attrs.get("fastmath") == "contract":
            opcode += " contract"
        elif op.operands[0].type.element is INDEX and opcode in _EXACT_ON_INDICES:
            opcode += " nsw"
        return self.out.binary(opcode, left, right)

    def arith_constant(self, op: Op) -> Operand:
        value, element = op.attrs["value"], op.result.type.element.text
        if element in FORMATS:
            value = narrow_floats.encode(value, FORMATS[element])
        return constant(ctypes.c_float(value).value if element == "f32" else value, *self.type(op.result.type))

    def arith_negf(self, op: Op, value: Operand) -> Operand:
        return self.out.assign(f"fneg {value}", value.element, value.lanes)

    def arith_select(self, op: Op, condition: Operand, chosen: Operand, otherwise: Operand) -> Operand:
        return self.out.select(condition, chosen, otherwise)

    def arith_cmpi(self, op: Op, left: Operand, right: Operand) -> Operand:
        return self.out.compare(op.attrs["predicate"], left, right)

    arith_cmpf = arith_cmpi

    def arith_sitofp(self, op: Op, value: Operand) -> Operand:
        cast = op.name.removeprefix("arith.")
        if narrow := FORMATS.get(op.result.type.element.text):
            return self.round_to(self.out.cast(cast, value, "float"), narrow)
        return self.out.cast(cast, value, self.element(op.result.type))

    def arith_uitofp(self, op: Op, value: Operand) -> Operand:
        return self.arith_sitofp(op, value)

    def arith_extf(self, op: Op, value: Operand) -> Operand:
        if narrow := FORMATS.get(op.operands[0].type.element.text):
            value = self.widen(value, narrow)
        if half := FORMATS.get(op.result.type.element.text):
            return self.round_to(value, half)
        return self.out.cast("fpext", value, self.element(op.result.type))

    def arith_truncf(self, op: Op, value: Operand) -> Operand:
        if narrow := FORMATS.get(op.result.type.element.text):
            return self.round_to(narrow_floats.round_to_odd(self.out, value) if value.bits == 64 else value, narrow)
        return self.out.cast("fptrunc", value, "float")

    def math_ctlz(self, op: Op, value: Operand) -> Operand:
        return self.out.intrinsic("ctlz", value, constant(False, "i1"))

    def lane_by_lane(self, function: Callable[..., Operand], arguments: Sequence[Operand]) -> Operand:
        if not (lanes := range(arguments[0].lanes)):
            return function(*arguments)
        return self.out.gather([function(*(self.out.extract(value, lane) for value in arguments)) for lane in lanes])

    def call_scalar(self, prefix: str, name: str, arguments: Sequence[Operand]) -> Operand:
        """Calls a function for each lane. As in C, its name ends in `f` for floats."""
        element = arguments[0].element
        symbol = f"{prefix}{name}{'f' if element == 'float' else ''}"
        return self.lane_by_lane(lambda *scalars: self.out.call(symbol, scalars, element, traits=PURE), arguments)

    # Vectors.

    def vector_broadcast(self, op: Op, value: Operand) -> Operand:
        return self.out.gather([value] * op.result.type.size)

    def vector_extract(self, op: Op, vector: Operand) -> Operand:
        return self.out.extract(vector, op.attrs["position"])

    def vector_from_elements(self, op: Op, *scalars: Operand) -> Operand:
        return self.out.gather(scalars)

    # Memory.

    def memref_reinterpret_cast(self, op: Op) -> None:
        self.memories[op.result] = self.memories[op.operands[0]]

    def memref_load(self, op: Op, index: Operand) -> Operand:
        memref, type = op.operands[0], self.type(op.result.type)
        text = f"load {type_text(*type)}, {self.address(memref, index).pointer}, align {self._align(op, memref, type)}"
        return self.out.assign(f"{text}, !invariant.load !{{}}" if self.memories[memref].constant else text, *type)

    def memref_store(self, op: Op, value: Operand, index: Operand) -> None:
        memref, type = op.operands[1], (value.element, value.lanes)
        self.out.do(f"store {value}, {self.address(memref, index).pointer}, align {self._align(op, memref, type)}")

    vector_load, vector_store = memref_load, memref_store

    def address(self, memref: Value, index: Operand) -> Address:
        base, element = self.memories[memref].base, self.element(memref.type)
        return Address(self.out.assign(f"getelementptr inbounds {element}, {base}, {index}", base.element), element)

    def _align(self, op: Op, memref: Value, type: tuple[str, int]) -> int:
        size = BITS[type[0]] // 8 * (1 if op.attrs.get("unaligned") else type[1] or 1)
        return min(size & -size, WIDEST_ACCESS, self.memories[memref].align)

    def memref_atomic_rmw(self, op: Op, value: Operand, index: Operand) -> None:
        address = self.address(op.operands[1], index)
        if narrow := FORMATS.get(op.operands[0].type.text):
            self.add_narrow(address, value, narrow)
        else:
            self.atomic(_ATOMICS[op.attrs["kind"]], address, value)

    def memref_generic_atomic_rmw(self, op: Op, index: Operand) -> None:
        self.update(self.address(op.operands[0], index), lambda old: self.region(op.body, [old])[0])

    def atomic(self, opcode: str, address: Address, value: Operand) -> None:
        text = f"atomicrmw {opcode} {address.pointer}, {value} {self.atomic_order}, {address.suffix}"
        self.out.assign(text, value.element)

    def add_narrow(self, address: Address, value: Operand, narrow: Format) -> None:
        addend = self.widen(value, narrow)
        self.update(
            address, lambda old: self.round_to(self.out.binary("fadd", self.widen(old, narrow), addend), narrow)
        )

    def update(self, address: Address, change: Callable[[Operand], Operand]) -> None:
        """Changes memory atomically, in a compare-and-swap loop.

        LLVM widens it to the enclosing word where the target needs that.
        """
        out, order, word = self.out, self.atomic_order, f"i{BITS[address.element]}"
        retry, done = out.fresh("retry"), out.fresh("swapped")
        first = out.assign(f"load atomic {word}, {address.pointer} {order}, {address.suffix}", word)
        (old,), phis = out.enter_loop(retry, [first])
        new = out.as_integer(change(out.cast("bitcast", old, address.element)))
        swap = f"cmpxchg {address.pointer}, {old}, {new} {order} monotonic, {address.suffix}"
        outcome = out.assign(swap, f"{{{word}, i1}}")
        out.close_loop(phis, [out.assign(f"extractvalue {outcome}, 0", word)])
        out.branch(out.assign(f"extractvalue {outcome}, 1", "i1"), done, retry)
        out.begin(done)

    # Control.

    def is_split(self, type: Type) -> bool:
        """Says whether a vector that a loop or a branch yields takes one phi for each lane."""
        return False

    def _split(self, op: Op, yielded: Sequence[Operand]) -> list[Operand]:
        parts = []
        for result, x in zip(op.results, yielded, strict=True):
            parts += [self.out.extract(x, lane) for lane in range(x.lanes)] if self.is_split(result.type) else [x]
        return parts

    def _join(self, op: Op, parts: Sequence[Operand]) -> list[Operand]:
        rest = iter(parts)
        return [
            self.out.gather(list(islice(rest, result.type.size))) if self.is_split(result.type) else next(rest)
            for result in op.results
        ]

    def scf_for(self, op: Op, lower: Operand, upper: Operand, step: Operand, *initial: Operand) -> None:
        def body(arguments: Sequence[Operand]) -> list[Operand]:
            return self._split(op, self.region(op.body, [arguments[0], *self._join(op, arguments[1:])]))

        final = self.loop(lower, upper, step, self._split(op, initial), body)
        self.values.update(zip(op.results, self._join(op, final), strict=True))

    def loop(
        self,
        lower: Operand,
        upper: Operand,
        step: Operand,
        initial: Sequence[Operand],
        body: Callable[[Sequence[Operand]], Sequence[Operand]],
    ) -> list[Operand]:
        out = self.out
        header, inside, after = out.fresh("for"), out.fresh("do"), out.fresh("done")
        (counter, *carried), phis = out.enter_loop(header, [lower, *initial])
        out.branch(out.compare("slt", counter, upper), inside, after)
        out.begin(inside)
        yielded = body([counter, *carried])
        out.close_loop(phis, [out.binary("add nsw", counter, step), *yielded])
        out.jump(header)
        out.begin(after)
        return carried

    def scf_if(self, op: Op, condition: Operand) -> None:
        out = self.out
        labels, after = [out.fresh("then"), out.fresh("else")][: len(op.regions)], out.fresh("endif")
        out.branch(condition, *[*labels, after][:2])
        arms = []
        for label, region in zip(labels, op.regions, strict=True):
            out.begin(label)
            parts = self._split(op, self.region(region))
            arms.append([f"[{part.name}, %{out.block}]" for part in parts])
            out.jump(after)
        out.begin(after)
        phis = [
            out.assign(f"phi {part.type} {', '.join(sources)}", part.element, part.lanes)
            for part, *sources in zip(parts, *arms, strict=True)
        ]
        self.values.update(zip(op.results, self._join(op, phis), strict=True))
        for result in (result for result in op.results if result.type.kind == "memref"):
            _, aligns, constants = zip(*(self.memories[source] for source in _sources(result)), strict=True)
            self.memories[result] = Memory(self.values[result], min(aligns), all(constants))


def _written(kernel: Op) -> set[Value]:
    """Returns the arguments and buffers that the kernel may write."""
    written = {op.operands[n] for op in kernel.walk() if (n := _WRITTEN_OPERAND.get(op.name)) is not None}
    return {source for memref in written for source in _sources(memref)}


def _sources(memref: Value) -> list[Value]:
    """Returns the arguments and buffers that a memref may be."""
    if not (op := memref.op) or not op.operands:
        return [memref]
    if op.name != "scf.if":
        return _sources(op.operands[0])
    position = op.results.index(memref)
    return [source for region in op.regions for source in _sources(region.ops[-1].operands[position])]


_WRITTEN_OPERAND = {
    name: position for name, form in FORMS.items() for position, operand in enumerate(form.operands) if operand.written
}
