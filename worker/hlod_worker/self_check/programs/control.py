"""Programs for control flow, feeds and aliasing. Where the data chooses a path, the two runs take different ones."""

from functools import reduce

import numpy as np

from hlod_runtime.tensors import Array
from hlod_worker.self_check.program import Program

_STATE = "(s32[], s32[], f32[300])"
_UNPACK = f"""
    state = {_STATE} parameter(0)
    count = s32[] get-tuple-element(state), index=0
    limit = s32[] get-tuple-element(state), index=1
    x = f32[300] get-tuple-element(state), index=2"""


def _loop(bound: str) -> str:
    """Each turn adds the counter to the array."""
    return f"""
    goes_on {{{_UNPACK}
        nine = s32[] constant(9)
        ROOT less = pred[] compare(count, {bound}), direction=LT
    }}
    step {{{_UNPACK}
        one = s32[] constant(1)
        next = s32[] add(count, one)
        real = f32[] convert(count)
        reals = f32[300] broadcast(real), dimensions={{}}
        reversed = f32[300] reverse(x), dimensions={{0}}
        sum = f32[300] add(reversed, reals)
        ROOT after = {_STATE} tuple(next, limit, sum)
    }}"""


_WHILE = f"""
    limit = s32[] parameter(0)
    x = f32[300] parameter(1)
    zero = s32[] constant(0)
    start = {_STATE} tuple(zero, limit, x)
    out = {_STATE} while(start), condition=goes_on, body=step"""

_BRANCHES = "".join(
    f"""
    {op} {{
        x = f32[300] parameter(0)
        ROOT y = f32[300] {op}(x)
    }}"""
    for op in ("negate", "abs", "floor")
)

# Each turn of the outer loop takes a branch, and then runs a counted loop and a loop of `count` turns.
_NEST = f"""
    {_BRANCHES} {_loop("limit")}
    counts_on {{{_UNPACK}
        five = s32[] constant(5)
        ROOT less = pred[] compare(count, five), direction=LT
    }}
    outer_step {{{_UNPACK}
        zero = s32[] constant(0)
        one = s32[] constant(1)
        chosen = f32[300] conditional(count, x, x, x), branch_computations={{negate, abs, floor}}
        first = {_STATE} tuple(zero, count, chosen)
        counted = {_STATE} while(first), condition=counts_on, body=step
        y = f32[300] get-tuple-element(counted), index=2
        second = {_STATE} tuple(zero, count, y)
        inner = {_STATE} while(second), condition=goes_on, body=step
        z = f32[300] get-tuple-element(inner), index=2
        next = s32[] add(count, one)
        ROOT after = {_STATE} tuple(next, limit, z)
    }}"""


def _nest(limit: int, x: Array) -> tuple[int, int, Array]:
    for count in range(limit):
        x = (np.negative, np.abs, np.floor)[min(count, 2)](x)
        for turn in (*range(5), *range(count)):
            x = x[::-1] + turn
    return limit, limit, x


_MATRIX_STATE = "(s32[], f32[40,40], f32[40,40])"
_UNPACK_MATRICES = f"""
    state = {_MATRIX_STATE} parameter(0)
    left = s32[] get-tuple-element(state), index=0
    x = f32[40,40] get-tuple-element(state), index=1
    w = f32[40,40] get-tuple-element(state), index=2"""
_PRODUCTS = f"""
    any_left {{{_UNPACK_MATRICES}
        zero = s32[] constant(0)
        ROOT more = pred[] compare(left, zero), direction=GT
    }}
    layer {{{_UNPACK_MATRICES}
        one = s32[] constant(1)
        fewer = s32[] subtract(left, one)
        product = f32[40,40] dot(x, w), lhs_contracting_dims={{1}}, rhs_contracting_dims={{0}}
        y = f32[40,40] tanh(product)
        ROOT after = {_MATRIX_STATE} tuple(fewer, y, w)
    }}"""

PROGRAMS = [
    Program(
        "control: a counted loop",
        _WHILE,
        lambda limit, x: (9, limit, x[::-1] + sum(range(9))),
        computations=_loop("nine"),
    ),
    Program(
        "control: a loop that depends on data",
        _WHILE,
        lambda limit, x: (limit, limit, x[:: (-1) ** limit] + sum(range(limit))),
        inputs=lambda run, limit, x: ((7, 4)[run], x),
        computations=_loop("limit"),
    ),
    Program(
        "control: a loop that takes no turn",
        _WHILE,
        lambda limit, x: (limit, limit, x[:: (-1) ** limit] + sum(range(limit))),
        inputs=lambda run, limit, x: ((0, 3)[run], x),
        computations=_loop("limit"),
    ),
    Program(
        "control: loops and branches in a loop",
        _WHILE.replace("body=step", "body=outer_step"),
        _nest,
        inputs=lambda run, limit, x: ((2, 5)[run], x.round()),
        computations=_NEST,
    ),
    Program(
        "control: a library call in a loop",
        f"""
        turns = s32[] parameter(0)
        x = f32[40,40] parameter(1)
        w = f32[40,40] parameter(2)
        start = {_MATRIX_STATE} tuple(turns, x, w)
        end = {_MATRIX_STATE} while(start), condition=any_left, body=layer
        out = f32[40,40] get-tuple-element(end), index=1""",
        lambda turns, x, w: reduce(lambda y, _: np.tanh(y @ w), range(turns), x),
        inputs=lambda run, turns, x, w: ((3, 2)[run], x, w / 8),
        computations=_PRODUCTS,
    ),
    Program(
        "control: a conditional",
        """
        which = pred[] parameter(0)
        x = f32[300] parameter(1)
        out = f32[300] conditional(which, x, x), true_computation=negate, false_computation=abs""",
        lambda which, x: -x if which else abs(x),
        inputs=lambda run, which, x: (run == 0, x),
        computations=_BRANCHES,
    ),
    Program(
        "control: a case",
        """
        which = s32[] parameter(0)
        x = f32[300] parameter(1)
        out = f32[300] conditional(which, x, x, x), branch_computations={negate, abs, floor}""",
        lambda which, x: abs(x) if which == 1 else np.floor(x),
        inputs=lambda run, which, x: ((1, 99)[run], x),
        computations=_BRANCHES,
    ),
    Program(
        "control: infeed and outfeed",
        """
        x = f32[300] parameter(0)
        start = token[] after-all()
        fed = (f32[300], token[]) infeed(start)
        y = f32[300] get-tuple-element(fed), index=0
        next = token[] get-tuple-element(fed), index=1
        product = f32[300] multiply(x, y)
        sent = token[] outfeed(product, next), outfeed_shape=f32[300]
        out = f32[300] add(x, y)""",
        lambda x, y: (x + y, x * y),
        infeed=("f32[300]",),
    ),
    Program(
        "control: an aliased parameter",
        """
        x = f32[3000] parameter(0)
        step = f32[3000] parameter(1)
        out = f32[3000] subtract(x, step)""",
        np.subtract,
        header="input_output_alias={ {0}: (0, {}, may-alias) }",
    ),
    Program(
        "control: a transfer of three pinned chunks",
        """
        x = f32[2200001] parameter(0)
        out = f32[2200001] copy(x)""",
        lambda x: x,
    ),
    Program(
        "control: a dynamic size",
        """
        x = f32[300] parameter(0)
        size = s32[] parameter(1)
        cut = f32[<=300] set-dimension-size(x, size), dimensions={0}
        out = f32[<=300] negate(cut)""",
        lambda x, size: -x[:size],
        inputs=lambda run, x, size: (x, (250, 17)[run]),
    ),
    Program(
        "control: the random generator's counter",
        """
        first = u64[2] rng-get-and-update-state(), delta=5
        second = u64[2] rng-get-and-update-state(), delta=5
        out = u64[2] subtract(second, first)""",
        lambda: [5, 0],
    ),
]
