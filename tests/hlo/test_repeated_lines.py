"""The short cuts for repeated lines and flat tuples read every text just as the plain parser does."""

import re
from random import Random
from unittest import mock

import pytest

from hlod_compiler.hlo import parser
from hlod_compiler.hlo.printer import print_hlo
from hlod_compiler.hlo.reader import Reader
from hlod_compiler.options import Limits
from hlod_ir.diagnostics import InvalidModule

TABLES = """HloModule layers

FileNames
1 "model.py"

FileLocations
1 {file_name_id=1 line=7}
2 {file_name_id=1 line=9}

StackFrames
1 {file_location_id=1}
2 {file_location_id=2}

"""
COMBINER = """%combine.# (a: f32[], b: f32[]) -> f32[] {
  a = f32[] parameter(0)
  b = f32[] parameter(1)
  ROOT %c = f32[] maximum(a, b)
}

"""
LAYER = """  %x.# = f32[2,3]{0,1} parameter(#), sharding={replicated}
  zero.# = f32[] constant(0)
  minus.# = f32[] constant(-0)
  count.# = s32[] constant(0)
  table.# = f32[2] constant({1, 2})
  %sum.# = f32[2,3]{1,0} add(f32[2,3]{0,1} %x.#, f32[2,3] %x.0), metadata={op_name="a}, b//c" stack_frame_id=#}
  less.# = pred[] compare(zero.#, minus.#), direction=LT, type=TOTALORDER, metadata={source_file="f.py" source_line=#}
  rows.# = f32[2] reduce(%sum.#, zero.#), dimensions={1}, to_apply=%combine.#, frontend_attributes={a="b"}
  most.# = f32[] call(zero.#, minus.0), to_apply=combine.#
  placed.# = f32[2] custom-call(rows.#), custom_call_target="Sharding", sharding={devices=[2]<=[2]}
  all.# = (f32[2], f32[2], /*index=2*/pred[], s32[]) tuple(placed.#, table.#, /*index=2*/less.#, count.#)
  part.# = f32[2] get-tuple-element(all.#), index=1
"""


def three_of(text):
    return "".join(text.replace("#", str(number)) for number in range(3))


RESULT = "  ROOT result = (f32[2], f32[2], f32[2]) tuple(part.0, part.1, part.2)\n"
MODULE = TABLES + three_of(COMBINER) + "ENTRY main {\n" + three_of(LAYER) + RESULT + "}\n"


def outcome(text, limits, check_shapes):
    """Gives the faults, or the module with its warnings, and every instruction that was read, dead ones too."""
    read, instructions = [], parser._Parser.instructions

    def recorded(self, closing):
        for is_root, op in instructions(self, closing):
            attrs = {name: getattr(value, "name", value) for name, value in op.attrs.items()}
            read.append((is_root, op.location, op.opcode, op.shape, [x.name for x in op.operands], repr(attrs)))
            yield is_root, op

    with mock.patch.object(parser._Parser, "instructions", recorded):
        try:
            module = parser.parse(text, limits, check_shapes=check_shapes)
        except InvalidModule as error:
            return error.diagnostics
    return read, print_hlo(module), module.warnings


def check(text, check_shapes=True, **limits):
    found = outcome(text, Limits(**limits), check_shapes)
    with mock.patch.object(Reader, "shape_in", return_value=None), mock.patch.object(parser.RepeatedLines, "learn"):
        assert found == outcome(text, Limits(**limits), check_shapes), text
    return found


@pytest.mark.parametrize("ending", ["\n", "\r\n"])
def test_only_the_first_line_of_a_form_takes_the_long_way(ending):
    with mock.patch.object(parser.RepeatedLines, "learn", autospec=True, side_effect=parser.RepeatedLines.learn) as spy:
        parser.parse(MODULE.replace("\n", ending), Limits())
    assert not [op.name for _, op in (call.args for call in spy.call_args_list) if op.name.endswith((".1", ".2"))]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("\n", "\n"),
        ("\n", "\r\n"),
        ("\n", "  \n"),
        ("\n", "\n\n"),
        ("\n  ", "\n"),
        ("\n  ", "\n\t"),
        ("\n  ", " // why\n  /* what\n */ "),
        ("\n  minus.2", "\n\xa0 minus.2"),  # as copied from a web page
        (") tuple", ")\xa0tuple"),
        (") ->", ")\xa0->"),
        (", ", ","),
        (", ", ",\t"),
        (" = ", "="),
        (", type=", "\n    , type="),
        (", to_apply=", ",\n    to_apply="),
        ("%", ""),
    ],
)
def test_a_module_reads_alike_however_it_was_saved(old, new):
    _, text, warnings = check(MODULE.replace(old, new))
    assert text == print_hlo(parser.parse(MODULE, Limits()))
    assert warnings


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("rows.2 = f32[2]", "rows.2 = f32[3]", "gives f32[2]"),
        ("f32[2,3]{0,1} %x.2", "f32[3,2] %x.2", "is written before it"),
        ("compare(zero.2", "compare(count.2", "must agree"),
        ("compare(zero.2, ", "compare(", "takes 2 operands"),
        ("compare(zero.2", "compare(zero.3", "not defined"),
        ("minus.2 =", "minus.1 =", "defined twice"),
        ("=combine.2", "=main", "not defined"),
        ("call(zero.2", "call(count.2", "but is given"),
        ("parameter(2)", "parameter(3)", "must be numbered"),
        ("table.2 = f32[2]", "table.2 = f32[3]", "3"),
        ("part.2 =", "ROOT part.2 =", "second ROOT"),
    ],
)
def test_a_fault_in_a_repeated_line_is_reported(old, new, message):
    assert message in check(MODULE.replace(old, new))[0].message


@pytest.mark.parametrize("check_shapes", [True, False])
def test_a_damaged_module_reads_alike(check_shapes):
    random, tokens = Random(0), re.findall(r"[A-Za-z_][\w.\-]*|\d+|\s+|.", MODULE)
    for _ in range(150):
        changed, at = tokens.copy(), random.randrange(len(tokens) // 2, len(tokens))
        alike = [x for x in tokens if (x[0].isalpha(), x.isdigit()) == (tokens[at][0].isalpha(), tokens[at].isdigit())]
        changed[at] = random.choice(alike)
        check("".join(changed), check_shapes)


def test_repeated_lines_count_towards_the_limit_on_instructions():
    # The rough count that is made ahead of parsing misses lines that start with ROOT.
    chain = "".join(f"ROOT x = f32[] parameter(0)\n}}\nc{n} {{\n" for n in range(20))
    text = f"HloModule m\nfirst {{\n{chain}ROOT x = f32[] parameter(0)\n}}\n"
    assert len(check(text, instructions=21)[0]) == 21
    assert "limit of 20 instructions" in check(text, instructions=20)[0].message


@pytest.mark.parametrize("limit", range(38, 64, 3))
def test_the_limit_on_instructions_is_met_at_the_same_line(limit):
    check(MODULE, instructions=limit)


def test_a_repeated_tuple_counts_towards_the_limit_on_nesting():
    lines = "x = (f32[], f32[]) parameter(0)\ny = f32[] get-tuple-element(x), index=0\n"
    text = f"HloModule m\nENTRY main {{\n{lines}z = f32[] call(x), to_apply={{\n{lines}}}\n}}\n"
    assert isinstance(check(text, nesting=3), tuple)
    assert "limit of 2" in check(text, nesting=2)[0].message
