"""Makes the first pass over the keys, which gives the softmax's maximum, its sum, and its products with the values."""

from collections.abc import Sequence
from typing import NamedTuple

from hlod_compiler.hlo import build
from hlod_compiler.hlo.graph import Instruction
from hlod_compiler.passes.attention.canonical import product
from hlod_compiler.passes.attention.replacements import Replacements, before_moves
from hlod_compiler.passes.attention.softmax import Softmax, finite, scaled
from hlod_compiler.passes.fusion.scheduled import scheduled_fusion

SCHEDULE = "attention"


class Forward(NamedTuple):
    """Holds what the first pass leaves in memory."""

    maximum: Instruction
    total: Instruction  # of exp(scores - maximum)
    means: dict[Instruction, Instruction]  # of arrays of values under the normalised weights, by those arrays

    def correction(self, offset: Instruction) -> Instruction:
        """Gives the factor that turns a sum of exp(scores - maximum) into one of exp(scores - offset)."""
        return build.op("exponential", build.op("subtract", finite(self.maximum), offset))


def fuse(softmax: Softmax, replacements: Replacements, wanted_means: Sequence[Instruction]) -> Forward:
    """Makes the kernel for the early sinks. It also takes the mean of each array of values in `wanted_means`."""
    if not softmax.early and not wanted_means:
        (maximum,) = scheduled_fusion(SCHEDULE, [softmax.maximum], softmax.canonical.inputs)
        replacements.give(softmax.first, maximum)
        return Forward(maximum, maximum, {})

    reciprocal = build.apply("divide", 1, softmax.total)
    roots, means = {}, {}
    for sink in softmax.early:
        roots[sink] = total = softmax.early_sum(sink)
        if softmax.is_mean(sink):
            factors = softmax.factors[sink]
            roots[sink] = replacements.as_stored(sink, scaled(total, [reciprocal], factors.constant))
            if factors.constant == 1 and not factors.terms:
                means[total.operands[1]] = roots[sink]
    for values in wanted_means:
        mean = scaled(product(build.convert(softmax.weights, values.dtype), values, summed=1), [reciprocal])
        means.setdefault(values, build.convert(mean, values.dtype))

    results = list(dict.fromkeys([softmax.maximum, softmax.total, *roots.values(), *means.values()]))
    stored = dict(zip(results, scheduled_fusion(SCHEDULE, results, softmax.canonical.inputs), strict=True))
    stored_means = {values: before_moves(root, stored[root]) for values, root in means.items()}
    forward = Forward(stored[softmax.maximum], stored[softmax.total], stored_means)

    replacements.give(softmax.first, forward.maximum)
    for sink, root in roots.items():
        constant, rows, _, offset = softmax.factors[sink]
        assert offset
        if softmax.is_mean(sink):
            replacements.give_stored(sink, root, stored[root])
        else:
            replacements.give(sink, scaled(stored[root], [forward.correction(offset), *rows], constant))
    return forward
