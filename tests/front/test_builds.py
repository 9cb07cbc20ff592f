"""The build rules of examples/, under the real tools."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

import hlod
from tests.front.helpers import EXAMPLES, FAULTY, tool

pytestmark = pytest.mark.slow


def call(*arguments, check=True):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("MAKE")}
    done = subprocess.run(arguments, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    assert not (check and done.returncode), done.stdout
    return done


@pytest.fixture
def project(tmp_path, monkeypatch, service):
    shutil.copytree(EXAMPLES, tmp_path / "project", ignore=shutil.ignore_patterns("build", "bazel-*"))
    monkeypatch.chdir(tmp_path / "project")
    monkeypatch.setenv("HLOD_SERVER", service.url)


@pytest.fixture
def make(project):
    return [tool("make")], Path("build/sm_90")


@pytest.fixture
def cmake(project):
    call(tool("cmake"), "-B", "build")
    return [tool("cmake"), "--build", "build"], Path("build")


@pytest.fixture
def bazel(project, tmp_path, monkeypatch):
    """Runs Bazel with a WORKSPACE in place of modules, so that Bazel 7 needs no registry."""
    if not call(tool("bazel"), "--version").stdout.startswith("bazel 7."):
        pytest.skip("only Bazel 7 builds with no network")
    monkeypatch.setenv("PATH", str(Path(tool("bazel")).parent), prepend=os.pathsep)  # conda keeps its Java there
    Path("WORKSPACE").touch()
    start = [tool("bazel"), "--nohome_rc", "--nosystem_rc", f"--output_base={tmp_path}/bazel"]
    offline = ["--noenable_bzlmod", "--repository_disable_download"]
    # The sandbox would hide /tmp, where this checkout and its `hlod` may be.
    yield [*start, "build", *offline, "--noincompatible_sandbox_hermetic_tmp", "//..."], Path("bazel-bin")
    call(*start, "shutdown")


@pytest.mark.parametrize("system", ["make", "cmake", "bazel"])
def test_a_build_compiles_only_what_has_changed(system, request, service):
    build, folder = request.getfixturevalue(system)

    def requests_and_compiles_of_a_build():
        def counts():
            return service.metric("hlod_request_index_total"), service.metric("hlod_compiles_total", cache="miss")

        before = counts()
        call(*build)
        return tuple(now - then for now, then in zip(counts(), before, strict=True))

    assert requests_and_compiles_of_a_build()[0] >= 2
    assert [hlod.load(folder / f"{name}.hlod").target for name in ("softmax", "conv")] == ["sm_90"] * 2
    assert requests_and_compiles_of_a_build() == (0, 0)

    source = Path("softmax.hlo")
    source.write_text(f"// Only a comment from {system}.\n" + source.read_text())
    assert requests_and_compiles_of_a_build() == (1, 0)
    source.write_text(source.read_text().replace("HloModule softmax", f"HloModule by_{system}"))
    assert requests_and_compiles_of_a_build() == (1, 1)
    assert hlod.load(folder / "softmax.hlod").name == f"by_{system}"

    source.write_text(FAULTY)
    failed = call(*build, check=False)
    assert failed.returncode
    assert "softmax.hlo:4:3: error:" in failed.stdout


def test_the_flax_example_agrees_with_jax(project):
    assert "agrees with JAX" in call(tool("make"), "-C", "flax").stdout
