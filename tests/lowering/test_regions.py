"""Kernel ops read back as HLO, and signatures: our own, a user's, and malformed ones."""

import pytest

from hlod_compiler.hlo.parser import parse
from hlod_compiler.hlo.shapes import Shape
from hlod_compiler.lowering.memory.plan import plan_memory
from hlod_compiler.lowering.regions import is_kernel, read_kernel
from hlod_compiler.lowering.signature import read_signature
from hlod_compiler.lowering.to_lmhlo import to_lmhlo
from hlod_compiler.options import Limits
from hlod_ir.diagnostics import InvalidModule
from hlod_ir.parser import parse_module
from hlod_ir.printer import print_module
from hlod_ir.verifier import verify_forms
from hlod_runtime.bundle import Argument, TensorSpec

OPERANDS = """
add { a = f32[] parameter(0)  b = f32[] parameter(1)  ROOT c = f32[] add(a, b) }
less { a = f32[] parameter(0)  b = f32[] parameter(1)  ROOT c = pred[] compare(a, b), direction=LT }
ENTRY main {
  x = f32[2,9,6] parameter(0)  w = f32[3,4,3] parameter(1)  z = f32[] parameter(2)  i = s32[] parameter(3)
  ids = s32[2,5,1] parameter(4)  updates = f32[2,5,6] parameter(5)  source = f32[1,5,3] parameter(6)
"""


def function_of(text):
    module = parse_module(text)
    verify_forms(module)
    return module.body.ops[-1]


def kernel_of(text):
    (op,) = filter(is_kernel, function_of(text).body.ops)
    return read_kernel(op)


def described(op):
    attrs = {name: described(value.root) if value in op.callees else value for name, value in op.attrs.items()}
    return op.opcode, op.shape, attrs, [operand.shape for operand in op.operands]


@pytest.mark.parametrize(
    "instruction",
    [
        "compare(x, x), direction=GT, type=TOTALORDER",
        "reduce-precision(x), exponent_bits=5, mantissa_bits=7",
        "u8[2,9,6,4] bitcast-convert(x)",
        "s16[3,5] iota(), iota_dimension=1",
        "f32[2,7,9,6] broadcast(x), dimensions={0,2,3}",
        "transpose(x), dimensions={2,0,1}",
        "reverse(x), dimensions={0,2}",
        "slice(x), slice={[1:2], [2:9:3], [0:5:2]}",
        "pad(x, z), padding=1_2_3x-4_5x0_-1_2",
        "concatenate(x, updates), dimensions={1}",
        "dynamic-slice(x, i, i, i), dynamic_slice_sizes={1,4,3}",
        "dynamic-update-slice(x, updates, i, i, i)",
        "gather(x, ids), offset_dims={2}, collapsed_slice_dims={1}, start_index_map={1}, operand_batching_dims={0}, "
        "start_indices_batching_dims={0}, index_vector_dim=2, slice_sizes={1,1,4}, indices_are_sorted=true",
        "scatter(x, ids, updates), update_window_dims={2}, inserted_window_dims={1}, scatter_dims_to_operand_dims={1}, "
        "input_batching_dims={0}, scatter_indices_batching_dims={0}, index_vector_dim=2, unique_indices=true, "
        "to_apply=add",
        "reduce(x, z), dimensions={0,2}, to_apply=add",
        "reduce-window(x, z), window={size=1x3x2 stride=1x2x4 pad=0_1x2_3x0_0 lhs_dilate=1x1x3 rhs_dilate=1x2x1}, "
        "to_apply=add",
        "select-and-scatter(x, source, z), window={size=2x3x2 stride=1x2x2 pad=0_0x1_1x0_0}, select=less, scatter=add",
        "sort(x), dimensions={1}, to_apply=less",
        "dot(x, updates), lhs_batch_dims={0}, rhs_batch_dims={0}, lhs_contracting_dims={2}, rhs_contracting_dims={2}, "
        "operand_precision={high,highest}",
        "convolution(x, w), window={size=3 stride=2 pad=1_4 lhs_dilate=3 rhs_dilate=5 rhs_reversal=1}, "
        "dim_labels=b0f_io0->f0b, feature_group_count=2, operand_precision={highest,highest}",
    ],
    ids=lambda instruction: instruction.partition("(")[0],
)
def test_an_instruction_survives_printing_and_reading(instruction):
    module = parse(f"{OPERANDS} ROOT y = {instruction} }}", Limits())
    kernel = kernel_of(print_module(to_lmhlo(module, plan_memory(module))))
    assert described(kernel.computation.root) == described(module.entry.root)


def fusion(body, attrs=""):
    """The body starts on line 4."""
    return f"""func @f(%in: memref<1x3xf32, affine_map<(a, b) -> (b, a)>>, %out: memref<4x3xf32>) {{
      "lmhlo.fusion"() ({{
        %x = bufferization.to_tensor %in : memref<1x3xf32, affine_map<(a, b) -> (b, a)>>
        {body}
        memref.tensor_store %y, %out : memref<4x3xf32>
        "lmhlo.terminator"() : () -> ()
      }}) {attrs} : () -> ()
      "lmhlo.terminator"() : () -> ()
    }}"""


def apply(name, attrs="", regions=""):
    return f'%y = "mhlo.{name}"(%x) {regions} {{{attrs}}} : (tensor<1x3xf32>) -> tensor<4x3xf32>'


STRETCH = apply("broadcast_in_dim", "broadcast_dimensions = dense<[0, 1]> : tensor<2xi64>")


def test_mhlo_broadcasts_may_stretch():
    computation = kernel_of(fusion(STRETCH)).computation
    assert computation.parameters[0].shape == Shape("f32", (1, 3), (0, 1))
    assert (computation.root.operands[0].dims, computation.root.attrs["dimensions"]) == ((3,), (1,))


def test_a_splat_is_never_expanded():
    root = kernel_of(fusion("%y = mhlo.constant dense<1.5> : tensor<4x3xf32>")).computation.root
    assert (root.opcode, root.operands[0].shape) == ("broadcast", Shape("f32"))


@pytest.mark.parametrize(
    ("text", "line", "message"),
    [
        (fusion(apply("negate")), 4, r"gives f32\[1,3\], but f32\[4,3\]"),
        (fusion(apply("add")), 4, "takes 2 operands"),
        (fusion(apply("transpose", "permutation = dense<[0, 5]> : tensor<2xi64>")), 4, "distinct dimensions"),
        (fusion(apply("transpose", "permutation = dense<1.0> : tensor<2xf32>")), 4, "list of integers"),
        (fusion(apply("dot_general", "dot_dimension_numbers = #mhlo.dot<lhs = [0]>")), 4, "no field lhs"),
        (fusion(apply("reduce", "dimensions = dense<0> : tensor<1xi64>", "({})")), 4, "end with mhlo.return"),
        (fusion(f'"lmhlo.replica_id"(%out) : (memref<4x3xf32>) -> ()\n{STRETCH}'), 4, "cannot stand in this region"),
        (fusion(f"{STRETCH} memref.tensor_store %y, %out : memref<4x3xf32>"), 5, "once it has stored"),
        (fusion(STRETCH, "{parts = dense<2> : tensor<1xi64>}"), 2, "parts must add up"),
        (fusion(STRETCH).replace("%y, %out", "%x, %out"), 5, "does not hold a tensor<1x3xf32>"),
    ],
)
def test_a_malformed_kernel_is_refused_at_its_line(text, line, message):
    with pytest.raises(InvalidModule, match=message) as refusal:
        kernel_of(text)
    assert refusal.value.diagnostics[0].location.line == line


def cholesky(*attrs):
    names = ("%info: memref<i32>", "%a: memref<3x3xf64>", "%scratch: memref<5xi8>", "%l: memref<3x3xf64>")
    arguments = ", ".join(f"{name} {{{text}}}" for name, text in zip(names, attrs or [""] * 4, strict=True))
    return f"""func.func @main({arguments}) {{
      "lmhlo_gpu.cholesky"(%a, %l, %scratch, %info) {{is_lower = true}}
        : (memref<3x3xf64>, memref<3x3xf64>, memref<5xi8>, memref<i32>) -> ()
      "lmhlo.terminator"() : () -> ()
    }}"""


def test_a_signature_is_inferred_from_what_is_written():
    signature = read_signature(function_of(cholesky()))
    assert signature.arguments == (Argument(4, None, 0), Argument(72, 0), Argument(5), Argument(72, None, 1))
    assert signature.results == (TensorSpec("s32", (), ()), TensorSpec("f64", (3, 3), (1, 0)))
    assert signature.temp_bytes == 5


def test_our_signature_survives_printing():
    text = """HloModule m, input_output_alias={ {2}: (1, {1}) }, replica_count=3
    ENTRY main {
      t = token[] parameter(0)
      p = (s8[3,5]{0,1}, f32[7]) parameter(1)
      a = s8[3,5]{0,1} get-tuple-element(p), index=0
      b = f32[7] get-tuple-element(p), index=1
      c = f32[7] negate(b)
      ROOT r = (s8[3,5]{0,1}, token[], f32[7]) tuple(a, t, c)
    }"""
    signature = read_signature(
        function_of(print_module(to_lmhlo(module := parse(text, Limits()), plan_memory(module))))
    )
    assert signature.arguments == (Argument(15, 0), Argument(28, 1, 1), Argument(15, None, 0))
    assert (
        signature.parameters == signature.results == (TensorSpec("s8", (3, 5), (0, 1)), TensorSpec("f32", (7,), (0,)))
    )
    assert (signature.temp_bytes, signature.replicas) == (0, 3)


@pytest.mark.parametrize(
    ("attrs", "message"),
    [
        ('hlod.parameter = "f64[3,3]"', "the function writes it"),
        ('hlod.result = "f64[3,4]", hlod.result_index = 0', "takes 96 bytes"),
        ('hlod.result = "f64[3,3]{1,1}", hlod.result_index = 0', "each dimension once"),
        ('hlod.result = "f64[3,3]", hlod.result_index = 1', "count the results from 0"),
        ('hlod.result = "f64[3,3]"', "its own hlod.result_index"),
        ("hlod.result = 3, hlod.result_index = 0", "is not a shape"),
    ],
)
def test_a_false_signature_is_refused(attrs, message):
    with pytest.raises(InvalidModule, match=message):
        read_signature(function_of(cholesky("", "", "", attrs)))
