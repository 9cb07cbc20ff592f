"""Rewrites cuDNN's attention calls as plain HLO, spelled so that the attention pass fuses them.

Heads that share their keys get a dimension of their own, so the keys are never repeated:

    queries  [batch, key heads, group, queries, features]
    keys     [batch, key heads, keys, features]
    scores   [batch, key heads, group, queries, keys]

As in cuDNN, a query that is padding or sees no key has an output of 0, statistics of -inf and no gradient.
"""

import math
from collections.abc import Mapping, Sequence
from functools import reduce

from hlod_compiler.hlo import build
from hlod_compiler.hlo.attributes import DotDimensions
from hlod_compiler.hlo.build import apply, compare
from hlod_compiler.hlo.combiners import combiner
from hlod_compiler.hlo.custom_calls import FMHA_BACKWARD, FMHA_FORWARD
from hlod_compiler.hlo.graph import Instruction
from hlod_compiler.hlo.rules.fmha import Fmha, is_scratch, read_fmha
from hlod_compiler.hlo.rules.reductions import dot_result
from hlod_compiler.hlo.shapes import Shape
from hlod_compiler.passes.rewrite import Rule

_QUERY, _KEY = 3, 4  # dimensions of the scores
_MOST_SCORES_A_TURN = 1 << 24  # of the loop that gives a bias its gradient, unless one head of keys has more

Arrays = Mapping[str, Instruction]


class _Scores:
    """Makes the scores of arrays that all start with [batch, key heads], where the bias may have 1 for either."""

    def __init__(self, fmha: Fmha, arrays: Arrays) -> None:
        self.fmha, self.arrays = fmha, arrays
        self.dims = (*arrays["q"].dims[:_KEY], arrays["k"].dims[2])

    def unmasked(self) -> Instruction:
        scores = apply("multiply", _product(self.arrays["q"], self.arrays["k"], [4], [3]), self.fmha.scale)
        if "bias" in self.arrays:
            scores = apply("add", scores, _spread(build.convert(self.arrays["bias"], "f32"), self.dims))
        if "slopes" in self.arrays:
            distance = apply("subtract", *(build.iota("s32", self.dims, d) for d in (_KEY, _QUERY)))
            slopes = _spread(self.arrays["slopes"], self.dims)
            scores = apply("add", scores, apply("multiply", build.convert(distance, "f32"), slopes))
        return scores

    def masked(self, x: Instruction, otherwise: float) -> Instruction:
        query, key = (build.iota("s32", self.dims, d) for d in (_QUERY, _KEY))
        conditions = [compare(key, "LE", query)] if self.fmha.is_causal else []
        if self.fmha.window:
            conditions.append(compare(apply("subtract", query, key), "LT", self.fmha.window))
        for position, name in ((query, "q_lengths"), (key, "kv_lengths")) if "q_lengths" in self.arrays else ():
            conditions.append(compare(position, "LT", _spread(self.arrays[name], self.dims)))
        return apply("select", reduce(lambda a, b: apply("and", a, b), conditions), x, otherwise) if conditions else x

    def empty_rows(self, maximum: Instruction) -> Instruction | None:
        """Says which queries see no key. Only a bias hides that from their positions."""
        fmha, dims = self.fmha, maximum.dims
        if "bias" in self.arrays:
            return compare(maximum, "EQ", -math.inf)
        query, lengths = build.iota("s32", dims, _QUERY), self.arrays.get("kv_lengths")
        first_key = apply("maximum", apply("subtract", query, (fmha.window or dims[_QUERY]) - 1), 0)
        if not lengths:
            may_pass_the_keys = fmha.window and dims[_QUERY] > self.dims[_KEY]
            return compare(first_key, "GE", self.dims[_KEY]) if may_pass_the_keys else None
        has_no_key = compare(first_key, "GE", apply("minimum", _spread(lengths, dims), self.dims[_KEY]))
        return apply("or", has_no_key, compare(query, "GE", _spread(self.arrays["q_lengths"], dims)))

    def weights_and_gradient(self) -> tuple[Instruction, Instruction]:
        """Gives the softmax's weights, from its statistics, and the gradient of the scores (Dao, 2023)."""
        arrays = self.arrays
        exponent = apply("subtract", self.unmasked(), _spread(arrays["statistics"], self.dims))
        weights = self.masked(apply("exponential", exponent), 0)
        of_weights = _product(arrays["gradient"], arrays["v"], [4], [3])
        centred = apply("subtract", of_weights, _spread(arrays["mean_gradient"], self.dims))
        return weights, apply("multiply", weights, centred)


def _forward(op: Instruction) -> Instruction:
    fmha = read_fmha(op)
    scores = _Scores(fmha, arrays := _grouped_operands(fmha, op))
    masked, lowest = scores.masked(scores.unmasked(), -math.inf), build.constant("f32", -math.inf)
    maximum = build.op("reduce", masked, lowest, dimensions=(_KEY,), to_apply=combiner("maximum", "f32"))
    weights = apply("exponential", apply("subtract", masked, _spread(maximum, scores.dims)))
    total = build.total(weights, [_KEY])
    shares = build.convert(apply("divide", weights, _spread(total, scores.dims)), arrays["v"].dtype)
    output = build.convert(_product(shares, arrays["v"], [_KEY], [2]), shares.dtype)
    statistics = apply("add", maximum, apply("log", total))
    if is_empty := scores.empty_rows(maximum):
        output = apply("select", _spread(is_empty, output.dims), 0, output)
        statistics = apply("select", is_empty, -math.inf, statistics)
    return _results(op, [output, statistics])


def _backward(op: Instruction) -> Instruction:
    fmha = read_fmha(op)
    arrays = _grouped_operands(fmha, op)
    gradient, output = (build.convert(x, "f32") for x in (arrays["gradient"], arrays.pop("output")))
    arrays["mean_gradient"] = build.total(apply("multiply", gradient, output), [4])
    is_empty = compare(arrays["statistics"], "EQ", -math.inf)
    arrays["statistics"] = apply("select", is_empty, math.inf, arrays["statistics"])  # which makes its weights 0

    weights, of_scores = _Scores(fmha, arrays).weights_and_gradient()
    weights, scaled = (build.convert(x, arrays["q"].dtype) for x in (weights, apply("multiply", of_scores, fmha.scale)))
    gradients = [
        _product(scaled, arrays["k"], [_KEY], [2]),
        _product(scaled, arrays["q"], [2, _QUERY], [2, _QUERY]),
        _product(weights, arrays["gradient"], [2, _QUERY], [2, _QUERY]),
    ]
    return _results(op, gradients + ([_bias_gradient(fmha, arrays)] if "bias" in arrays else []))


def _bias_gradient(fmha: Fmha, arrays: Arrays) -> Instruction:
    """Returns the gradient of the bias.

    No fused kernel gives a value for each score, so a loop computes the scores again, a few heads at a time.
    """
    bias, dims = arrays["bias"], _Scores(fmha, arrays).dims
    room = _MOST_SCORES_A_TURN // math.prod(dims[2:])
    heads = _largest_divisor(dims[1], room)
    sizes = _largest_divisor(dims[0], room // dims[1]), heads
    turns = [whole // size for whole, size in zip(dims, sizes, strict=False)]

    def step(turn: Instruction, so_far: Instruction, *values: Instruction) -> list[Instruction]:
        at = apply("divide", turn, turns[1]), apply("remainder", turn, turns[1])
        starts = [apply("multiply", each, size) for each, size in zip(at, sizes, strict=True)]
        # The barrier keeps these scores from merging with the fused ones, were the loop unrolled.
        parts = {name: build.op("opt-barrier", _part(x, starts, sizes)) for name, x in zip(arrays, values, strict=True)}
        before, (_, of_scores) = _part(so_far, starts, sizes), _Scores(fmha, parts).weights_and_gradient()
        if shared := [d for d in range(3) if before.dims[d] != of_scores.dims[d]]:
            of_scores = build.reshape(build.total(of_scores, shared), before.dims)
        after = apply("add", before, build.convert(of_scores, before.dtype))
        return [build.op("dynamic-update-slice", so_far, after, *_starts(so_far, starts)), *values]

    is_summed_over_turns = any(size == 1 < count for size, count in zip(bias.dims, turns, strict=False))
    zeros = build.full("f32" if is_summed_over_turns else bias.dtype, bias.dims, 0)
    return build.repeat(math.prod(turns), [zeros, *arrays.values()], step)[0]


def _grouped_operands(fmha: Fmha, op: Instruction) -> dict[str, Instruction]:
    arrays = dict(zip(fmha.operands, op.operands, strict=True))
    for name in ("q", "k", "v", "gradient", "output"):
        if name in arrays:
            arrays[name] = build.transpose(arrays[name], fmha.order)
        if pages := arrays.pop(f"{name}_pages", None):
            arrays[name] = _from_pages(arrays[name], pages)
    heads, key_heads = arrays["q"].dims[1], arrays["k"].dims[1]
    if fmha.mask_type == "ALIBI":
        arrays["slopes"] = build.reshape(_slopes(heads), (1, heads))
    for name, x in arrays.items():
        if name not in ("k", "v"):
            groups = (key_heads, heads // key_heads) if x.dims[1:2] == (heads,) else (1, 1)
            arrays[name] = build.reshape(x, (x.dims[0], *groups, *x.dims[2:]))
    return arrays


def _from_pages(pages: Instruction, table: Instruction) -> Instruction:
    """Copies each sequence's pages, of [pages, heads, tokens, features], into one array with its keys in order."""
    (batch, _, count, _), (_, heads, tokens, features) = table.dims, pages.dims
    gathered = build.op(
        "gather",
        pages,
        build.reshape(table, (batch, count, 1)),
        offset_dims=(1, 3, 4),
        collapsed_slice_dims=(0,),
        start_index_map=(0,),
        index_vector_dim=2,
        slice_sizes=(1, heads, tokens, features),
    )
    return build.reshape(gathered, (batch, heads, count * tokens, features))


def _slopes(heads: int) -> Instruction:
    """Returns the slopes of ALiBi (Press et al., 2022).

    Heads beyond a power of two take slopes that lie between the others'.
    """
    power, head = 1 << heads.bit_length() - 1, build.iota("f32", (heads,), 0)
    rank = apply("select", compare(head, "LT", power), apply("add", head, 1), apply("subtract", head, power - 0.5))
    return apply("exp2", apply("multiply", rank, -8 / power))


def _product(lhs: Instruction, rhs: Instruction, left: Sequence[int], right: Sequence[int]) -> Instruction:
    """Sums over those dimensions in f32, for each sequence and head of keys."""
    numbers = DotDimensions(lhs_batch=(0, 1), rhs_batch=(0, 1), lhs_contracting=(*left,), rhs_contracting=(*right,))
    named = {f"{name}_dims": value for name, value in numbers._asdict().items()}
    return build.op("dot", lhs, rhs, shape=Shape("f32", dot_result(lhs.dims, rhs.dims, numbers)), **named)


def _spread(x: Instruction, dims: Sequence[int]) -> Instruction:
    """Repeats `x` along its dimensions of size 1, and along those that follow its own."""
    kept = [d for d, size in enumerate(x.dims) if size == dims[d]]
    return build.broadcast(build.reshape(x, [dims[d] for d in kept]), dims, kept)


def _part(x: Instruction, starts: Sequence[Instruction], sizes: Sequence[int]) -> Instruction:
    """Gives some sequences and heads of `x`. Where it has only one for all, the start is clamped to that."""
    window = (*map(min, x.dims, sizes), *x.dims[len(sizes) :])
    return build.op("dynamic-slice", x, *_starts(x, starts), dynamic_slice_sizes=window)


def _starts(x: Instruction, leading: Sequence[Instruction]) -> list[Instruction]:
    return [*leading, *[build.constant(leading[0].dtype, 0)] * (x.shape.rank - len(leading))]


def _largest_divisor(number: int, most: int) -> int:
    return next(divisor for divisor in range(max(min(number, most), 1), 0, -1) if number % divisor == 0)


def _results(op: Instruction, values: Sequence[Instruction]) -> Instruction:
    remaining = iter(values)

    def result(shape: Shape) -> Instruction:
        if is_scratch(shape):
            return build.full("u8", shape.dims, 0)
        return build.reshape(build.convert(next(remaining), shape.dtype), shape.dims)

    return build.assemble(op.shape, map(result, op.shape.leaves()))


RULES: dict[str, Rule] = {" ".join(FMHA_FORWARD): _forward, " ".join(FMHA_BACKWARD): _backward}
