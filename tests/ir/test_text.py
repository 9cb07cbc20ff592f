"""MLIR text: what is printed parses back, other spellings are read, and faults are located."""

import pytest

from hlod_ir import core
from hlod_ir.attributes import ConvDimensions, Dense, Enum, Struct, Symbol, Typed
from hlod_ir.diagnostics import InvalidModule
from hlod_ir.numbers import number_text
from hlod_ir.parser import parse_module
from hlod_ir.printer import print_module
from hlod_ir.types import F32, I1, I32, INDEX, SCALARS, memref, order_of, strides_of, tensor, vector
from hlod_ir.verifier import verify_forms

MODULE = """\
#map0 = affine_map<(d0, d1) -> (d0 + d1 * 2)>
module @m {
  memref.global "private" constant @table : memref<2xf32> = dense<[1.500000e+00, 0xFF800000]>
  func.func @"a name"(%arg0: memref<24xi8> {lmhlo.params = 0 : index, b = true}, %arg1: memref<2xf32>) {
    %0 = arith.constant 0 : index
    %1 = memref.view %arg0[%0][] : memref<24xi8> to memref<2x3xf32, #map0>
    "lmhlo.fusion"() ({
      %2 = bufferization.to_tensor %1 : memref<2x3xf32, #map0>
      %3 = mhlo.constant dense<-0.000000e+00> : tensor<f32>
      %4:2 = "mhlo.reduce"(%2, %2, %3, %3) ({
      ^bb0(%arg2: tensor<f32>, %arg3: tensor<f32>, %arg4: tensor<f32>, %arg5: tensor<f32>):
        %5 = mhlo.add %arg2, %arg4 : tensor<f32>
        "mhlo.return"(%5, %arg3) : (tensor<f32>, tensor<f32>) -> ()
      }) {dimensions = dense<1> : tensor<1xi64>} : (tensor<2x3xf32>, tensor<2x3xf32>, tensor<f32>, tensor<f32>) \
-> (tensor<2xf32>, tensor<2xf32>)
      memref.tensor_store %4#1, %arg1 : memref<2xf32>
      "lmhlo.terminator"() : () -> ()
    }) : () -> ()
    "lmhlo.terminator"() : () -> ()
  }
}
"""


def test_a_module_prints_as_it_was_read():
    module = parse_module(MODULE)
    verify_forms(module)
    assert print_module(module) == MODULE


def test_other_spellings_give_the_same_module():
    other = (
        MODULE.replace("func.func", "func private")
        .replace("(d0 + d1 * 2)", "(d1, d0)")
        .replace("%2", "%input.x")
        .replace("1.500000e+00", "1.5")
        .replace("%arg4 : tensor<f32>\n", '%arg4\n : tensor<f32> loc("f.py":1:2) // a comment\n')
        .replace("b = true", "b")
    )
    assert print_module(parse_module(other)) == MODULE


@pytest.mark.parametrize(
    "value",
    [
        -(1 << 63),
        0.1,
        float("inf"),
        'a "quoted" \\ line\n// with é and /* no comment */',
        [1, [True, "x"], {"key with space": 2.5}],
        Typed(7, INDEX),
        Typed(255, SCALARS["ui8"]),
        Typed(-float("inf"), SCALARS["f8E5M2"]),
        Symbol("a b"),
        Enum("mhlo", "precision", "HIGH"),
        Struct("mhlo.dot", {"list": [1, -2], "none": [], "flag": False, "number": 3}),
        ConvDimensions("b01f", "01io", "bf01"),
        Dense.of([1, -2, 3, 4, 5, 6], shape=(2, 3)),
        Dense.of([1, 0, 1], I1),
        Dense.of([], shape=(0, 2)),
        Dense.of(range(200), I32),
        Dense.of([n % 3 == 0 for n in range(200)], I1, (10, 20)),
        Dense(vector(2, I32), bytes(range(8))),
        Dense(tensor((2,), SCALARS["complex<f32>"]), bytes(range(16))),
        memref((2, 3), F32),
    ],
    ids=lambda value: type(value).__name__,
)
def test_attributes_survive_printing(value):
    assert parse_module(print_module(core.module(attrs={"a": value}))).attrs == {"a": value}


@pytest.mark.parametrize("name", ["f8E4M3FN", "f8E5M2", "bf16", "f16", "f32", "f64", "i8", "ui16", "i64"])
def test_every_bit_of_a_number_survives_printing(name):
    width = SCALARS[name].bits // 8
    for top in range(0, 256, 32):
        data = b"".join(bytes([low] * (width - 1) + [top + n]) for n in range(32) for low in (0, 1, 171))
        value = Dense(tensor((96,), SCALARS[name]), data)
        assert parse_module(print_module(core.module(attrs={"a": value}))).attrs["a"].data == data


@pytest.mark.parametrize(
    ("name", "largest", "nan"),
    [("f8E4M3FN", 448.0, "0x7F"), ("f8E5M2", 57344.0, "0x7E"), ("f8E4M3FNUZ", 240.0, "0x80")],
)
def test_an_f8_rounds_to_the_nearest_and_keeps_a_nan(name, largest, nan):
    assert number_text(1.03 * largest, SCALARS[name]) == f"{largest:e}"
    assert number_text(-1.0625, SCALARS[name]) == "-1.000000e+00"
    assert number_text(float("nan"), SCALARS[name]) == nan


def test_types_are_interned_and_know_their_layout():
    strides = strides_of((2, 3, 5), (0, 2, 1))
    assert strides == (1, 10, 2)
    assert order_of((2, 3, 5), strides) == (0, 2, 1)
    assert memref((2, 3, 5), F32, (15, 5, 1)) is memref((2, 3, 5), F32)
    assert memref((2, 3, 5), F32, strides) is not memref((2, 3, 5), F32)
    assert memref((3, 5), SCALARS["i4"]).nbytes == 15


@pytest.mark.parametrize(
    ("old", "new", "line", "message"),
    [
        ("mhlo.add", "mhlo.addd", 12, "did you mean mhlo.add"),
        ("%arg2, %arg4 :", "%arg2, %nothing :", 12, "%nothing is not defined"),
        ("%4#1", "%4#2", 15, "%4#2 is not defined"),
        ("%4#1", "%5", 15, "%5 is not defined"),
        ("%3 = mhlo", "%2 = mhlo", 9, "%2 is defined twice"),
        ("%4:2", "%4:3", 14, "has 2 results, but 3 are named"),
        ("%arg1 : memref<2xf32>", "%arg1 : memref<3xf32>", 15, r"\[memref<3xf32>\] is written"),
        ("d1 * 2", "d1 * 4", 6, "must be dense"),
        ("memref<24xi8> {", "memref<?xi8> {", 4, "static sizes"),
        ("memref<24xi8> {", "memref<4294967296x4294967296xi8> {", 4, "too large"),
        ("1.500000e+00, ", "", 3, "do not fit"),
        ("dense<1>", "dense<1.5>", 14, "not a value of type i64"),
        ("b = true", "b = 465.0 : f8E4M3FN", 4, "too large for f8E4M3FN"),
        ("b = true", "b = 61440.0 : f8E5M2", 4, "too large for f8E5M2"),
        ("affine_map<(d0, d1) -> (d0 + d1 * 2)>", "loc(unknown)", 6, "expected an affine map"),
        ("b = true", "b = " + "[" * 300, 4, "nesting is deeper"),
        ("{dimensions =", "{dimension =", 10, "needs the attribute dimensions"),
        ("dense<1> : tensor<1xi64>", "1", 10, "wrong kind of value"),
        ("%0 = arith.constant 0 : index", "%0 = arith.constant 0 : i32", 6, "must be index, not i32"),
    ],
)
def test_a_fault_is_reported_with_its_line(old, new, line, message):
    assert old in MODULE
    with pytest.raises(InvalidModule, match=message) as refusal:
        verify_forms(parse_module(MODULE.replace(old, new)))
    assert refusal.value.diagnostics[0].location.line == line


REPEATS = """\
module {
  func.func @main(%arg0: !tfrt_gpu.buffer, %arg1: !tfrt_gpu.buffer, %arg2: !tfrt_gpu.context) {
    %0 = tfrt.constant.ui64 8
    %1 = tfrt.constant.ui64 18446744073709551615
    %2 = tfrt.constant.i32 2147483647
    %3 = tfrt_gpu.mem.view %arg0, %0, %1
    %4 = tfrt_gpu.mem.view %arg1, %1, %0
    %5 = tfrt_gpu.mem.view %4, %0, %0
    %6 = tfrt_gpu.module.load %arg2 {file = "%arg0"}
    %7 = tfrt_gpu.module.load %arg2 {file = "%arg1"}
    %8 = tfrt_gpu.dnn.create %arg2
    %9 = tfrt_gpu.dnn.create %arg2
    %10:2 = tfrt.call @f(%5) : (!tfrt_gpu.buffer) -> (i32, i32)
    %11 = tfrt.call @g(%10#0) : (i32) -> (i32)
    %12 = tfrt.call @g(%10#1) : (i32) -> (i32)
    tfrt.return %12 : i32
  }
}
"""


def test_lines_that_repeat_keep_their_own_operands_attributes_and_places():
    module = parse_module(REPEATS, verify=True)
    assert print_module(module) == REPEATS
    ops = module.body.ops[0].body.ops
    assert [op.location[:3] for op in ops] == [(line, 5, op.name) for line, op in enumerate(ops, 3)]
    assert ops[8].attrs is not ops[9].attrs


def test_an_op_that_starts_like_an_earlier_one_may_go_on_in_the_next_line():
    text = REPEATS.replace("%7 = tfrt_gpu.module.load %arg2", "%7 = tfrt_gpu.module.load %arg2\n")
    module = parse_module(text.replace(' {file = "%arg0"}', ""))
    assert [op.attrs for op in module.walk() if op.name == "tfrt_gpu.module.load"] == [{}, {"file": "%arg1"}]


def test_an_alias_that_is_defined_again_changes_the_lines_after_it():
    function = 'func.func @f() {\n  "lmhlo.terminator"() {a = #a} : () -> ()\n}\n'
    module = parse_module(f"#a = 1\n{function}#a = 2\n{function}")
    assert [each.body.ops[0].attrs for each in module.body.ops] == [{"a": 1}, {"a": 2}]


@pytest.mark.parametrize(
    ("old", "new", "lines", "message"),
    [
        ("%4, %0, %0", "%4, %0, %2", [8], "must be ui64, not i32"),
        ("%4, %0, %0", "%4, %0, %9", [8], "%9 is not defined"),
        ("%5 =", "%4 =", [8], "%4 is defined twice"),
        ("%2 =", "%1 =", [5], "%1 is defined twice"),
        ("i32 2147483647", "i32 4294967296", [5], "not a value of type i32"),
        ("create %arg2", "create %arg0", [11, 12], "must be !tfrt_gpu.context"),
        ("%11 =", "tfrt.return %2 : i32\n    %11 = tfrt.return %2 : i32\n    %13 =", [15], "has 0 results, but 1"),
    ],
)
def test_a_fault_in_a_line_that_repeats_is_reported(old, new, lines, message):
    with pytest.raises(InvalidModule, match=message) as refusal:
        parse_module(REPEATS.replace(old, new), verify=True)
    assert [each.location.line for each in refusal.value.diagnostics] == lines


def test_text_that_is_cut_short_is_refused():
    for length in range(MODULE.index("module") + 1, len(MODULE) - 1, 7):
        with pytest.raises(InvalidModule):
            parse_module(MODULE[:length])


def test_a_kernel_prints_its_loops_and_vectors():
    body, loop = core.Region([memref((8,), F32)]), core.Region([INDEX, vector(4, F32)])
    bound = body.add("arith.constant", [], [INDEX], {"value": 4}).result
    zeros = body.add("arith.constant", [], [vector(4, F32)], {"value": 0.0}).result
    loaded = loop.add("vector.load", [body.arguments[0], loop.arguments[0]], [zeros.type]).result
    loop.add("scf.yield", [loaded])
    body.add("scf.for", [bound, bound, bound, zeros], [zeros.type], regions=[loop])
    kernel = core.function("k", body, op_name="gpu.func")
    kernel.attrs["arg_attrs"] = [{"llvm.align": 16}]
    assert print_module(kernel).splitlines() == [
        "gpu.func @k(%arg0: memref<8xf32>) kernel attributes {arg_attrs = [{llvm.align = 16 : i64}]} {",
        "  %0 = arith.constant 4 : index",
        "  %1 = arith.constant dense<0.000000e+00> : vector<4xf32>",
        "  %2 = scf.for %arg1 = %0 to %0 step %0 iter_args(%arg2 = %1) -> (vector<4xf32>) {",
        "    %3 = vector.load %arg0[%arg1] : memref<8xf32>, vector<4xf32>",
        "    scf.yield %3 : vector<4xf32>",
        "  }",
        "}",
    ]
