"""Real processes are killed, and every job that was accepted still ends with its result or a clear error."""

import os
import re
import resource
import signal
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest

from hlod_schemas.jobs import job_id_of
from hlod_store.jobs import MAX_ATTEMPTS
from tests.service.processes import children_of, clean_environment, is_alive, temporary_site, until
from tests.service.programs import (
    assert_works,
    compiled,
    ended,
    endless,
    executing,
    fresh,
    job,
    ok,
    outputs,
    refusal,
    scale,
    scaling,
    submit,
)

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def _cluster():
    with temporary_site(lease_seconds=2) as site:
        yield site.start_cluster(apis=2, workers=1)


@pytest.fixture
def cluster(_cluster):
    """Two APIs and one worker, with whatever the last test killed started again."""
    for process in _cluster.processes:
        if process.popen.poll() is not None:
            process.start()
    for node in _cluster.workers + _cluster.apis:
        node.ready()
    return _cluster


def child_of(api, *, busy=False, other_than=()):
    def found():
        children = [each["pid"] for each in api.workers() if each["busy"] >= busy and each["pid"] not in other_than]
        return next(filter(is_alive, children), None)

    return until(found, "a child")


def held_job(api, factor):
    """A job that is running, and stays so because its child is frozen. Gives the job and the child."""
    assert_works(api)
    os.kill(child := child_of(api), signal.SIGSTOP)
    job_id = submit(api, scaling(factor))
    until(lambda: job(api, job_id)["state"] == "running")
    return job_id, child


def assert_succeeds(api, job_id, factor):
    done = ended(api, job_id)
    assert done["state"] == "succeeded", done
    assert outputs(done["result"]) == [[factor, 2 * factor, 3 * factor, 4 * factor]]


def test_a_child_is_killed_in_a_job(cluster):
    api = cluster.apis[0]
    job_id, child = held_job(api, 3)
    os.kill(child, signal.SIGKILL)
    assert_succeeds(api, job_id, 3)


def test_an_idle_child_is_killed(api):
    os.kill(child := child_of(api), signal.SIGKILL)
    assert_works(api)
    until(lambda: len({each["pid"] for each in api.workers()} - {child}) == 2)


def test_the_fork_server_is_killed_in_a_job(cluster):
    api, (worker,) = cluster.apis[0], cluster.workers
    job_id, child = held_job(api, 6)
    os.kill(worker.fork_server(), signal.SIGKILL)
    assert_succeeds(api, job_id, 6)
    assert not is_alive(child)
    assert child_of(api) in worker.children()


def test_a_child_starts_cold_when_the_fork_server_is_out_of_reach(site):
    with tempfile.TemporaryDirectory() as folder:
        api = site.start_api(environment={"TMPDIR": folder}).ready()
    os.kill(child := child_of(api), signal.SIGKILL)
    assert child_of(api, other_than=[child]) in children_of(api.pid)
    assert_works(api)
    assert "a process starts cold" in api.log()


def test_a_fork_server_that_cannot_import_the_worker_is_not_used():
    script = """
import asyncio
from hlod_worker import fork_server
fork_server._PRELOAD = "nowhere"
print(asyncio.run(fork_server.process_context(fork_server.Settings.read())).get_start_method())
"""
    done = subprocess.run([sys.executable, "-c", script], env=clean_environment(), capture_output=True, text=True)
    assert done.stdout == "spawn\n", done.stderr


def test_the_fork_server_has_nothing_that_its_forks_could_not_share(cluster):
    (worker,) = cluster.workers
    server = Path(f"/proc/{worker.fork_server()}")
    assert len(list(server.glob("task/*"))) == 1
    assert not any(str(cluster.data) in os.readlink(each) for each in server.glob("fd/*"))
    assert not re.search("libcuda|libnccl|cupy|jaxlib", (server / "maps").read_text())
    assert os.getpgid(worker.fork_server()) != os.getpgid(worker.pid)  # so Ctrl-C drains, and kills no child


def test_a_job_that_always_crashes_fails_with_the_signal(cluster):
    api, crashed = cluster.apis[0], []
    job_id = submit(api, endless())
    for _ in range(MAX_ATTEMPTS):
        crashed.append(child_of(api, busy=True, other_than=crashed))
        executing(api, job_id)
        resource.prlimit(crashed[-1], resource.RLIMIT_CORE, (0, 0))
        os.kill(crashed[-1], signal.SIGSEGV)
    assert "SIGSEGV" in ended(api, job_id)["error"]["detail"]
    assert_works(api)


def test_a_worker_is_killed_in_a_job(cluster):
    api, (worker,) = cluster.apis[0], cluster.workers
    job_id, child = held_job(api, 4)
    executable = compiled(api, scale(2))
    orphans = [worker.fork_server(), child, ok(api.http.post("/v1/contexts"), 201)["pid"]]
    worker.kill()
    until(lambda: not any(map(is_alive, orphans)), "the orphans' death")
    until(lambda: not api.workers())
    assert compiled(api, scale(2)) == executable  # needs no worker
    worker.start()
    assert_succeeds(api, job_id, 4)


def test_an_api_is_killed_and_another_answers_for_its_job(cluster):
    first, second = cluster.apis
    job_id, child = held_job(first, 5)
    first.kill()
    assert job_id_of(submit(second, scaling(5))) == job_id
    os.kill(child, signal.SIGCONT)
    assert_succeeds(second, job_id, 5)


def test_a_caller_whose_api_was_killed_does_not_keep_its_job_alive(cluster):
    (first, second), request = cluster.apis, endless()
    with ThreadPoolExecutor(1) as callers:
        callers.submit(first.http.post, "/v1/run", json=request)
        until(lambda: second.metric("hlod_queue_depth", state="running") == 1)
        job_id = submit(second, request)
        first.kill()
    ok(second.http.delete(f"/v1/jobs/{job_id}"))
    assert ended(second, job_id)["state"] == "cancelled"


def test_a_live_caller_whose_lease_lapsed_still_gets_its_answer(cluster):
    first, second = cluster.apis
    _, child = held_job(first, 20)
    with ThreadPoolExecutor(1) as callers:
        waiting = callers.submit(first.http.post, "/v1/run", json=scaling(21))
        until(lambda: second.metric("hlod_queue_depth", state="queued") == 1)
        job_id = submit(second, scaling(21))
        os.kill(first.pid, signal.SIGSTOP)
        try:
            ok(second.http.delete(f"/v1/jobs/{job_id}"))
            assert ended(second, job_id)["state"] == "cancelled"
        finally:
            os.kill(first.pid, signal.SIGCONT)
            os.kill(child, signal.SIGCONT)
        assert outputs(ok(waiting.result())) == [[21, 42, 63, 84]]


def test_redis_is_killed_under_load(cluster):
    api = cluster.apis[1]
    job_id, child = held_job(api, 6)
    with ThreadPoolExecutor(10) as callers:
        waiting = [callers.submit(api.http.post, "/v1/run", json=scaling(factor)) for factor in range(10, 20)]
        until(lambda: api.metric("hlod_queue_depth", state="queued") == 10)
        until(lambda: cluster.redis.client.xlen("hlod:v1:queue:any:stream") == 11)
        until(lambda: cluster.redis.client.info("persistence")["aof_buffer_length"] == 0)
        cluster.redis.kill()
        os.kill(child, signal.SIGCONT)
        for reply in (api.http.post("/v1/compile", content=fresh()), api.http.get("/readyz")):
            refusal(reply, 503, "unavailable")
            assert int(reply.headers["retry-after"]) > 0
        ok(api.http.get("/healthz"))
        ok(api.http.get("/metrics"))
        cluster.redis.start()
        assert [outputs(ok(each.result()))[0][0] for each in waiting] == list(range(10, 20))
    assert_succeeds(api, job_id, 6)


def test_redis_loses_its_data(cluster):
    api = cluster.apis[0]
    with ThreadPoolExecutor(1) as callers:
        waiting = callers.submit(api.http.post, "/v1/run", json=endless())
        until(lambda: api.metric("hlod_queue_depth", state="running") == 1)
        cluster.redis.client.flushall()
        assert "send the request again" in refusal(waiting.result(), 503, "unavailable")["detail"]
    assert_works(api.ready())


def test_a_worker_drains_on_sigterm(cluster):
    api, (worker,) = cluster.apis[0], cluster.workers
    job_id, child = held_job(api, 7)
    worker.terminate()
    until(lambda: worker.http.get("/readyz").status_code == 503)
    os.kill(child, signal.SIGCONT)
    assert worker.wait() == 0
    assert_succeeds(api, job_id, 7)


def test_a_worker_that_cannot_drain_in_time_hands_its_job_back(cluster):
    api, (worker,) = cluster.apis[0], cluster.workers
    job_id = executing(api, submit(api, endless()))
    worker.terminate()
    until(lambda: not api.workers())
    worker.terminate()
    assert worker.wait() == 0
    assert job(api, job_id)["state"] == "queued"
    assert ok(api.http.delete(f"/v1/jobs/{job_id}"))["state"] == "cancelled"


def test_the_embedded_service_drains_on_sigterm_and_keeps_its_results(site):
    api = site.start_api().ready()
    executable = compiled(api, scale(9))
    _, child = held_job(api, 8)
    with ThreadPoolExecutor(1) as callers:
        waiting = callers.submit(api.http.post, "/v1/run", json=scaling(7))
        until(lambda: api.metric("hlod_queue_depth", state="queued") == 1)
        api.terminate()
        until(lambda: api.http.get("/readyz").status_code == 503)
        refusal(api.http.post("/v1/run", json=scaling()), 503, "unavailable")
        os.kill(child, signal.SIGCONT)
        assert outputs(ok(waiting.result())) == [[7, 14, 21, 28]]
    assert api.wait() == 0
    assert not is_alive(child)

    api.environment["HLOD_DRAIN_SECONDS"] = "0"
    api.start()
    assert compiled(api.ready(), scale(9)) == executable | {"cached": True}
    with ThreadPoolExecutor(1) as callers:
        waiting = callers.submit(api.http.post, "/v1/run", json=endless())
        until(lambda: api.metric("hlod_queue_depth", state="running") == 1)
        api.terminate()
        assert "shutting down" in refusal(waiting.result(), 503, "unavailable")["detail"]
    assert api.wait() == 0
    with pytest.raises(httpx.TransportError):
        api.http.get("/healthz")


@pytest.mark.parametrize("whose", ["api", "child"])
def test_the_disk_is_full(api, whose):
    """The kernel refuses to let the process's files grow, as it does on a full disk."""
    known = compiled(api, scale(2))
    until(lambda: len(api.workers()) == 2)
    pids = [api.pid] if whose == "api" else [each["pid"] for each in api.workers()]
    limits = [resource.prlimit(pid, resource.RLIMIT_FSIZE) for pid in pids]
    try:
        for pid, (_, hard) in zip(pids, limits, strict=True):
            resource.prlimit(pid, resource.RLIMIT_FSIZE, (0, hard))
        refusal(api.http.post("/v1/compile", content=fresh()), 507, "disk-full")
        assert compiled(api, scale(2))["id"] == known["id"]
        if whose == "api":
            assert "HLOD_DATA" in refusal(api.http.get("/readyz"), 503, "unavailable")["detail"]
    finally:
        for pid, limit in zip(pids, limits, strict=True):
            resource.prlimit(pid, resource.RLIMIT_FSIZE, limit)
    assert not compiled(api, fresh())["cached"]
    ok(api.http.get("/readyz"))
    assert not list((api.data / "unfinished").iterdir())
