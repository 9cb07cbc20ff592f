"""StableHLO, exports and protos, through the client, the API and the commands."""

import base64
import collections
import io
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import io_callback
from typer.testing import CliRunner

import hlod
from hlod.cli import app
from hlod_compiler import frontends
from hlod_compiler.frontends import converter
from tests.front.helpers import SOFTMAX, doubling

X = np.arange(12, dtype=np.float32).reshape(4, 3) / 8
W = np.linspace(-1, 1, 9, dtype=np.float32).reshape(3, 3)
TABLE = np.arange(12, dtype=np.float32).reshape(4, 3) ** 2  # XLA would leave out a constant of this size

FAULTY = """module @faulty {
  func.func @main(%x: tensor<4xf32> LOC) -> tensor<4xf32> {
    %0 = stablehlo.negate %x : tensor<4xf32> LOC  // loc(
    %1 = OP LOC
    return %1 : tensor<4xf32> LOC
  }
}"""


def step(x, w):
    return jnp.tanh(x @ w) + TABLE


def exported(function, *args, platforms=("cuda",), **options):
    return jax.export.export(jax.jit(function, **options), platforms=platforms)(*args)


def symbolic(shape):
    return jax.ShapeDtypeStruct(jax.export.symbolic_shape(shape), np.float32)


def in_hlo_proto(module):
    size, length = len(module), bytearray()
    while size > 127:
        length.append(size & 127 | 128)
        size >>= 7
    return b"\n" + length + bytes([size]) + module + b"\x1a\x00"  # with an empty buffer assignment


@pytest.fixture(scope="module")
def files():
    lowered = jax.jit(step, donate_argnums=0).trace(X, W).lower(lowering_platforms=("cuda",))
    export, module, bytecode = exported(step, X, W, donate_argnums=0), lowered.compiler_ir(), io.BytesIO()
    module.operation.write_bytecode(bytecode)
    proto = lowered.compiler_ir("hlo").as_serialized_hlo_module_proto()
    return {
        "hlo": lowered.as_text("hlo").encode(),
        "text": lowered.as_text().encode(),
        "locations": lowered.as_text(debug_info=True).encode(),
        "generic": module.operation.get_asm(print_generic_op_form=True).encode(),
        "bytecode": bytecode.getvalue(),
        "portable": export.mlir_module_serialized,
        "export": bytes(export.serialize()),
        "module proto": proto,
        "proto": in_hlo_proto(proto),
    }


@pytest.fixture
def local():
    with hlod.Client() as client:
        yield client


def fault_of(client, source, **options):
    with pytest.raises(hlod.InvalidModule) as raised:
        client.compile(source, **options)
    return raised.value.diagnostics[0]


def test_every_format_gives_the_answer_and_keeps_the_donation(client, files):
    ids = {}
    for name, data in files.items():
        executable = client.compile(data)
        np.testing.assert_allclose(executable(X, W)[0], step(X, W), rtol=1e-5, err_msg=name)
        assert "input_output_alias" in client.lower(data, "hlo"), name
        ids[name] = executable.id
    assert len({id for name, id in ids.items() if name not in ("portable", "export")}) == 1


def test_a_stage_of_a_stored_export_can_be_printed(local):
    executable = local.compile(exported(jnp.tanh, symbolic("b")), sizes={"b": 7})
    assert "f32[7]" in executable.ir("hlo")


def test_json_carries_a_binary_source(service, files):
    request = {"source_b64": base64.b64encode(files["export"]).decode()}
    inputs = [{"dtype": "f32", "shape": each.shape, "values": each.tolist()} for each in (X, W)]
    answer = service.http.post("/v1/run", json=request | {"inputs": inputs, "encoding": "values"}).json()
    np.testing.assert_allclose(np.ravel(answer["outputs"][0]["values"]), step(X, W).ravel(), rtol=1e-5)
    assert service.http.post("/v1/compile", json=request).json()["id"] == answer["executable"]["id"]
    for route in ("compile", "run"):
        for bad, words in [({"source_b64": "é"}, "not base64"), (request | {"source": "x"}, "not both")]:
            answer = service.http.post(f"/v1/{route}", json=bad)
            assert answer.status_code == 422 and words in answer.json()["detail"]


def test_the_command_takes_sizes_and_quotes_the_callers_line():
    Path("rows.export").write_bytes(exported(lambda x: x.sum(1), symbolic("b, 2*n")).serialize())
    Path("bad.mlir").write_text(FAULTY.replace("LOC", "").replace("OP", "stablehlo.abs %2 : tensor<4xf32>"))
    done = CliRunner().invoke(app, ["compile", "rows.export", "--sizes", "n=3,b=5", "--json"])
    assert [each["shape"] for each in json.loads(done.stdout)["parameters"]] == [[5, 6]]
    done = CliRunner().invoke(app, ["compile", "bad.mlir"])
    assert done.exit_code == 1 and done.stderr.startswith("bad.mlir:4:24: error:") and "abs %2" in done.stderr


def test_an_export_takes_all_its_arguments_whatever_their_classes(local):
    pair = collections.namedtuple("Pair", "unused used")  # which JAX cannot serialise
    key = jax.random.key(1)

    def noisy(values, key):
        return {"sum": values.used + jax.random.bits(key, (3,)) % 7}

    arguments = pair(np.int8([1, 2]), np.uint32([1, 2, 3]))
    (result,) = local.compile(exported(noisy, arguments, key))(*arguments, jax.random.key_data(key))
    np.testing.assert_array_equal(result, noisy(arguments, key)["sum"])


@pytest.mark.parametrize("shape", ["3, 3", "n, n"])
def test_of_several_platforms_cuda_is_taken(local, shape):
    matrix = W @ W.T + np.eye(3, dtype=np.float32)
    export = exported(jnp.linalg.cholesky, symbolic(shape), platforms=("cpu", "cuda"))
    (factor,) = local.compile(export, sizes="n=3" if "n" in shape else "")(matrix)
    np.testing.assert_allclose(factor, np.linalg.cholesky(matrix), atol=1e-5)
    np.testing.assert_array_equal(hlod.jit(export.call, local)(matrix), factor)
    assert "several platforms" in fault_of(local, export.mlir_module()).message


def pairs(x, bias):
    return x + bias, x.reshape(-1, 2).sum(0) / x.shape[0]


def test_symbolic_sizes(local):
    export = exported(pairs, symbolic("2*b, 3"), W[0], donate_argnums=0)
    for source, sizes in [(export, {"b": 2}), (export.mlir_module(), "arg0.0=4")]:
        for found, expected in zip(local.compile(source, sizes=sizes)(X, W[0]), pairs(X, W[0]), strict=True):
            np.testing.assert_allclose(found, expected, rtol=1e-6)
        assert "input_output_alias" in local.lower(source, "hlo", sizes=sizes)
    assert "sizes=b=8. The module takes f32[2*b,3]" in fault_of(local, export).message
    assert "no symbolic size c; its own are b" in fault_of(local, export, sizes="b=1,c=1").message
    assert "Expected value >= 1" in fault_of(local, export, sizes="b=0").message
    assert fault_of(local, export.mlir_module(), sizes="arg0.0=5").line
    assert "b is over the limit" in fault_of(local, export, sizes={"b": 2**32 + 2}).message
    assert "must be from 0 to" in fault_of(local, export, sizes={"b": 2**30}).message
    assert "all its sizes are fixed" in fault_of(local, SOFTMAX, sizes="b=1").message
    for sizes in ("b", "b=-1", "b=1,b=2", {"b": 1.5}):
        with pytest.raises(hlod.InvalidRequest, match="sizes: give each name once"):
            local.compile(export, sizes=sizes)


@pytest.mark.parametrize("platform", ["cpu", "cuda"])
def test_jit_gives_an_export_the_sizes_of_its_arguments(local, platform):
    call = hlod.jit(exported(pairs, symbolic("2*b, 3"), W[0], platforms=[platform]).call, local)
    for x in (X, X[:2]):
        np.testing.assert_allclose(call(x, W[0])[1], pairs(x, W[0])[1], rtol=1e-6)


@pytest.mark.parametrize("location", ["", 'loc("f(x)"("model.py":70:1))'])
@pytest.mark.parametrize(
    ("op", "words"),
    [
        ("stablehlo.frobnicate %0 : tensor<4xf32>", "unknown"),  # MLIR's parser finds it
        ("stablehlo.reverse %0, dims = [3] : tensor<4xf32>", "dimensions"),  # its verifier
        ("math.tanh %0 : tensor<4xf32>", "not an op of StableHLO"),
        ("arith.addf %0, %0 : tensor<4xf32>", "arith.addf"),  # the conversion to HLO
        ("stablehlo.custom_call @mine(%0) : (tensor<4xf32>) -> tensor<4xf32>", "'mine' is not supported"),  # hlod
    ],
)
def test_a_fault_points_into_the_callers_file(local, location, op, words):
    fault = fault_of(local, FAULTY.replace("LOC", location).replace("OP", op))
    assert (fault.line, fault.column) == (4, 10) and words in fault.message and "<op>" not in fault.message
    if "mine" in op:
        assert fault.message.endswith("(from model.py:70)") == bool(location)


def test_a_fault_in_a_binary_file_names_the_line_of_python(local):
    def factor(x):
        return jax.lax.linalg.cholesky(x)

    proto = jax.jit(factor).lower(W).compiler_ir("hlo").as_serialized_hlo_module_proto()
    for source in (exported(factor, W, platforms=["cpu"]), proto):
        fault = fault_of(local, source)
        assert fault.line is None and fault.message.endswith(f"{__file__}:{factor.__code__.co_firstlineno + 1})")


def test_a_file_that_a_location_names_is_never_quoted(local):
    Path("private.txt").write_text("the server's own words\n")
    source = FAULTY.replace("LOC", f'loc("{Path("private.txt").resolve()}":1:1)')
    assert "own words" not in fault_of(local, source.replace("OP", "arith.addf %0, %0 : tensor<4xf32>")).message


def test_weights_may_be_resources(local):
    source = """func.func @forward() -> tensor<2xf32> {
      %0 = stablehlo.constant dense_resource<torch_tensor_2_torch.float32> : tensor<2xf32>
      return %0 : tensor<2xf32> }"""
    values = '{-# dialect_resources: { builtin: { torch_tensor_2_torch.float32: "0x040000000000803F00000040" } } #-}'
    assert local.compile(f"{source}\n{values}")()[0].tolist() == [1, 2]
    assert (fault := fault_of(local, source)).line == 2 and "left out" in fault.message


def test_the_numbers_of_devices_survive(local):
    main = "func.func @main() -> tensor<ui32> { %id = stablehlo.replica_id : tensor<ui32> return %id : tensor<ui32> }"
    assert "replica_count=2" in local.lower(f"module attributes {{mhlo.num_replicas = 2 : i32}} {{{main}}}", "hlo")
    (warning,) = local.compile(f"module attributes {{mhlo.num_partitions = 4 : i32}} {{{main}}}").warnings
    assert "num_partitions=4" in warning.message and warning.line is None


def test_entry_chooses_a_function(local):
    body = "(%x: tensor<f32>) -> tensor<f32> { %y = OP return %y : tensor<f32> }"
    ops = {"main": "stablehlo.negate %x : tensor<f32>", "other": "func.call @main(%x) : (tensor<f32>) -> tensor<f32>"}
    source = "\n".join(f"func.func @{name}{body.replace('OP', op)}" for name, op in ops.items())
    assert local.compile(source, entry="other")(np.float32(2))[0] == -2
    assert "one of: main, other" in fault_of(local, source, entry="third").message


def test_what_is_damaged_or_misnamed_is_refused(local, files):
    for name in ("text", "bytecode", "portable", "export", "module proto", "proto"):
        with pytest.raises((hlod.InvalidModule, hlod.InvalidRequest)):
            local.compile(files[name][: len(files[name]) // 2])
    for language, name in [("stablehlo", "export"), ("stablehlo", "hlo"), ("proto", "text"), ("jax_export", "proto")]:
        assert fault_of(local, files[name], language=language)
    assert "nesting is deeper" in fault_of(local, "module { " * 100_000).message
    assert "language=lmhlo" in fault_of(local, local.lower(SOFTMAX, "lmhlo")).message
    assert local.compile(doubling("f32[2]") + "// \x1b").name == "m"


def test_a_crash_of_jaxlib_refuses_only_that_source(local, files, monkeypatch):
    process = converter._running()
    with monkeypatch.context() as patch:
        patch.setattr(converter, "_running", lambda: os.kill(process.pid, signal.SIGSEGV) or process)
        assert "jaxlib crashed" in fault_of(local, files["text"]).message
    assert frontends.translate("proto", frontends.Request(files["proto"])).text.startswith("HloModule jit_step")


def test_without_the_extra_the_error_says_what_to_install(local, files, monkeypatch):
    monkeypatch.setitem(sys.modules, "flatbuffers", None)
    assert "needs flatbuffers" in (message := fault_of(local, files["export"]).message) and "[stablehlo]" in message


def test_hlo_text_and_bundles_need_no_jaxlib():
    program = f"""
import pathlib, sys, hlod
from hlod_compiler.frontends import converter
hlod.Client().compile(pathlib.Path({str(SOFTMAX)!r})).save("m.hlod")
hlod.load("m.hlod").run("random")
assert "jaxlib" not in sys.modules and converter._process is None"""
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize(
    ("name", "callback"),
    [
        ("jax.debug.print", lambda x: jax.debug.print("{}", x, ordered=True) or x),
        ("jax.debug.callback", lambda x: jax.debug.callback(print, x) or x),
        ("jax.pure_callback", lambda x: jax.pure_callback(np.sin, x, x)),
        ("io_callback", lambda x: io_callback(np.sin, x, x)),
    ],
)
def test_jit_refuses_a_callback_however_deep_it_is(local, name, callback):
    def looped(x):
        return jax.lax.fori_loop(0, 2, lambda i, x: jax.lax.cond(i > 0, jax.jit(callback), jnp.sin, x), x)

    with pytest.raises(hlod.InvalidModule, match=rf"^{name} at .*test_front_ends.py:\d+.* calls back into Python"):
        hlod.jit(looped, local)(X)
