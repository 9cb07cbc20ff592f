"""What the simplifier leaves of small modules. tests/fuzz checks that it changes no result."""

import pytest

from hlod_compiler.hlo.literals import literal_text
from hlod_compiler.hlo.parser import parse
from hlod_compiler.hlo.verifier import verify
from hlod_compiler.options import Limits, Options
from hlod_compiler.passes.order import run_passes

COMBINERS = """
plus { a = f32[] parameter(0)  b = f32[] parameter(1)  c = add(a, b) }
also_plus { p = f32[] parameter(0)  q = f32[] parameter(1)  r = add(p, q) }
"""


def simplified(body, callees=COMBINERS):
    module = parse(f"{callees}\nENTRY main {{ {body} }}", Limits())
    run_passes(module, Options("host", verify_passes=True), Limits(), last="simplify")
    for computation in module.computations():
        for op in computation.instructions():
            verify(op)
    return module.entry


def formula(op):
    if op.opcode == "constant":
        return literal_text(op.attrs["literal"], op.shape)
    return op.name if op.opcode == "parameter" else f"{op.opcode}({', '.join(map(formula, op.operands))})"


def with_constant(opcode, dtype, value):
    body = f"x = {dtype}[4] parameter(0)  c = {dtype}[] constant({value})  b = {dtype}[4] broadcast(c)"
    return formula(simplified(f"{body}  y = {opcode}(x, b)").root)


@pytest.mark.parametrize(
    ("opcode", "dtype", "value", "expected"),
    [
        ("add", "s32", "0", "x"),
        ("add", "f32", "-0", "x"),
        ("subtract", "f32", "0", "x"),
        ("multiply", "bf16", "1", "x"),
        ("maximum", "f32", "-inf", "x"),
        ("and", "u8", "255", "x"),
        ("multiply", "s32", "0", "broadcast(0)"),
        ("or", "pred", "true", "broadcast(true)"),
        ("divide", "f32", "-4", "multiply(x, broadcast(-0.25))"),
        ("power", "f32", "2", "multiply(x, x)"),
    ],
)
def test_exact_identities_are_used(opcode, dtype, value, expected):
    assert with_constant(opcode, dtype, value) == expected


@pytest.mark.parametrize(
    ("opcode", "dtype", "value"),
    [
        ("add", "f32", "0"),  # -0 + 0 is 0
        ("subtract", "f32", "-0"),
        ("multiply", "f32", "0"),  # NaN, infinities and signs
        ("multiply", "c64", "(1, 0)"),  # an infinite part makes the other NaN
        ("divide", "f32", "3"),
        ("divide", "f16", "32768"),  # its reciprocal is subnormal
        ("divide", "s32", "4"),
    ],
)
def test_identities_of_real_numbers_are_not(opcode, dtype, value):
    assert with_constant(opcode, dtype, value) == f"{opcode}(x, broadcast({value}))"


@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        ("a = bf16[2,3] convert(x)  b = f32[2,3] convert(a)", "convert(convert(x))"),
        ("a = exponential(x)  b = log(a)", "log(exponential(x))"),
        ("a = compare(x, x), direction=EQ", "compare(x, x)"),
        ("a = f32[6] reshape(x)  b = f32[3,2] reshape(a)  c = f32[2,3] reshape(b)", "x"),
        ("a = transpose(x), dimensions={1,0}  b = transpose(a), dimensions={1,0}", "x"),
        ("a = reverse(x), dimensions={1}  b = reverse(a), dimensions={1}", "x"),
        ("a = slice(x), slice={[0:2], [1:3]}  b = slice(a), slice={[1:2], [0:2]}", "slice(x)"),
        ("a = negate(x)  b = concatenate(a, x), dimensions={1}  c = slice(b), slice={[0:2], [3:6]}", "x"),
        ("i = s32[] constant(9)  a = dynamic-slice(x, i, i), dynamic_slice_sizes={1,2}", "slice(x)"),
        ("a = f32[2,1,3] reshape(x)  b = f32[2,1,5,3] broadcast(a), dimensions={0,1,3}  c = f32[2,5,3] reshape(b)",
         "broadcast(x)"),
        ("a = f32[2,3,9] broadcast(x), dimensions={0,1}  b = sqrt(a)", "broadcast(sqrt(x))"),
        ("a = transpose(x), dimensions={1,0}  b = sine(a)  c = add(a, b)  d = transpose(c), dimensions={1,0}",
         "add(x, sine(x))"),
        ("a = transpose(x), dimensions={1,0}  b = pad(a, s), padding=1_0x0_0"
         "  c = reduce-window(b, s), window={size=2x1}, to_apply=plus  d = transpose(c), dimensions={1,0}",
         "reduce-window(pad(x, s), s)"),
        ("a = transpose(x), dimensions={1,0}  b = reduce(a, s), dimensions={0}, to_apply=plus", "reduce(x, s)"),
        ("a = transpose(x), dimensions={1,0}  y = f32[3,2] parameter(2)  b = add(a, y)  c = multiply(b, b)"
         "  d = transpose(c), dimensions={1,0}", "multiply(add(x, transpose(y)), add(x, transpose(y)))"),
        ("a = f32[2,2] constant({{7, 7}, {7, 7}})", "broadcast(7)"),
        ("a = s8[] constant(100)  b = add(a, a)  c = f32[] convert(b)", "-56"),
        ("a = f32[] constant(3e9)  b = s32[] convert(a)", "convert(3e+09)"),
    ],
)  # fmt: skip
def test_what_is_left(steps, expected):
    assert formula(simplified(f"x = f32[2,3] parameter(0)  s = f32[] parameter(1)  {steps}").root) == expected


def test_equal_reductions_are_shared_whatever_their_reducers_are_called():
    first, second = simplified(
        "x = f32[4] parameter(0)  s = f32[] parameter(1)  a = reduce(x, s), dimensions={0}, to_apply=plus"
        "  b = reduce(x, s), dimensions={0}, to_apply=also_plus  r = tuple(a, b)"
    ).root.operands
    assert first is second


def test_effects_are_neither_shared_nor_dropped():
    entry = simplified("x = f32[4] parameter(0)  t = after-all()  a = outfeed(x, t)  b = outfeed(x, t)  r = negate(x)")
    assert [op.name for op in entry.effects] == ["a", "b"]


def test_a_huge_broadcast_is_never_stored():
    entry = simplified(
        "c = f32[] constant(2)  b = f32[400,400,400] broadcast(c)  u = f32[1,1,1] constant({{{5}}})"
        "  i = s32[] constant(3)  r = dynamic-update-slice(b, u, i, i, i)"
    )
    assert formula(entry.root) == "dynamic-update-slice(broadcast(2), broadcast(5), 3, 3, 3)"


def test_a_known_branch_is_inlined():
    callees = "neg { x = f32[] parameter(0)  y = negate(x) }  sin { x = f32[] parameter(0)  y = sine(x) }"
    body = "x = f32[] parameter(0)  i = s32[] constant(-1)  r = conditional(i, x, x), branch_computations={neg, sin}"
    assert formula(simplified(body, callees).root) == "sine(x)"


def test_a_loop_sheds_dead_and_constant_state_and_repeated_work():
    state = "(s32[], s32[], f32[4,4], f32[4,4], f32[7])"
    callees = f"""
        more {{ s = {state} parameter(0)  r = compare(s#0, s#1), direction=LT }}
        step {{ s = {state} parameter(0)  one = s32[] constant(1)  i = add(s#0, one)  unread = sine(s#4)
          square = dot(s#3, s#3), lhs_contracting_dims={{1}}, rhs_contracting_dims={{0}}
          total = add(s#2, square)  r = tuple(i, s#1, total, s#3, unread) }}"""
    entry = simplified(
        "x = f32[4,4] parameter(0)  y = f32[7] parameter(1)  zero = s32[] constant(0)  n = s32[] constant(5)"
        "  start = tuple(zero, n, x, x, y)  end = while(start), condition=more, body=step  r = tuple(end#2, end#3)",
        callees,
    )
    assert formula(entry.root) == "tuple(get-tuple-element(while(tuple(0, x, dot(x, x)))), x)"
    condition, body = entry.root.operands[0].operands[0].callees
    assert formula(condition.root.operands[1]) == "5"
    assert {"dot", "sine"}.isdisjoint(op.opcode for op in body.instructions())


def test_a_slice_of_a_long_chain_of_concatenations_needs_no_recursion():
    chain = "  ".join(f"x{n + 1} = concatenate(x{n}, x0), dimensions={{0}}" for n in range(3000))
    assert simplified(f"x0 = f32[2] parameter(0)  {chain}  r = slice(x3000), slice={{[0:1]}}").root.dims == (1,)
