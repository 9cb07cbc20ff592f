"""Gathers the arrays of one attention that have a value for each query and key, and the ops where they start and end.

They start in *sources*: products over a head's features, such as Q Kᵀ. They end in *sinks*: a sum or the maximum over
the keys, or a product over the keys or the queries. If they are used in any other way, they must be written after all.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from hlod_compiler.hlo.graph import Instruction
from hlod_compiler.hlo.ops import ELEMENTWISE
from hlod_compiler.hlo.shapes import other_dimensions, pick
from hlod_compiler.passes.attention import axes
from hlod_compiler.passes.attention.axes import MOVES, Mismatch, Order, as_set, by_dimension, joined
from hlod_compiler.passes.library_calls.element_types import HALVES
from hlod_compiler.passes.simplify.constants import splat_value

Users = Mapping[Instruction, Sequence[Instruction]]

LARGEST_HEAD = 256
FEATURES = -1  # the name of the axis of a head's features
_LONGEST_SEARCH = 40  # ops between a product and the first softmax or elementwise op that is known to read it
_ALGORITHMS = {"dot_bf16_bf16_f32": "bf16", "dot_f16_f16_f32": "f16"}


class Operand(NamedTuple):
    """Queries, keys, values or one of their gradients."""

    array: Instruction
    order: Order
    features: int


class Source(NamedTuple):
    of_queries: Operand
    of_keys: Operand
    dtype: str  # in which the tensor cores multiply


class Sink(NamedTuple):
    op: Instruction  # a reduce or a dot
    scores: Instruction
    over_keys: bool  # or else over the queries
    order: Order  # of its result
    values: Operand | None = None  # a dot's other operand
    dtype: str = "f32"


def is_row_maximum(op: Instruction) -> bool:
    return op.opcode == "reduce" and op.dtype in (*HALVES, "f32") and op.attrs["to_apply"].lone_opcode == "maximum"


class Region:
    """Raises Mismatch unless the maximum is that of attention's scores, and all their uses can be fused."""

    def __init__(self, maximum: Instruction, users: Users, root: Instruction) -> None:
        self.maximum = maximum
        self.orders: dict[Instruction, Order] = {}
        self.sources: dict[Instruction, Source] = {}
        self.sinks: dict[Instruction, Sink] = {}
        self._name_axes(maximum.operands[0])
        pending = list(self.orders)
        for x in pending:
            if x is root:
                raise Mismatch
            known = len(self.orders)
            for user in users[x]:
                self._follow(x, user)
            pending += list(self.orders)[known:]
        if maximum not in self.sinks or not any(sink.values for sink in self.sinks.values()):
            raise Mismatch

    @property
    def key_count(self) -> int:
        return axes.size_of(self.keys)

    def _name_axes(self, scores: Instruction) -> None:
        """The dimensions of the first source become the axes, and the maximum tells the keys from the queries."""
        path = _path_to_product(scores)
        dot = path[0]
        order = first = joined(axes.whole(d, size) for d, size in enumerate(dot.dims))
        for op in path[1:]:
            order = axes.order_after(op, order)
        reduced = joined(by_dimension(order, scores.dims)[d] for d in self.maximum.attrs["dimensions"])
        self.batch, left, right = _sides(dot, first)
        self.queries, self.keys = (left, right) if as_set(reduced) == as_set(right) else (right, left)
        if not self.keys or as_set(reduced) != as_set(self.keys) or not self._adopt(dot, first, 1):
            raise Mismatch

    def _follow(self, x: Instruction, user: Instruction) -> None:
        order = self.orders[x]
        if user.opcode == "reduce":
            self.sinks[user] = self._reduction(user, order)
        elif user.opcode == "dot":
            self.sinks[user] = self._product(user, x, order)
        elif user.opcode in MOVES:
            self._add(user, axes.order_after(user, order))
        elif user.opcode in ELEMENTWISE and user.shape.kind != "complex" and user.dtype != "f64":
            self._add(user, order)
            for operand in user.operands:
                self._adopt(operand, order, _LONGEST_SEARCH)
        else:
            raise Mismatch

    def _add(self, op: Instruction, order: Order) -> None:
        if self.orders.setdefault(op, order) != order or op in self.sinks:
            raise Mismatch

    def _adopt(self, x: Instruction, order: Order, patience: int) -> bool:
        """Adds an operand to the region if it comes from another source, as the gradient of the weights does."""
        found = x in self.orders
        if not found and x.opcode == "dot" and (source := self._source(x, order)):
            self.sources[x], found = source, True
        elif not found and patience and (x.opcode in MOVES or x.opcode in ELEMENTWISE):
            try:
                before = axes.order_before(x, order)
            except Mismatch:
                return False
            found = any(self._adopt(operand, before, (patience - 1) // len(x.operands)) for operand in x.operands)
        if found:
            self._add(x, order)
        return found

    def _source(self, dot: Instruction, order: Order) -> Source | None:
        batch, left, right = _sides(dot, order)
        sides = [as_set(left), as_set(right)]
        wanted = [as_set(self.queries), as_set(self.keys)]
        dtypes = {_half_type(dot, x) for x in dot.operands}
        if (
            as_set(batch) != as_set(self.batch)
            or wanted not in (sides, sides[::-1])
            or dtypes not in ({"bf16"}, {"f16"})
        ):
            return None
        shared = by_dimension(order, dot.dims)[: len(dot.attrs["lhs_batch_dims"])]
        operands = []
        for x, side, free in zip(dot.operands, ("lhs", "rhs"), (left, right), strict=True):
            summed = dot.attrs[f"{side}_contracting_dims"]
            features = by_dimension(axes.whole(FEATURES, _size(x, summed)), pick(x.dims, summed))
            operands.append(Operand(x, _operand_order(dot, x, side, shared, features, free), _size(x, summed)))
        if not 1 < operands[0].features <= LARGEST_HEAD:
            return None
        of_queries, of_keys = operands if sides == wanted else operands[::-1]
        return Source(of_queries, of_keys, str(dtypes.pop()))

    def _reduction(self, op: Instruction, order: Order) -> Sink:
        parts, reduced = by_dimension(order, op.operands[0].dims), op.attrs["dimensions"]
        is_sum = op.dtype in (*HALVES, "f32") and op.attrs["to_apply"].lone_opcode == "add"
        neutral = 0 if is_sum else float("-inf")
        if not (is_sum or op is self.maximum) or splat_value(op.operands[1]) != neutral:
            raise Mismatch
        kept = joined(part for d, part in enumerate(parts) if d not in reduced)
        return Sink(op, op.operands[0], self._is_over_keys(joined(parts[d] for d in reduced)), kept)

    def _product(self, dot: Instruction, scores: Instruction, order: Order) -> Sink:
        mine, theirs = ("lhs", "rhs") if dot.operands[0] is scores else ("rhs", "lhs")
        values, parts = dot.operands[mine == "lhs"], by_dimension(order, scores.dims)
        batch, summed = ([parts[d] for d in dot.attrs[f"{mine}_{role}_dims"]] for role in ("batch", "contracting"))
        free = joined(parts[d] for d in _free_dimensions(dot, scores, mine))
        count = _size(values, _free_dimensions(dot, values, theirs))
        dtype = _ALGORITHMS.get(dot.attrs["algorithm"], scores.dtype)
        if values in self.orders or dot in self.sinks or dot in self.orders or dot.shape.kind != "float":
            raise Mismatch
        if as_set(joined(batch)) != as_set(self.batch) or _half_type(dot, values) != dtype or count > LARGEST_HEAD:
            raise Mismatch
        features = axes.whole(FEATURES, count)
        operand = Operand(values, _operand_order(dot, values, theirs, batch, summed, features), count)
        result = joined([*batch, free, features] if mine == "lhs" else [*batch, features, free])
        return Sink(dot, scores, self._is_over_keys(joined(summed)), result, operand, dtype)

    def _is_over_keys(self, summed: Order) -> bool:
        if as_set(summed) not in (as_set(self.keys), as_set(self.queries)):
            raise Mismatch
        return as_set(summed) == as_set(self.keys)


def _path_to_product(scores: Instruction) -> list[Instruction]:
    """From the nearest product that the scores are made of, down to the scores."""
    paths = [[scores]]
    for path in paths:
        if path[0].opcode == "dot":
            return path
        if (path[0].opcode in MOVES or path[0].opcode in ELEMENTWISE) and len(paths) < _LONGEST_SEARCH:
            paths += [[operand, *path] for operand in path[0].operands if operand.shape.kind == "float"]
    raise Mismatch


def _sides(dot: Instruction, order: Order) -> tuple[Order, Order, Order]:
    """The axes of a product that both operands have, those that only the left has, and those of the right."""
    parts, batch = by_dimension(order, dot.dims), len(dot.attrs["lhs_batch_dims"])
    left = batch + len(_free_dimensions(dot, dot.operands[0], "lhs"))
    return joined(parts[:batch]), joined(parts[batch:left]), joined(parts[left:])


def _operand_order(
    dot: Instruction, x: Instruction, side: str, batch: Sequence[Order], summed: Sequence[Order], free: Order
) -> Order:
    others = _free_dimensions(dot, x, side)
    dimensions = (*dot.attrs[f"{side}_batch_dims"], *dot.attrs[f"{side}_contracting_dims"], *others)
    parts = dict(zip(dimensions, [*batch, *summed, *by_dimension(free, pick(x.dims, others))], strict=True))
    return joined(parts[d] for d in range(x.shape.rank))


def _free_dimensions(dot: Instruction, x: Instruction, side: str) -> tuple[int, ...]:
    return other_dimensions(x.shape.rank, dot.attrs[f"{side}_batch_dims"], dot.attrs[f"{side}_contracting_dims"])


def _size(x: Instruction, dimensions: Sequence[int]) -> int:
    return x.shape._replace(dims=pick(x.dims, dimensions)).size


def _half_type(dot: Instruction, x: Instruction) -> str | None:
    """The 16-bit type that holds an operand exactly, or to which the dot's algorithm rounds it."""
    if dot.attrs["algorithm"] in _ALGORITHMS:
        return _ALGORITHMS[dot.attrs["algorithm"]]
    while x.dtype == "f32" and x.opcode in (*MOVES, "broadcast", "convert"):
        x = x.operands[0]
    return x.dtype if x.dtype in HALVES else None
