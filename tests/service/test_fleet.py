"""Several workers, with and without a GPU."""

import operator
from concurrent.futures import ThreadPoolExecutor

import pytest

from hlod_api.fleet import Fleet
from hlod_schemas.executables import CompileOptions, Executable
from hlod_schemas.jobs import Announcement, Capabilities, Endpoint
from hlod_schemas.problems import Failure
from hlod_schemas.runs import RunOptions
from tests.service.processes import until
from tests.service.programs import (
    assert_works,
    compiled,
    convolution,
    ok,
    outputs,
    product_and_softmax,
    refusal,
    scale,
    scaling,
)

pytestmark = pytest.mark.slow


def test_a_fleet_sends_each_job_where_it_can_be_done(site, bucket, gpu):
    site.start_redis()
    first, second = (site.start_api(environment=bucket, data=site.folder / name) for name in ("first", "second"))
    first.wait_for(lambda: first.http.get("/healthz"))
    refusal(first.http.get("/readyz"), 503, "unavailable")
    ok(first.http.get("/readyz?need_worker=false"))
    assert "no worker" in refusal(first.http.post("/v1/run", json=scaling()), 503, "unavailable")["detail"]

    site.start_worker(environment=bucket).ready()
    for api in (first, second):
        api.ready()
    executable = compiled(first, scale(2), target="sm_80")
    assert compiled(second, scale(2), target="sm_80") == executable | {"cached": True}
    run = f"/v1/executables/{executable['id']}/run"
    refusal(second.http.post(run, json={"inputs": "random"}), 409, "no-device")

    site.start_worker(environment=bucket | gpu.environment, device="cuda:0").ready()
    assert {(each["device"], each["target"]) for each in second.workers()} == {("host", "host"), ("cuda:0", "sm_90")}
    for _ in range(4):
        result = ok(second.http.post(run, json={"inputs": scaling()["inputs"]}))
        assert (result["device"], outputs(result)) == ("cuda:0", [[2, 4, 6, 8]])
    assert compiled(second, scale(2))["target"] == "sm_90"
    assert ok(second.http.post("/v1/run", json=scaling() | {"target": "host"}))["device"] == "host"
    detail = refusal(second.http.post("/v1/run", json=scaling() | {"target": "sm_100"}), 409, "no-device")["detail"]
    assert "Available: host, sm_80, sm_90" in detail

    compiled(second, convolution(), autotune=True)
    assert [plan["device"] for plan in ok(first.http.get("/v1/plans"))["items"]] == ["a pretend GPU"]
    assert not any(path.is_file() for name in ("first", "second", "data") for path in (site.folder / name).rglob("*"))
    assert max(site.redis.client.memory_usage(key) or 0 for key in site.redis.client.scan_iter()) < 20_000


def test_a_cuda_error_costs_one_child(site, gpu):
    api = site.start_api(environment=gpu.environment, device="cuda:0", workers=2).ready()
    before = {each["pid"] for each in api.workers()}
    problem = refusal(api.http.post("/v1/run", json=scaling(2, "faulty")), 500, "device-failed")
    assert "ILLEGAL_ADDRESS" in problem["detail"]
    assert_works(api)
    until(lambda: len({each["pid"] for each in api.workers()} - before) == 1)
    assert len({each["pid"] for each in api.workers()} & before) == 1
    until(lambda: api.metric("hlod_child_restarts_total") == 1)


def test_a_worker_without_its_gpu_says_so_and_exits(site):
    api = site.start_api(device="cuda:999")
    assert api.wait() == 2
    assert api.log().startswith("hlod: error: there is no cuda:999")


def test_two_workers_tune_each_problem_once_between_them_and_agree_to_the_bit(site):
    api = site.start_cluster(workers=2).apis[0]

    def jobs_done():
        return [sum(event["message"] == "job" for event in worker.events()) for worker in site.workers]

    def run_on_both(module, **options):
        """Sends modules that differ only in name, several at a time, until each worker has run one."""
        before, results = jobs_done(), []

        def run(number):
            request = {"source": module(name=f"user{number}"), "inputs": "random", **options}
            return ok(api.http.post("/v1/run", json=request))

        with ThreadPoolExecutor(4) as callers:
            until(lambda: results.extend(callers.map(run, range(4))) or all(map(operator.gt, jobs_done(), before)))
        assert all(result["outputs"] == results[0]["outputs"] for result in results)

    run_on_both(convolution)
    assert api.metric("hlod_plans_total", source="tuned") == 1
    run_on_both(product_and_softmax, autotune=True)
    assert api.metric("hlod_plans_total", source="tuned") == 3
    plans = ok(api.http.get("/v1/plans?kind=all"))["items"]
    assert sorted(plan["problem"]["kind"] for plan in plans) == ["forward", "gemm", "kernel"]


def worker(name, gpu=None, features=(), expires_at=float("inf"), **others):
    compilers = {"host": name, "sm_90": "release"}
    gpu_targets = {None: [], "sm_80": ["sm_80"], "sm_86": ["sm_80", "sm_86"], "sm_100": ["sm_100"]}[gpu]
    capabilities = Capabilities(
        device="",
        plan_device="",
        gpu=gpu,
        gpu_targets=gpu_targets,
        compilers=compilers,
        cpu_features=features,
        **others,
    )
    return Announcement(name=name, capabilities=capabilities, workers=[], expires_at=expires_at)


def test_a_mixed_fleet_prefers_the_exact_gpu_and_means_its_oldest_by_auto():
    fleet = Fleet([worker("a", "sm_100"), worker("b", "sm_86"), worker("c", "sm_80")])
    assert fleet.gpu == "sm_80"
    assert {fleet.queue_to_run(CompileOptions(target="sm_80"), RunOptions()) for _ in range(50)} == {"sm_80"}
    without = Fleet([worker("b", "sm_86"), worker("c", "sm_80", expires_at=0)])
    assert without.queue_to_run(CompileOptions(target="sm_80"), RunOptions()) == "sm_86"


def test_a_run_goes_to_a_worker_with_enough_gpus():
    one, two, eight = workers = [worker(str(count), "sm_80", gpu_count=count) for count in (1, 2, 8)]

    def takers(devices):
        fleet = Fleet(workers)
        queues = {fleet.queue_to_run(CompileOptions(target="sm_80"), RunOptions(), devices) for _ in range(50)}
        return [each for each in workers if queues.intersection(each.capabilities.queues)]

    assert [takers(devices) for devices in (1, 2, 3, None)] == [[one, two, eight], [two, eight], [eight], [eight]]
    with pytest.raises(Failure, match="needs 9 GPUs on one worker, and no worker has more than 8"):
        takers(9)


def test_a_context_opens_on_a_worker_with_enough_gpus():
    def announced(count):
        endpoint = Endpoint(id=str(count), host="", port=1, secret="")
        return worker(str(count), "sm_80", gpu_count=count).model_copy(update={"endpoint": endpoint})

    able = Fleet([*map(announced, (1, 2, 8))]).endpoints_to_run(CompileOptions(target="sm_80"), RunOptions(), 2)
    assert [each.id for each in able] == ["2", "8"]


def test_a_host_executable_runs_only_where_the_cpu_has_its_features():
    executable = Executable.model_construct(target="host", host_features=["avx2", "avx512f"], compiler="gone")
    old, new = worker("old", features={"avx2"}), worker("new", features={"avx2", "avx512f", "amx"})
    assert {Fleet([old, new]).queue_to_run(executable, RunOptions()) for _ in range(50)} == {new.capabilities.cpu_queue}
    with pytest.raises(Failure, match="CPU with the features"):
        Fleet([old]).queue_to_run(executable, RunOptions())
    with pytest.raises(Failure, match="the compiler that built this"):
        Fleet([old, new]).queue_to_print(executable)
