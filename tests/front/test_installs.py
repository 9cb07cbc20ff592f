"""The smaller installations that the manual describes, each with every other package hidden."""

import re
import shlex
import subprocess
import sys
import tomllib
from functools import cache
from importlib import metadata

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import hlod
from tests.front.helpers import CONV, SOFTMAX
from tests.service.processes import LOOPBACK, ROOT, free_port

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]

PRELUDE = """
import contextlib, io, json, sys
sys.modules.update((name, None) for name in {hidden} if name not in sys.modules)
import hlod, hlod.cli

def command(*arguments):
    sys.argv = ["hlod", *arguments]
    with contextlib.redirect_stderr(io.StringIO()) as errors:
        try:
            hlod.cli.main()
        except SystemExit as end:
            return end.code, errors.getvalue()
    return 0, errors.getvalue()

def assert_doctor_finds_no_compiler():
    with contextlib.redirect_stdout(io.StringIO()) as output:
        code, _ = command("doctor", "--json")
    compiler = json.loads(output.getvalue())["compiler"]
    assert (code, compiler["state"]) == (0, "absent") and "not installed" in compiler["found"], output.getvalue()
"""


def documented(page):
    """Returns the requirements of each `pip install` in a page's code blocks, but for that of hlod itself."""
    lines = re.findall(r"^pip install (?!--no-deps)(.*)", (ROOT / page).read_text().replace("\\\n", ""), re.MULTILINE)
    return [shlex.split(line) for line in lines]


def with_dependencies(requirements):
    names, waiting = {"hlod"}, [*map(Requirement, requirements)]
    while waiting:
        each = waiting.pop()
        if canonicalize_name(each.name) not in names and (not each.marker or each.marker.evaluate({"extra": ""})):
            names.add(canonicalize_name(each.name))
            waiting += map(Requirement, metadata.requires(each.name) or ())
    return names


distributions_by_module = cache(metadata.packages_distributions)


def run_with_only(requirements, script):
    installed = with_dependencies(requirements)
    assert not installed & {"fastapi", "obstore", "redis"}
    owners = distributions_by_module().items()
    hidden = [module for module, names in owners if not installed & set(map(canonicalize_name, names))]
    done = subprocess.run(
        [sys.executable, "-c", PRELUDE.format(hidden=hidden) + script], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr


def test_the_lists_have_the_projects_own_requirements():
    (client,), (runtime, gpu, commands) = documented("docs/client.md"), documented("docs/runtime.md")
    assert {*client, *runtime, *commands} < set(PROJECT["dependencies"])
    assert gpu == PROJECT["optional-dependencies"]["cuda"]


def test_a_client_works_through_a_service_and_says_what_else_needs(service):
    script = f"""
import gzip, os, pathlib, numpy
module = pathlib.Path({str(SOFTMAX)!r})
numpy.save("x.npy", x := numpy.ones((2, 4), numpy.float32))
pathlib.Path("m.gz").write_bytes(gzip.compress(module.read_bytes()))
os.environ |= {{"HLOD_SERVER": {service.url!r}, "HLOD_MAX_TEXT_BYTES": "1MB"}}
for line in ("compile m.gz", "inspect m.hlod", "lower m.gz --stage hlo", "run m.gz --inputs x.npy", "upload x.npy",
             "plans list", "--help"):
    assert command(*line.split()) == (0, ""), line
with hlod.Client() as client, client.context() as context:
    assert numpy.allclose(context.run(client.compile(module), [client.upload(x)])[0], 0.25)

assert_doctor_finds_no_compiler()
del os.environ["HLOD_SERVER"]
for line in ("compile m.gz", "run m.hlod --inputs random", "serve", "worker", "doctor --check"):
    code, errors = command(*line.split())
    assert code == 2 and "without --no-deps" in errors and errors.count("\\n") == 1, (line, errors)
for use in (lambda client: client.compile(module), lambda client: client.context()):
    try:
        use(hlod.Client())
        sys.exit("a client worked with no service")
    except ModuleNotFoundError as error:
        assert "HLOD_SERVER" in error.__notes__[0]
"""
    run_with_only(*documented("docs/client.md"), script)


@pytest.fixture
def bundles(service):
    with hlod.Client(service.url) as client:
        client.compile(CONV, target="host").save("model.hlod")
        client.compile(SOFTMAX, target="sm_90").save("gpu.hlod")


def test_the_runtime_runs_bundles(bundles):
    example = re.search(r"```python\n(.*?)```", (ROOT / "docs/runtime.md").read_text(), re.DOTALL)[1]
    emulated = example.replace("model.hlod", "gpu.hlod").replace('open_device("host")', 'open_device("emulator")')
    refusal = 'code, errors = command("run", "model.hlod"); assert code == 2 and "without --no-deps" in errors, errors'
    run_with_only(documented("docs/runtime.md")[0], example + emulated + refusal)


def test_the_commands_and_load_run_bundles_with_no_redis(bundles):
    script = f"""
import numpy, os
for line in ("run model.hlod --inputs random", "run gpu.hlod --inputs random --emulate", "inspect gpu.hlod",
             "plans list"):
    assert command(*line.split()) == (0, ""), line
softmax, x = hlod.load("gpu.hlod"), numpy.ones((2, 4), numpy.float32)
assert numpy.allclose(softmax.run([x], emulate=True).outputs[0], 0.25)
with softmax.context(emulate=True) as context:
    assert numpy.allclose(context.run(softmax, [x])[0], 0.25)
assert_doctor_finds_no_compiler()

os.environ["HLOD_REDIS"] = "redis://{LOOPBACK}:{free_port()}"
code, errors = command("run", "model.hlod", "--inputs", "random")
assert code == 2 and "redis" in errors and "without --no-deps" in errors, errors
"""
    runtime, _, commands = documented("docs/runtime.md")
    run_with_only(runtime + commands, script)
