"""The figures of docs/fleet.md, from a cluster of real processes on this machine.

python -m benchmarks.fleet [MODEL.hlo]      with a model, also what a warm plan cache saves it
"""

import os
import signal
import sys
import time
from pathlib import Path

from tests.service import programs
from tests.service.processes import Site, temporary_site, until
from tests.service.storm import VICTIMS, storm

JOBS = 200
IDLE_SECONDS = 10


def redis_load(site: Site) -> None:
    """Commands count those inside scripts too. What the cluster does anyway, idle, is taken off a job's."""
    api = site.apis[0]

    def used() -> list[float]:
        info = site.redis.client.info()
        cpu_ms = (info["used_cpu_sys"] + info["used_cpu_user"]) * 1000
        return [time.monotonic(), info["total_reads_processed"], info["total_commands_processed"], cpu_ms]

    def cost(work, times: int) -> list[float]:
        before = used()
        for _ in range(times):
            work()
        return [(now - then) / times for now, then in zip(used(), before, strict=True)]

    programs.assert_works(api)
    idle = cost(lambda: time.sleep(1), IDLE_SECONDS)
    print(f"idle, a worker a second: {_spelt([each / len(site.workers) for each in idle[1:]])}")
    for name, work in {
        "cached compile": lambda: programs.compiled(api, programs.scale(2)),
        "run": lambda: programs.assert_works(api),
        "new compile, one kernel": lambda: programs.compiled(api, programs.fresh()),
    }.items():
        seconds, *figures = cost(work, JOBS)
        net = [each - rate * seconds for each, rate in zip(figures, idle[1:], strict=True)]
        print(f"{name}: {_spelt(net)}; {seconds * 1000:.1f} ms at the client")


def failover(site: Site) -> None:
    """From kill -9 until the job is being run again by the other worker."""
    api = site.apis[0]
    for victim in ("child", "worker"):
        until(lambda: sum(not each["busy"] for each in api.workers()) == len(site.workers))
        job_id = programs.executing(api, programs.submit(api, programs.endless()))
        child = _busy_child(api)
        worker = next(each for each in site.workers if child in each.children())
        started = time.monotonic()
        os.kill(child if victim == "child" else worker.pid, signal.SIGKILL)
        _busy_child(api, other_than=child)
        print(f"failover after a {victim} is killed: {time.monotonic() - started:.1f} s")
        api.http.delete(f"/v1/jobs/{job_id}")
    worker.wait()
    worker.start()
    worker.ready()


def under_kills(site: Site) -> None:
    started = time.monotonic()
    endings = storm(site, requests=1000, clients=50, kills_of_each=5)
    seconds = time.monotonic() - started
    print(f"1,000 requests from 50 clients, under {5 * len(VICTIMS)} kills: {dict(endings)} in {seconds:.0f} s")


def plan_cache(model: Path) -> None:
    """A new worker's first run of a compiled model, with the plan cache empty and then full."""
    with temporary_site() as site:
        api, (worker,) = site.start_cluster().apis[0], site.workers
        executable = programs.compiled(api, model.read_text())
        for cache in ("cold", "warm"):
            timed, started = api.metric("hlod_plan_candidates_timed_total"), time.monotonic()
            programs.ok(api.http.post(f"/v1/executables/{executable['id']}/run", json={"inputs": "random"}))
            seconds, timed = time.monotonic() - started, api.metric("hlod_plan_candidates_timed_total") - timed
            print(f"{model.stem}, {cache} plan cache: first run {seconds:.2f} s, {timed:.0f} candidates timed")
            worker.terminate()
            worker.wait()
            worker.start()
            worker.ready()
            api.ready()


def _busy_child(api, other_than: int = 0) -> int:
    return until(lambda: [each["pid"] for each in api.workers() if each["busy"] and each["pid"] != other_than])[0]


def _spelt(figures: list[float]) -> str:
    return "{:.0f} round trips, {:.0f} commands, {:.2f} ms of Redis's CPU".format(*figures)


if __name__ == "__main__":
    with temporary_site() as cluster:
        cluster.start_cluster(apis=2, workers=2)
        for benchmark in (redis_load, failover, under_kills):
            benchmark(cluster)
    for path in sys.argv[1:]:
        plan_cache(Path(path))
