import pytest

from hlod_compiler.hlo.parser import parse
from hlod_compiler.options import Limits
from hlod_compiler.passes.inline import flattened


def comparator(name, root):
    return f"{name} {{\n a = f32[] parameter(0)\n b = f32[] parameter(1)\n ROOT c = pred[] {root}\n}}\n"


@pytest.mark.parametrize(
    ("root", "is_shared"),
    [
        ("compare(a, b), direction=LT", True),
        ("compare(b, a), direction=LT", False),
        ("compare(a, a), direction=LT", False),
        ("compare(a, b), direction=GT", False),
        ("compare(a, b), direction=LT, type=TOTALORDER", False),
    ],
)
def test_only_equal_combiners_are_shared(root, is_shared):
    entry = """ENTRY main {
      x = f32[8] parameter(0)
      y = f32[8] sort(x), dimensions={0}, to_apply=first
      ROOT z = f32[8] sort(y), dimensions={0}, to_apply=second
    }"""
    module = parse(comparator("first", "compare(a, b), direction=LT") + comparator("second", root) + entry, Limits())
    first, second = flattened(module.entry).find("sort")
    assert (first.callees == second.callees) == is_shared
