"""A bracket that is left out, or a misspelt word, is named once and where it is."""

import pytest

from tests.hlo.test_faults import faults

MODULE = """HloModule m, entry_computation_layout={(f32[2,3]{1,0})->(f32[2]{0}, f32[2,2]{1,0})}

plus (a: f32[], b: f32[]) -> f32[] {
  a = f32[] parameter(0)
  b = f32[] parameter(1)
  ROOT c = f32[] add(a, b), metadata={op_name="f(x[0"}
}

ENTRY main {
  x = f32[2,3]{1,0} parameter(0)
  zero = f32[] constant(0)
  table = f32[2,2] constant({{1, 2}, {3, 4}})
  part = f32[2,2] slice(f32[2,3] x), slice={[0:2], [0:2]}
  sums = f32[2] reduce(part, zero),
      dimensions={1}, to_apply=plus
  ROOT both = (f32[2], f32[2,2]) tuple(sums, table)
}
"""
OPENING = {")": "(", "]": "[", "}": "{"}


def line_of(position):
    return MODULE.count("\n", 0, position) + 1


@pytest.mark.parametrize("position", [at for at, each in enumerate(MODULE) if each in OPENING])
def test_each_closing_bracket_is_named_when_it_is_left_out(position):
    closing = MODULE[position]
    (fault,) = faults(MODULE[:position] + MODULE[position + 1 :])
    assert fault.message == f"this '{OPENING[closing]}' has no closing '{closing}'"
    ends_a_computation = MODULE[position - 1] == "\n"
    line = line_of(MODULE.rindex("{\n", 0, position) if ends_a_computation else position)
    assert fault.location.line == line
    assert MODULE.splitlines()[line - 1][fault.location.column - 1] == OPENING[closing]


@pytest.mark.parametrize(
    ("right", "wrong", "message"),
    [
        ("ENTRY", "ENTY", "ENTY is not a keyword; did you mean ENTRY?"),
        ("ENTRY", "entry", "entry is not a keyword; did you mean ENTRY?"),
        ("ROOT both", "ROT both", "ROT is not a keyword; did you mean ROOT?"),
        ("HloModule", "HLOModul", "HLOModul is not a keyword; did you mean HloModule?"),
        ("add(", "ad(", "the op ad is unknown or not supported; did you mean add?"),
        ("slice(f32[2,3] x), slice={[0:2], [0:2]}", "ad(x, zero), padding=0_0x0_-1", "did you mean pad?"),
        ("add(a, b)", "add(a, b))", "this ')' closes no bracket"),
        ("zero = f32[]", "zero = f32]", "this ']' closes no bracket"),
        ('[0"', "[0", "this '\"' has no closing '\"' on its line"),
        ("zero = f32[]", "zero f32[]", "expected an instruction such as `y = f32[2] negate(x)`, found 'zero'"),
    ],
)
def test_a_slip_is_named_once_on_its_line(right, wrong, message):
    (fault,) = faults(MODULE.replace(right, wrong))
    assert fault.message.endswith(message)
    assert fault.location.line == line_of(MODULE.index(right))


def test_the_faults_above_a_missing_bracket_are_still_reported():
    found = faults(MODULE.replace("add(a, b)", "add(a, z)").replace("dimensions={1}", "dimensions={1"))
    assert [(each.location.line, each.location.instruction) for each in found] == [(6, "c"), (15, "sums")]
