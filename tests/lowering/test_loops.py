"""Trip counts, against loops that are run in Python."""

import itertools
import operator

import numpy as np
import pytest
from jax import lax

from hlod_compiler.hlo.loops import Loops
from hlod_compiler.hlo.parser import parse
from hlod_compiler.options import Limits
from tests.support import hlo_of, lower, run

DIRECTIONS = {name: getattr(operator, name.lower()) for name in ("LT", "LE", "GT", "GE", "NE", "EQ")}


def loop(start=0, bound=10, step=1, test="compare(i, n), direction=LT", update="add(i, step)", next_bound="n"):
    text = f"""
    test {{
      state = (s8[], s8[]) parameter(0)
      i = s8[] get-tuple-element(state), index=0
      n = s8[] get-tuple-element(state), index=1
      ROOT holds = pred[] {test}
    }}
    advance {{
      i = s8[] parameter(0)
      step = s8[] constant({step})
      ROOT next = s8[] {update}
    }}
    body {{
      state = (s8[], s8[]) parameter(0)
      i = s8[] get-tuple-element(state), index=0
      n = s8[] get-tuple-element(state), index=1
      next = s8[] fusion(i), kind=kLoop, calls=advance
      ROOT following = (s8[], s8[]) tuple(next, {next_bound})
    }}
    ENTRY main {{
      start = s8[] constant({start})
      bound = s8[] constant({bound})
      state = (s8[], s8[]) tuple(start, bound)
      ROOT loop = (s8[], s8[]) while(state), condition=test, body=body
    }}"""
    return parse(text, Limits()).entry.root


def turns(start, step, holds):
    """None for a loop that never ends."""
    return next((n for n in range(257) if not holds((start + n * step + 128) % 256 - 128)), None)


@pytest.mark.parametrize("direction", DIRECTIONS)
def test_a_known_trip_count_is_the_real_one(direction):
    compare = DIRECTIONS[direction]
    for start, bound, step in itertools.product((-128, 3, 120), (-127, 3, 12, 127), (-3, 0, 1, 9)):
        forward = Loops().trip_count(loop(start, bound, step, f"compare(i, n), direction={direction}"))
        assert forward in (None, turns(start, step, lambda i, bound=bound: compare(i, bound)))
        mirrored = loop(start, bound, step, f"compare(n, i), direction={direction}", "subtract(i, step)")
        assert Loops().trip_count(mirrored) in (None, turns(start, -step, lambda i, bound=bound: compare(bound, i)))


@pytest.mark.parametrize(
    ("arguments", "trips"),
    [
        ({}, 10),
        ({"start": 2, "step": 3, "update": "add(step, i)"}, 3),
        ({"start": 20}, 0),
        ({"start": 20, "step": -5, "test": "compare(i, n), direction=GE"}, 3),
        ({"step": 2, "test": "compare(i, n), direction=NE"}, 5),
        ({"bound": 127, "test": "compare(i, n), direction=LE"}, None),
        ({"update": "subtract(step, i)"}, None),
        ({"update": "multiply(i, step)"}, None),
        ({"next_bound": "next"}, None),
    ],
)
def test_which_loops_are_counted(arguments, trips):
    assert Loops().trip_count(loop(**arguments)) == trips


def test_invariants_are_what_the_body_hands_on():
    assert Loops().invariants(loop()) == {(1,)}
    assert Loops().invariants(loop(next_bound="i")) == set()


def test_equal_loops_over_one_state_run_once():
    def function(x):
        return [lax.while_loop(lambda y: y < 100, lambda y, by=by: y * by, x) for by in (2, 3, 2)]

    text = hlo_of(function, np.int32(1))
    assert lower(text, "lmhlo").count("lmhlo.while") == 2
    assert run(text, [np.int32(1)]) == [128, 243, 128]
