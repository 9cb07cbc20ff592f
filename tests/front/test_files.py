"""The files that people give the commands, rightly or by mistake."""

import gzip
import io
import json
import pickle
import platform
import zipfile
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import hlod
from hlod._files import decompressed
from hlod_compiler.backends import driver, x86
from hlod_schemas.tensors import tensor_ref
from hlod_schemas.text import with_line_feeds
from hlod_worker.compiling import compiler_for
from tests.front.helpers import FAULTY, SOFTMAX, doubling, module
from tests.front.test_cli import answer, command

A, B = np.arange(6, dtype=np.float32).reshape(2, 3), np.ones((2, 3), np.float32)
DIFFERENCE = module("a = f32[2,3] parameter(0)", "b = f32[2,3] parameter(1)", "ROOT c = f32[2,3] subtract(a, b)")
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 12345\n"


def saved(save, *arrays, **named):
    save(file := io.BytesIO(), *arrays, **named)
    return file.getvalue()


def checkpoint():
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr("model/data.pkl", pickle.dumps({}))
    return file.getvalue()


def first_output(*files):
    return answer("run", "m.hlo", *(f"--inputs={file}" for file in files))["outputs"][0]["values"]


def test_numpys_files_are_inputs():
    Path("m.hlo").write_text(DIFFERENCE)
    np.save("a.npy", np.asfortranarray(A))
    np.save("b.npy", B.astype(">f4"))
    np.savez("plain.npz", A, B)
    np.savez_compressed("named.npz", b=B, a=A)
    for files in (["a.npy", "b.npy"], ["plain.npz"], ["named.npz"]):
        assert first_output(*files) == (A - B).tolist()
    assert "two tensors" in command("run", "m.hlo", "--inputs=a.npy", "--inputs=named.npz", code=1).stderr
    uploaded = json.loads(command("upload", "b.npy", "plain.npz").stdout)
    assert uploaded == {"b": tensor_ref(B), "arr_0": tensor_ref(A), "arr_1": tensor_ref(B)}

    Path("m.hlo").write_text(doubling("bf16[2,3]"))
    np.save("a.npy", A.astype(ml_dtypes.bfloat16))
    assert first_output("a.npy") == (2 * A).tolist()


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (LFS_POINTER, "git lfs pull"),
        (b"<!DOCTYPE html>\n<html>", "a web page"),
        (checkpoint(), "PyTorch checkpoint"),
        (pickle.dumps(A), "pickle"),
        (b"[1, 2, 3]", "JSON"),
        (b"", "empty"),
        (saved(np.save, A)[:-4], "cannot be read"),
        (saved(np.savez, A)[:-4], "cannot be read"),
        (saved(np.save, np.array([{}])), "cannot be read"),
        (saved(np.save, np.array(["text"])), "which hlod lacks"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_files_are_named(data, words):
    Path("file").write_bytes(data)
    assert words in command("run", SOFTMAX, "--inputs", "file", code=1).stderr
    assert words in command("upload", "file", code=2).stderr


@pytest.mark.parametrize("verb", ["compile", "run", "inspect"])
def test_a_pointer_or_an_array_in_place_of_a_program_is_named(verb):
    for data, words in [(LFS_POINTER, "Git LFS pointer"), (saved(np.savez, A), "NumPy .npz")]:
        Path("file").write_bytes(data)
        assert words in command(verb, "file", code=1).stderr


def test_lines_may_end_in_a_carriage_return_alone():
    reports = []
    for ending in ("\n", "\r", "\r\n"):
        Path("m.hlo").write_bytes(f"// a comment\n{FAULTY}".replace("\n", ending).encode())
        reports.append(command("compile", "m.hlo", code=1).stderr)
    assert reports[0].startswith("m.hlo:5:") and len(set(reports)) == 1
    for unchanged in (b'one\n"a\rb"\ntwo\n', b"\x08\r\r\r"):
        assert with_line_feeds(unchanged) == unchanged


def test_the_limits_on_size_hold_in_process(monkeypatch):
    monkeypatch.setenv("HLOD_MAX_TEXT_BYTES", "100")
    monkeypatch.setenv("HLOD_MAX_TENSOR_BYTES", "1MiB")
    for arguments in (["compile"], ["lower", "--stage=hlo"], ["run"]):
        assert "100 bytes (HLOD_MAX_TEXT_BYTES)" in command(*arguments, SOFTMAX, code=4).stderr
    Path("bomb.gz").write_bytes(gzip.compress(bytes(2 << 20)))
    assert "once unpacked" in command("compile", "bomb.gz", code=4).stderr
    monkeypatch.setenv("HLOD_PORT", "tcp://127.0.0.1:8470")
    assert decompressed(gzip.compress(b"text")) == b"text"


def test_a_damaged_index_is_named_and_left_alone():
    index = Path("store/v1/index.sqlite")
    index.parent.mkdir(parents=True)
    index.write_bytes(damaged := b"not a database" * 500)
    assert "index.sqlite in HLOD_DATA, is damaged" in command("compile", SOFTMAX, code=3).stderr
    assert index.read_bytes() == damaged


def test_a_cpu_that_is_not_x86_is_named_and_gets_no_x86_code(monkeypatch, request):
    def forget_cpu():
        for function in (x86.this_cpu, driver.versions, compiler_for):
            function.cache_clear()

    command("compile", SOFTMAX, "--target=host", "-o", "host.hlod")
    request.addfinalizer(forget_cpu)
    monkeypatch.setattr(platform, "machine", lambda: "aarch64")
    forget_cpu()
    assert driver.versions("host")["cpu"] == "aarch64"
    with hlod.Client() as client, pytest.raises(hlod.NoDevice, match="this one is aarch64"):
        client.compile(doubling("f32[3]"), target="host")
    assert "this one is aarch64" in command("run", "host.hlod", "--inputs=random", code=4).stderr
    command("compile", SOFTMAX, "--target=sm_90")
