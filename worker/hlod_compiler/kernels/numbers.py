"""Gives the values in a kernel Python's operators. Each is a scalar, or a vector with one element in each lane."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from hlod_compiler.hlo.shapes import COMPLEX_OF, ELEMENT_TYPES, NARROW_FLOATS, REAL_PART, ElementType
from hlod_compiler.kernels.builder import Builder, lanes_of
from hlod_ir.core import Value
from hlod_ir.types import INDEX, SCALARS, Type

_TYPES = {
    **ELEMENT_TYPES,
    "index": ElementType("signed", 64, INDEX),
    "s128": ElementType("signed", 128, SCALARS["i128"]),
    "u128": ElementType("unsigned", 128, SCALARS["i128"]),
}
# In registers integers have no sign, and those narrower than a byte are extended to one.
REGISTER_TYPES: dict[str, Type] = {
    name: SCALARS[f"i{max(bits, 8)}"] if kind.endswith("signed") and name != "index" else mlir
    for name, (kind, bits, mlir) in _TYPES.items()
}
_FLOAT_PREDICATES = {"eq": "oeq", "ne": "une", "lt": "olt", "le": "ole", "gt": "ogt", "ge": "oge"}


def _operator(
    floats: str, signed: str, unsigned: str = "", **float_attrs: Any
) -> Callable[["Number", "Real"], "Number"]:
    def apply(x: "Number", y: "Real") -> "Number":
        if x.kind == "float":
            return x.apply(f"arith.{floats}", y, **({} if x.dtype in NARROW_FLOATS else float_attrs))  # never fused
        return x.apply(f"arith.{signed if x.kind == 'signed' else unsigned or signed}", y)

    return apply


def _comparison(relation: str) -> Callable[["Number", "Real"], "Number"]:
    def apply(x: "Number", y: "Real") -> "Number":
        if x.kind == "float":
            return x.apply("arith.cmpf", y, dtype="pred", predicate=_FLOAT_PREDICATES[relation])
        sign = "" if relation in ("eq", "ne") else "s" if x.kind == "signed" else "u"
        return x.apply("arith.cmpi", y, dtype="pred", predicate=sign + relation)

    return apply


class Number:
    """A value of any type but a complex one. Its operators are the machine's: elementwise.py adds HLO's guarantees."""

    __slots__ = ("builder", "dtype", "kind", "value")

    def __init__(self, builder: Builder, value: Value, dtype: str) -> None:
        self.builder, self.value, self.dtype = builder, value, dtype
        self.kind = _TYPES[dtype].kind

    @classmethod
    def of(cls, builder: Builder, value: float, dtype: str) -> "Number":
        type = REGISTER_TYPES[dtype]
        if type.kind == "float":
            return cls(builder, builder.constant(float(value), type), dtype)
        half = 1 << type.bits - 1
        wrapped = int(value) if dtype == "pred" else (int(value) + half) % (2 * half) - half
        return cls(builder, builder.constant(wrapped, type), dtype)

    @property
    def bits(self) -> int:
        return _TYPES[self.dtype].bits

    @property
    def constant(self) -> float | None:
        op = self.value.op
        return op.attrs["value"] if op and op.name == "arith.constant" else None

    def like(self, other: "Real") -> "Number":
        return other if isinstance(other, Number) else Number.of(self.builder, other, self.dtype)

    def holding(self, value: Value) -> "Number":
        return Number(self.builder, value, self.dtype)

    def apply(self, name: str, *others: "Real", dtype: str = "", **attrs: Any) -> "Number":
        operands, dtype = [self.value, *[self.like(other).value for other in others]], dtype or self.dtype
        return Number(self.builder, self.builder.lanewise(name, operands, REGISTER_TYPES[dtype], **attrs), dtype)

    def math(self, function: str, *others: "Real") -> "Number":
        return self.apply(f"math.{function}", *others)

    def resized(self, dtype: str) -> "Number":
        """Converts an integer to another width, by cutting it short or by extending it as its own sign says."""
        source, target = REGISTER_TYPES[self.dtype], REGISTER_TYPES[dtype]
        if source is target:
            return Number(self.builder, self.value, dtype)
        if INDEX in (source, target):
            return self.apply("arith.index_cast" if self.kind == "signed" else "arith.index_castui", dtype=dtype)
        cast = "trunci" if target.bits < source.bits else "extsi" if self.kind == "signed" else "extui"
        return self.apply(f"arith.{cast}", dtype=dtype)

    def reinterpreted(self, dtype: str) -> "Number":
        same = REGISTER_TYPES[dtype] is REGISTER_TYPES[self.dtype]
        return Number(self.builder, self.value, dtype) if same else self.apply("arith.bitcast", dtype=dtype)

    __add__ = __radd__ = _operator("addf", "addi", fastmath="contract")
    __sub__ = _operator("subf", "subi", fastmath="contract")
    __mul__ = __rmul__ = _operator("mulf", "muli", fastmath="contract")
    __truediv__ = _operator("divf", "divsi", "divui")
    __mod__ = _operator("remf", "remsi", "remui")
    __or__, __xor__ = _operator("", "ori"), _operator("", "xori")
    __lshift__, __rshift__ = _operator("", "shli"), _operator("", "shrsi", "shrui")
    max, min = _operator("maximumf", "maxsi", "maxui"), _operator("minimumf", "minsi", "minui")
    __lt__, __le__, __gt__, __ge__ = (_comparison(relation) for relation in ("lt", "le", "gt", "ge"))
    eq, ne = _comparison("eq"), _comparison("ne")

    def __and__(self, other: "Real") -> "Number":
        other = self.like(other)
        if self.kind == "pred" and 1 in (self.constant, other.constant):
            return other if self.constant == 1 else self
        return self.apply("arith.andi", other)

    def __rsub__(self, other: float) -> "Number":
        return self.like(other) - self

    def __rtruediv__(self, other: float) -> "Number":
        return self.like(other) / self

    def __neg__(self) -> "Number":
        return self.apply("arith.negf") if self.kind == "float" else 0 - self

    def __invert__(self) -> "Number":
        return self ^ (1 if self.kind == "pred" else -1)

    def __abs__(self) -> "Number":
        return self.math("absf") if self.kind == "float" else self.max(-self) if self.kind == "signed" else self


Real = Number | float


class Complex(NamedTuple):
    re: Number
    im: Number

    @property
    def dtype(self) -> str:
        return COMPLEX_OF[self.re.dtype]


Element = Number | Complex
Side = Callable[[], Sequence[Element]]


def constant(builder: Builder, value: complex, dtype: str) -> Element:
    if part := REAL_PART.get(dtype):
        return Complex(Number.of(builder, value.real, part), Number.of(builder, value.imag, part))
    return Number.of(builder, value.real, dtype)


def numbers_in(elements: Iterable[Element]) -> list[Number]:
    return [number for element in elements for number in (element if isinstance(element, Complex) else [element])]


def elements_like(models: Iterable[Element], values: Iterable[Value]) -> list[Element]:
    """Makes elements of the models' types from raw values. It undoes taking the values of `numbers_in`."""
    rest = iter(values)
    return [
        Complex(x.re.holding(next(rest)), x.im.holding(next(rest))) if isinstance(x, Complex) else x.holding(next(rest))
        for x in models
    ]


def map_values(change: Callable[[Value], Value], elements: Sequence[Element]) -> list[Element]:
    return elements_like(elements, [change(number.value) for number in numbers_in(elements)])


def widest(elements: Iterable[Element]) -> int:
    return max([lanes_of(number.value) for number in numbers_in(elements)], default=1)


def where(condition: Number, then: Real, otherwise: Real) -> Number:
    model = then if isinstance(then, Number) else otherwise
    assert isinstance(model, Number)
    then, otherwise = model.like(then), model.like(otherwise)
    if condition.constant is not None or then.value is otherwise.value:
        return then if condition.constant else otherwise
    return condition.apply("arith.select", then, otherwise, dtype=model.dtype)


def choose(condition: Number, then: Sequence[Element], otherwise: Sequence[Element]) -> list[Element]:
    pairs = zip(numbers_in(then), numbers_in(otherwise), strict=True)
    return elements_like(then, [where(condition, *pair).value for pair in pairs])


def select(condition: Number, then: Element, otherwise: Element) -> Element:
    return choose(condition, [then], [otherwise])[0]


@contextmanager
def when(condition: Number) -> Iterator[None]:
    if condition.constant == 1:
        yield
    else:
        with condition.builder.when(condition.value):
            yield


def branch(condition: Number, then: Callable[[], Element], otherwise: Callable[[], Element], lanes: int) -> Element:
    """Works like `select`, but computes just one side where all lanes agree on which."""
    return branch_all(condition, lambda: [then()], lambda: [otherwise()], lanes)[0]


def branch_all(condition: Number, then: Side, otherwise: Side, lanes: int) -> list[Element]:
    """Works like `branch`, for sides that each give several elements."""
    if condition.constant is not None:
        return list(then() if condition.constant else otherwise())
    if lanes_of(condition.value) > 1:
        return choose(condition, then(), otherwise())
    builder, results = condition.builder, []

    def yielded(side: Side) -> list[Value]:
        results.append(side())
        return [builder.spread(number.value, lanes) for number in numbers_in(results[-1])]

    sides = [builder.region((), lambda: yielded(then)), builder.region((), lambda: yielded(otherwise))]
    op = builder.add("scf.if", [condition.value], [value.type for value in sides[0].ops[-1].operands], sides)
    return elements_like(results[0], op.results)


def loop(
    end: Number,
    initial: Sequence[Element],
    step: Callable[[Number, list[Element]], Sequence[Element]],
    lanes: int = 1,
    *,
    rolled: bool = False,
) -> list[Element]:
    """Calls `step(counter, elements)` for each counter below `end`. The elements have that many lanes.

    A loop whose one turn is already sized to the registers should be `rolled`: ptxas will then not unroll it.
    """
    builder = end.builder

    def values(elements: Sequence[Element]) -> list[Value]:
        return [builder.spread(number.value, lanes) for number in numbers_in(elements)]

    start = values(initial)
    types = [value.type for value in start]
    body = builder.region(
        [INDEX, *types], lambda counter, *carried: values(step(end.holding(counter), elements_like(initial, carried)))
    )
    attrs = {"rolled": True} if rolled else {}
    op = builder.add("scf.for", [end.like(0).value, end.value, end.like(1).value, *start], types, [body], **attrs)
    return elements_like(initial, op.results)
