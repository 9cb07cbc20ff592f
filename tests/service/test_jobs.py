"""Jobs as callers see them, in both forms of the service."""

import json
import socket

import pytest

from hlod_schemas.jobs import job_id_of
from hlod_schemas.tensor_files import dump_tensors
from hlod_store.results import DELETED
from tests.service.processes import LOOPBACK, temporary_site, until
from tests.service.programs import (
    ASYNC,
    COUNT,
    arrays,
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
    tensor,
)

pytestmark = pytest.mark.slow

OTHER_KEY = {"Authorization": "Bearer other"}


@pytest.fixture(scope="module", params=["embedded", "cluster"])
def api(request):
    with temporary_site(max_queued_jobs=2, api_keys="own,other") as site:
        api = site.start_cluster().apis[0] if request.param == "cluster" else site.start_api().ready()
        api.http.headers["Authorization"] = "Bearer own"
        yield api


def cancel(api, job_id):
    return ok(api.http.delete(f"/v1/jobs/{job_id}"))["state"]


def waiting_caller(api, request):
    body = api.http.build_request("POST", "/v1/run", json=request).content.decode()
    connection = socket.create_connection((LOOPBACK, api.port))
    headers = f"Host: localhost\r\nAuthorization: Bearer own\r\nContent-Length: {len(body)}"
    connection.sendall(f"POST /v1/run HTTP/1.1\r\n{headers}\r\n\r\n{body}".encode())
    return connection


def test_a_job_holds_what_the_call_would_have_answered(api):
    source = fresh()
    accepted = api.http.post("/v1/compile", content=source, headers=ASYNC)
    assert accepted.headers["location"] == f"/v1/jobs/{ok(accepted, 202)['id']}"
    done = ended(api, accepted.json()["id"])
    assert (done["state"], done["result"]["id"], done["error"]) == ("succeeded", compiled(api, source)["id"], None)
    assert ok(api.http.get(accepted.headers["location"] + "/result")) == done["result"]

    cached = ok(api.http.post("/v1/compile", content=source, headers=ASYNC), 202)
    assert (cached["state"], cached["result"]["cached"], job(api, cached["id"])) == ("succeeded", True, cached)
    lowering = ok(api.http.post("/v1/lower?stage=hlo", content=source, headers=ASYNC), 202)
    assert ended(api, lowering["id"])["result"].startswith("HloModule")
    assert outputs(ended(api, submit(api, scaling(3)))["result"]) == [[3, 6, 9, 12]]


def test_deleting_a_job_that_has_succeeded_frees_its_result(api):
    job_id = submit(api, scaling(9))
    assert ended(api, job_id)["state"] == "succeeded"
    size, before = len(api.http.get(f"/v1/jobs/{job_id}/result").content), api.metric("hlod_store_bytes")
    assert cancel(api, job_id) == "succeeded"
    assert api.metric("hlod_store_bytes") <= before - size + len(DELETED)
    assert "deleted" in refusal(api.http.get(f"/v1/jobs/{job_id}/result"), 409, "no-result")["detail"]


def test_a_shared_result_stays_until_its_last_request_is_deleted(api):
    blocker = executing(api, submit(api, endless()))
    early, first, last = (submit(api, scaling(11)) for _ in range(3))
    cancel(api, early)
    cancel(api, blocker)
    ended(api, last)
    for job_id in (early, first, first):
        cancel(api, job_id)
    assert outputs(job(api, last)["result"]) == [[11, 22, 33, 44]]
    cancel(api, last)
    assert job(api, last)["result"] is None


def test_an_empty_result_is_not_taken_for_a_deleted_one(api):
    path, no_kernels = "/v1/lower?stage=ptx", "ENTRY e { ROOT x = f32[4] parameter(0) }"
    reply = api.http.post(path, content=no_kernels)
    assert (reply.status_code, reply.text) == (200, "")
    assert ended(api, ok(api.http.post(path, content=no_kernels, headers=ASYNC), 202)["id"])["result"] == ""


def test_a_job_has_not_failed_for_a_request_that_withdrew_from_it(api):
    blocker = executing(api, submit(api, endless()))
    with waiting_caller(api, scaling(13)) as waiting:
        until(lambda: api.metric("hlod_queue_depth", state="queued") == 1)
        withdrawn = submit(api, scaling(13))
        cancel(api, withdrawn)
        cancel(api, blocker)
        assert waiting.recv(12) == b"HTTP/1.1 200"
    assert job(api, withdrawn)["state"] == "succeeded"


def test_every_prefer_header_is_read_as_a_list_of_preferences(api):
    for status, *headers in [
        (202, "wait=10", "respond-async"),
        (202, 'note="a,b", Respond-Async; x=1'),
        (200, 'note="a, respond-async"', "no-respond-async"),
        (200,),
    ]:
        reply = api.http.post("/v1/compile", content=scale(2), headers=[("Prefer", each) for each in headers])
        assert (reply.status_code, reply.headers["vary"]) == (status, "Prefer")
        if status == 202:
            ended(api, reply.json()["id"])


def test_a_failed_job_holds_its_problem(api):
    failed = ended(api, submit(api, {"source": scale(2).replace("multiply", "mulitply")}))
    assert (failed["state"], failed["result"], failed["error"]["diagnostics"][0]["line"]) == ("failed", None, 7)
    assert refusal(api.http.get(f"/v1/jobs/{failed['id']}/result"), 422, "invalid-module") == failed["error"]
    refusal(api.http.get(f"/v1/jobs/{'0' * 32}"), 404, "not-found")


def test_events_follow_a_job_until_it_is_cancelled(api):
    job_id, events = submit(api, endless()), []
    with api.http.stream("GET", f"/v1/jobs/{job_id}/events") as stream:
        assert stream.headers["content-type"].startswith("text/event-stream")
        for line in stream.iter_lines():
            if line.startswith("data: "):
                events.append(json.loads(line.removeprefix("data: ")))
                if "run" in events[-1]["stages"]:
                    assert cancel(api, job_id) == "cancelled"
    assert [event["state"] for event in events[-2:]] == ["running", "cancelled"]
    refusal(api.http.get(f"/v1/jobs/{job_id}/result"), 409, "no-result")
    assert_works(api)


def test_equal_requests_share_a_job_and_the_queue_is_bounded(api):
    request = endless()
    with waiting_caller(api, request):
        until(lambda: api.metric("hlod_queue_depth", state="running") == 1)
        shared = executing(api, submit(api, request))
        assert cancel(api, shared) == "running"  # the other caller still waits
        until(lambda: api.workers()[0]["busy"])

        queued = [submit(api, scaling(factor)) for factor in (4, 5)]
        full = api.http.post("/v1/run", json=scaling(6))
        refusal(full, 429, "queue-full")
        assert int(full.headers["retry-after"]) > 0
        assert job_id_of(submit(api, scaling(5))) == queued[1]
        assert api.metric("hlod_queue_depth", state="queued") == 2
        assert [cancel(api, job_id) for job_id in queued] == ["cancelled", "queued"]
    assert ended(api, shared)["state"] == "cancelled"  # now that it has hung up
    assert outputs(ended(api, queued[1])["result"]) == [[5, 10, 15, 20]]


def test_a_job_belongs_to_the_key_that_asked(api):
    running, source = executing(api, submit(api, endless())), fresh()
    own = ok(api.http.post("/v1/compile", content=source, headers=ASYNC), 202)["id"]
    joined = ok(api.http.post("/v1/compile", content=source, headers=ASYNC | OTHER_KEY), 202)["id"]
    cached = ok(api.http.post("/v1/compile", content=COUNT, headers=ASYNC), 202)["id"]
    assert job_id_of(joined) == own
    for job_id, key in [(running, OTHER_KEY), (own, OTHER_KEY), (cached, OTHER_KEY), (joined, {})]:
        for method, part in [("GET", ""), ("GET", "/result"), ("GET", "/events"), ("DELETE", "")]:
            refusal(api.http.request(method, f"/v1/jobs/{job_id}{part}", headers=key), 404, "not-found")
    assert [job(api, each)["state"] for each in (running, own, cached)] == ["running", "queued", "succeeded"]
    cancel(api, running)
    result = ended(api, own)["result"]
    assert ok(api.http.get(f"/v1/jobs/{joined}/result", headers=OTHER_KEY)) == result


def test_a_key_does_not_wait_for_all_the_jobs_of_another(api):
    first = executing(api, submit(api, endless()))
    second = submit(api, endless())
    other = ok(api.http.post("/v1/run", json=scaling(3), headers=ASYNC | OTHER_KEY), 202)["id"]
    cancel(api, first)
    until(lambda: api.http.get(f"/v1/jobs/{other}/result", headers=OTHER_KEY).status_code == 200)
    assert cancel(api, second) == "cancelled"


def test_a_request_withdraws_only_itself(api):
    request = endless()
    first, second, third = (submit(api, request) for _ in range(3))
    executing(api, first)
    assert [cancel(api, each) for each in (first, first, third, third, first)] == ["running"] * 5
    assert job(api, second)["id"] == second
    assert cancel(api, second) == "cancelled"


def children(api):
    return [each["pid"] for each in api.workers()]


@pytest.mark.parametrize("how", ["inline", "uploaded", "emulated"])
def test_hanging_up_stops_a_loop_and_the_child_lives(api, how):
    assert_works(api)
    request, before = endless(), children(api)
    if how == "uploaded":
        file = dump_tensors({"0": arrays(request["inputs"])[0]})
        request["inputs"] = [{"ref": ok(api.http.post("/v1/tensors", content=file))["items"][0]["ref"]}]
    elif how == "emulated":
        request |= {"emulate": True, "target": "sm_80"}
    with waiting_caller(api, request):
        until(lambda: api.metric("hlod_queue_depth", state="running") == 1)
        job_id = executing(api, submit(api, request))
        assert cancel(api, job_id) == "running"
    assert ended(api, job_id)["state"] == "cancelled"
    assert outputs(ok(api.http.post("/v1/run", json=request | {"inputs": [tensor(3)]}))) == [3]
    assert children(api) == before


def test_a_program_that_loops_for_ever_is_stopped_at_its_deadline(api):
    before = children(api)
    refusal(api.http.post("/v1/run", json=endless() | {"timeout": 1}), 504, "timed-out")
    assert_works(api)
    assert children(api) == before
