"""What the embedded and the cluster queue must both do."""

import asyncio
import functools
import time
import uuid
from unittest import mock

import pytest

from hlod_schemas.executables import CompileOptions
from hlod_schemas.jobs import Announcement, Capabilities, CompileTask, JobRecord
from hlod_schemas.problems import ErrorCode, Failure
from hlod_store import open_broker
from hlod_store.jobs import MAX_ATTEMPTS
from tests.service.processes import PATIENCE


def on_both_queues(test, **fields):
    @pytest.mark.parametrize("form", ["embedded", "cluster"])
    def run(form, settings_for):
        settings = settings_for(form, max_queued_jobs=2, **fields)

        async def main():
            async with asyncio.timeout(PATIENCE), open_broker(settings) as broker:
                await test(broker.jobs, broker.registry)

        asyncio.run(main())

    return run


def job(digest="same", seconds=1000):
    task = CompileTask(options=CompileOptions())
    return JobRecord(id=uuid.uuid4().hex, task=task, digest=digest, queue="any", deadline=time.time() + seconds)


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
    consuming = asyncio.create_task(jobs.consume(["any"], 1, handle))
    assert (await jobs.wait_for_end(job_id)).state == "succeeded"
    consuming.cancel()
    await asyncio.wait([consuming])
    assert deliveries == [job_id, job_id]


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
