"""One child owns the GPU, and the others compile. The defaults for memory fit the GPU."""

import numpy as np
import pytest

from hlod_schemas.jobs import Announcement, Capabilities, Worker
from hlod_schemas.tensor_files import dump_tensors
from tests.service.counters import Counter
from tests.service.gpus import PretendGpu
from tests.service.processes import temporary_site, until
from tests.service.programs import (
    ASYNC,
    assert_works,
    compiled,
    convolution,
    ended,
    endless,
    executing,
    fresh,
    job,
    ok,
    outputs,
    product_and_softmax,
    refusal,
    scale,
    scaling,
    submit,
    tensor,
)

pytestmark = pytest.mark.slow

MiB = 2**20
SUM = """HloModule sum, replica_count=2
add {
  a = f32[] parameter(0)
  b = f32[] parameter(1)
  ROOT c = f32[] add(a, b)
}
ENTRY main {
  x = f32[2] parameter(0)
  ROOT y = f32[2] all-reduce(x), replica_groups={}, to_apply=add
}
"""
UNTUNABLE = "HloModule untunable\nENTRY main {\n  ROOT x = f32[4] parameter(0)\n}"


@pytest.fixture(scope="module", params=["embedded", "cluster"])
def _service(request):
    """A worker with an owner and one other child, on two GPUs of 16 MiB."""
    with temporary_site(device="cuda:0", workers=2, self_check="off") as site:
        gpu = PretendGpu(site.folder / "gpu")
        gpu.set(memory_bytes=16 * MiB, count=2)
        if request.param == "cluster":
            site.start_redis()
            site.start_worker(environment=gpu.environment).ready()
        api = site.start_api(environment=gpu.environment).ready()
        api.gpu = gpu
        yield api


@pytest.fixture
def service(_service):
    until(lambda: [each["busy"] for each in _service.workers()] == [False, False])
    _service.pids = {each["device"]: each["pid"] for each in _service.workers()}
    return _service


def cancel(api, *job_ids):
    for job_id in job_ids:
        ok(api.http.delete(f"/v1/jobs/{job_id}"))


def cancel_a_stubborn_run(api):
    """Cancels a run that does not stop, and waits for the replacement of the GPU's owner."""
    request = endless()
    request["source"] = request["source"].replace("HloModule count", "HloModule stubborn").replace("(1)", "(2)")
    cancel(api, executing(api, submit(api, request)))
    until(lambda: {each["pid"] for each in api.workers()} - set(api.pids.values()))


def filling(mebibytes, name, replicas=1):
    """Returns a request to run a module whose buffers take that much on each replica, and whose answer is small."""
    size = int(mebibytes * MiB) // 4
    lines = f"x = f32[{size}] parameter(0)\nROOT y = f32[1] slice(x), slice={{[0:1]}}"
    return {"source": f"HloModule {name}, replica_count={replicas}\nENTRY main {{\n{lines}\n}}", "inputs": "random"}


def test_only_the_owner_opens_the_gpu_and_only_the_other_compiles(service):
    before = len(service.gpu.pids("compiled"))
    stored = compiled(service, scale(5, "stored"))
    result = ok(service.http.post(f"/v1/executables/{stored['id']}/run", json={"inputs": scaling()["inputs"]}))
    assert (result["device"], outputs(result)) == ("cuda:0", [[5, 10, 15, 20]])
    for is_cached in (False, True):
        result = ok(service.http.post("/v1/run", json=scaling(6, "sent")))
        assert (result["device"], result["executable"]["cached"]) == ("cuda:0", is_cached)
    assert not compiled(service, UNTUNABLE, autotune=True)["cached"]
    assert ok(service.http.post("/v1/run", json=scaling(8) | {"target": "host"}))["device"] == "host"
    assert service.gpu.pids("compiled")[before:] == [service.pids["host"]] * 4

    # The owner compiles a module only to tune its kernels, and not if it has done so before.
    for module in (convolution(), product_and_softmax(4)):
        before = len(service.gpu.pids("compiled"))
        assert "plans" in compiled(service, module, autotune=True)["key"]
        first, *others = service.gpu.pids("compiled")[before:]
        ok(service.http.post("/v1/lower?stage=tfrt_gpu&autotune=true", content=module))
        assert service.gpu.pids("compiled")[before:] == [first, *others]
        assert first == service.pids["host"] and set(others) <= {service.pids["cuda:0"]}
    assert others
    assert {plan["device"] for plan in ok(service.http.get("/v1/plans"))["items"]} == {"a pretend GPU"}
    assert service.gpu.pids("opened")[-1] == service.pids["cuda:0"]
    assert service.pids["host"] not in service.gpu.pids("opened")


def test_a_job_that_two_children_share_has_all_its_stages_and_counts_once(service):
    def counts():
        return [service.metric("hlod_compiles_total", cache=cache) for cache in ("miss", "hit")]

    misses, hits = counts()
    stages = ended(service, submit(service, scaling(9, "shared")))["stages"]
    assert (stages[0], stages[-2:], stages.count("parse")) == ("parse", ["load", "run"], 1)
    assert counts() == [misses + 1, hits]
    refusal(
        service.http.post("/v1/run", json={"source": "HloModule cut\nENTRY {", "inputs": []}), 422, "invalid-module"
    )


def test_compiles_go_on_however_many_runs_wait_for_the_gpu(service):
    running = executing(service, submit(service, endless()))
    ahead = submit(service, scaling(10, "ahead"))
    until(lambda: "bundle" in job(service, ahead)["stages"], "the compile of a run that waits")
    run = f"/v1/executables/{compiled(service, scale(11))['id']}/run"
    waiting = [
        ok(service.http.post(run, json={"inputs": [tensor([number] * 4)]}, headers=ASYNC), 202)["id"]
        for number in range(4)
    ]
    assert not compiled(service, fresh())["cached"]
    assert ok(service.http.post("/v1/run", json=scaling() | {"emulate": True}))["device"] == "emulator"
    assert {job(service, each)["state"] for each in waiting} == {"queued"}
    cancel(service, running)
    assert [outputs(ended(service, each)["result"])[0][0] for each in (ahead, *waiting)] == [10, 0, 11, 22, 33]


def test_a_job_that_is_cancelled_between_its_children_costs_neither(service):
    running = executing(service, submit(service, endless()))
    between = submit(service, scaling(12, "between"))
    until(lambda: "bundle" in job(service, between)["stages"])
    until(lambda: sum(each["busy"] for each in service.workers()) == 1)
    cancel(service, between, running)
    assert service.pids["host"] in {each["pid"] for each in service.workers()}
    assert_works(service)


def test_a_loop_on_the_gpu_is_stopped_and_its_owner_lives(service):
    cancel(service, executing(service, submit(service, endless())))
    assert_works(service)
    assert {each["pid"] for each in service.workers()} == set(service.pids.values())


def test_an_owner_that_does_not_stop_is_interrupted_before_its_process_ends(service):
    cancel_a_stubborn_run(service)
    until(lambda: service.pids["cuda:0"] in service.gpu.pids("interrupted"))
    assert_works(service)


def test_the_owner_compiles_while_all_the_others_are_in_runs(service):
    running = executing(service, submit(service, endless() | {"target": "host"}))
    compiled(service, fresh())
    assert service.gpu.pids("compiled")[-1] == service.pids["cuda:0"]
    assert outputs(ok(service.http.post("/v1/run", json=scaling(13, "meanwhile")))) == [[13, 26, 39, 52]]
    cancel(service, running)


def test_the_owner_runs_replicas_on_the_other_gpus(service):
    request = {"source": SUM, "replica_inputs": [[tensor([1, 2])], [tensor([10, 20])]]}
    result = ok(service.http.post("/v1/run", json=request))
    assert (result["device"], outputs(result)) == ("cuda:0", [[11, 22]])
    refusal(service.http.post("/v1/run", json=filling(1, "three", replicas=3)), 409, "no-device")
    assert {each["device"]: each.get("gpus") for each in service.workers()} == {"cuda:0": 2, "host": None}
    three = compiled(service, filling(1, "three", replicas=3)["source"])
    refused = service.http.post(f"/v1/executables/{three['id']}/run", json={"inputs": "random"})
    assert "needs 3 GPUs on one worker" in refusal(refused, 409, "no-device")["detail"]


def test_a_run_may_take_most_of_each_gpu(service):
    ok(service.http.post("/v1/run", json=filling(14, "fits")))
    ok(service.http.post("/v1/run", json=filling(14, "fits_twice", replicas=2)))
    problem = refusal(service.http.post("/v1/run", json=filling(15, "too_large")), 422, "out-of-memory")
    assert f"the limit is {int(0.9 * 16 * MiB):,}" in problem["detail"]
    ok(service.http.post("/v1/run", json=filling(15, "too_large") | {"emulate": True}))


def test_executables_stay_loaded_in_half_of_the_gpu(service):
    def loads(*requests):
        before = service.metric("hlod_loads_total", cache="miss")
        for request in requests:
            ok(service.http.post("/v1/run", json=request))
        return service.metric("hlod_loads_total", cache="miss") - before

    assert loads(*[filling(3.5, "first"), filling(3.75, "second")] * 2) == 2
    assert loads(*[filling(4.5, "first"), filling(4.75, "second")] * 2) == 4


def test_explicit_limits_hold_and_idle_executables_make_room_on_a_full_gpu(site, gpu):
    gpu.set(memory_bytes=16 * MiB)
    settings = {"device": "cuda:0", "self_check": "off", "hot_bytes": "1GiB", "max_run_bytes": "12MiB"}
    api = site.start_api(environment=gpu.environment, **settings).ready()
    for size in (10, 11, 10):
        ok(api.http.post("/v1/run", json=filling(size, "large")))
    refusal(api.http.post("/v1/run", json=filling(13, "large")), 422, "out-of-memory")
    assert len(set(gpu.pids("opened") + gpu.pids("compiled"))) == 1  # an only child does everything


@pytest.mark.parametrize(
    ("busy", "idle_for"),
    [
        ({"sm_90": True, "host": False}, ["any"]),
        ({"sm_90": False, "host": True}, ["sm_90"]),
        ({"sm_90": False}, ["any", "sm_90"]),
        ({}, []),
    ],
)
def test_a_peer_is_idle_only_for_the_queues_of_its_idle_children(busy, idle_for):
    capabilities = Capabilities(
        device="cuda:0", plan_device="", gpu="sm_90", gpu_targets=[], compilers={"host": ""}, cpu_features=set()
    )
    workers = [Worker(id="", device="", target=each, busy=busy[each], pid=1, plan_device="") for each in busy]
    peer = Announcement(name="peer", capabilities=capabilities, workers=workers, expires_at=0)
    assert [queue for queue in ("any", "sm_80", "sm_90") if peer.has_idle_child(queue)] == idle_for


def test_a_context_is_on_the_gpu_outlives_its_owner_and_evicts_uploads_when_the_card_is_full(service):
    counter = Counter(service)
    assert (counter.context["device"], counter.step()) == ("cuda:0", 1)
    cancel_a_stubborn_run(service)
    path = f"/v1/executables/{compiled(service, filling(5, 'weights')['source'])['id']}/run"
    for value in (1, 2, 3, 4, 1):
        file = dump_tensors({"0": np.full(5 * MiB // 4, value, np.float32)})
        (stored,) = ok(service.http.post("/v1/tensors", content=file))["items"]
        fields = {"inputs": [{"ref": stored["ref"]}], "context": counter.context["id"]}
        assert outputs(ok(service.http.post(path, json=fields))) == [[value]]
    assert counter.step() == 2
