"""A made-up library call, added through the two tables alone, goes through every stage as a real one does."""

import numpy as np
import pytest

from hlod_ir.diagnostics import InvalidModule
from hlod_ir.library.calls import LIBRARY_CALLS
from hlod_ir.library.record import REAL, Array, LibraryCall
from hlod_runtime import DeviceUnavailable
from hlod_runtime.devices.host.library_calls import IMPLEMENTATIONS
from hlod_runtime.devices.host.memory import stack_of
from tests.library.stages import arrays
from tests.support import assert_same, compile_bundle, executable, lower, run

MATRIX = Array("a", ("m", "n"))
SCALE_ROWS = LibraryCall(
    "made_up_scale_rows",
    "a test: it scales each row by a power of its own factor, and measures the diagonal",
    operands=(Array("factors", ("m",)), MATRIX),
    results=(Array("diagonal", ("k",), REAL), MATRIX),
    attributes={"power": 1},
    derived_sizes={"k": lambda p: min(p.m, p.n)},
    checks={"a power of at least 0": lambda p: p.power >= 0},
    operations=lambda p: p.m * p.n,
)
MODULE = """HloModule scaled
ENTRY main {
  factors = c64[2,3] parameter(0)
  a = c64[2,3,4] parameter(1)
  negated = c64[2,3,4] negate(a)
  ROOT both = (f32[2,3], c64[2,3,4]) custom-call(factors, negated), custom_call_target="made_up_scale_rows",
    backend_config={power = 2 : i64, ignored = true}
}"""
ON_BUFFERS = """#columns = affine_map<(d0, d1) -> (d0 + d1 * 3)>
func.func @main(%factors: memref<3xf32>, %diagonal: memref<3xf32>,
                %a: memref<3x4xf32, #columns>, %out: memref<3x4xf32, #columns>) {
  "lmhlo.custom_call"(%factors, %a, %diagonal, %out) {call_target_name = "made_up_scale_rows",
    operand_segment_sizes = dense<[2, 2]> : vector<2xi32>}
    : (memref<3xf32>, memref<3x4xf32, #columns>, memref<3xf32>, memref<3x4xf32, #columns>) -> ()
  "lmhlo.terminator"() : () -> ()
}"""


def scale_rows(device, factors, a, diagonal, power):
    def action():
        stack_of(a)[:] *= stack_of(factors) ** power
        stack_of(diagonal)[..., 0] = abs(stack_of(a).diagonal(0, 1, 2))

    return action


@pytest.fixture(autouse=True)
def tables(monkeypatch):
    monkeypatch.setitem(LIBRARY_CALLS, SCALE_ROWS.target, SCALE_ROWS)
    monkeypatch.setitem(IMPLEMENTATIONS, SCALE_ROWS.target, scale_rows)


def edited(text, edits):
    for old, new in edits.items():
        assert old in text
        text = text.replace(old, new)
    return text


@pytest.mark.parametrize("how", ["optimised", "as written", "through LMHLO", "on the emulator"])
def test_it_compiles_and_runs(how):
    factors, a = arrays((2, 3), (2, 3, 4), dtype=np.complex64)
    scaled = -a * factors[..., None] ** 2
    if how == "through LMHLO":
        found = run(lower(MODULE, "lmhlo", "host"), [factors, a], language="lmhlo")
    else:
        found = run(MODULE, [factors, a], "emulator" if "emulator" in how else "host", optimize=how != "as written")
    assert_same(found, [abs(scaled.diagonal(0, 1, 2)), scaled])


def test_an_operand_that_nothing_else_reads_is_overwritten_with_no_copy():
    bundle = compile_bundle(MODULE)
    assert bundle.manifest.library_calls == 1 and "mem.copy" not in bundle.program


def test_an_operand_that_is_still_needed_is_copied_first():
    text = """ENTRY main {
      factors = f32[3] parameter(0)
      a = f32[3,1] parameter(1)
      both = (f32[1], f32[3,1]) custom-call(factors, a), custom_call_target="made_up_scale_rows"
      scaled = f32[3,1] get-tuple-element(both), index=1
      ROOT sum = f32[3,1] add(a, scaled)
    }"""
    factors, a = arrays((3,), (3, 1))
    assert_same(run(text, [factors, a]), [a + a * factors[:, None]])


def test_the_estimate_counts_its_operations_and_names_it_as_a_profile_does():
    loaded = executable(MODULE)
    steps = {step["name"]: step for step in compile_bundle(MODULE).manifest.estimate["by_step"]}
    assert steps[SCALE_ROWS.target]["flops"] == 2 * (3 * 4) * 4  # a batch of two, and complex
    assert SCALE_ROWS.target in loaded.run(arrays((2, 3), (2, 3, 4), dtype=np.complex64), profile=True).kernel_ms


@pytest.mark.parametrize(
    ("edits", "message"),
    [
        ({"(factors, negated)": "(negated)"}, r"takes the operands \(factors, a\), but has 1"),
        ({"c64[2,3] ": "c64[2,4] "}, r"takes factors\[...,m\], a\[...,m,n\], but has .* of which a has the wrong"),
        ({"c64[2,3] ": "c64[5,3] "}, "of which a has the wrong type or sizes"),
        ({"c64[2,3] ": "c128[2,3] "}, "of which a has the wrong type or sizes"),
        ({"c64[2,3] ": "c64[] "}, "of which factors has the wrong type or sizes"),
        ({"c64": "s32"}, "takes f32, f64, c64, c128, not s32"),
        ({"(f32[2,3],": "(c64[2,3],"}, r"gives \(f32\[2,3\], c64\[2,3,4\]\), but"),
        ({"power = 2": "power = -2"}, "needs a power of at least 0, but has m = 3, n = 4, power = -2"),
        ({"power = 2": "power = 2.5"}, "power must be an integer, not '2.5'"),
    ],
)
def test_hlo_is_held_to_the_record(edits, message):
    with pytest.raises(InvalidModule, match=message):
        lower(edited(MODULE, edits), "hlo")


@pytest.mark.parametrize(
    ("edits", "message"),
    [
        ({", #columns": ""}, "must all be stacks of column-major matrices"),
        ({"%diagonal, %out)": "%factors, %out)"}, "overlaps"),
        ({"l: memref<3": "l: memref<2", ">, memref<3xf32>,": ">, memref<2xf32>,"}, "the output must be"),
        ({"dense<[2, 2]>": "dense<[3, 1]>"}, r"gives the results \(diagonal, a\), but has 1"),
    ],
)
def test_lmhlo_is_held_to_the_record(edits, message):
    with pytest.raises(InvalidModule, match=message):
        lower(edited(ON_BUFFERS, edits), "tfrt_gpu", language="lmhlo")


def test_lmhlo_may_give_the_overwritten_operand_a_buffer_of_its_own_or_its_results():
    assert "mem.copy" in lower(ON_BUFFERS, "tfrt_gpu", language="lmhlo")
    in_place = edited(ON_BUFFERS, {"%diagonal, %out)": "%diagonal, %a)"})
    assert "mem.copy" not in lower(in_place, "tfrt_gpu", language="lmhlo")


def test_a_device_without_the_implementation_says_so(monkeypatch):
    monkeypatch.delitem(IMPLEMENTATIONS, SCALE_ROWS.target)
    with pytest.raises(DeviceUnavailable, match="host has no implementation of made_up_scale_rows"):
        run(MODULE, arrays((2, 3), (2, 3, 4), dtype=np.complex64))
