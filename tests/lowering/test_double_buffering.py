"""Loops that cannot update their arrays in place copy none of them in each turn, and are right for any trip count."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from hlod_ir.parser import parse_module
from tests.support import assert_same, executable, hlo_of, lower, normal

X, Y = normal(24, 40), normal(24, 40, seed=1)


def blur(u):
    return (jnp.roll(u, 1, 0) + jnp.roll(u, -1, 1)) / 2


TURNS = {
    "a stencil": lambda u, v: (blur(u), v),
    "a stencil and a sum": lambda u, v: (blur(u), v + u),
    "a leapfrog": lambda u, v: (blur(u) - v, u),
    "a swap": lambda u, v: (v, u),
    "a product": lambda u, v: (u @ jnp.eye(40)[::-1], v),
}


def counted(turn, trips):
    return lambda u, v: lax.fori_loop(0, trips, lambda _, state: turn(*state), (u, v))


def open_ended(turn):
    return lambda trips, u, v: counted(turn, trips)(u, v)


def loop_of(text, **options):
    return next(op for op in parse_module(lower(text, "lmhlo", **options)).walk() if op.name == "lmhlo.while")


def copied_in(region):
    return [op.operands[0].type.nbytes for op in region.ops if op.name == "lmhlo.copy"]


def expected(turn, trips):
    state = X, Y
    for _ in range(trips):
        state = turn(*state)
    return [np.asarray(x) for x in state]


@pytest.mark.parametrize("name", TURNS)
@pytest.mark.parametrize("trips", [6, 7])
def test_a_counted_loop_copies_nothing(name, trips):
    text = hlo_of(counted(TURNS[name], trips), X, Y)
    loop = loop_of(text)
    assert (loop.attrs["trip_count"], copied_in(loop.regions[1])) == (3, [])
    assert_same(executable(text).run([X, Y]).outputs, expected(TURNS[name], trips))


@pytest.mark.parametrize("trips", range(4))
def test_a_short_loop_is_right(trips):
    text = hlo_of(counted(TURNS["a leapfrog"], trips), X, Y, donate_argnums=(0, 1))
    assert_same(executable(text, "emulator").run([X, Y]).outputs, expected(TURNS["a leapfrog"], trips))


@pytest.mark.parametrize("name", TURNS)
def test_a_loop_that_depends_on_data_copies_only_as_it_leaves(name):
    text = hlo_of(open_ended(TURNS[name]), np.int32(0), X, Y)
    body = loop_of(text).regions[1]
    (choice,) = (op for op in body.ops if op.name == "lmhlo.case")
    assert copied_in(body) == copied_in(choice.regions[0]) == []
    loaded = executable(text)
    for trips in range(5):
        assert_same(loaded.run([np.int32(trips), X, Y]).outputs, expected(TURNS[name], trips))


def test_only_the_inner_of_two_loops_is_unrolled():
    def outer(u, v):
        return blur(counted(TURNS["a stencil"], 5)(u, v)[0]), v

    text = hlo_of(counted(outer, 4), X, Y)
    loops = [op for op in parse_module(lower(text, "lmhlo")).walk() if op.name == "lmhlo.while"]
    assert sorted(loop.attrs["trip_count"] for loop in loops) == [2, 4]
    assert_same(executable(text).run([X, Y]).outputs, expected(outer, 4))


def test_a_loop_that_works_in_place_or_is_not_optimised_is_not_unrolled():
    assert loop_of(hlo_of(counted(lambda u, v: (u * v, v), 6), X, Y)).attrs["trip_count"] == 6
    assert loop_of(hlo_of(counted(TURNS["a swap"], 6), X, Y), optimize=False).attrs["trip_count"] == 6


def test_a_condition_with_an_effect_runs_once_for_each_test():
    text = """
    test {
      x = s32[4] parameter(0)
      start = token[] after-all()
      sent = token[] outfeed(x, start), outfeed_shape=s32[4]
      head = s32[1] slice(x), slice={[0:1]}
      first = s32[] reshape(head)
      zero = s32[] constant(0)
      ROOT more = pred[] compare(first, zero), direction=GT
    }
    turn {
      x = s32[4] parameter(0)
      ROOT y = s32[4] reverse(x), dimensions={0}
    }
    ENTRY main {
      x = s32[4] parameter(0)
      ROOT y = s32[4] while(x), condition=test, body=turn
    }"""
    outfeed = executable(text).run([np.int32([3, 2, 1, 0])]).outfeed
    assert [each.tolist() for each in outfeed] == [[3, 2, 1, 0], [0, 1, 2, 3]]


@pytest.mark.parametrize("device", ["host", "emulator"])
@pytest.mark.parametrize(
    ("function", "copies"),
    [
        (lambda rows, totals: totals / 2 + (rows * rows).sum(1), 0),
        (lambda rows, totals: (rows - totals[:, None]).max(1), 1),  # every thread of a row reads the old total
    ],
)
def test_a_total_overwrites_only_a_value_that_its_own_thread_reads(function, copies, device):
    rows, totals = normal(6, 1000), normal(6)
    text = hlo_of(function, rows, totals, donate_argnums=1)
    assert lower(text, "lmhlo").count("lmhlo.copy") == copies
    assert_same(executable(text, device).run([rows, totals]).outputs, [function(rows, totals)], rtol=1e-4)
