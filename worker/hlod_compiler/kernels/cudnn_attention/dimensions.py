"""Regroups a fusion's batch and rows as cuDNN's sequences, heads and queries.

Take q of [2, 512, 8, 64] and k of [2, 512, 2, 64], under a causal mask. The fusion may have a batch of 4, and 2,048
rows. Its arrays' strides cut those into four factors, and only one choice of roles suits all of them:

    factor's size   stride in q   in k     in a query's position   role
    2               262,144       65,536   0                       sequences
    2               256           64       0                       heads of keys
    512             512           0        1                       queries
    4               64            0        0                       the group that shares a head of keys
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Collection, Mapping
from operator import mul
from typing import NamedTuple

from hlod_compiler.kernels.cudnn_attention.views import run
from hlod_compiler.passes.attention.axes import Mismatch, Order, by_dimension, joined


class Factor(NamedTuple):
    size: int
    strides: Mapping[str, int]  # by the arrays' names


class Dimensions(NamedTuple):
    sequences: Factor
    key_heads: Factor
    group: Factor
    queries: Factor

    def of_queries(self, name: str) -> list[Order]:
        """Gives an array's runs along the sequences, the heads and the queries. Each must be one run, or none."""
        sequences, key_heads, group, queries = self._runs(name)
        return [sequences, joined([key_heads, group]), queries]

    def of_keys(self, name: str) -> list[Order]:
        return self._runs(name)[:2]

    def moves_along(self, name: str) -> list[bool]:
        return [bool(factor.strides[name]) for factor in self]

    def is_dense(self, name: str) -> bool:
        return joined(self._runs(name)) == run(math.prod(factor.size for factor in self), 1)

    def _runs(self, name: str) -> list[Order]:
        return [run(factor.size, factor.strides[name]) for factor in self]


_ABSENT = Factor(1, defaultdict(int))


def dimensions_of(
    orders: Mapping[str, Order], positions: Collection[str], lengths: Collection[str], dense: Collection[str]
) -> Dimensions:
    """Gives each factor of the batch and the rows its role.

    `orders` has each array's runs along the batch and the rows. The other arguments name the arrays of each sort.

    Where there is a choice, there are as many queries as can be, and the sequences lie furthest apart.
    """
    factors = _merged(_factors(orders))

    def suits(each: Dimensions) -> bool:
        return (
            all(len(each.of_queries(name)[1]) <= 1 for name in orders.keys() & {"q", "o", "bias"})
            and all(each.moves_along(name) == [*(x.size > 1 for x in each[:2]), False, False] for name in "kv")
            and not any(moves for name in lengths for moves in each.moves_along(name)[1:])
            and not any(moves for name in positions for moves in each.moves_along(name)[:3])
            and all(each.queries.strides[name] == 1 for name in positions)
            and all(map(each.is_dense, dense))
        )

    padded = [*factors, *[_ABSENT] * (4 - len(factors))]
    choices = [Dimensions(*roles) for roles in itertools.permutations(padded)] if len(padded) == 4 else []
    if not (choices := list(filter(suits, choices))):
        raise Mismatch
    return max(choices, key=lambda each: (each.queries.size, each.key_heads.size > 1, each.sequences.strides["o"]))


def _factors(orders: Mapping[str, Order]) -> list[Factor]:
    """Cuts the batch and the rows wherever any array's run ends."""
    cuts = sorted({1}.union(*(itertools.accumulate((axis.size for axis in order), mul) for order in orders.values())))
    if any(after % before for before, after in itertools.pairwise(cuts)):
        raise Mismatch
    sizes = [after // before for before, after in itertools.pairwise(cuts)]
    parts = {name: by_dimension(order, sizes) for name, order in orders.items()}
    return [Factor(size, {name: part[n][0].stride for name, part in parts.items()}) for n, size in enumerate(sizes)]


def _merged(factors: list[Factor]) -> list[Factor]:
    """Makes one factor of any two that follow each other in every array."""
    merged: list[Factor] = []
    for factor in sorted(factors, key=lambda factor: -factor.strides["o"]):
        if merged and all(merged[-1].strides[name] == step * factor.size for name, step in factor.strides.items()):
            factor = factor._replace(size=factor.size * merged.pop().size)
        merged.append(factor)
    return merged
