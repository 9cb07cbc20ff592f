"""Says whether an attention fusion computes just what one call of cuDNN does, on the same buffers."""

from collections.abc import Sequence
from typing import Any

from hlod_compiler.hlo.graph import Instruction
from hlod_compiler.hlo.shapes import ELEMENT_TYPES
from hlod_compiler.kernels.cudnn_attention.dimensions import dimensions_of
from hlod_compiler.kernels.cudnn_attention.scores import Scores
from hlod_compiler.kernels.cudnn_attention.views import Moved, View, run
from hlod_compiler.kernels.schedules.attention.form import Form, Result
from hlod_compiler.passes.attention.axes import Mismatch, Order, by_dimension, joined, order_before
from hlod_compiler.passes.attention.canonical import row_values
from hlod_compiler.passes.simplify.constants import splat_value

ALIGNMENT = 16  # bytes, of every address and stride that cuDNN is given
_AS_LOW_AS_INFINITY = -1e30  # no score comes near a mask this low


class Match:
    """An attention fusion as cuDNN's call.

    Making one raises Mismatch unless the fusion gives a softmax's product with the values, and at most its maximum and
    sum.
    """

    def __init__(self, form: Form, operand_count: int) -> None:
        if not form.maximum or [len(each) for each in (form.sources, form.products, form.sums)] != [1, 1, 1]:
            raise Mismatch
        self.form, self.scores = form, Scores(form.maximum.operands[0])
        scores, (product,) = self.scores, form.products
        views = {"q": scores.q, "k": scores.k, "v": Moved.of(product.operands[1]).view()}
        views |= {"bias": scores.bias} if scores.bias else {}
        if any(view.source.opcode != "parameter" for view in views.values()):
            raise Mismatch
        self.places = {name: [view.source.attrs["number"], _bytes(view, view.offset)] for name, view in views.items()}
        for number, result in enumerate(form.results, operand_count):
            name = _name_of(result, form)
            if name in views:
                raise Mismatch
            views[name], self.places[name] = _stored(result), [number, 0]
        self._views = views
        self._check_types()

        positions = {f"position {number}": view for number, view in enumerate(scores.positions)}
        lengths = {name: length.view for name, length in scores.lengths.items()}
        orders = {name: joined(view.parts[:2]) for name, view in (views | positions | lengths).items()}
        orders |= {name: joined([views[name].parts[0], run(form.rows, 0)]) for name in "kv"}
        orders["row"] = run(form.batch * form.rows, 1)
        self.dimensions = dimensions_of(orders, positions, lengths, views.keys() & {"maximum", "total"})
        self.tensors = {name: self._tensor(name) for name in ("q", "k", "v", "o", "bias") if name in views}

    @property
    def may_mask_whole_rows(self) -> bool:
        """Says whether a query may see no key.

        A causal mask leaves every query its first key, and a window leaves it its own, if it has one.
        """
        scores, has_own_key = self.scores, self.dimensions.queries.size <= self.form.columns
        is_soft = scores.highest_mask > _AS_LOW_AS_INFINITY
        return bool(scores.bias or scores.lengths or is_soft or (scores.window and not has_own_key))

    def _check_types(self) -> None:
        views, scores = self._views, self.scores
        dtype = scores.product.operands[0].dtype
        allowed = {**dict.fromkeys("qkvo", (dtype,)), "bias": (dtype, "f32"), "maximum": ("f32",), "total": ("f32",)}
        if "o" not in views or any(view.source.dtype not in allowed[name] for name, view in views.items()):
            raise Mismatch
        if not 0 < scores.scale < 1e30 or (scores.window and not scores.causal):
            raise Mismatch

    def _tensor(self, name: str) -> dict[str, Any]:
        """Gives [sequences, heads, tokens, features], or for a bias [sequences, heads, queries, keys]."""
        view, is_of_keys = self._views[name], name in ("k", "v")
        parts = [*self.dimensions.of_keys(name), view.parts[1]] if is_of_keys else self.dimensions.of_queries(name)
        if name == "bias":  # it alone may repeat, and says so by a size of 1
            parts = [tuple(axis for axis in part if axis.stride) for part in parts]
        if view.last_stride != 1 or any(len(part) > 1 or (part and not part[0].stride) for part in parts):
            raise Mismatch
        width = view.parts[2][0].size
        dims, strides = _dims_and_strides(parts, width)
        if any(_bytes(view, count) % ALIGNMENT for count in (view.offset, width, *strides)):
            raise Mismatch
        return {"dtype": view.source.dtype, "dims": [*dims, width], "strides": [*strides, 1]}


def _dims_and_strides(parts: Sequence[Order], width: int) -> tuple[list[int], list[int]]:
    """Returns a tensor's sizes and strides.

    A dimension of size 1 gets the stride that it would have in a dense array.
    """
    dims, strides, extent = [], [], width
    for part in reversed(parts):
        dims.append(part[0].size if part else 1)
        strides.append(part[0].stride if part else extent)
        extent = max(extent, dims[-1] * strides[-1])
    return dims[::-1], strides[::-1]


def _name_of(result: Result, form: Form) -> str:
    (product,), (total,), value = form.products, form.sums, result.value
    if total.operands[0] is not form.weights or product.operands[0].operands != (form.weights,):
        raise Mismatch
    if value in (form.maximum, total):
        return "total" if value is total else "maximum"
    factors = [row_values(x) for x in value.operands if x is not product]
    is_mean = value.opcode == "multiply" and len(factors) == 1 and _is_reciprocal(factors[0], total)
    if not is_mean:
        raise Mismatch
    return "o"


def _is_reciprocal(x: Instruction | None, of: Instruction) -> bool:
    return x is not None and x.opcode == "divide" and splat_value(x.operands[0]) == 1 and x.operands[1] is of


def _stored(result: Result) -> View:
    """Gives a result as a view of the array that is stored for it. It may be rounded once on the way."""
    stored = (result.value, *result.moves)[-1]
    if sum(move.opcode == "convert" for move in result.moves) > 1:
        raise Mismatch
    order = run(stored.shape.size, 1)
    for move in reversed(result.moves):
        order = order_before(move, order)
    return View(stored, 0, by_dimension(order, result.value.dims))


def _bytes(view: View, count: int) -> int:
    return count * ELEMENT_TYPES[view.source.dtype].nbytes
