"""Programs for control flow, feeds and aliasing. Where the data chooses a path, the two runs take different ones."""

import numpy as np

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
