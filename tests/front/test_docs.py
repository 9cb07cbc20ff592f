"""Runs what the README and the manual tell a user to type."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import hlod
from tests.front.helpers import doubling, tool
from tests.service.processes import ROOT, Process, free_port

pytestmark = pytest.mark.slow

PAGES = ["README.md", *(f"docs/{name}.md" for name in ("getting-hlo", "cli", "client", "contexts", "build-systems"))]


def blocks(page, language, port=8470):
    """Returns a page's code blocks, with the port of the test's own service, since the reader's may be running."""
    text = (ROOT / page).read_text().replace("8470", str(port))
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.MULTILINE | re.DOTALL)


def output_of(*command):
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture
def checkout(monkeypatch):
    """This folder stands for a checkout whose .venv is installed: that step needs a network."""
    monkeypatch.delenv("MAKEFLAGS", raising=False)
    for name in ("Makefile", "examples", "pyproject.toml", "constraints.txt"):
        Path(name).symlink_to(ROOT / name)
    Path(".venv/bin").mkdir(parents=True)
    Path(".venv/bin/hlod").symlink_to(Path(sys.executable).with_name("hlod"))
    for name in ("bin/uv", "installed-service"):
        Path(".venv", name).touch()


def test_the_readme_does_what_it_says(checkout, tmp_path):
    for name in ("make", "curl", "jq"):
        tool(name)
    port = free_port()
    serve, *commands = blocks("README.md", "sh", port)
    settings = {"HLOD_PORT": str(port), "HLOD_WORKERS": "1"}
    server = Process(serve.split(), tmp_path / "serve.log", os.environ | settings)
    try:
        server.wait_for(
            lambda: not subprocess.run(["curl", "-sf", f"localhost:{port}/readyz"], capture_output=True).returncode
        )
        curls, hlods, lookup = (output_of("bash", "-eo", "pipefail", "-c", block) for block in commands)
        (program,) = blocks("README.md", "python", port)
        printed = output_of(sys.executable, "-c", program)
    finally:
        server.terminate()  # make passes it on
        server.wait()

    assert hlod.load("softmax.hlod").target == "sm_90"
    assert ".visible .entry" in curls
    assert re.search(r"# \.\.\.(.*)\.\.\.", commands[0])[1] in curls
    assert "dnn.run_fused_convolution" in hlods
    assert json.loads(lookup)["problem"]["activation"] == "relu"
    assert [*map(float, re.findall(r"[\d.]+", printed))] == pytest.approx([0.7615942] * 2)
    assert "pytest" in output_of("make", "--dry-run", "test")


@pytest.mark.parametrize("page", ["client", "contexts"])
def test_the_clients_manual_runs(checkout, service, page):
    exec("\n".join(blocks(f"docs/{page}.md", "python", service.port)), {})


def test_the_way_out_of_jax_gives_the_parameters_that_it_says(service):
    exec("\n".join(blocks("docs/getting-hlo.md", "python")[:2]), names := {})
    for executable in (hlod.Client(service.url).compile(Path("predict.hlo")), names["executable"]):
        assert [each.shape for each in executable.parameters] == [[10], [784, 10], [32, 784]]


def test_the_rule_with_curl_alone_builds_a_bundle(checkout, service):
    tool("curl")
    Path("rules.mk").write_text(blocks("docs/build-systems.md", "make")[1])
    output_of(tool("make"), "-f", "rules.mk", "VPATH=examples", f"HLOD_SERVER={service.url}", "conv.hlod")
    assert hlod.load("conv.hlod").name == "conv"


def test_the_rule_for_many_files_builds_their_bundles(service):
    Path("Makefile").write_text(blocks("docs/build-systems.md", "make")[0])
    for name in ("a", "b"):
        Path(f"{name}.hlo").write_text(doubling("f32[2]", name))
        assert f"compile {name}.hlo --target" in output_of(tool("make"), f"HLOD_SERVER={service.url}")
        assert hlod.load(f"build/{name}.hlod").name == name


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", (ROOT / page).read_text()):
        target = (ROOT / page).parent / path if path else ROOT / page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]
