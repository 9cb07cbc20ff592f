"""Chooses how to see a dot's three arrays as stacks of matrices, with the least copying.

A dot's dimensions fall in four groups: the batch, m (lhs's free ones), n (rhs's) and k (the contracting ones). Each
group becomes one dimension, in any order that its arrays agree on. An array whose strides do not allow that is copied.
"""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from hlod_compiler.hlo.memo import memoized
from hlod_compiler.hlo.shapes import pick
from hlod_compiler.hlo.strided import Grouping, Strided

_GROUPS = ("bmk", "bkn", "bmn")  # of lhs, rhs and the result
# A transpose of the result often fuses into whatever reads it.
_WEIGHTS = (2, 2, 1)


class Arrangement(NamedTuple):
    grouping: Grouping
    stack: Strided | None  # None if the array cannot be used where it lies


@memoized
def arrange(arrays: tuple[Strided, ...], groupings: tuple[Grouping, ...]) -> Sequence[Arrangement]:
    """Returns the arrangements of lhs, rhs and the result that copy the least. `groupings` are the dot's own."""
    preferred_orders: dict[str, dict[tuple[int, ...], None]] = {name: {} for name in "bmnk"}
    for array, grouping, names in zip(arrays, groupings, _GROUPS, strict=True):
        for name, group in zip(names, grouping, strict=True):
            preferred_orders[name][array.transposed(group).major_to_minor] = None
    choices = (
        dict(zip(preferred_orders, orders, strict=True)) for orders in itertools.product(*preferred_orders.values())
    )
    plans = (
        [_arranged(*parts, orders) for parts in zip(arrays, groupings, _GROUPS, strict=True)] for orders in choices
    )
    costs = [weight * math.prod(array.dims) for weight, array in zip(_WEIGHTS, arrays, strict=True)]
    return min(plans, key=lambda plan: sum(cost for cost, part in zip(costs, plan, strict=True) if not part.stack))


def _arranged(array: Strided, grouping: Grouping, names: str, orders: Mapping[str, tuple[int, ...]]) -> Arrangement:
    batch, rows, columns = (pick(group, orders[name]) for group, name in zip(grouping, names, strict=True))
    return Arrangement((batch, rows, columns), array.matrices((batch, rows, columns)))
