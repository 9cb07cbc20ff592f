"""The section `estimate`: hlod's programs and XLA:GPU's optimised modules, counted for an H100 by one rule."""

from collections.abc import Sequence
from typing import NamedTuple

from benchmarks import corpus, peer
from benchmarks.compiling import TARGET, lowered
from benchmarks.corpus import Program
from benchmarks.estimates.xla_steps import xla_estimate
from benchmarks.figures import Figure, Section, at_most, mean_ratio, table
from hlod_compiler import Limits, Options, lower
from hlod_compiler.estimate.cost import Cost, total
from hlod_compiler.estimate.footprint import needed_elements
from hlod_compiler.hlo.parser import parse
from hlod_targets import TARGETS

CORPORA = ("bench", "wide", "dumps")
_MOST_STEPS = 170
_HEADER = ["Estimated ms", "XLA", "Ratio", "MB moved", "XLA", "GFLOP", "XLA", "Steps", "XLA"]


class Sides(NamedTuple):
    program: Program
    ours: Cost
    theirs: Cost | None  # None where XLA refuses the program
    has_unknown_loop: bool  # on either side

    @property
    def ratio(self) -> float:
        assert self.theirs
        return self.ours.seconds / self.theirs.seconds


def beside_xla() -> Section:
    counted = {
        name: [both_sides(program) for program in corpus.read(corpus.shared(f"corpus/{name}"))] for name in CORPORA
    }
    tables = [table([f"`{name}`", *_HEADER], [*map(_line, group), _mean(group)]) for name, group in counted.items()]
    raced = [each for each in counted["bench"] + counted["wide"] if each.theirs]
    return Section(_figures(raced), "\n\n".join(tables))


def both_sides(program: Program) -> Sides:
    compilation = lowered(program.text, **program.case.get("options", {}))
    ours = total(step.cost.times(step.runs) for step in compilation.steps())
    unknown = any(op.name == "lmhlo.while" and "trip_count" not in op.attrs for op in compilation.mlir.walk())
    if not (text := peer.optimized_for_gpu(program)):
        return Sides(program, ours, None, unknown)
    theirs = xla_estimate(text, TARGETS[TARGET])
    return Sides(program, ours, theirs.cost, unknown or theirs.has_unknown_loop)


def _figures(raced: Sequence[Sides]) -> list[Figure]:
    networks = [each for each in raced if each.program.case["group"] == "networks"]
    worst = max(raced, key=lambda each: each.ratio)
    token = next(each for each in raced if each.program.name == "llama_1b_decode")
    steps = token.ours.steps
    return [
        at_most("Estimated run time of the networks, over XLA:GPU's", 0.7, _mean_ratio(networks)),
        at_most(
            "Estimated run time of the worst program, over XLA:GPU's", 1.2, worst.ratio, f" ({worst.program.name})"
        ),
        Figure("Steps for a token of `llama_1b_decode`", f"at most {_MOST_STEPS}", str(steps), steps <= _MOST_STEPS),
        at_most("Bytes that it moves, over the weights that it uses and its cache", 1.05, _traffic_ratio(token)),
    ]


def _traffic_ratio(sides: Sides) -> float:
    """A token uses all its parameters, but only one row of an embedding that is not also the last layer's weights."""
    entry = parse(lower(sides.program.text, "hlo", Options(TARGET), after="inline"), Limits()).entry
    needed = needed_elements(entry.instructions(), [entry.root], ())
    return sides.ours.bytes_moved / sum(op.shape.nbytes * needed.get(op, 0) / op.shape.size for op in entry.parameters)


def _line(sides: Sides) -> tuple[object, ...]:
    def figures(cost: Cost | None) -> tuple[object, ...]:
        return (cost.seconds * 1e3, cost.bytes_moved / 1e6, cost.flops / 1e9, cost.steps) if cost else ("",) * 4

    times, *counts = zip(figures(sides.ours), figures(sides.theirs), strict=True)
    name = sides.program.name[:32] + " †" * sides.has_unknown_loop
    return name, *times, sides.ratio if sides.theirs else "", *(count for pair in counts for count in pair)


def _mean(group: Sequence[Sides]) -> tuple[object, ...]:
    return "geometric mean", "", "", _mean_ratio(group), *[""] * 6


def _mean_ratio(group: Sequence[Sides]) -> float:
    return mean_ratio((each.ours.seconds, each.theirs.seconds) for each in group if each.theirs)
