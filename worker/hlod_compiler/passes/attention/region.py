"""Gathers the arrays of one attention that have a value for each query and key, and the ops where they start and end.

They start in *sources*: products over a head's features, such as Q Kᵀ. They end in *sinks*: a sum or the maximum over
the keys, or a product over the keys or the queries. If they are used in any other way, they must be written after all.

An operand may lack some of the batch's axes, as keys do that all heads share. A sum or a product may also run over more
axes than a kernel's does, as the gradient of such keys runs over the heads.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from hlod_compiler.hlo.graph import Instruction
from hlod_compiler.hlo.ops import ELEMENTWISE
from hlod_compiler.hlo.shapes import other_dimensions, pick
from hlod_compiler.passes.attention import axes
from hlod_compiler.passes.attention.axes import MOVES, Mismatch, Order, as_set, by_dimension, joined, source_of, without
from hlod_compiler.passes.library_calls.element_types import HALVES
from hlod_compiler.passes.simplify.constants import splat_value

Users = Mapping[Instruction, Sequence[Instruction]]

LARGEST_HEAD = 256
FEATURES = -1  # the name of the axis of a head's features
_LONGEST_SEARCH = 40  # ops between a product and the first softmax or elementwise op that is known to read it
_WIDEST_SCALE = 2.0**32  # without a more extreme one, a product could leave the range of f32
_SCALINGS = ("multiply", "divide", "convert")
_ALGORITHMS = {"dot_bf16_bf16_f32": "bf16", "dot_f16_f16_f32": "f16"}


class Operand(NamedTuple):
    """Describes the queries, the keys, the values or one of their gradients."""

    array: Instruction
    order: Order
    features: int
    scale: float = 1  # by which the program multiplies the array once it is widened

    @classmethod
    def of(cls, dot: Instruction, x: Instruction, order: Order, features: int) -> "Operand":
        """Goes back to the halves that an f32 operand is made of. Rounding them again after a scale would lose bits."""
        scale = 1.0
        x, order = source_of(x, order)
        while not dot.attrs["algorithm"] and (scaling := _scaling(x)):
            (x, order), scale = source_of(scaling[0], order), scale * scaling[1]
        return cls(x, order, features, scale)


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

    @property
    def scale(self) -> float:
        return self.values.scale if self.values else 1


def is_row_maximum(op: Instruction) -> bool:
    return op.opcode == "reduce" and op.dtype in (*HALVES, "f32") and op.attrs["to_apply"].lone_opcode == "maximum"


class Region:
    """Raises Mismatch unless the maximum is that of attention's scores, and all their uses can be fused."""

    def __init__(self, maximum: Instruction, users: Users, root: Instruction) -> None:
        self.maximum, self._users = maximum, users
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
        """Names the axes after the first source's dimensions. The maximum tells the keys from the queries."""
        path = _path_to_product(scores)
        dot = path[0]
        order = first = joined(axes.whole(d, size) for d, size in enumerate(dot.dims))
        for op in path[1:]:
            order = axes.order_after(op, order)
        reduced = joined(by_dimension(order, scores.dims)[d] for d in self.maximum.attrs["dimensions"])
        batch, left, right = _sides(dot, first)
        self.queries, of_keys = (right, left) if without(reduced, right) else (left, right)
        shared = without(of_keys, reduced)  # batches of keys that all meet the same queries
        self.batch, self.keys = joined([batch, shared]), joined([without(of_keys, shared)])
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
        try:
            foreign, *sides = (as_set(without(side, self.batch)) for side in (batch, left, right))
        except Mismatch:
            return None
        wanted = [as_set(self.queries), as_set(self.keys)]
        dtypes = {_half_type(dot, x) for x in dot.operands}
        if foreign or wanted not in (sides, sides[::-1]) or dtypes not in ({"bf16"}, {"f16"}):
            return None
        shared = by_dimension(order, dot.dims)[: len(dot.attrs["lhs_batch_dims"])]
        operands = []
        for x, side, free in zip(dot.operands, ("lhs", "rhs"), (left, right), strict=True):
            summed = dot.attrs[f"{side}_contracting_dims"]
            features = by_dimension(axes.whole(FEATURES, _size(x, summed)), pick(x.dims, summed))
            operands.append(Operand.of(dot, x, _operand_order(dot, x, side, shared, features, free), _size(x, summed)))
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
        if dtype == "f32" and self._is_rounded_to(dot, half := _half_type(dot, values)):
            dtype = str(half)
        if values in self.orders or dot in self.sinks or dot in self.orders or dot.shape.kind != "float":
            raise Mismatch
        over_keys = self._is_over_keys(joined(summed))
        if without(joined([*batch, *summed]), self.batch + (self.keys if over_keys else self.queries)):
            raise Mismatch
        if _half_type(dot, values) != dtype or count > LARGEST_HEAD:
            raise Mismatch
        features = axes.whole(FEATURES, count)
        operand = Operand.of(dot, values, _operand_order(dot, values, theirs, batch, summed, features), count)
        result = joined([*batch, free, features] if mine == "lhs" else [*batch, features, free])
        return Sink(dot, scores, over_keys, result, operand, dtype)

    def _is_rounded_to(self, dot: Instruction, dtype: str | None) -> bool:
        """Says whether only a rounding to this type reads the product. Its f32 scores may then be rounded too."""
        if "highest" in dot.attrs["operand_precision"] or dot.attrs["algorithm"]:
            return False
        x = dot
        while x.dtype == "f32" and len(users := self._users[x]) == 1 and users[0].opcode in (*MOVES, *_SCALINGS):
            x = users[0]
        return x.dtype == dtype

    def _is_over_keys(self, summed: Order) -> bool:
        if not without(self.keys, summed):
            return True
        if without(self.queries, summed) or without(summed, self.batch + self.queries):
            raise Mismatch
        return False


def _path_to_product(scores: Instruction) -> list[Instruction]:
    """Gives the ops from a product down to the scores. Of several products, it takes the one of the largest batch."""
    paths = [[scores]]
    for path in paths:
        if (path[0].opcode in MOVES or path[0].opcode in ELEMENTWISE) and len(paths) < _LONGEST_SEARCH:
            paths += [[operand, *path] for operand in path[0].operands if operand.shape.kind == "float"]
    if not (paths := [path for path in paths if path[0].opcode == "dot"]):
        raise Mismatch
    return max(paths, key=lambda path: _batch_of_heads(path[0]))


def _batch_of_heads(dot: Instruction) -> int:
    """Gives the size of a product's batch, or 0 if it could not be one of queries and keys."""
    lhs = dot.operands[0]
    is_of_heads = _half_type(dot, lhs) and _size(lhs, dot.attrs["lhs_contracting_dims"]) <= LARGEST_HEAD
    return _size(lhs, dot.attrs["lhs_batch_dims"]) if is_of_heads else 0


def _sides(dot: Instruction, order: Order) -> tuple[Order, Order, Order]:
    """Gives the axes of a product that both operands have, those that only the left has, and those of the right."""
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
    """Gives the 16-bit type that holds an operand exactly but for a scale, or to which the algorithm rounds it."""
    if dot.attrs["algorithm"] in _ALGORITHMS:
        return _ALGORITHMS[dot.attrs["algorithm"]]
    while x.dtype == "f32" and ((scaling := _scaling(x)) or x.opcode in (*MOVES, "broadcast", "convert")):
        x = scaling[0] if scaling else x.operands[0]
    return x.dtype if x.dtype in HALVES else None


def _scaling(x: Instruction) -> tuple[Instruction, float] | None:
    """Gives the array and the constant of which an f32 op is the product."""
    if x.dtype == "f32" and x.opcode in ("multiply", "divide"):
        for array, other in (x.operands, x.operands[::-1])[: 1 + (x.opcode == "multiply")]:
            if (number := splat_value(other)) and 1 / _WIDEST_SCALE < abs(number) < _WIDEST_SCALE:
                return array, number if x.opcode == "multiply" else 1 / number
    return None
