"""Vector loops over strided arrays, for the work around a BLAS call: gathering patches, widening, bias, activation.

NumPy could do it all, but it converts half precision slowly, makes a pass for each op, and cannot join a CallList.
A loop is compiled once for each formula and choice of types, whatever the shapes.
"""

import math
import struct
from collections.abc import Callable, Sequence
from functools import cache

import numpy as np

from hlod_runtime.devices.host.native import CallList, Function, compile_function
from hlod_runtime.tensors import DTYPE_NAMES, Array

_STORED_AS = {"f16": "half", "bf16": "i16", "f32": "float", "f64": "double"}
_WIDTHS = (16, 4, 1)  # a run of elements is taken in the widest vectors that still fit


def apply(formula: str, out: Array, a: Array, b: Array | None = None) -> CallList:
    """Computes `out` from operands that broadcast with it, in f32 or f64. The last dimension is walked fastest.

    `out` may repeat elements, by a stride of 0 or by overlapping, and they are then updated in order.
    """
    operands = (out, a, a if b is None else b)
    shape = np.broadcast_shapes(*(operand.shape for operand in operands))
    levels = _levels(shape, [np.broadcast_to(operand, shape).strides for operand in operands])
    contiguous = levels and levels[-1][1:] == [operand.itemsize for operand in operands]
    run = levels.pop()[0] if contiguous else 1
    table = np.array(levels or [[1, 0, 0, 0]], np.int64)
    loop = _loop(formula, *(DTYPE_NAMES[operand.dtype] for operand in operands))
    addresses = (operand.ctypes.data for operand in operands)
    return CallList.of(loop, table.ctypes.data, len(table) - 1, run, *addresses, owners=(table, operands))


def _levels(shape: Sequence[int], strides: Sequence[Sequence[int]]) -> list[list[int]]:
    """Returns a count and three strides for each loop, outermost first. Contiguous dimensions share a loop."""
    levels: list[list[int]] = []
    for size, *steps in zip(shape, *strides, strict=True):
        if size == 1:
            continue
        if levels and levels[-1][1:] == [size * step for step in steps]:
            size *= levels.pop()[0]
        levels.append([size, *steps])
    return levels


class _Vectors:
    """Writes the LLVM IR for one vector of elements. `self("fadd", x, y)` adds an op and names its result."""

    def __init__(self, width: int, dtypes: dict[str, str]) -> None:
        self.lines: list[str] = []
        self.double = dtypes["out"] == "f64"
        self._width, self._dtypes = width, dtypes
        self.floats, self.integers = map(self._vector, ("double", "i64") if self.double else ("float", "i32"))

    def __call__(self, op: str, x: str, y: str | float) -> str:
        if not op.startswith("f"):
            return self._emit(f"{op} {self.integers} {x}, {self._splat(y, 'i64' if self.double else 'i32')}")
        return self._emit(f"{op} {self.floats} {x}, {self.number(y)}")

    def number(self, value: str | float) -> str:
        if isinstance(value, str):
            return value
        bits = struct.pack(">d", value if self.double else np.float32(value))
        return f"splat ({'double' if self.double else 'float'} 0x{bits.hex()})"

    def limit(self, x: str, comparison: str, bound: float) -> str:
        """Emits a choice of `bound` where x is past it. A NaN stays."""
        return self._select(self(f"fcmp {comparison}", x, bound), self.floats, self.number(bound), x)

    def bits(self, x: str) -> str:
        return self._emit(f"bitcast {self.floats} {x} to {self.integers}")

    def from_bits(self, x: str) -> str:
        return self._emit(f"bitcast {self.integers} {x} to {self.floats}")

    def load(self, operand: str) -> str:
        dtype, stored = self._dtypes[operand], self._vector(_STORED_AS[self._dtypes[operand]])
        value = self._emit(f"load {stored}, ptr {self._address(operand)}, align 1")
        if dtype == "bf16":
            return self.from_bits(self("shl", self._emit(f"zext {stored} {value} to {self.integers}"), 16))
        return self._emit(f"fpext {stored} {value} to {self.floats}") if dtype == "f16" else value

    def store(self, value: str) -> None:
        dtype, stored = self._dtypes["out"], self._vector(_STORED_AS[self._dtypes["out"]])
        if dtype == "bf16":
            bits = self.bits(value)
            to_even = self("add", self("add", bits, 0x7FFF), self("and", self("lshr", bits, 16), 1))
            bits = self._select(self("fcmp uno", value, 0), self.integers, self("or", bits, 1 << 22), to_even)
            value = self._emit(f"trunc {self.integers} {self('lshr', bits, 16)} to {stored}")
        elif dtype == "f16":
            value = self._emit(f"fptrunc {self.floats} {value} to {stored}")
        address = self._address("out")
        self.lines.append(f"store {stored} {value}, ptr {address}, align 1")

    def _select(self, condition: str, type: str, chosen: str, otherwise: str) -> str:
        return self._emit(f"select {self._vector('i1')} {condition}, {type} {chosen}, {type} {otherwise}")

    def _address(self, operand: str) -> str:
        element = _STORED_AS[self._dtypes[operand]]
        return self._emit(f"getelementptr {element}, ptr %{operand}, i64 %at{self._width}")

    def _vector(self, element: str) -> str:
        return f"<{self._width} x {element}>"

    def _splat(self, value: str | float, element: str) -> str:
        return value if isinstance(value, str) else f"splat ({element} {value})"

    def _emit(self, instruction: str) -> str:
        name = f"%v{self._width}.{len(self.lines)}"
        self.lines.append(f"{name} = {instruction}")
        return name


def _exp(v: _Vectors, x: str) -> str:
    """Emits exp x as 2^k e^r, with k the integer nearest to x / ln 2 and a Taylor series in the rest."""
    fraction_bits, bias, terms = (52, 1023, 14) if v.double else (23, 127, 8)
    x = v.limit(v.limit(x, "ogt", (bias + 1) * math.log(2)), "olt", (1 - bias) * math.log(2))
    rounder = 1.5 * 2**fraction_bits  # a sum with it has an integer in its low bits
    rounded = v("fadd", v("fmul", x, 1 / math.log(2)), rounder)
    rest = v("fsub contract", x, v("fmul contract", v("fsub", rounded, rounder), math.log(2)))
    series = v.number(1 / math.factorial(terms - 1))
    for power in reversed(range(terms - 1)):
        series = v("fadd contract", v("fmul contract", series, rest), 1 / math.factorial(power))
    return v("fmul", series, v.from_bits(v("shl", v("add", v.bits(rounded), bias), fraction_bits)))


def _gelu(v: _Vectors, x: str) -> str:
    """Emits GELU's tanh form, x (1 + tanh u) / 2, as x / (1 + e^-2u)."""
    scale = -2 * math.sqrt(2 / math.pi)
    exponent = v("fmul", v("fadd", v("fmul", v("fmul", x, x), 0.044715 * scale), scale), x)
    return v("fdiv", x, v("fadd", _exp(v, exponent), 1))


def _sum(v: _Vectors) -> str:
    return v("fadd", v.load("a"), v.load("b"))


_FORMULAS: dict[str, Callable[[_Vectors], str]] = {
    "a": lambda v: v.load("a"),
    "a + b": _sum,
    "a * b": lambda v: v("fmul", v.load("a"), v.load("b")),
    "relu(a + b)": lambda v: v.limit(_sum(v), "olt", 0),
    "gelu(a + b)": lambda v: _gelu(v, _sum(v)),
    "out + a * b": lambda v: v("fadd contract", v.load("out"), v("fmul contract", v.load("a"), v.load("b"))),
}
WITH_BIAS = {"none": "a + b", "relu": "relu(a + b)", "gelu": "gelu(a + b)"}


@cache
def _loop(formula: str, out: str, a: str, b: str) -> Function:
    """`walk` does one level of the table. It calls itself for the next, and at the last it does runs of elements."""
    dtypes = {"out": out, "a": a, "b": b}
    pointers = "\n".join(
        f"""%{name}.field = getelementptr i64, ptr %level, i64 {column}
            %{name}.step = load i64, ptr %{name}.field
            %{name}.offset = mul i64 %index, %{name}.step
            %{name} = getelementptr i8, ptr %{name}.first, i64 %{name}.offset"""
        for column, name in enumerate(dtypes, 1)
    )
    labels = [f"test{width}" for width in _WIDTHS]
    starts = ["[0, %body]", *(f"[%at{width}, %test{width}]" for width in _WIDTHS)]
    stages = zip(_WIDTHS, starts, [*labels[1:], "advance"], strict=False)
    runs = "\n".join(_run_loop(formula, dtypes, *stage) for stage in stages)
    source = f"""
        define dso_local void @walk(ptr %level, i64 %deeper, i64 %run, ptr %out.first, ptr %a.first, ptr %b.first) {{
        entry:
          %count = load i64, ptr %level
          %next.level = getelementptr i64, ptr %level, i64 4
          %next.deeper = sub i64 %deeper, 1
          %innermost = icmp eq i64 %deeper, 0
          br label %test
        test:
          %index = phi i64 [0, %entry], [%next, %advance]
          %more = icmp slt i64 %index, %count
          br i1 %more, label %body, label %exit
        body:
          {pointers}
          br i1 %innermost, label %{labels[0]}, label %descend
        descend:
          call void @walk(ptr %next.level, i64 %next.deeper, i64 %run, ptr %out, ptr %a, ptr %b)
          br label %advance
        {runs}
        advance:
          %next = add i64 %index, 1
          br label %test
        exit:
          ret void
        }}"""
    return compile_function(source, "walk")


def _run_loop(formula: str, dtypes: dict[str, str], width: int, start: str, then: str) -> str:
    vectors = _Vectors(width, dtypes)
    vectors.store(_FORMULAS[formula](vectors))
    body = "\n".join(vectors.lines)
    return f"""
        test{width}:
          %at{width} = phi i64 {start}, [%end{width}, %do{width}]
          %end{width} = add i64 %at{width}, {width}
          %fits{width} = icmp sle i64 %end{width}, %run
          br i1 %fits{width}, label %do{width}, label %{then}
        do{width}:
          {body}
          br label %test{width}"""
