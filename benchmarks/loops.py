"""Long loops of tiny steps on the host, beside XLA:CPU's. Their time is what it costs to go from step to step."""

import itertools

import numpy as np

from benchmarks import corpus, peer
from benchmarks.corpus import Program
from benchmarks.figures import Section, at_most, mean_ratio, table
from benchmarks.run_time import REPEAT, run_ms
from hlod_runtime import open_device

_LINX = "jax_issue_33666_linx_slow_0428_module_0006"
_ELIDED = "f32[200]{0} constant({...})"

# It counts the steps of the Collatz sequences that start below its parameter. 10,000 takes about 850,000 turns.
_COLLATZ = """HloModule collatz
halve { x = s32[] parameter(0)  two = s32[] constant(2)  ROOT y = s32[] divide(x, two) }
triple {
  x = s32[] parameter(0)  one = s32[] constant(1)  three = s32[] constant(3)
  product = s32[] multiply(x, three)
  ROOT y = s32[] add(product, one)
}
above_one {
  state = (s32[], s32[]) parameter(0)  x = s32[] get-tuple-element(state), index=0  one = s32[] constant(1)
  ROOT more = pred[] compare(x, one), direction=GT
}
step {
  state = (s32[], s32[]) parameter(0)  one = s32[] constant(1)
  x = s32[] get-tuple-element(state), index=0
  steps = s32[] get-tuple-element(state), index=1
  parity = s32[] and(x, one)
  next = s32[] conditional(parity, x, x), branch_computations={halve, triple}
  counted = s32[] add(steps, one)
  ROOT after = (s32[], s32[]) tuple(next, counted)
}
sequence {
  state = (s32[], s32[]) parameter(0)  one = s32[] constant(1)
  start = s32[] get-tuple-element(state), index=0
  end = (s32[], s32[]) while(state), condition=above_one, body=step
  steps = s32[] get-tuple-element(end), index=1
  lower = s32[] subtract(start, one)
  ROOT after = (s32[], s32[]) tuple(lower, steps)
}
ENTRY main {
  start = s32[] parameter(0)  zero = s32[] constant(0)
  first = (s32[], s32[]) tuple(start, zero)
  last = (s32[], s32[]) while(first), condition=above_one, body=sequence
  ROOT steps = s32[] get-tuple-element(last), index=1
}"""


def programs() -> list[Program]:
    return [_linx(), _given("collatz", _COLLATZ, np.int32(10_000))]


def on_the_host() -> Section:
    chosen, device = programs(), open_device("host")
    pairs = list(zip([run_ms(each, device) for each in chosen], peer.run_ms(chosen, "cpu", REPEAT), strict=True))
    figure = at_most("Loops of tiny steps on the host, over XLA:CPU's", 2, mean_ratio(pairs))
    lines = [(each.name, ours, theirs, ours / theirs) for each, (ours, theirs) in zip(chosen, pairs, strict=True)]
    return Section([figure], table(["Program", "ms", "XLA", "Ratio"], lines))


def _linx() -> Program:
    """A real module, whose 200 turns each do 20 binary searches. Its dump lacks the tables, so they are made up."""
    (dump,) = (program for program in corpus.read(corpus.shared("corpus/dumps")) if program.name == _LINX)
    pieces, generator = dump.text.split(_ELIDED), np.random.default_rng(0)
    tables = (", ".join(map(str, np.sort(generator.uniform(-1, 1, 200)))) for _ in pieces[1:])
    constants = [f"f32[200]{{0}} constant({{{values}}})" for values in tables]
    return _given("linx", "".join(itertools.chain(*zip(pieces, [*constants, ""], strict=True))), np.float32(0.5))


def _given(name: str, text: str, argument: np.generic) -> Program:
    return Program(name, text, {"inputs": [corpus.case_format().encode(argument)]})
