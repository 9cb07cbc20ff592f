"""The self-check as an operator meets it: on the command line, and as the gate of a GPU worker."""

import json
import subprocess
import sys

import pytest

from hlod_worker import self_check
from tests.service.processes import clean_environment, until
from tests.service.programs import assert_works, compiled, ok, refusal, scale, scaling
from tests.service.test_faults import is_alive

pytestmark = pytest.mark.slow

WINDOW, GEMM, FFT, COLLECTIVES = "loop: a window", "gemm: f32", "fft: from f32", "collectives: on one replica"
PROGRAMS = 4


@pytest.fixture
def python(site, gpu):
    def run(*arguments, code):
        environment = clean_environment(data=site.data) | gpu.environment
        done = subprocess.run([sys.executable, "-m", *arguments], env=environment, capture_output=True, text=True)
        assert done.returncode == code, done.stdout + done.stderr
        return done.stdout + done.stderr

    return run


@pytest.fixture
def here(gpu, monkeypatch):
    """The pretend GPU, for the processes that this one starts."""
    for name, value in gpu.environment.items():
        monkeypatch.setenv(name, value)
    return gpu


def statuses(report):
    return [result.status for result in report.results]


def restarted(node):
    node.kill()
    node.start()
    return node


def reason_of(node):
    def reason():
        reply = node.http.get("/readyz")
        return reply.status_code == 503 and "failed its self-check" in reply.text

    return refusal(node.wait_for(reason).http.get("/readyz"), 503, "unavailable")["detail"]


def test_a_crash_or_a_broken_context_costs_one_program(here):
    here.set(faults={WINDOW: "crash", GEMM: "broken"})
    report = self_check.check("cuda:0")
    assert statuses(report) == ["FAILED", "FAILED", "ok", "ok"]
    assert "SIGKILL" in report.results[0].detail
    assert "ILLEGAL_ADDRESS" in report.results[1].detail


def test_a_program_that_hangs_is_ended(here, monkeypatch):
    def lose_patience_after_the_start(line):
        monkeypatch.setattr(self_check.supervisor, "TIMEOUT_SECONDS", 3)

    here.set(faults={GEMM: "hang"})
    (result,) = self_check.check("cuda:0", "gemm", lose_patience_after_the_start).results
    assert (result.status, result.detail) == ("FAILED", "it did not end within 3 s")
    assert not any(map(is_alive, here.pids("opened")))


def test_the_check_gives_up_on_a_device_that_keeps_crashing(here, monkeypatch):
    monkeypatch.setattr(self_check.supervisor, "MAX_PROCESSES", 2)
    here.set(faults=dict.fromkeys((WINDOW, GEMM, FFT), "crash"))
    assert statuses(self_check.check("cuda:0")) == ["FAILED", "FAILED", "skipped", "skipped"]


def test_the_module_exits_with_1_on_a_wrong_answer_and_with_2_on_no_device(python, gpu):
    gpu.set(faults={GEMM: "wrong"})
    assert "WRONG      gemm: f32: first run, result 0: 1 of" in python("hlod_worker.self_check", code=1)
    assert "there is no cuda:9" in python("hlod_worker.self_check", "--device", "cuda:9", code=2)


def test_doctor_prints_the_check_and_remembers_its_verdict(python, gpu):
    def finding(code):
        return json.loads(python("hlod", "doctor", "--json", code=code))["self-check"]

    assert finding(0)["found"] == "cuda:0 has not been checked"
    gpu.set(faults={GEMM: "wrong", FFT: "no library"})
    printed = python("hlod", "doctor", "--check", code=1)
    assert "cuda:0: Pretend (sm_90, 80 GiB)" in printed
    assert "driver 580.65" in printed
    assert "skipped    fft: from f32: cuda:0 lacks a library" in printed
    assert "2 ok, 1 wrong, 0 failed, 1 skipped" in printed
    python("hlod", "doctor", "--check", "--only", "window", code=0)  # a part of the check is no verdict
    assert "'gemm: f32' gave a wrong answer" in finding(1)["found"]

    gpu.set(faults={FFT: "no library"})
    assert len(json.loads(python("hlod", "doctor", "--check", "--json", code=0))["results"]) == PROGRAMS
    assert finding(0)["state"] == "ok"


@pytest.mark.parametrize(
    ("flags", "code", "message"),
    [
        (["--check", "--device", "cuda:9"], 4, "there is no cuda:9"),
        (["--check", "--only", "nothing like it"], 2, "no program"),
        (["--device", "host"], 2, "go with --check"),
    ],
)
def test_doctor_names_a_mistake(python, flags, code, message):
    assert message in python("hlod", "doctor", *flags, code=code)


def test_a_card_is_checked_once_for_each_driver(site, gpu):
    gpu.set(faults={FFT: "no library", COLLECTIVES: "error"})  # neither gives a wrong answer
    api = site.start_api(environment=gpu.environment, device="auto").ready()
    assert len(gpu.pids("checked")) == PROGRAMS
    assert ok(api.http.post("/v1/run", json=scaling()))["device"] == "cuda:0"
    assert api.metric("hlod_child_restarts_total") == 0
    restarted(api).ready()
    assert len(gpu.pids("checked")) == PROGRAMS
    gpu.set(driver="590.10")
    restarted(api).ready()
    assert len(gpu.pids("checked")) == 2 * PROGRAMS


def test_a_service_whose_card_is_wrong_takes_no_job_until_it_is_right(site, gpu, python):
    gpu.set(faults={GEMM: "wrong"})
    api = site.start_api(environment=gpu.environment, device="cuda:0", workers=2, self_check_retry_seconds=1000)
    reason = reason_of(api)
    assert "'gemm: f32' gave a wrong answer" in reason
    assert "HLOD_SELF_CHECK" in reason
    ok(api.http.get("/healthz"))
    for reply in (api.http.post("/v1/run", json=scaling()), api.http.post("/v1/compile", content=scale(2))):
        assert refusal(reply, 503, "unavailable")["detail"] == reason
    listed = ok(api.http.get("/v1/workers"))
    assert (listed["items"], [each["device"] for each in listed["unavailable"]]) == ([], ["cuda:0"])
    assert any(event["level"] == "ERROR" and "gemm: f32" in event["reason"] for event in api.events())
    assert not any(map(is_alive, gpu.pids("opened")))
    found = json.loads(python("hlod", "doctor", "--json", "--server", api.url, code=1))
    assert "gemm: f32" in found["service"]["found"]
    assert "gemm: f32" in found["self-check"]["found"]

    gpu.set(faults={})
    assert_works(restarted(api).ready())  # the stored failure is not believed


@pytest.mark.parametrize(("override", "checked"), [("warn", PROGRAMS), ("off", 0)])
def test_an_operator_can_override_the_verdict(site, gpu, override, checked):
    gpu.set(faults={GEMM: "wrong"})
    api = site.start_api(environment=gpu.environment, device="cuda:0", self_check=override).ready()
    assert_works(api)
    assert len(gpu.pids("checked")) == checked
    assert ("in spite of the self-check" in api.log()) == bool(checked)


def test_a_fleet_goes_on_without_a_worker_that_fails_and_takes_it_back(site, gpu):
    api = site.start_cluster().apis[0]
    gpu.set(faults={GEMM: "crash"})
    worker = site.start_worker(environment=gpu.environment, device="cuda:0", self_check_retry_seconds=0.5)
    assert "'gemm: f32' failed (its process was killed by SIGKILL)" in reason_of(worker)
    ok(worker.http.get("/healthz"))
    assert [each["device"] for each in api.ready().workers()] == ["host"]
    on_gpu = scaling() | {"target": "sm_90"}
    assert "failed its self-check" in refusal(api.http.post("/v1/run", json=on_gpu), 409, "no-device")["detail"]
    for factor in range(4):
        compiled(api, scale(factor))
    assert not any(event["message"] == "job" for event in worker.events())

    gpu.set(faults={})
    worker.ready()
    until(lambda: len(api.workers()) == 2)
    assert ok(api.http.post("/v1/run", json=on_gpu))["device"] == "cuda:0"
    checked = gpu.pids("checked")
    restarted(worker).ready()
    assert gpu.pids("checked") == checked


def test_a_worker_that_is_told_to_stop_ends_its_self_check(site, gpu):
    site.start_redis()
    gpu.set(faults={WINDOW: "hang"})
    worker = site.start_worker(environment=gpu.environment, device="cuda:0")
    (checking,) = until(lambda: gpu.pids("checked"))
    assert "is running its self-check" in refusal(worker.http.get("/readyz"), 503, "unavailable")["detail"]
    worker.terminate()
    assert worker.wait() == 0
    until(lambda: not is_alive(checking))
