"""Says what each op does to the real sizes of bounded arrays, and what it must not read past them."""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

from hlod_compiler.hlo import build
from hlod_compiler.hlo.attributes import Padding, WindowDimension
from hlod_compiler.hlo.build import apply
from hlod_compiler.hlo.combiners import extremes
from hlod_compiler.hlo.custom_calls import ANNOTATIONS
from hlod_compiler.hlo.graph import Instruction
from hlod_compiler.hlo.ops import ELEMENTWISE
from hlod_compiler.hlo.rules.reductions import dot_dimensions
from hlod_compiler.hlo.shapes import Shape, other_dimensions, reshape_groups
from hlod_ir.diagnostics import Fault, require

Sizes = dict[int, Instruction]  # an s32 scalar for each dynamic dimension


class Bounded(NamedTuple):
    data: Instruction
    sizes: Sizes

    def size(self, dimension: int) -> Instruction:
        return self.sizes.get(dimension) or build.constant("s32", self.data.dims[dimension])

    def inside(self, dimensions: Iterable[int]) -> Instruction:
        dims = self.data.dims
        tests = (
            build.compare(build.iota("s32", dims, d), "LT", build.broadcast(self.sizes[d], dims))
            for d in dimensions
            if d in self.sizes
        )
        return reduce(partial(apply, "and"), tests, build.full("pred", dims, True))

    def masked(self, dimensions: Iterable[int], fill: Instruction | float) -> Instruction:
        scalar = fill if isinstance(fill, Instruction) else build.constant(self.data.dtype, fill)
        return build.op("select", self.inside(dimensions), self.data, build.broadcast(scalar, self.data.dims))

    def moved(self, sources: Iterable[int | None]) -> Sizes:
        """Returns the sizes of a result whose dimensions come from `sources`."""
        return {
            d: self.sizes[source] for d, source in enumerate(sources) if source is not None and source in self.sizes
        }


def on_bounded(op: Instruction, declared: Shape, operands: Sequence[Bounded]) -> list[Bounded]:
    """Returns an op's results with their real sizes.

    `op` is a copy over the operands' data. A rule may change it in place.
    """
    name = op.attrs["custom_call_target"] if op.opcode == "custom-call" else op.opcode
    if name in _SIZE_OPS:
        return _SIZE_OPS[name](op, declared, *operands)
    if not any(x.sizes for x in operands):
        return [Bounded(leaf, {}) for leaf in build.leaves(op)]
    if name in ("opt-barrier", "copy", "domain", "add-dependency", *ANNOTATIONS):
        return [Bounded(leaf, x.sizes) for leaf, x in zip(build.leaves(op), operands, strict=False)]
    if name == "reshape":
        return [Bounded(op, _reshape(op, operands[0], declared.dynamic))]
    if name not in _RULES:
        raise Fault(f"{name} cannot take an array of dynamic size: pad it to its bound with set-dimension-size")
    sizes = _RULES[name](op, *operands)
    return [Bounded(leaf, sizes) for leaf in build.leaves(op)]


def _sized(data: Instruction, sizes: Sizes) -> list[Bounded]:
    bounded = {d: apply("clamp", 0, size, data.dims[d]) for d, size in sizes.items()}
    return [Bounded(data, bounded)]


def _set_size(op: Instruction, _: Shape, x: Bounded, size: Bounded) -> list[Bounded]:
    (d,) = op.attrs["dimensions"]
    if size.data.opcode == "constant" and size.data.attrs == build.constant("s32", x.data.dims[d]).attrs:
        return [Bounded(x.data, {other: kept for other, kept in x.sizes.items() if other != d})]
    return [Bounded(x.data, x.sizes | _sized(x.data, {d: size.data})[0].sizes)]


def _dynamic_reshape(op: Instruction, declared: Shape, x: Bounded, *sizes: Bounded) -> list[Bounded]:
    (result,) = _sized(op, {d: sizes[d].data for d in declared.dynamic})
    op.become(_repacked(x, result))
    return [result]


_SIZE_OPS: dict[str, Callable[..., list[Bounded]]] = {
    "get-dimension-size": lambda op, _, x: [Bounded(x.size(op.attrs["dimensions"][0]), {})],
    "set-dimension-size": _set_size,
    "dynamic-reshape": _dynamic_reshape,
    "SliceToDynamic": lambda _, shape, x, *sizes: _sized(x.data, {d: sizes[d].data for d in shape.dynamic}),
    "PadToStatic": lambda _, __, x: [Bounded(part, {}) for part in (x.data, *map(x.size, range(x.data.shape.rank)))],
}


def _merged(_: Instruction, *operands: Bounded) -> Sizes:
    return {d: size for x in reversed(operands) for d, size in x.sizes.items()}


def _product(x: Bounded, dimensions: Iterable[int]) -> Instruction:
    return reduce(partial(apply, "multiply"), map(x.size, dimensions), build.constant("s32", 1))


def _repacked(x: Bounded, result: Bounded) -> Instruction:
    """Moves the real elements of `x`, in their order, to the real positions of `result`."""
    dims = result.data.dims
    if not x.data.dims or not x.data.shape.size:
        return build.broadcast(x.data, dims) if not x.data.dims else build.full(x.data.dtype, dims, 0)
    rank, source = build.full("s32", dims, 0), build.full("s32", dims, 0)
    for d in range(len(dims)):
        rank = apply("add", apply("multiply", rank, build.broadcast(result.size(d), dims)), build.iota("s32", dims, d))
    for d, stride in reversed(list(enumerate(x.data.shape.plain.strides))):
        size = build.broadcast(x.size(d), dims)
        source = apply("add", source, apply("multiply", apply("remainder", rank, size), stride))
        rank = apply("divide", rank, size)
    indexing: dict[str, Any] = {"collapsed_slice_dims": (0,), "start_index_map": (0,), "index_vector_dim": len(dims)}
    flat = build.reshape(x.data, [x.data.shape.size])
    return build.op("gather", flat, source, offset_dims=(), slice_sizes=(1,), **indexing)


def _reshape(op: Instruction, x: Bounded, declared: Sequence[int]) -> Sizes:
    sizes: Sizes = {}
    only_leading = True
    for old, new in reshape_groups(x.data.dims, op.dims):
        if dynamic := [d for d in old if d in x.sizes]:
            marked = [d for d in new if d in declared]
            require(
                new and len(marked) <= 1, "this reshape does not say how to split a dynamic size: use dynamic-reshape"
            )
            (target,) = marked or new[:1]
            sizes[target] = apply("divide", _product(x, old), math.prod(op.dims[d] for d in new if d != target))
            only_leading &= dynamic == [old[0]] and target == new[0]
    if not only_leading:
        op.become(_repacked(x, Bounded(op, sizes)))
    return sizes


def _slice(op: Instruction, x: Bounded) -> Sizes:
    sizes = {}
    for d, size in x.sizes.items():
        start, limit, stride = op.attrs["slice"][d]
        sizes[d] = apply("divide", apply("add", apply("clamp", start, size, limit), stride - 1 - start), stride)
    return {d: size for d, size in sizes.items() if op.dims[d] > 1 or x.data.dims[d] == 1}


def _pad(op: Instruction, x: Bounded, fill: Bounded) -> Sizes:
    op.operands = x.masked(x.sizes, fill.data), fill.data
    sizes = {}
    for d, size in x.sizes.items():
        low, high, interior = op.attrs["padding"][d]
        spread = apply("maximum", apply("subtract", apply("multiply", size, interior + 1), interior), 0)
        sizes[d] = apply("maximum", apply("add", spread, low + high), 0)
    return sizes


def _starts(rank: int, offsets: Sizes) -> list[Instruction]:
    return [offsets.get(d) or build.constant("s32", 0) for d in range(rank)]


def _concatenate(op: Instruction, *parts: Bounded) -> Sizes:
    (d,), sizes = op.attrs["dimensions"], _merged(op, *parts)
    if d in sizes:
        joined, sizes[d] = build.full(op.dtype, op.dims, 0), build.constant("s32", 0)
        for part in parts:
            joined = build.op("dynamic-update-slice", joined, part.data, *_starts(op.shape.rank, {d: sizes[d]}))
            sizes[d] = apply("add", sizes[d], part.size(d))
        op.become(joined)
    return sizes


def _reverse(op: Instruction, x: Bounded) -> Sizes:
    gaps = {d: apply("subtract", op.dims[d], x.sizes[d]) for d in op.attrs["dimensions"] if d in x.sizes}
    padded = build.pad(op.copy(op.operands), build.constant(op.dtype, 0), {d: Padding(0, op.dims[d]) for d in gaps})
    op.become(build.op("dynamic-slice", padded, *_starts(op.shape.rank, gaps), dynamic_slice_sizes=op.dims))
    return x.sizes


def _dynamic_slice(op: Instruction, x: Bounded, *_: Bounded) -> Sizes:
    return {d: size for d, size in x.sizes.items() if op.dims[d] == x.data.dims[d]}


def _dynamic_update_slice(op: Instruction, x: Bounded, update: Bounded, *starts: Bounded) -> Sizes:
    indices = [start.data for start in starts]
    old = build.op("dynamic-slice", x.data, *indices, dynamic_slice_sizes=update.data.dims)
    op.operands = x.data, build.op("select", update.inside(update.sizes), update.data, old), *indices
    return x.sizes


def _mask_with_initial_values(op: Instruction, operands: Sequence[Bounded], dimensions: Sequence[int]) -> Bounded:
    count, sizes = len(operands) // 2, _merged(op, *operands)
    pairs = zip(operands[:count], op.operands[count:], strict=True)
    op.operands = (*(Bounded(x.data, sizes).masked(dimensions, fill) for x, fill in pairs), *op.operands[count:])
    return Bounded(operands[0].data, sizes)


def _reduce(op: Instruction, *operands: Bounded) -> Sizes:
    x = _mask_with_initial_values(op, operands, op.attrs["dimensions"])
    return x.moved(other_dimensions(x.data.shape.rank, op.attrs["dimensions"]))


def _positions(size: Instruction, window: WindowDimension) -> Instruction:
    spread = apply("subtract", apply("multiply", size, window.base_dilation), window.base_dilation - 1)
    room = apply("add", apply("maximum", spread, 0), window.low + window.high - window.extent + window.stride)
    return apply("divide", apply("maximum", room, 0), window.stride)


def _reduce_window(op: Instruction, *operands: Bounded) -> Sizes:
    x = _mask_with_initial_values(op, operands, range(operands[0].data.shape.rank))
    return {d: _positions(size, op.attrs["window"][d]) for d, size in x.sizes.items()}


def _dot(op: Instruction, lhs: Bounded, rhs: Bounded) -> Sizes:
    numbers = dot_dimensions(op)
    left, right = numbers.lhs_batch + numbers.lhs_contracting, numbers.rhs_batch + numbers.rhs_contracting
    paired = rhs.moved(right) | lhs.moved(left)
    lhs, rhs = (
        Bounded(x.data, x.sizes | {own[at]: n for at, n in paired.items()}) for x, own in ((lhs, left), (rhs, right))
    )
    op.operands = lhs.masked(numbers.lhs_contracting, 0), rhs.masked(numbers.rhs_contracting, 0)
    leading = numbers.lhs_batch + other_dimensions(lhs.data.shape.rank, left)
    return lhs.moved(leading) | rhs.moved([None] * len(leading) + [*other_dimensions(rhs.data.shape.rank, right)])


def _convolution(op: Instruction, x: Bounded, kernel: Bounded) -> Sizes:
    (batch, feature, *image), (outputs, inputs, *taps), result = op.attrs["dim_labels"].orders()
    sound = kernel.sizes.keys().isdisjoint(taps) and op.attrs["batch_group_count"] == 1
    require(sound, "a convolution's filter cannot have a dynamic window, nor its batch groups a dynamic size")
    op.operands = x.masked([feature, *image], 0), kernel.masked([inputs], 0)
    sizes = x.moved([batch, None, *image]) | kernel.moved([None, outputs])
    return {result[at]: _positions(n, op.attrs["window"][at - 2]) if at >= 2 else n for at, n in sizes.items()}


def _sort(op: Instruction, *operands: Bounded) -> Sizes:
    """Sorts a bounded array, with one more operand that says which elements are real. Those come first."""
    sizes, comparator = _merged(op, *operands), op.attrs["to_apply"]

    def is_before(*pairs: Instruction) -> Instruction:
        return build.op("select", apply("and", *pairs[-2:]), comparator.cloned_onto(pairs[:-2])[0], _only(*pairs[-2:]))

    arrays = (*op.operands, Bounded(op.operands[0], sizes).inside(op.attrs["dimensions"]))
    guarded = build.computation(comparator.name, [Shape(x.dtype) for x in arrays for _ in "lr"], is_before)
    ordered = build.leaves(build.op("sort", *arrays, **{**op.attrs, "to_apply": guarded}))[:-1]
    op.become(build.make_tuple(ordered) if op.shape.is_tuple else ordered[0])
    return sizes


def _only(first: Instruction, second: Instruction) -> Instruction:
    return apply("and", first, apply("not", second))


def _topk(op: Instruction, x: Bounded) -> Sizes:
    last, (lowest, highest) = x.data.shape.rank - 1, extremes(x.data.dtype)
    op.operands = (x.masked([last], lowest if op.attrs.get("largest", True) else highest),)
    k = op.shape.elements[0].dims[last]
    return {d: apply("minimum", size, k) if d == last else size for d, size in x.sizes.items()}


def _gather(op: Instruction, x: Bounded, indices: Bounded) -> Sizes:
    attrs = op.attrs
    batch = iter(other_dimensions(indices.data.shape.rank, [attrs["index_vector_dim"]]))
    sizes = indices.moved(None if d in attrs["offset_dims"] else next(batch) for d in range(op.shape.rank))
    kept = other_dimensions(x.data.shape.rank, attrs["collapsed_slice_dims"], attrs["operand_batching_dims"])
    pairs = zip(attrs["offset_dims"], kept, strict=True)
    return sizes | {d: x.sizes[own] for d, own in pairs if own in x.sizes and op.dims[d] == x.data.dims[own]}


def _scatter(op: Instruction, *operands: Bounded) -> Sizes:
    """Sends each index that is not real out of range, so that its update is dropped."""
    count, update = len(operands) // 2, operands[-1]
    indices, windows = operands[count], op.attrs["update_window_dims"]
    batch = other_dimensions(indices.data.shape.rank, [op.attrs["index_vector_dim"]])
    of_updates = update.moved(other_dimensions(update.data.shape.rank, windows))
    sizes = indices.sizes | {batch[at]: size for at, size in of_updates.items()}
    masked = Bounded(build.convert(indices.data, "s64"), sizes).masked(batch, -1)
    op.operands = (*op.operands[:count], masked, *op.operands[count + 1 :])
    op.attrs = {**op.attrs, "indices_are_sorted": False}
    return _merged(op, *operands[:count])


_RULES: dict[str, Callable[..., Sizes]] = {
    **dict.fromkeys((*ELEMENTWISE, "map"), _merged),
    "bitcast-convert": lambda op, x: x.moved(range(op.shape.rank)),
    "batch-norm-inference": lambda _, x, *__: x.sizes,
    "broadcast": lambda op, x: {op.attrs["dimensions"][d]: size for d, size in x.sizes.items()},
    "transpose": lambda op, x: x.moved(op.attrs["dimensions"]),
    "slice": _slice,
    "pad": _pad,
    "concatenate": _concatenate,
    "reverse": _reverse,
    "dynamic-slice": _dynamic_slice,
    "dynamic-update-slice": _dynamic_update_slice,
    "reduce": _reduce,
    "reduce-window": _reduce_window,
    "dot": _dot,
    "convolution": _convolution,
    "sort": _sort,
    **dict.fromkeys(("topk", "TopK"), _topk),
    "gather": _gather,
    "scatter": _scatter,
}
