"""`hlod compile`: what it imports, how it reads its arguments, and what it does with many files."""

import gzip
import json
import os
import re
import signal
import socket
import subprocess
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import typer

import hlod
from hlod import _options
from hlod.cli import app, compile_arguments, compilers
from hlod_schemas.executables import CompileOptions, Executable
from hlod_schemas.problems import MEDIA_TYPE, ErrorCode
from tests.front.helpers import FAULTY, SOFTMAX, TWO_PRODUCTS, doubling
from tests.front.test_cli import answer, command, imported_by, shown_on_a_terminal
from tests.service.processes import LOOPBACK, PATIENCE, free_port

HEAVY = {"numpy", "ml_dtypes", "pydantic", "pydantic_settings", "safetensors", "typer", "hlod_runtime", "hlod_store"}
WITH_A_WARNING = TWO_PRODUCTS.replace("products", "products, num_partitions=8").replace("net.py", "n\u00e9t.py")


def write(**texts):
    for name, text in texts.items():
        Path(f"{name}.hlo").write_text(text)
    return [f"{name}.hlo" for name in texts]


def test_a_build_through_a_service_imports_nothing_heavy(service, monkeypatch):
    monkeypatch.setenv("HLOD_SERVER", service.url)
    Path("m.hlo.gz").write_bytes(gzip.compress(WITH_A_WARNING.encode()))
    flags = ["--target", "sm_90", "--precision=highest", "--elided-constants", "parameters", "--timeout", "60"]
    assert not imported_by("compile", "m.hlo.gz", *flags, "-o", "m.hlod") & HEAVY
    assert not imported_by("compile", "m.hlo.gz", SOFTMAX, *flags, "-o", "out/", "--json") & HEAVY
    monkeypatch.setenv("PYTHONPROFILEIMPORTTIME", "1")
    shown = shown_on_a_terminal("compile", "m.hlo.gz", *flags).decode()
    assert "from the cache" in shown
    assert {"httpx"} == set(re.findall(r"\| +(\w+)", shown)) & (HEAVY | {"httpx"})


def test_the_command_gives_what_the_client_gives(service):
    printed = answer("compile", *write(m=WITH_A_WARNING), "--server", service.url)
    with hlod.Client(service.url) as client:
        (executable := client.compile(WITH_A_WARNING)).save("saved.hlod")
    assert json.dumps(printed | {"cached": True}) == json.dumps(executable.model_dump(mode="json"))
    assert Path("m.hlod").read_bytes() == Path("saved.hlod").read_bytes()
    with zipfile.ZipFile("m.hlod") as bundle:
        assert bundle.read("source.json").decode() == executable.source_notes().model_dump_json()


def test_json_has_every_field_though_an_earlier_service_sends_fewer(service):
    printed = answer("compile", SOFTMAX, "--server", service.url)
    first_release = {"devices"} | {name for name, field in Executable.model_fields.items() if field.is_required()}
    sent = json.dumps({name: printed[name] for name in first_release}).encode()
    assert compilers._executable_of(sent) == Executable.model_validate_json(sent).model_dump(mode="json")


@pytest.fixture
def by_typer(monkeypatch):
    """Gives the arguments that Typer reads from a command line, or None if it refuses them."""
    read = []
    monkeypatch.setattr("hlod.cli.compiling.compile_files", read.append)

    def parse(words):
        with pytest.raises(SystemExit):
            app(["compile", *words])
        return read.pop() if read else None

    return parse


def test_every_flag_is_read_as_typer_reads_it(by_typer, monkeypatch):
    lines = [["a"], ["-", "b", "--output=x=y", "c"], ["a", "-o=x", "-j4"], ["a", "--entry", "--json", "-o", "-"]]
    lines += [["a", "--target", "host", "--target=auto", "--timeout", "1.5"], ["--no-optimize", "a", "--optimize"]]
    for flag in typer.main.get_command(app).commands["compile"].params[1:]:
        lines += [["a", name, *([] if flag.is_flag else ["3"])] for name in (*flag.opts, *flag.secondary_opts)]
    for words in lines:
        assert compile_arguments.parse(words, os.environ) == by_typer(words) is not None, words
    for server, retries in [("there", "2"), ("", "")]:
        monkeypatch.setenv("HLOD_SERVER", server)
        monkeypatch.setenv("HLOD_RETRIES", retries)
        for words in (["a"], ["a", "--server=here", "--retries=0"]):
            assert compile_arguments.parse(words, os.environ) == by_typer(words) is not None


@pytest.mark.parametrize(
    "line", ["", "a -h", "a --tar host", "a --json=1", "a -o", "a -j0", "a --retries -1", "a --timeout soon", "-- -a"]
)
def test_any_other_command_line_is_left_to_typer(line):
    assert compile_arguments.parse(line.split(), {}) is None


def test_a_bad_option_is_refused_once_and_before_any_request():
    assert CompileOptions(**_options.DEFAULTS) == CompileOptions()
    assert _options.DEFAULTS.keys() == CompileOptions.model_fields.keys() == _options.Options.__annotations__.keys()
    bad = {"target": "h100", "language": "c", "sizes": "b", "entry": "x" * 1025, "precision": "low", "timeout": "0"}
    for name, value in (bad | {"elided_constants": "zeros"}).items():
        flags = [f"--{name.replace('_', '-')}", value, "--server", f"{LOOPBACK}:{free_port()}", "-o", "out"]
        (line,) = command("compile", "a.hlo", "b.hlo", *flags, code=2).stderr.splitlines()
        assert line.startswith(f"hlod: error: {name}: ")
    assert not os.listdir()


def test_bad_files_do_not_stop_the_others(url):
    files = write(bad=FAULTY, first=doubling("f32[2]", "first"), warned=WITH_A_WARNING)
    arguments = ["compile", *files, *(["--server", url] if url else [])]
    lines = command(*arguments, "./first.hlo", "-o", "out/deep", code=1).stderr.splitlines()
    assert sorted(os.listdir("out/deep")) == ["first.hlod", "warned.hlod"]
    assert lines[lines.index("    4 |   y = f32[5] negate(x)") - 1].startswith("bad.hlo:4:3: error: ")
    assert sum(line.startswith("warned.hlo:1:") and "warning:" in line for line in lines) == 1

    bad, first, warned, missing = answer(*arguments, "missing.hlo", code=2)["items"]
    assert (bad["file"], bad["error"]["diagnostics"][0]["line"]) == ("bad.hlo", 4)
    assert (first["output"], first["executable"]["id"]) == ("first.hlod", hlod.load("first.hlod").id)
    assert len(warned["executable"]["warnings"]) == 1
    assert missing["error"]["detail"] == "missing.hlo: No such file or directory"

    command(*arguments[:1], *arguments[3:], "-o", "alone.hlod")
    assert Path("alone.hlod").read_bytes() == Path("out/deep/warned.hlod").read_bytes()


def test_a_slash_makes_a_folder_for_one_file_and_a_failed_write_spares_the_rest(service):
    files = write(a=doubling("f32[2]"), b=doubling("f32[2]"))
    (item,) = answer("compile", "a.hlo", "-o", "one/", "--server", service.url)["items"]
    assert (item["output"], os.listdir("one")) == ("one/a.hlod", ["a.hlod"])
    Path("a.hlod").mkdir()
    assert "a.hlod: Is a directory" in command("compile", *files, "--server", service.url, code=2).stderr
    assert hlod.load("b.hlod").id == item["executable"]["id"]


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("a.hlo b.hlo sub/a.hlo.gz -o out", "a.hlo and sub/a.hlo.gz would both be written to out/a.hlod"),
        ("a.hlo b.hlod", "would replace b.hlod"),
        ("a.hlo - -o out", "standard input"),
        ("a.hlo b.hlo -o -", "must name a folder"),
        ("a.hlo b.hlo -o both.hlod", "must name a folder"),
        ("a.hlo b.hlo -o a.hlo", "must name a folder"),
    ],
)
def test_outputs_that_would_lose_a_file_are_refused_before_anything_is_written(line, complaint):
    files = write(a=doubling("f32[2]"), b=doubling("f32[3]"))
    assert complaint in command("compile", *line.split(), code=2).stderr
    assert sorted(os.listdir()) == files


def test_a_service_that_takes_no_file_is_reported_once(locked_service, pauses):
    files = write(**{f"m{number}": "text" for number in range(20)})
    away = ["compile", *files, "--server", f"{LOOPBACK}:{free_port()}", "--retries=1", "-j1"]
    (line,) = command(*away, code=3).stderr.splitlines()
    assert (line.startswith("hlod: error: cannot reach"), len(pauses)) == (True, 1)
    assert [item["error"]["type"] for item in answer(*away, code=3)["items"]] == ["urn:hlod:problem:unreachable"] * 20
    assert command("compile", *files, "--server", locked_service.url, code=4).stderr.count("HLOD_API_KEY") == 1


@pytest.fixture
def refusing():
    """Gives the URL of a server that answers two requests at a time, with the error that each module's text names."""
    together = threading.Barrier(2, timeout=PATIENCE)

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            name = self.rfile.read(int(self.headers["content-length"])).decode()
            together.wait()
            problem = ErrorCode[name].problem("no") if name in ErrorCode.__members__ else None
            self.send_response(problem.status if problem else 200)
            self.send_header("Content-Type", MEDIA_TYPE if problem else "application/json")
            self.end_headers()
            self.wfile.write(problem.model_dump_json().encode() if problem else b"{}")

    with ThreadingHTTPServer((LOOPBACK, 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield f"{LOOPBACK}:{server.server_port}"
        server.shutdown()


@pytest.mark.parametrize(
    ("a", "b", "code"),
    [("QUEUE_FULL", "not hlod", 3), ("QUEUE_FULL", "INVALID_MODULE", 1), ("INTERNAL", "TOO_LARGE", 5)],
)
def test_files_go_at_the_same_time_and_the_exit_code_sums_them_up(refusing, a, b, code):
    errors = command("compile", *write(a=a, b=b), "--server", refusing, "--retries=0", code=code).stderr
    assert "a.hlo: error: no" in errors and "b.hlo: error: " in errors


def test_an_interrupt_does_not_wait_for_the_service():
    with socket.create_server((LOOPBACK, 0)) as silent:
        silent.settimeout(PATIENCE)
        arguments = ["hlod", "compile", *write(a="a", b="b"), "--server", f"{LOOPBACK}:{silent.getsockname()[1]}"]
        handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
        process = subprocess.Popen(arguments, stderr=subprocess.PIPE)
        signal.signal(signal.SIGINT, handler)
        with process, silent.accept()[0], silent.accept()[0]:
            process.send_signal(signal.SIGINT)
            assert (process.communicate(timeout=PATIENCE)[1], process.returncode) == (b"", 130)


def test_a_closed_pipe_ends_the_command_quietly(service):
    reader, writer = os.pipe()
    os.close(reader)
    arguments = ["hlod", "compile", SOFTMAX, "-o", "-", "--server", service.url]
    done = subprocess.run(arguments, stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (done.returncode, done.stderr) == (1, b"")
