"""The steps that start one of the project's own programs: the self-check, the tests and the service."""

import subprocess
import sys
import threading
from importlib.util import find_spec

from benchmarks.checks.setup import Failed, Setup, child_environment, require
from benchmarks.corpus import ROOT

SELF_CHECK = ["-m", "hlod_worker.self_check"]
# The folders with tests that run on HLOD_TEST_DEVICE. Those of the runtime all do; the others have it in their ids.
_OWN_TESTS = ("backends", "runtime")
_TESTS_AGAINST_JAX = ("kernels", "ops", "library", "attention", "products", "lowering", "passes", "fuzz")
_MOST_TEST_PROCESSES = 8
_SERVICE_PACKAGES = ("fastapi", "uvicorn", "pebble", "httpx", "redis")
_SQUARE = "HloModule square\nENTRY main {\n  x = f32[3] parameter(0)\n  ROOT y = f32[3] multiply(x, x)\n}\n"


def run_self_check(setup: Setup) -> str:
    _python(setup, "self-check", [*SELF_CHECK, "--device", setup.device], setup.timeout)
    return "every answer is right"


def run_tests(setup: Setup) -> str:
    require("pytest", "xdist")
    missing = [package for package in ("jax", "hypothesis") if not find_spec(package)]
    folders = _OWN_TESTS if missing else _OWN_TESTS + _TESTS_AGAINST_JAX
    chosen = ["-k", f"{setup.device} or runtime", "--ignore=tests/runtime/cuda", *(f"tests/{name}" for name in folders)]
    spread = ["--numprocesses", str(min(setup.jobs, _MOST_TEST_PROCESSES)), "--dist", "loadfile"]
    command = ["-m", "pytest", "-q", "--tb=short", *spread, *chosen]
    # pytest ends a test that hangs, so it needs no limit here.
    _python(setup, "tests", command, threading.TIMEOUT_MAX, HLOD_TEST_DEVICE=setup.device, JAX_PLATFORMS="cpu")
    return ", ".join(folders) + (f"; the others need {' and '.join(missing)}" if missing else "")


def run_service(setup: Setup) -> str:
    require(*_SERVICE_PACKAGES)
    from tests.service.processes import temporary_site

    emulate, inputs = setup.device == "emulator", [{"dtype": "f32", "shape": [3], "values": [1, 2, 3]}]
    request = {"source": _SQUARE, "target": setup.target, "inputs": inputs, "encoding": "values"}
    with temporary_site(device="host" if emulate else setup.device) as site:
        answer = site.start_api().ready().http.post("/v1/run", json=request | {"emulate": emulate})
    if answer.status_code != 200 or answer.json()["outputs"][0]["values"] != [1, 4, 9]:
        raise Failed(f"/v1/run answered {answer.status_code}: {answer.text[:500]}")
    return f"/v1/run ran on {answer.json()['device']}"


def _python(setup: Setup, step: str, arguments: list[str], timeout: float, **settings: str) -> None:
    """Its output goes to the terminal and to the report, a line at a time."""
    pipes, output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "errors": "replace"}, ""
    with subprocess.Popen([sys.executable, *arguments], cwd=ROOT, env=child_environment() | settings, **pipes) as child:
        timer = threading.Timer(timeout, child.kill)
        timer.start()
        try:
            for line in child.stdout:
                print(line, end="", flush=True)
                setup.journal.describe(step, f"```\n{(output := output + line)}```")
        finally:
            timer.cancel()
    if child.returncode:
        raise Failed(f"{arguments[1]} ended with status {child.returncode}")
