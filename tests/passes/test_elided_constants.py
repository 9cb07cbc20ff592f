"""With `elided_constants=parameters`, a module gives what it would if its constants had been printed."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from hlod_ir.diagnostics import InvalidModule
from tests.support import assert_same, compile_bundle, hlo_of, normal, run

A, B, C = (normal(4, 3, seed=seed) for seed in range(3))


def in_a_loop(x):
    return jax.lax.fori_loop(0, 3, lambda i, x: x * A + B, x)


def in_branches_of_a_loop(x):
    def turn(i, x):
        return jax.lax.cond(i % 2 == 0, lambda x: jax.lax.fori_loop(0, 2, lambda _, x: x - C, x), lambda x: x * A, x)

    return jax.lax.fori_loop(0, 3, turn, x) + B


def in_a_condition(x):
    return jax.lax.while_loop(lambda x: jnp.sum(x * abs(A)) < 40, lambda x: x + 1, x)


def in_a_function_that_is_called_twice(x):
    inner = jax.jit(lambda x: x * A)
    return inner(inner(x) + C)


@pytest.mark.parametrize("optimize", [True, False])
@pytest.mark.parametrize(
    "function", [in_a_loop, in_branches_of_a_loop, in_a_condition, in_a_function_that_is_called_twice]
)
def test_each_becomes_a_parameter_in_the_order_of_the_text(function, optimize):
    x, values = normal(4, 3, seed=9), []

    def elide(found):
        values.append(np.float32(re.findall(r"[-+\w.]+", found[1])).reshape(4, 3))
        return "constant({...})"

    text = re.sub(r"constant\((\{ \{.*\} \})\)", elide, hlo_of(function, x))
    assert values
    assert_same(run(text, [x, *values], elided_constants="parameters", optimize=optimize), [np.asarray(function(x))])


NESTED = """
HloModule m
more { state = s32[3] parameter(0)  limit = s32[3] constant({...})  below = pred[3] compare(state, limit), direction=LT
  first = pred[1] slice(below), slice={[0:1]}  ROOT holds = pred[] reshape(first) }
step { state = s32[3] parameter(0)  by = s32[3] constant({...})  ROOT next = s32[3] add(state, by) }
unused { ROOT c = f32[2] constant({...}) }
same { ROOT x = s32[3] parameter(0) }
ENTRY main {
  pair = (s32[3], pred[]) constant({...})
  start = s32[3] get-tuple-element(pair), index=0
  flag = pred[] get-tuple-element(pair), index=1
  end = s32[3] while(start), condition=more, body=step
  ROOT last = s32[3] conditional(flag, end, end), true_computation=step, false_computation=same
}
"""


@pytest.mark.parametrize("optimize", [True, False])
def test_they_reach_loops_and_branches_of_bare_arrays_and_count_even_if_unused(optimize):
    inputs = [np.int32([5, 0, 0]), np.int32([2, 3, 4]), np.float32([0, 0]), np.int32([0, 10, 20]), np.bool_(True)]
    assert run(NESTED, inputs, elided_constants="parameters", optimize=optimize)[0].tolist() == [8, 22, 36]


def test_one_in_a_combiner_is_refused_clearly():
    text = """
    add { a = f32[] parameter(0)  b = f32[] parameter(1)  table = f32[16] constant({...})
      first = f32[1] slice(table), slice={[0:1]}  c = f32[] reshape(first)  ROOT sum = f32[] add(a, c) }
    ENTRY main { x = f32[8] parameter(0)  zero = f32[] constant(0)
      ROOT y = f32[] reduce(x, zero), dimensions={0}, to_apply=add }"""
    with pytest.raises(InvalidModule, match="elided-constant"):
        compile_bundle(text, elided_constants="parameters")
