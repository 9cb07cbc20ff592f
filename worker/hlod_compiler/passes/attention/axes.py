"""Follows the logical axes of an array, such as heads or keys, through reshapes, transposes and broadcasts.

An array's *order* lists the axes that its row-major position is made of, major first. A reshape leaves the order as it
is. One that splits 8 heads into 2 groups of 4 only cuts an axis in two, and so an axis has a stride within its whole.
"""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from hlod_compiler.hlo import build
from hlod_compiler.hlo.graph import Instruction
from hlod_compiler.hlo.memo import memoized
from hlod_compiler.hlo.shapes import inverse

MOVES = ("reshape", "transpose")


class Mismatch(Exception):
    """These ops are not attention in a form that can be fused."""


class Axis(NamedTuple):
    name: int
    stride: int
    size: int


Order = tuple[Axis, ...]


@memoized
def whole(name: int, size: int) -> Order:
    return (Axis(name, 1, size),) if size != 1 else ()


def size_of(order: Iterable[Axis]) -> int:
    return math.prod([axis.size for axis in order])


def joined(parts: Iterable[Iterable[Axis]]) -> Order:
    """Puts the parts end to end, and joins the pieces of an axis that follow one another."""
    return _joined(*itertools.chain(*parts))


@memoized
def _joined(*axes: Axis) -> Order:
    order: list[Axis] = []
    for axis in axes:
        if order and order[-1][:2] == (axis.name, axis.stride * axis.size):
            axis = axis._replace(size=axis.size * order.pop().size)
        order.append(axis)
    return tuple(order)


@memoized
def as_set(order: Order) -> Order:
    """Gives a form that is equal for two orders that cover the same axes."""
    return joined([sorted(order, reverse=True)])


def by_dimension(order: Order, dims: Sequence[int]) -> list[Order]:
    """Gives the axes in each dimension of an array that has this order."""
    return list(_by_dimension(order, tuple(dims)))


@memoized
def _by_dimension(order: Order, dims: tuple[int, ...]) -> list[Order]:
    rest, found = list(order), []
    for size in dims:
        taken = []
        while size > 1:
            name, stride, length = rest.pop(0)
            if size % length and length % size:
                raise Mismatch
            if length > size:
                rest.insert(0, Axis(name, stride, length // size))
                stride, length = stride * length // size, size
            taken.append(Axis(name, stride, length))
            size //= length
        found.append(tuple(taken))
    return found


def order_after(move: Instruction, order: Order) -> Order:
    """Gives the order of a reshape or a transpose, from its operand's."""
    if move.opcode != "transpose":
        return order
    parts = by_dimension(order, move.operands[0].dims)
    return joined(parts[d] for d in move.attrs["dimensions"])


def order_before(op: Instruction, order: Order) -> Order:
    """Gives the order of the operand of a transpose, a broadcast or an op that keeps its order, from the op's own."""
    if op.opcode not in ("transpose", "broadcast"):
        return order
    parts, dimensions = by_dimension(order, op.dims), op.attrs["dimensions"]
    return joined(parts[d] for d in (inverse(dimensions) if op.opcode == "transpose" else dimensions))


def source_of(
    x: Instruction, order: Order, through: Sequence[str] = (*MOVES, "broadcast")
) -> tuple[Instruction, Order]:
    """Gives the array that `x` only rearranges or repeats, as far back as its axes can be followed, and its order."""
    while x.opcode in through:
        try:
            x, order = x.operands[0], order_before(x, order)
        except Mismatch:
            break
    return x, order


@memoized
def cut_alike(*orders: Order) -> Sequence[Order]:
    """Gives the same orders, with each axis cut wherever any of them cuts it."""
    cuts = {(axis.name, at) for order in orders for axis in order for at in (axis.stride, axis.stride * axis.size)}

    def pieces(axis: Axis) -> Iterable[Axis]:
        inside = [at for name, at in cuts if name == axis.name and axis.stride <= at <= axis.stride * axis.size]
        for high, low in itertools.pairwise(sorted(inside, reverse=True)):
            if high % low:
                raise Mismatch
            yield Axis(axis.name, low, high // low)

    return [tuple(piece for axis in order for piece in pieces(axis)) for order in orders]


@memoized
def without(order: Order, others: Order) -> Order:
    order, others = cut_alike(order, others)
    return tuple(axis for axis in order if axis not in others)


def arranged(x: Instruction, order: Order, wanted: Order, dims: Sequence[int]) -> Instruction:
    """Moves `x` from its order to the wanted one, with these dimensions. It repeats along the axes that it lacks."""
    order, wanted = cut_alike(order, wanted)
    if not set(order) <= set(wanted):
        raise Mismatch
    kept = [axis for axis in wanted if axis in order]
    x = build.transpose(build.reshape(x, [axis.size for axis in order]), [order.index(axis) for axis in kept])
    if len(kept) < len(wanted):
        x = build.broadcast(x, [axis.size for axis in wanted], map(wanted.index, kept))
    return build.reshape(x, dims)
