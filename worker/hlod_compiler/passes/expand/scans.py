"""Expands `map` and `scan`, to ops on whole arrays where that is right, and otherwise to a loop."""

from collections.abc import Sequence

from hlod_compiler.hlo import build
from hlod_compiler.hlo.combiners import MONOIDS, can_lift, combiner, identity, lift
from hlod_compiler.hlo.graph import Computation, Instruction
from hlod_compiler.hlo.shapes import Shape, other_dimensions
from hlod_compiler.passes.expand.cumulative import Cumulation
from hlod_compiler.passes.inline import flattened
from hlod_compiler.passes.rewrite import Rule
from hlod_ir.diagnostics import require

_LARGEST_REPEATED_BODY = 200  # instructions; a parallel scan has a copy of its body for each doubling


def _map(op: Instruction) -> Instruction:
    body = op.attrs["to_apply"]
    if can_lift(body):
        return lift(body, op.operands)[0]
    flat = [build.reshape(operand, [op.shape.size]) for operand in op.operands]
    return build.reshape(build.op("scan", *flat, dimensions=(0,), num_carries=0, to_apply=body), op.dims)


class _Scan:
    """Expands one `scan`.

    Its body takes slices of the inputs and then the carries, and gives slices of the outputs and new carries.
    """

    def __init__(self, op: Instruction) -> None:
        self.op, self.body, self.reverse = op, op.attrs["to_apply"], op.attrs["is_reverse"]
        (self.dimension,), self.carried = op.attrs["dimensions"], op.attrs["num_carries"]
        self.inputs = list(op.operands[: len(op.operands) - self.carried])
        self.initial = list(op.operands[len(self.inputs) :])
        self.outputs = list(op.shape.leaves())[: -self.carried or None]
        self.dims, self.length = self.inputs[0].dims, self.inputs[0].dims[self.dimension]
        self.kept = other_dimensions(len(self.dims), [self.dimension])

    def results(self) -> list[Instruction]:
        if not self.length:
            return [build.full(shape.dtype, shape.dims, 0) for shape in self.outputs] + self.initial
        if not can_lift(self.body):
            return self.step_by_step()
        if not self.carried:
            return self.lifted(self.inputs)
        totals = self.running_totals()
        return self.from_totals(totals) if totals else self.step_by_step()

    def lifted(self, arguments: Sequence[Instruction]) -> list[Instruction]:
        return lift(self.body, arguments, self.kept)

    def running_totals(self) -> list[Instruction] | None:
        """Returns the carries as they would be without initial values, if the body lets them be found in parallel."""
        if [x.dtype for x in self.inputs] != [x.dtype for x in self.initial]:
            return None
        dtype, is_associative = self.inputs[0].dtype, self.op.attrs["is_associative"]
        monoid = Computation("carry", self.body.parameters, build.leaves(self.body.root)[-1]).lone_opcode
        rounds = Shape(dtype).kind == "complex" or (Shape(dtype).kind == "float" and monoid in ("add", "multiply"))
        if monoid and monoid in MONOIDS and (is_associative or not rounds):
            neutral = build.constant(dtype, identity(monoid, dtype))
            return Cumulation(combiner(monoid, dtype), [neutral], self.dimension, self.reverse).of(self.inputs)
        if is_associative and len(self.body.instructions()) <= _LARGEST_REPEATED_BODY:
            return self.by_doubling()
        return None

    def by_doubling(self) -> list[Instruction]:
        """Scans by Hillis and Steele's method: after each round, an element holds the total of twice as many."""
        totals = self.inputs
        for distance in (1 << power for power in range((self.length - 1).bit_length())):
            later, earlier = ([self.span(x, start, self.length - distance) for x in totals] for start in (distance, 0))
            combined = self.lifted(later + earlier)[-self.carried :]
            totals = [self.joined(self.span(x, 0, distance), y) for x, y in zip(totals, combined, strict=True)]
        return totals

    def from_totals(self, totals: list[Instruction]) -> list[Instruction]:
        initial = [build.broadcast(x, self.dims, self.kept) for x in self.initial]
        results, given = self.lifted(totals + initial), build.leaves(self.body.root)
        after = results[-self.carried :]
        if not set(given[: -self.carried]) <= set(given[-self.carried :]):
            pairs = zip(initial, after, strict=True)
            before = [self.joined(self.span(first, 0, 1), self.span(x, 0, self.length - 1)) for first, x in pairs]
            results = self.lifted(self.inputs + before)
        final = [build.reshape(self.span(x, self.length - 1, 1), self.initial[0].dims) for x in after]
        return results[: len(self.outputs)] + final

    def span(self, x: Instruction, start: int, count: int) -> Instruction:
        """Slices `count` elements along the scanned dimension. `start` counts in the order of the scan."""
        first = self.length - start - count if self.reverse else start
        return build.slice_along(x, self.dimension, first, first + count)

    def joined(self, earlier: Instruction, later: Instruction) -> Instruction:
        return build.concatenate([later, earlier] if self.reverse else [earlier, later], self.dimension)

    def step_by_step(self) -> list[Instruction]:
        body, d, changed = flattened(self.body), self.dimension, len(self.outputs) + self.carried

        def step(counter: Instruction, *state: Instruction) -> list[Instruction]:
            outputs, carries, inputs = state[: len(self.outputs)], state[len(self.outputs) : changed], state[changed:]
            at = build.apply("subtract", self.length - 1, counter) if self.reverse else counter
            root, _ = body.cloned_onto([*(_read(x, d, at) for x in inputs), *carries])
            results = build.leaves(root)
            written = [_write(x, d, at, result) for x, result in zip(outputs, results, strict=False)]
            return [*written, *results[len(outputs) :], *inputs]

        blank = [build.full(shape.dtype, shape.dims, 0) for shape in self.outputs]
        return build.repeat(self.length, blank + self.initial + self.inputs, step)[:changed]


def _starts(x: Instruction, dimension: int, at: Instruction) -> list[Instruction]:
    return [at if d == dimension else build.constant(at.dtype, 0) for d in range(x.shape.rank)]


def _read(x: Instruction, dimension: int, at: Instruction) -> Instruction:
    before, after = x.dims[:dimension], x.dims[dimension + 1 :]
    part = build.op("dynamic-slice", x, *_starts(x, dimension, at), dynamic_slice_sizes=(*before, 1, *after))
    return build.reshape(part, before + after)


def _write(x: Instruction, dimension: int, at: Instruction, value: Instruction) -> Instruction:
    part = build.reshape(value, (*x.dims[:dimension], 1, *x.dims[dimension + 1 :]))
    return build.op("dynamic-update-slice", x, part, *_starts(x, dimension, at))


def _scan(op: Instruction) -> Instruction:
    require(not op.has_effect, f"the body of a scan or a map can have no effects, but {op.attrs['to_apply'].name} has")
    return build.assemble(op.shape, _Scan(op).results())


RULES: dict[str, Rule] = {"map": _map, "scan": _scan}
