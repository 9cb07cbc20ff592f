"""The short and odd spellings that XLA's parser takes. Each must mean here what it means there."""

import numpy as np
import pytest
from jax._src.lib import xla_client

from hlod_compiler.hlo.parser import parse
from hlod_compiler.options import Limits
from hlod_ir.diagnostics import InvalidModule
from tests.ops.xla import assert_equal
from tests.support import run

X = np.float32([1, -2, 3])
SCALAR = "f32[] parameter(0)"
STARTED = "((f32[3]), f32[3], s32[])"
TIMES = f"{{ y = multiply({SCALAR}, f32[] parameter(1)) }}"
NEGATED = "{ y = negate(f32[3] parameter(0)) }"
INSTRUCTIONS = [
    ("y: = f32 [3] {0} negate(x:,)", -X),
    ("y = add(maximum(x, f32[3] broadcast(f32[] constant(2))), negate(x))", np.float32([1, 4, 0])),
    ("y = broadcast(x), dimensions={2}", np.stack([X, X])),
    ("y = f32[2,2] constant({{1 2}{3, 4,}})", np.float32([[1, 2], [3, 4]])),
    ("y = u64[] constant(-1)", np.uint64(2**64 - 1)),
    (f"y = f32[3] call(x), to_apply={NEGATED}", -X),
    (
        f"y = reduce(x, f32[] constant(1)), to_apply={TIMES}, dimensions={{0}}",
        X.prod(),
    ),
    (
        f"y = conditional(s32[] constant(1), x, x), branch_computations={{ {{ x = f32[3] parameter(0) }}, {NEGATED} }}",
        -X,
    ),
    (
        f"s = {STARTED} reverse-start(x), dimensions={{0}}  y = f32[3] reverse-done({STARTED} reverse-update(s))",
        X[::-1],
    ),
    ('y = f32[3] custom-call(x), custom_call_target="MoveToHost", literal=s32[2]{0} {1, 2}', X),
    (
        f's = {STARTED} custom-call-start(x), custom_call_target="HostExecute", to_apply={NEGATED} '
        "y = f32[3] custom-call-done(s)",
        -X,
    ),
]
MODULES = [
    ("HloModule m.1:\nENTRY e: (x f32[3]) -> f32[3] {0} { y = negate(f32[3] parameter(0)) }", -X),
    ("y = f32[3] add(f32[3] %a, f32[3] %a)", 2 * X),
    ("f32[3] negate(f32[3])", -X),
]


@pytest.mark.parametrize(
    ("text", "expected"),
    [*((f"HloModule m\nENTRY e {{ x = f32[3] parameter(0)  {line} }}", y) for line, y in INSTRUCTIONS), *MODULES],
)
def test_a_spelling_that_xla_takes_runs(text, expected):
    xla_client.hlo.hlo_module_from_text(text)
    assert_equal(run(text, [X]), [np.asarray(expected)])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("y = f32[3] negate(f32[2] abs(f32[3] parameter(0)))", "this abs gives f32"),
        ("y = f32[3] negate(f32[3] a)  z = negate(y)", "'a' is not defined"),
        (f"x = {SCALAR}  y = call(x), to_apply={{ p = {SCALAR}  q = add(p, x) }}", "'x' is not defined"),
        ("y = f32[2] constant(s32[2] {1, 0})", "is written before its values"),
        ("y = f32[3] constant({1 2})", "do not have the shape"),
        ("y = f32[] negate-start(f32[] parameter(0))", "gives a tuple"),
        (f"y = {'negate(' * 5000}{SCALAR}{')' * 5000}", "deeper than the limit"),
        ("y = call(), to_apply={" * 5000, "deeper than the limit"),
    ],
    ids=lambda text: text[:40],
)
def test_a_fault_in_a_short_form_is_explained(text, message):
    with pytest.raises(InvalidModule, match=message):
        parse(text, Limits())


def test_operands_in_place_count_towards_the_limit_on_instructions():
    callee = f"f {{ y = {'negate(' * 20}{SCALAR}{')' * 20} }}"
    calls = "".join(f"y{n} = call(x), to_apply=f\n" for n in range(5))
    with pytest.raises(InvalidModule, match="over the limit of 100"):
        parse(f"{callee}\nENTRY e {{ x = {SCALAR}\n{calls} }}", Limits(instructions=100))
