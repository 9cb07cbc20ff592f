"""What the embedded and the cluster queue must both do."""

import asyncio
import functools
import time
import uuid
from contextlib import asynccontextmanager
from unittest import mock

import pytest
from docket import Docket

from hlod_schemas.executables import CompileOptions
from hlod_schemas.jobs import Announcement, Capabilities, CompileTask, JobRecord
from hlod_schemas.problems import ErrorCode, Failure
from hlod_store import open_broker
from hlod_store.jobs import MAX_ATTEMPTS
from tests.service.processes import PATIENCE


def on_both_queues(test, **fields):
    @pytest.mark.parametrize("form", ["embedded", "cluster"])
    def run(form, settings_for):
        settings = settings_for(form, **{"max_queued_jobs": 2} | fields)

        async def main():
            async with asyncio.timeout(PATIENCE), open_broker(settings) as broker:
                await test(broker.jobs, broker.registry)

        asyncio.run(main())

    return run


def job(digest="same", seconds=1000):
    task = CompileTask(options=CompileOptions())
    return JobRecord(id=uuid.uuid4().hex, task=task, digest=digest, queue="any", deadline=time.time() + seconds)


@asynccontextmanager
async def consuming(jobs, handle):
    task = asyncio.create_task(jobs.consume(["any"], 1, handle))
    try:
        yield
    finally:
        task.cancel()
        await asyncio.wait([task])


@on_both_queues
async def test_equal_requests_are_one_job_until_it_ends(jobs, _):
    accepted = await asyncio.gather(*(jobs.submit(job(), "waiting") for _ in range(20)))
    (job_id,) = {each.id for each in accepted}
    assert (await jobs.get(job_id)).waiting == 20
    await jobs.finish(job_id, [], None)
    assert (await jobs.submit(job(), "waiting")).id != job_id


@on_both_queues
async def test_a_job_is_cancelled_when_its_last_caller_leaves(jobs, _):
    job_id = (await jobs.submit(job(), "waiting")).id
    await jobs.submit(joiner := job(), "polling")
    for _ in range(2):  # a repeated DELETE cannot speak for the caller that waits
        assert (await jobs.leave(joiner.share_id(job_id), "polling")).state == "queued"
    assert (await jobs.leave(job_id, "waiting")).state == "cancelled"
    assert await jobs.begin(job_id) is None


@functools.partial(on_both_queues, lease_seconds=1)
async def test_a_waiting_caller_lapses_unless_its_api_renews_its_lease(jobs, _):
    live, dead = [(await jobs.submit(job(digest), "waiting")).id for digest in "ab"]
    waiting = asyncio.create_task(jobs.wait(live))
    assert (await jobs.wait_for_end(dead)).state == "cancelled"
    assert (await jobs.get(live)).shares[live].expires_at > (await jobs.get(dead)).shares[dead].expires_at
    await jobs.finish(live, [], None)
    assert (await waiting).state == "succeeded"


@on_both_queues
async def test_a_job_takes_only_so_many_requests(jobs, _):
    with mock.patch("hlod_store.jobs.MAX_SHARES", 2), pytest.raises(Failure, match="2 equal requests"):
        for _ in range(3):
            await jobs.submit(job(), "polling")


@on_both_queues
async def test_a_full_queue_takes_only_joiners(jobs, _):
    first, _ = [await jobs.submit(job(digest), "waiting") for digest in "ab"]
    with pytest.raises(Failure) as refused:
        await jobs.submit(job("c"), "waiting")
    assert refused.value.has_code(ErrorCode.QUEUE_FULL)
    assert (await jobs.submit(job("a"), "waiting")).id == first.id
    await jobs.begin(first.id)
    await jobs.submit(job("c"), "waiting")
    assert await jobs.depth() == {"queued": 2, "running": 1}


@on_both_queues
async def test_a_job_ends_at_its_deadline_with_no_worker_alive(jobs, _):
    job_id = (await jobs.submit(job(seconds=0.2), "waiting")).id
    await jobs.begin(job_id)
    assert (await jobs.wait_for_end(job_id)).error.status == 504
    assert await jobs.depth() == {"queued": 0, "running": 0}


@on_both_queues
async def test_the_first_ending_counts(jobs, _):
    job_id = (await jobs.submit(job(), "waiting")).id
    await jobs.finish(job_id, ["parse"], None)
    await jobs.finish(job_id, [], ErrorCode.INTERNAL.problem("too late"))
    await jobs.release(job_id, counts_as_attempt=False)
    ended = await jobs.leave(job_id, "waiting")
    assert (ended.state, ended.stages, ended.error) == ("succeeded", ["parse"], None)


@on_both_queues
async def test_a_job_that_kills_its_workers_is_given_up(jobs, _):
    job_id = (await jobs.submit(job(), "waiting")).id
    for _ in range(5):
        await jobs.begin(job_id)
        await jobs.release(job_id, counts_as_attempt=False)
    for _ in range(MAX_ATTEMPTS):
        assert await jobs.begin(job_id)
    assert await jobs.begin(job_id) is None
    assert (await jobs.get(job_id)).error.type == ErrorCode.WORKER_CRASHED.type


@on_both_queues
async def test_a_job_that_is_handed_back_comes_again(jobs, _):
    deliveries = []

    async def handle(job_id):
        deliveries.append(job_id)
        if len(deliveries) == 2:
            await jobs.finish(job_id, [], None)
        return len(deliveries) == 2

    job_id = (await jobs.submit(job(), "waiting")).id
    async with consuming(jobs, handle):
        assert (await jobs.wait_for_end(job_id)).state == "succeeded"
    assert deliveries == [job_id, job_id]


@functools.partial(on_both_queues, max_queued_jobs=100)
async def test_keys_take_turns(jobs, _):
    names, order = {}, []

    async def submit(owner, count):
        for name in (f"{owner}{number}" for number in range(count)):
            names[(await jobs.submit(job(name).replace(owner=owner), "polling")).id] = name

    async def handle(job_id):
        order.append(names[job_id])
        if names[job_id] == "b1":
            await submit("a", 1)
            await submit("c", 2)
        await jobs.finish(job_id, [], None)
        return True

    await submit("b", 30)
    await jobs.leave(list(names)[3], "polling")
    last = list(names)[-1]
    async with consuming(jobs, handle):
        await jobs.wait_for_end(last)
    assert order == ["b0", "b1", "c0", "a0", "b2", "c1", *(f"b{number}" for number in range(4, 30))]


def test_a_job_that_an_older_release_left_in_redis_is_done(settings_for, empty_redis):
    settings, old = settings_for("cluster"), job().replace(polling=2)
    empty_redis.client.set(f"hlod:v1:job:{old.id}", old.model_dump_json(exclude={"owner", "queued_at", "shares"}))

    async def _do_job(job_id):
        raise NotImplementedError

    async def main():
        async with Docket(name="hlod:v1:queue:any", url=empty_redis.url) as docket:
            await docket.add(_do_job, key=old.id)(old.id)
        async with asyncio.timeout(PATIENCE), open_broker(settings) as broker:
            jobs = broker.jobs

            async def handle(job_id):
                await jobs.finish(job_id, [], None)
                return True

            left = await jobs.leave(old.id, "polling")
            assert (left.state, left.polling, left.is_visible(old.id, "any key")) == ("queued", 1, True)
            new = await jobs.submit(job("new"), "polling")
            async with consuming(jobs, handle):
                assert [(await jobs.wait_for_end(each.id)).state for each in (old, new)] == ["succeeded"] * 2

    asyncio.run(main())
    assert not empty_redis.client.exists("hlod:v1:turns:any:entries", "hlod:v1:turns:any:taken")


@on_both_queues
async def test_a_lapsed_worker_is_remembered_until_a_live_one_speaks(_, registry):
    capabilities = Capabilities(
        device="host", plan_device="", gpu=None, gpu_targets=[], compilers={}, cpu_features=set()
    )
    announcement = functools.partial(Announcement, capabilities=capabilities, workers=[])
    await registry.announce(announcement(name="old", expires_at=time.time() - 1))
    assert [(each.name, each.is_live) for each in await registry.announcements()] == [("old", False)]
    await registry.announce(announcement(name="new", expires_at=time.time() + 1000))
    assert [(each.name, each.is_live) for each in await registry.announcements()] == [("new", True)]


@on_both_queues
async def test_counts_add_up(_, registry):
    await registry.count({"jobs/failed": 1, "seconds": 0.25})
    await registry.count({"seconds": 0.5})
    assert await registry.totals() == {"jobs/failed": 1, "seconds": 0.75}
