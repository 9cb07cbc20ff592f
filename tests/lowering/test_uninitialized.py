"""Hand-written LMHLO that reads a buffer before it writes it finds zeros, and never an earlier run's bytes."""

import io
import json
import re
import zipfile

import numpy as np
import pytest

from hlod_runtime import DeviceMemory, Executable, ResidentExecutable
from hlod_runtime.bundle import MANIFEST, Bundle
from tests.lowering.test_written_by_hand import function
from tests.support import compile_bundle, device_named, executable, lower

X = np.float32([1, 2, 3, 4])
V, HALF, FLAG = "memref<4xf32>", "memref<2xf32>", "memref<i1>"
END = '"lmhlo.terminator"() : () -> ()'


def add(a, b, out, type=V):
    return f'"lmhlo.add"(%{a}, %{b}, %{out}) : ({type}, {type}, {type}) -> ()'


def half(name, of, offset):
    constant = f"%at_{name} = arith.constant {offset} : index"
    return f"{constant}\n%{name} = memref.view %{of}[%at_{name}][] : {V} to {HALF}"


def case(first, second):
    return f'"lmhlo.case"(%p) ({{\n{first}\n{END}\n}}, {{\n{second}\n{END}\n}}) : ({FLAG}) -> ()'


def loop(body, attrs=""):
    test = f'"lmhlo.constant"(%go) {{value = dense<false> : tensor<i1>}} : ({FLAG}) -> ()'
    regions = f"{{\n{test}\n{END}\n}}, {{\n{body}\n{END}\n}}"
    return f'%go = memref.alloc() : {FLAG}\n"lmhlo.while"(%go) ({regions}) {{{attrs}}} : ({FLAG}) -> ()'


def main(*ops):
    return function(f"%x: {V}, %p: {FLAG}, %y: {V}", *ops)


TEMPORARY = f"%t = memref.alloc() : {V}"
HALVES = half("x0", "x", 0), half("y0", "y", 0), half("y1", "y", 8)
DOUBLE, ACCUMULATE = add("x", "x", "y"), add("x", "y", "y")

# The ops, their result where %p is false, and the bytes that are zeroed.
CASES = {
    "result": ([ACCUMULATE], X, [16]),
    "allocation": ([TEMPORARY, add("x", "t", "t"), add("t", "t", "y")], 2 * X, [16]),
    "half of a result": ([*HALVES, add("x0", "x0", "y1", HALF)], [0, 0, 2, 4], [8]),
    "half written first": ([*HALVES, add("x0", "x0", "y0", HALF), ACCUMULATE], [3, 6, 3, 4], [8]),
    "one branch": ([case(DOUBLE, "")], 0 * X, [16]),
    "half in each branch": ([*HALVES, case(DOUBLE, add("x0", "x0", "y0", HALF))], [2, 4, 0, 0], [8]),
    "loop with no turn": ([loop(DOUBLE), ACCUMULATE], X, [16]),
    "loop of zero trips": ([loop(DOUBLE, "trip_count = 0 : i64"), ACCUMULATE], X, [16]),
    "sum over turns": ([loop(ACCUMULATE, "trip_count = 3 : i64")], 3 * X, [16]),
    "written first": ([DOUBLE, ACCUMULATE], 3 * X, []),
    "both halves": ([*HALVES, add("x0", "x0", "y1", HALF), add("y1", "y1", "y0", HALF)], [4, 8, 2, 4], []),
    "both branches": ([case(DOUBLE, DOUBLE), ACCUMULATE], 3 * X, []),
    "counted loop": ([loop(DOUBLE, "trip_count = 2 : i64")], 2 * X, []),
}


def zeroed(text):
    return [int(size) for size in re.findall(r"gpu\.memset .*memref<(\d+)xi8>", lower(text, "gpu", language="lmhlo"))]


@pytest.mark.parametrize(("ops", "expected", "sizes"), CASES.values(), ids=CASES)
def test_just_the_bytes_that_may_be_read_first_are_zeroed(device, ops, expected, sizes):
    assert zeroed(main(*ops)) == sizes
    loaded = executable(main(*ops), device, language="lmhlo")
    loaded.run([100 * X, np.array(True)])
    np.testing.assert_array_equal(loaded.run([X, np.array(False)], repeat=2).outputs[0], expected)


def test_scratch_that_executables_share_on_the_device_is_zeroed(device):
    y = f'%y: {V} {{hlod.result = "f32[4]", hlod.result_index = 0 : i64}}'
    arguments = f'%x: {V} {{hlod.parameter = "f32[4]"}}, {y}, %t: {V} {{hlod.scratch}}'
    opened = device_named(device)
    bundle = compile_bundle(
        function(arguments, add("x", "t", "t"), add("t", "x", "y")), opened.target, language="lmhlo"
    )
    memory = DeviceMemory(opened)
    for _ in range(2):
        np.testing.assert_array_equal(ResidentExecutable(bundle, memory).run([X], fetch=[0]).fetched[0], 2 * X)


def test_a_stored_bundle_of_format_1_is_zeroed_by_the_executor(monkeypatch):
    monkeypatch.setattr("hlod_compiler.stages.zero_uninitialized", lambda function: None)
    bundle = compile_bundle(main(TEMPORARY, add("x", "t", "t"), add("t", "y", "y")), language="lmhlo")
    stored = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(bundle.to_bytes())) as new, zipfile.ZipFile(stored, "w") as old:
        for name in new.namelist():
            data = new.read(name)
            old.writestr(name, json.dumps(json.loads(data) | {"format_version": 1}) if name == MANIFEST else data)
    saved_again = Bundle.from_bytes(stored.getvalue()).to_bytes()
    loaded = Executable(Bundle.from_bytes(saved_again), device_named("host"))
    for _ in range(2):
        np.testing.assert_array_equal(loaded.run([X, np.array(False)]).outputs[0], X)


def test_the_sizes_of_a_dynamic_array_count_as_its_bytes():
    def fed(*names):
        feeds = [f'"lmhlo.{name}"(%a) {{dynamic_dimensions = [[0]]}} : ({HALF}) -> ()' for name in names]
        return function("", TEMPORARY, half("a", "t", 0), *feeds)

    assert (zeroed(fed("outfeed")), zeroed(fed("infeed", "outfeed"))) == ([12], [])
