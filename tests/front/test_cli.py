import gzip
import json
import os
import pty
import subprocess
import sys
from pathlib import Path
from typing import get_args

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from typer.testing import CliRunner

import hlod
from hlod.cli import app
from hlod_schemas.executables import Stage, Target
from tests.front.helpers import CONV, FAULTY, SOFTMAX, SOFTMAX_OF_X, TWO_PRODUCTS, X, doubling, module
from tests.service import programs
from tests.service.processes import LOOPBACK, free_port


def command(*arguments, stdin=None, code=0):
    result = CliRunner().invoke(app, [str(each) for each in arguments], input=stdin, catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result


def answer(*arguments, **more):
    return json.loads(command(*arguments, "--json", **more).stdout)


@pytest.fixture
def anywhere(url, monkeypatch):
    if url:
        monkeypatch.setenv("HLOD_SERVER", url)


def test_compile_is_quiet_and_names_the_bundle_after_the_module(anywhere):
    Path("model.hlo.gz").write_bytes(gzip.compress(SOFTMAX.read_bytes()))
    assert command("compile", "model.hlo.gz", "--target", "sm_80").output == ""
    again = answer("compile", "-", "--target", "sm_80", "-o", "other.hlod", stdin=SOFTMAX.read_text())
    assert (again["id"], again["cached"]) == (hlod.load("model.hlod").id, True)
    assert command("compile", SOFTMAX, "--target", "sm_80", "-o", "-").stdout_bytes == Path("other.hlod").read_bytes()


def test_lower_takes_the_compilers_flags(anywhere):
    assert ".target sm_90" in command("lower", SOFTMAX, "--stage", "ptx").stdout
    command("lower", SOFTMAX, "--stage", "lmhlo", "--no-optimize", "-o", "m.mlir")
    assert "lmhlo.exponential" in Path("m.mlir").read_text()
    assert "gpu.func" in answer("lower", "m.mlir", "--language", "lmhlo", "--stage", "gpu")["text"]


def test_run_reads_and_writes_safetensors(anywhere):
    save_file({"0": X}, "in.safetensors")
    assert command("run", SOFTMAX, "--inputs", "in.safetensors", "-o", "out.safetensors").output == ""
    np.testing.assert_allclose(load_file("out.safetensors")["0"], SOFTMAX_OF_X, rtol=1e-6)
    result = answer("run", SOFTMAX, "--inputs", "in.safetensors", "--emulate", "--profile")
    np.testing.assert_allclose(result["outputs"][0]["values"], SOFTMAX_OF_X, rtol=1e-6)
    assert result["device"] == "emulator"
    assert result["executable"]["kernels"][0]["name"] in result["kernel_ms"]


def test_run_prints_results():
    constant = module("ROOT c = bf16[2] constant({1.5, 2})")
    assert command("run", "-", stdin=constant).stdout == "0: bf16[2]\n[1.5 2]\n"


def test_a_fault_shows_its_line_and_a_caret(anywhere):
    Path("bad.hlo").write_text(FAULTY)
    first, line, caret, second, *_ = command("compile", "bad.hlo", code=1).stderr.splitlines()
    assert first.startswith("bad.hlo:4:3: error: ")
    assert (line, caret) == ("    4 |   y = f32[5] negate(x)", "      |   ^")
    assert second.startswith("bad.hlo:5:")
    assert answer("compile", "bad.hlo", code=1)["diagnostics"][0]["instruction"] == "y"


def test_a_long_line_is_cut_about_the_fault_and_cannot_steer_the_terminal():
    text = module(f"/* {'remark ' * 900}*/ ROOT oops = f32[] frobnicate() // \x1b]0;title\x07")
    _, line, caret = command("lower", "-", "--stage", "hlo", stdin=text, code=1).stderr.splitlines()
    assert len(line) < 200
    assert line[caret.index("^") :].startswith("oops")
    assert "\x1b" not in line


def test_a_failure_leaves_the_old_output_and_nothing_else(monkeypatch):
    Path("out").mkdir()
    Path("out/m.hlod").write_text("old")
    command("compile", "-", "-o", "out/m.hlod", stdin=FAULTY, code=1)
    command("compile", SOFTMAX, "-o", os.devnull)

    def half_written(path, data):
        with open(path, "wb") as file:
            file.write(data[:10])
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", half_written)
    assert "out/m.hlod: No space left" in command("compile", SOFTMAX, "-o", "out/m.hlod", code=2).stderr
    assert [(path.name, path.read_text()) for path in Path("out").iterdir()] == [("m.hlod", "old")]


@pytest.mark.parametrize(
    ("code", "arguments", "complaint"),
    [
        (1, ["run", SOFTMAX, "--inputs", "wrong.safetensors"], "must be f32[2,4]"),
        (1, ["run", SOFTMAX, "--inputs", "named.safetensors"], "named by its position"),
        (1, ["run", SOFTMAX, "--inputs", SOFTMAX], "not a valid safetensors file"),
        (1, ["inspect", SOFTMAX], "not an hlod bundle"),
        (1, ["compile", "binary.pb"], "binary.pb:1:"),
        (2, ["compile", "missing.hlo"], "missing.hlo: No such file"),
        (2, ["compile", "cut.gz"], "cut.gz: "),
        (2, ["compile", SOFTMAX, "-o", "no/such/folder"], "no/such/folder: No such file"),
        (2, ["compile", "binary.pb", "-o", "./binary.pb"], "would replace"),
        (2, ["lower", "binary.pb", "--stage", "hlo", "-o", "binary.pb"], "would replace"),
        (2, ["run", "binary.pb", "-o", "binary.pb"], "would replace"),
        (2, ["compile", "loop"], "loop: Too many levels"),
        (2, ["compile", SOFTMAX, "--server", f"{LOOPBACK}/\udcff"], "URL must be like"),
        (2, ["compile", "-"], "-o"),
        (2, ["compile", SOFTMAX, "--target", "h100"], "sm_90"),
        (2, ["run", SOFTMAX], "takes f32[2,4]"),
        (2, ["plans", "import", SOFTMAX], "not JSON"),
        (4, ["run", SOFTMAX, "--inputs", "random", "--target", "sm_90"], "sm_90"),
    ],
)
def test_exit_codes_tell_faults_apart(code, arguments, complaint):
    save_file({"0": X.T.copy()}, "wrong.safetensors")
    save_file({"unknown": X}, "named.safetensors")
    Path("binary.pb").write_bytes(b"\x08\xff\xfe")
    Path("cut.gz").write_bytes(gzip.compress(SOFTMAX.read_bytes())[:40])
    Path("loop").symlink_to("loop")
    result = command(*arguments, code=code)
    assert complaint in result.stderr
    assert result.stdout == ""


def test_settings_are_taken_as_people_write_them(monkeypatch, tmp_path):
    for name, value in {"HOME": str(tmp_path), "HLOD_DATA": "~/kept", "HLOD_LOG_LEVEL": "INFO"}.items():
        monkeypatch.setenv(name, value)
    assert answer("plans", "list") == {"items": []}
    assert os.listdir() == ["kept"]


def test_an_unreachable_service_and_a_missing_key_have_their_own_codes(locked_service, pauses):
    away = ["compile", SOFTMAX, "--server", f"{LOOPBACK}:{free_port()}", "--retries", 2]
    assert "cannot reach" in command(*away, code=3).stderr
    assert len(pauses) == 2
    assert answer(*away, code=3)["type"].endswith("unreachable")
    assert "HLOD_API_KEY" in command("compile", SOFTMAX, "--server", locked_service.url, code=4).stderr


def test_inspect_describes_a_bundle_and_explains_a_miss():
    compiled = answer("compile", CONV, "--target", "sm_90", "-o", "a.hlod")
    shown = command("inspect", "a.hlod").stdout
    assert all(text in shown for text in (compiled["id"], "f32[3,3,8,16]", "forward", compiled["key"]["module"]))
    assert answer("inspect", "a.hlod")["convolutions"] == compiled["convolutions"]
    command("compile", CONV, "--target", "sm_90", "--precision", "highest", "-o", "b.hlod")
    assert answer("inspect", "a.hlod", "--against", "b.hlod") == {"precision": ["default", "highest"]}
    assert "equal" in command("inspect", "a.hlod", "--against", "a.hlod").stdout


def test_a_bundles_options_cannot_be_changed():
    command("compile", SOFTMAX, "--target", "sm_90")
    command("run", "softmax.hlod", "--inputs", "random", "--target", "sm_90", "--emulate")
    assert "target=sm_90" in command("run", "softmax.hlod", "--inputs", "random", "--target", "host", code=2).stderr


def test_a_bad_setting_or_store_is_named(monkeypatch):
    command("compile", SOFTMAX)
    for variable, value, code in [("DEVICE", "tpu", 2), ("DATA", "softmax.hlod/x", 3)]:
        with monkeypatch.context() as patch:
            patch.setenv(f"HLOD_{variable}", value)
            for file in (SOFTMAX, "softmax.hlod"):
                assert f"HLOD_{variable}" in command("run", file, "--inputs", "random", code=code).stderr


def test_plans_move_from_a_bundles_run_to_a_service(service):
    command("compile", CONV, "--target", "host", "--precision", "highest")
    command("run", "conv.hlod", "--inputs", "random")
    (plan,) = answer("plans", "list")["items"]
    assert plan["key"] in command("plans", "list").stdout.splitlines()[1]
    assert answer("plans", "list", "--device", "abacus") == {"items": []}
    exported = command("plans", "export").stdout
    assert answer("plans", "import", "--server", service.url, stdin=exported)["imported"] == 1
    assert service.http.get(f"/v1/plans/{plan['key']}").json() == plan


def test_plans_of_every_kind_are_listed_exported_and_imported():
    Path("all.json").write_text(json.dumps({"items": [programs.plan(), programs.gemm_plan(), programs.kernel_plan()]}))
    assert answer("plans", "import", "all.json")["added"] == 3
    assert len(answer("plans", "list")["items"]) == len(answer("plans", "list", "--kind", "gemm")["items"]) == 1
    shown = " ".join(command("plans", "list", "--kind", "all").stdout.split())
    assert "gemm bf16[8,2] bf16[2,4] -> f32[8,4] NN ld=8,2,8" in shown and "threads=128,lanes=4" in shown
    backup = command("plans", "export", "--kind", "all").stdout
    assert answer("plans", "import", "--keep", "faster", stdin=backup) == {
        "imported": 0,
        "added": 0,
        "replaced": 0,
        "kept": 3,
    }
    assert "kind: " in command("plans", "list", "--kind", "fft", code=2).output


def test_a_plan_for_attention_is_listed_with_its_masks():
    Path("plans.json").write_text(json.dumps({"items": [programs.attention_plan()]}))
    assert answer("plans", "import", "plans.json")["added"] == 1
    shown = " ".join(command("plans", "list", "--kind", "attention").stdout.split())
    assert "attention+causal q=bf16[1,2,40,32] k=bf16[1,2,40,32] v=bf16[1,2,40,32] sm_90 777777777777" in shown


def test_autotune_with_no_device_warns_and_inspect_lists_the_problems():
    Path("m.hlo").write_text(programs.product_and_softmax())
    assert "warning: nothing was tuned" in command("compile", "m.hlo", "--target", "sm_90", "--autotune").stderr
    rows = [line.split()[:1] for line in command("inspect", "m.hlod").stdout.splitlines()]
    assert ["gemm,tf32"] in rows and ["kernel,reduce"] in rows
    assert "only those for host" in command("compile", CONV, "--target", "sm_90", "--autotune", code=4).output


def test_doctor_says_what_it_found_and_fails_only_for_what_is_broken(service):
    found = answer("doctor", "--server", service.url)
    assert {"driver", "GPU", "cuDNN", "Redis"} <= set(found)
    assert (found["compiler"]["state"], found["service"]["found"]) == ("ok", "workers: 1 for host")
    assert all(finding["advice"] for finding in found.values() if finding["state"] != "ok")
    lines = command("doctor", "--redis", f"redis://:secret@{LOOPBACK}:{free_port()}", code=1).stdout
    assert ["Redis", "broken"] in [line.split()[:2] for line in lines.splitlines()]
    assert "secret" not in lines + command("doctor", "--redis", f"redis://:secret/2@{LOOPBACK}:1", code=1).stdout


def test_help_lists_the_targets_and_stages_that_the_api_has():
    shown = command("lower", "--help").stdout
    assert all(name in shown for name in (*get_args(Target), *get_args(Stage)))


def imported_by(*arguments):
    run = subprocess.run([sys.executable, "-X", "importtime", "-m", "hlod", *arguments], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr[-2000:]
    return {line.rpartition("|")[2].strip().partition(".")[0] for line in run.stderr.splitlines()}


def test_commands_import_only_what_they_need(service):
    heavy = {"hlod_compiler", "hlod_runtime", "llvmlite", "fastapi", "jax"}
    assert not imported_by("--help") & {*heavy, "numpy", "pydantic"}
    assert not imported_by("compile", SOFTMAX, "--target", "host", "--server", service.url) & heavy
    away = f"{LOOPBACK}:{free_port()}"  # a bundle needs no service
    running = imported_by("run", "softmax.hlod", "--inputs", "random", "--server", away)
    assert "hlod_runtime" in running
    assert not running & {"hlod_compiler", "fastapi"}


def shown_on_a_terminal(*arguments):
    screen, terminal = pty.openpty()
    with subprocess.Popen(["hlod", *arguments], stderr=terminal, env=os.environ | {"TERM": "xterm"}) as process:
        os.close(terminal)
        seen = b""
        with pytest.raises(OSError, match="Input/output"):  # which is how a terminal ends
            while True:
                seen += os.read(screen, 4096)
    os.close(screen)
    assert process.returncode == 0
    return seen


def test_a_terminal_sees_progress_and_a_summary(service):
    Path("shown.hlo").write_text(doubling("f32[11]", name="shown"))
    seen = shown_on_a_terminal("compile", "shown.hlo", "--server", service.url)
    assert b"shown.hlo: " in seen
    assert b"shown.hlod: host, 1 kernel, 0 library calls, compiled in" in seen
    seen = shown_on_a_terminal("compile", "shown.hlo", SOFTMAX, "--server", service.url)
    assert b"hlod: 1 of 2 done" in seen
    assert b"shown.hlod: host, 1 kernel, 0 library calls, from the cache" in seen


def test_inspect_lists_the_buffers_at_the_peak_with_this_files_lines(anywhere):
    """The two files give one executable, and neither may see the other's names."""
    Path("a.hlo").write_text(TWO_PRODUCTS)
    Path("b.hlo").write_text("\n\n" + TWO_PRODUCTS.replace("wide", "hidden").replace("net.py", "other.py"))
    for _ in range(2):
        first, second = answer("compile", "a.hlo"), answer("compile", "b.hlo")
        assert first["id"] == second["id"]
        for bundle, row in (("a.hlod", "5 wide net.py:7"), ("b.hlod", "7 hidden other.py:7")):
            rows = [" ".join(line.split()) for line in command("inspect", bundle).stdout.splitlines()]
            assert f"f32[64,512] 131072 __cublas$gemm {row}" in rows
    with hlod.Client() as client:
        (stored,) = hlod.load(client.compile(TWO_PRODUCTS).bundle()).peak.largest
    assert (stored.nbytes, stored.line, stored.instruction, stored.source) == (131072, None, None, None)


def test_a_dump_compiles_with_a_warning_and_takes_its_constants_as_inputs(anywhere):
    text = module("c = f32[3] constant({...})", "x = f32[3] parameter(0)", "ROOT y = f32[3] subtract(x, c)", name="m")
    Path("dump.hlo").write_text(text.replace("HloModule m", "HloModule m, num_partitions=8"))
    refusal = command("compile", "dump.hlo", code=1).stderr
    assert "elided_constants=parameters" in refusal
    assert "XLA_FLAGS=--xla_dump_large_constants=true" in refusal
    warning = command("compile", "dump.hlo", "--elided-constants", "parameters").stderr
    assert warning.startswith("dump.hlo:1:29: warning: the module says num_partitions=8")
    loaded = hlod.load("dump.hlod")
    assert (len(loaded.warnings), loaded.options.elided_constants) == (1, "parameters")
    assert loaded(np.float32([5, 6, 7]), np.float32([1, 1, 2]))[0].tolist() == [4, 5, 5]
    Path("plain.hlo").write_text(text)
    plain = answer("compile", "plain.hlo", "--elided-constants", "parameters")
    assert (plain["id"], plain["warnings"]) == (loaded.id, [])
