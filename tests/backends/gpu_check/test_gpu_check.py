"""`make gpu-check`, rehearsed on the emulator and the host with a small corpus, and with XLA on the CPU."""

import base64
import json
import math
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from benchmarks import corpus, gpu_check
from benchmarks.checks import commands, tensors
from benchmarks.checks.setup import child_environment

pytestmark = pytest.mark.slow

SPIN = """HloModule spin
forever { x = f32[3] parameter(0)  ROOT yes = pred[] constant(true) }
turn { x = f32[3] parameter(0)  ROOT y = f32[3] negate(x) }
ENTRY main { x = f32[3] parameter(0)  ROOT y = f32[3] while(x), condition=forever, body=turn }
"""
SERVICE_PACKAGES = ("fastapi", "httpx", "pebble", "pydantic", "redis", "rich", "typer", "uvicorn", "hlod", "hlod_api")


def squaring(size):
    return f"HloModule m\nENTRY main {{\n x = f32[{size}] parameter(0)\n ROOT y = f32[{size}] multiply(x, x)\n}}\n"


def case(name, mishap=None, **fields):
    inputs = [{"values": [1, 2, 3], "mishap": mishap}]
    return {"name": name, "hlo": squaring(3), "inputs": inputs, "expected": [[1, 4, 9]]} | fields


def program(name, mishap=None, size=1000, **fields):
    return {"name": name, "hlo": squaring(size), "inputs": [{"random": 1, "shape": [size], "mishap": mishap}]} | fields


class Site:
    def __init__(self, folder):
        self.shared, self.out = folder / "shared", folder / "out"
        (self.shared / "tools").mkdir(parents=True)
        shutil.copy(Path(__file__).with_name("case_format.py"), self.shared / "tools" / "cases.py")

    def add(self, group, *cases):
        path = self.shared / "corpus" / f"{group}.json"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(cases))

    def check(self, *arguments, device="emulator"):
        return gpu_check.main([*arguments, "--device", device, "--out", str(self.out)])

    def command(self, *arguments):
        return [sys.executable, "-m", "benchmarks.gpu_check", *arguments, "--device", "emulator", "--out", self.out]

    @property
    def records(self):
        return [json.loads(line) for line in (self.out / "results.jsonl").read_text().splitlines()]

    @property
    def results(self):
        """Each program's last record."""
        return {record["name"].partition("/")[2]: record for record in self.records}

    @property
    def report(self):
        return " ".join((self.out / "report.md").read_text().split())


@pytest.fixture
def site(tmp_path, monkeypatch):
    site = Site(tmp_path)
    monkeypatch.setenv("HLOD_SHARED", str(site.shared))
    monkeypatch.setenv("CORPUS", str(site.shared / "corpus"))
    monkeypatch.delenv("HLOD_PEER_PYTHON", raising=False)
    corpus.case_format.cache_clear()
    yield site
    corpus.case_format.cache_clear()


def test_the_cases_after_a_crash_or_a_device_fault_still_run(site):
    mishaps = [case("crash", "crash"), case("next"), case("fault", "device fault"), case("last")]
    site.add("cases", *mishaps, case("wrong", expected=[[1, 4, 8]]))
    assert site.check("corpus", "--jobs", "1") == 1
    assert {name: (record["outcome"], record["reason"]) for name, record in site.results.items()} == {
        "crash": ("FAILED", "its process ended: Segmentation fault"),
        "next": ("right", ""),
        "fault": ("FAILED", "DeviceFailure: an illegal memory access was encountered"),
        "last": ("right", ""),
        "wrong": ("FAILED", "it gave [[1.0, 4.0, 9.0]]"),
    }
    assert "2 cases are right, 3 are wrong" in site.report and "in decode" in (site.out / "log.txt").read_text()


def test_a_case_that_never_ends_is_stopped(site):
    site.add("cases", case("spin", hlo=SPIN))
    assert site.check("corpus", "--timeout", "3") == 1
    assert site.results["spin"]["reason"] == "it took over 3 s"


def test_what_hlod_or_the_device_cannot_take_is_skipped(site):
    other_format = {name: value for name, value in case("format", file_b64="").items() if name != "hlo"}
    skipped = {
        "it is in no format that hlod reads": other_format,
        "hlod has no option quantum": case("option", options={"quantum": True}),
        "the compiler refuses it": case("refused", hlo=squaring(3).replace("multiply", "frobnicate")),
        "at most 256 replicas": case("replicas", replicas=257),
        "more memory than host has": case(
            "large",
            "crash",
            hlo=squaring(1 << 46).replace(f"[{1 << 46}] multiply(x, x)", "[3] slice(x), slice={[0:3]}"),
        ),
    }
    site.add("cases", *skipped.values(), case("known option", options={"optimize": False}), program("only compiled"))
    assert site.check("corpus", device="host") == 0
    results = site.results
    assert results.pop("known option")["outcome"] == "right" and len(results) == len(skipped)
    for reason, each in skipped.items():
        assert results[each["name"]]["outcome"] == "skipped" and reason in results[each["name"]]["reason"]


def test_a_case_in_another_format_is_checked(site):
    text = b"""func.func @main(%x: tensor<3xf32>) -> tensor<3xf32> {
      %y = stablehlo.multiply %x, %x : tensor<3xf32>
      return %y : tensor<3xf32> }"""
    site.add("cases", case("format", hlo="", file_b64=base64.b64encode(text).decode()))
    assert site.check("corpus", "--jobs", "1", device="host") == 0
    assert site.results["format"]["outcome"] == "right"


def test_a_corpus_with_every_case_skipped_is_no_success(site):
    site.add("cases", case("option", options={"quantum": True}))
    assert site.check("corpus") == 1


def test_the_race_compares_both_sides_and_goes_on_past_their_failures(site):
    site.add("bench/kernels", program("crash", "crash"), program("softmax", size=tensors.PERIOD + 9))
    site.add("wide/rows", program("peer crash", "XLA crashes"), program("differs", "XLA differs"))
    site.add("wide/networks", program("resnet_train", "XLA differs"), program("too large to rehearse", size=1 << 20))
    assert site.check("benchmarks", device="host") == 1
    results = site.results
    assert {name: record["outcome"] for name, record in results.items()} == {
        **dict.fromkeys(("crash", "differs"), "FAILED"),
        **dict.fromkeys(("softmax", "peer crash", "resnet_train"), "timed"),
    }
    assert results["softmax"]["difference"] == 0 and results["softmax"].keys() >= {"ms", "xla_ms", "xla_compile_s"}
    assert results["softmax"]["estimated_ms"] > 0 and "| Estimate |" in site.report
    assert "XLA failed" in results["peer crash"]["reason"] and "differ from XLA's" in results["differs"]["reason"]
    assert [(record["name"], record["side"]) for record in site.records[-2:]] == [
        ("networks/resnet_train", side) for side in ("hlod", "xla")
    ]
    assert "at worst (softmax)" in site.report and "4 of 5 programs were timed, 3 compared" in site.report


def test_the_tests_step_names_every_folder_with_tests_for_the_device():
    takes_device = re.compile(r"^def test_\w+\((.*, )?device[,)]", re.MULTILINE)
    files = (corpus.ROOT / "tests").glob("*/test_*.py")
    folders = {file.parent.name for file in files if takes_device.search(file.read_text())}
    own_steps = {"self_check", "service"}
    assert folders - own_steps <= {*commands._OWN_TESTS, *commands._TESTS_AGAINST_JAX}


def test_it_needs_none_of_the_services_packages(site, tmp_path):
    absent = (*SERVICE_PACKAGES, "jax", "jaxlib", "pytest")
    (tmp_path / "sitecustomize.py").write_text(f"import sys\nsys.modules.update(dict.fromkeys({absent}))")
    site.add("bench/kernels", program("small"))
    site.add("models/dense", case("right"))
    environment = child_environment() | {"CORPUS": str(site.shared / "corpus/models"), "HLOD_PEER_PYTHON": "absent"}
    environment["PYTHONPATH"] += f"{os.pathsep}{tmp_path}"
    subprocess.run(site.command("corpus", "benchmarks", "tests", "service"), env=environment, check=True)
    for words in ("1 cases are right", "1 of 1 programs were timed", "XLA was not measured", "service | skipped"):
        assert words in site.report


def test_a_check_that_is_killed_has_saved_what_it_found(site):
    site.add("cases", case("wrong", expected=[]), case("spin", hlo=SPIN))
    command = site.command("corpus", "service", "--jobs", "2")
    with subprocess.Popen(command, env=child_environment(), stdout=subprocess.PIPE, text=True) as driver:
        assert any(line.startswith("FAILED cases/wrong") for line in driver.stdout)
        driver.kill()
    assert list(site.results) == ["wrong"]
    assert "corpus | unfinished" in site.report and "service | not reached" in site.report


def test_a_long_corpus_is_finished_after_the_benchmarks(site, monkeypatch):
    site.add("cases", case("one"), case("two"))
    monkeypatch.setattr(gpu_check, "CORPUS_FIRST_SECONDS", -1)
    monkeypatch.setitem(gpu_check.STEPS, "benchmarks", lambda setup: setup.journal.outcomes["corpus"][1])
    assert site.check("corpus", "benchmarks") == 0
    assert "2 have not run yet" in site.report and "2 cases are right" in site.report and len(site.records) == 2


def test_no_case_runs_twice(site):
    site.add("cases", case("one"))
    assert site.check("corpus", "benchmarks") == 0 and len(site.records) == 1


@pytest.mark.parametrize("status", [0, 1])
def test_the_self_check_comes_first_and_its_lines_are_kept(site, monkeypatch, status):
    monkeypatch.setattr(commands, "SELF_CHECK", ["-c", f"import sys; print('ran', *sys.argv[1:]); sys.exit({status})"])
    assert next(iter(gpu_check.STEPS)) == "self-check"
    assert site.check("self-check") == status and "ran --device emulator" in site.report


@pytest.mark.parametrize("arguments", [["--write"], ["--only", "("], ["--jobs", "0"], ["nothing"]])
def test_bad_arguments_are_refused(site, arguments):
    with pytest.raises(SystemExit, match="2"):
        site.check(*arguments)


@pytest.mark.parametrize(
    ("ours", "theirs", "difference"),
    [
        ([3, 4], [3, 4.5], 0.5 / math.hypot(3, 4.5)),
        ([3e300, np.nan, np.inf], [4e300, np.nan, np.inf], 0.25),
        ([0, 0], [0, 0], 0),
        ([], [], 0),
        ([1j], [-1j], 2),
        ([1, np.nan], [1, 2], math.inf),
        ([np.inf], [-np.inf], math.inf),
        ([1, 2], [[1, 2]], math.inf),
    ],
)
def test_the_difference_between_results(ours, theirs, difference):
    sides = ([tensors.sampled(np.ones(2)), tensors.sampled(np.array(side))] for side in (ours, theirs))
    assert tensors.difference(*sides) == pytest.approx(difference)


def test_a_sample_meets_every_column():
    _, values = tensors.sampled(np.tile(np.arange(64), (1 << 14, 1)))
    assert values.size <= tensors.SAMPLE and len(set(values)) == 64
