"""Writes a region again as f32 arrays of three dimensions: batch, queries and keys.

Every reshape and transpose moves out to the region's edge, where the kernel folds it into an address. The roundings to
16 bits inside it are dropped, except the last one before a product.
"""

from collections.abc import Hashable, Sequence

from hlod_compiler.hlo import build
from hlod_compiler.hlo.graph import Instruction
from hlod_compiler.hlo.shapes import Shape
from hlod_compiler.passes.attention import axes
from hlod_compiler.passes.attention.axes import MOVES, Order, arranged, as_set, joined, size_of, source_of
from hlod_compiler.passes.attention.masks import choice_in, constant_in, has_mask
from hlod_compiler.passes.attention.region import FEATURES, Operand, Region, Sink
from hlod_compiler.passes.library_calls.element_types import HALVES
from hlod_compiler.passes.simplify.constants import splat_value

_FLOATS = (*HALVES, "f32")


class Canonical:
    """Translates a region's ops. `batch`, `queries` and `keys` say which of its axes make each dimension."""

    def __init__(self, region: Region, batch: Order, queries: Order, keys: Order) -> None:
        self.region, self.batch, self.queries, self.keys = region, batch, queries, keys
        self.dims = size_of(batch), size_of(queries), size_of(keys)
        self.inputs: set[Instruction] = set()  # the arrays that come from outside the region
        self.totals: dict[Instruction, Instruction] = {}  # a placeholder for each reduce that the region reads back
        self._scores: dict[Instruction, Instruction] = {}
        self._operands: dict[tuple[Instruction, Order, Order, str], Instruction] = {}
        self._outsiders: dict[tuple[Instruction, Order], Instruction] = {}
        self._distinct: dict[Hashable, Instruction] = {}

    def scores(self, x: Instruction) -> Instruction:
        if x not in self._scores:
            self._scores[x] = self._translated(x)
        return self._scores[x]

    def operand(self, operand: Operand, along: Order, dtype: str) -> Instruction:
        """Gives it as [batch, queries or keys, features], and without its scale."""
        source, order = operand.array, operand.order
        if source.opcode == "convert" and source.operands[0].dtype == dtype and source.dtype == "f32":
            source, order = source_of(source.operands[0], order)
        if (key := (source, order, along, dtype)) not in self._operands:
            wanted = joined([self.batch, along, axes.whole(FEATURES, operand.features)])
            dims = self.dims[0], size_of(along), operand.features
            self._operands[key] = self._input(arranged(build.convert(source, dtype), order, wanted, dims))
        return self._operands[key]

    def total(self, sink: Sink) -> Instruction:
        """Gives a placeholder, f32[batch, queries], for a reduce over the keys until a kernel gives its result."""
        return self.totals.setdefault(sink.op, build.parameter(0, Shape("f32", self.dims[:2])))

    def summed(self, sink: Sink, scores: Instruction) -> Instruction:
        """Applies a sink, without its scale, to other scores whose last dimension is the one that it sums over."""
        if not sink.values:
            return build.total(scores, [2])
        values = self.operand(sink.values, self.keys if sink.over_keys else self.queries, sink.dtype)
        return product(build.convert(scores, sink.dtype), values, summed=1)

    def restored(self, sink: Sink, result: Instruction, batch: Order | None = None) -> Instruction:
        """Gives a sink's canonical result the dimensions and the type that it has in the program."""
        order = self._order_of(sink, self.batch if batch is None else batch)
        if pooled := axes.without(order, sink.order):
            order, pooled = axes.cut_alike(order, pooled)
            result = build.reshape(build.convert(result, "f32"), [axis.size for axis in order])
            result, order = build.total(result, sorted(map(order.index, pooled))), axes.without(order, pooled)
        return arranged(build.convert(result, sink.op.dtype), order, sink.order, sink.op.dims)

    def is_partial(self, sink: Sink) -> bool:
        """Says whether the sink also sums over axes that a kernel's result keeps."""
        return bool(axes.without(self._order_of(sink, self.batch), sink.order))

    def _order_of(self, sink: Sink, batch: Order) -> Order:
        features = axes.whole(FEATURES, sink.values.features if sink.values else 1)
        return joined([batch, self.queries if sink.over_keys else self.keys, features])

    def _translated(self, x: Instruction) -> Instruction:
        if source := self.region.sources.get(x):
            queries = self.operand(source.of_queries, self.queries, source.dtype)
            scores = product(queries, self.operand(source.of_keys, self.keys, source.dtype), summed=2)
            return times(scores, source.of_queries.scale * source.of_keys.scale)
        if x.opcode in MOVES or (x.opcode == "convert" and {x.dtype, x.operands[0].dtype} <= set(_FLOATS)):
            return self.scores(x.operands[0])
        order = self.region.orders[x]
        operands = [
            self.scores(each) if each in self.region.orders else self._outside(each, order) for each in x.operands
        ]
        if x.opcode == "divide" and x.dtype in _FLOATS and (divisor := row_values(operands[1])):
            return build.op("multiply", operands[0], by_row(build.apply("divide", 1, divisor), self.dims))
        if x.opcode == "divide" and x.dtype in _FLOATS and (number := splat_value(operands[1])):
            return build.apply("multiply", operands[0], 1 / number)
        if x.opcode == "subtract" and x.dtype in _FLOATS and operands[1].opcode == "select":
            predicate, *sides = operands[1].operands
            if None not in (values := [splat_value(side) for side in sides]):  # a mask, which is known by being added
                return build.op("add", operands[0], self._choice(predicate, [-value for value in values]))
        return self._copy(x, operands)

    def _copy(self, x: Instruction, operands: Sequence[Instruction]) -> Instruction:
        """Gives one op for all that are equal. The program's own may differ in roundings that are dropped here."""
        dtype = "f32" if x.dtype in HALVES else x.dtype
        key = (x.opcode, dtype, *x.attrs.values(), *operands)
        return self._distinct.setdefault(key, x.copy(operands, Shape(dtype, self.dims)))

    def _full(self, dtype: str, value: float) -> Instruction:
        return self._distinct.setdefault((dtype, repr(value)), build.full(dtype, self.dims, value))

    def _choice(self, predicate: Instruction, values: Sequence[float]) -> Instruction:
        return build.op("select", predicate, *(self._full("f32", value) for value in values))

    def _outside(self, x: Instruction, order: Order) -> Instruction:
        """Gives a mask, a bias, a constant, or a value for each query, such as the maximum."""
        if total := self._total_in(x, order):
            return by_row(total, self.dims)
        if (key := source_of(x, order)) not in self._outsiders:
            self._outsiders[key] = self._brought_in(*key)
        return self._outsiders[key]

    def _brought_in(self, source: Instruction, order: Order) -> Instruction:
        dtype, rows = "f32" if source.dtype in HALVES else source.dtype, joined([self.batch, self.queries])
        if (value := constant_in(source)) is not None:
            return self._full(dtype, value)
        if not order:
            return build.broadcast(self._input(build.convert(build.reshape(source, ()), dtype)), self.dims)
        if source.dtype in _FLOATS and (choice := choice_in(source, order)):
            return self._choice(self._outside(choice.predicate, choice.order), choice.values)
        if has_mask(source, order):
            operands = [self._outside(each, order) for each in source.operands]
            return operands[0] if source.opcode == "convert" else self._copy(source, operands)
        if source.shape.kind == "float" and not axes.without(order, rows):
            return by_row(self._input(arranged(build.convert(source, dtype), order, rows, self.dims[:2])), self.dims)
        return build.convert(self._input(arranged(source, order, joined([rows, self.keys]), self.dims)), dtype)

    def _total_in(self, x: Instruction, order: Order) -> Instruction | None:
        """Gives the placeholder of the reduce over the keys that `x` spreads back over them, if it does just that."""
        x, order = source_of(x, order)
        while x.opcode == "convert" and {x.dtype, x.operands[0].dtype} <= set(_FLOATS):
            x, order = source_of(x.operands[0], order)
        sink = self.region.sinks.get(x)
        is_row = as_set(order) == as_set(self.region.batch + self.region.queries)
        return self.total(sink) if sink and not sink.values and is_row and sink.order == order else None

    def _input(self, x: Instruction) -> Instruction:
        self.inputs.add(x)
        return x


def product(left: Instruction, right: Instruction, summed: int) -> Instruction:
    """Multiplies two stacks of matrices in f32, over the left one's last dimension and the right one's `summed`."""
    shape = Shape("f32", (*left.dims[:2], right.dims[3 - summed]))
    numbers = {"lhs_contracting_dims": (2,), "rhs_contracting_dims": (summed,)}
    return build.op("dot", left, right, shape=shape, lhs_batch_dims=(0,), rhs_batch_dims=(0,), **numbers)


def times(x: Instruction, scale: float) -> Instruction:
    return x if scale == 1 else build.apply("multiply", x, scale)


def by_row(values: Instruction, dims: tuple[int, ...]) -> Instruction:
    return build.broadcast(values, dims, (0, 1))


def row_values(x: Instruction) -> Instruction | None:
    """Gives the values that `by_row` has spread, if `x` is its result."""
    return x.operands[0] if x.opcode == "broadcast" and x.attrs["dimensions"] == (0, 1) else None
