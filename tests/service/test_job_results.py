"""Describes and frees the result of a job that has succeeded, with no service running."""

import asyncio
import json
import tracemalloc
from contextlib import closing
from types import SimpleNamespace

import pytest

from hlod_api.calls import describe_job, release_result
from hlod_schemas.jobs import JobRecord, RunTask, Share
from hlod_schemas.runs import RunOptions
from hlod_store import Store

TASK = RunTask(program="0" * 64, options=RunOptions())
JOB = JobRecord(id="1" * 32, task=TASK, digest="", queue="", deadline=0, state="succeeded")


@pytest.fixture
def context(settings_for):
    with closing(Store(settings_for("embedded"))) as store:
        yield SimpleNamespace(store=store)


def test_a_job_is_described_in_about_twice_its_results_size(context):
    result = {"values": [0.5] * 200_000}
    context.store.results.add(JOB.result_name, text := json.dumps(result).encode())
    with closing(asyncio.new_event_loop()) as loop:  # `asyncio.run` takes a repr of what its task returns
        tracemalloc.start()
        try:
            described = loop.run_until_complete(describe_job(context, JOB, JOB.id))
            _, peak = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
    assert json.loads(described) == {"id": JOB.id, "state": "succeeded", "stages": [], "result": result, "error": None}
    assert peak < 2.5 * len(text)


@pytest.mark.parametrize(
    "job",
    [JOB.replace(polling=1), JOB.replace(owner="").with_share(JOB.id, Share(owner="", caller="waiting"))],
    ids=["of an older release", "of a waiting caller"],
)
def test_a_delete_leaves_a_result_that_may_be_another_requests(context, job):
    context.store.results.add(job.result_name, b"{}")
    asyncio.run(release_result(context, job, job.id, "polling"))
    assert context.store.artifacts.get(job.result_name) == b"{}"
