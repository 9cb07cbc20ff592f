"""Contexts and uploads over HTTP, on a service with two keys."""

import os
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import httpx
import numpy as np
import pytest

from hlod_schemas.settings import Settings
from hlod_schemas.tensor_files import dump_tensors, load_tensors
from hlod_schemas.tensors import DTYPES, tensor_ref
from tests.service import programs
from tests.service.counters import COUNTER, Counter, events_of, number
from tests.service.processes import LOOPBACK, PATIENCE, free_port, temporary_site, until
from tests.service.programs import ASYNC, compiled, ok, outputs, refusal, scale, tensor

pytestmark = pytest.mark.slow

MiB = 2**20
SAFETENSORS = {"Content-Type": "application/x-safetensors"}


@pytest.fixture(scope="module")
def api():
    limits = {"max_tensor_bytes": MiB, "max_run_bytes": 4 * MiB, "hot_bytes": 0}
    with temporary_site(api_keys="mine,theirs", **limits) as site:
        api = site.start_api().ready()
        api.http.headers["Authorization"] = "Bearer mine"
        api.data = site.data / "v1"
        yield api


@pytest.fixture
def other(api):
    headers = {"Authorization": "Bearer theirs"}
    with httpx.Client(base_url=api.url, headers=headers, timeout=PATIENCE, trust_env=False) as http:
        yield SimpleNamespace(http=http)


def upload(api, array):
    return {"ref": ok(api.http.post("/v1/tensors", content=dump_tensors({"0": array})))["items"][0]["ref"]}


def put(api, array, start=None, end=None, data=None):
    query = {"dtype": next(name for name, dtype in DTYPES.items() if dtype == array.dtype)}
    query["shape"] = ",".join(map(str, array.shape))
    span, piece = ("*", b"") if start is None else (f"{start}-{end - 1}", (data or array.tobytes())[start:end])
    headers = {"Content-Range": f"bytes {span}/{array.nbytes}"}
    return api.http.put(f"/v1/tensors/{tensor_ref(array)}", params=query, headers=headers, content=piece)


def test_a_donated_handle_is_consumed_and_a_released_one_is_gone(api):
    counter = Counter(api)
    assert (counter.context["device"], counter.context["bytes"], counter.step()) == ("host", 0, 1)
    spent = counter.count
    assert (counter.step(), counter.fetch(), counter.describe()["bytes"]) == (2, 2, 4)
    assert "donated" in refusal(counter.send(inputs=[spent, number(1)]), 422, "unknown-tensor")["detail"]
    assert counter.step(inputs=[counter.count, counter.count]) == 4
    ok(api.http.delete(f"{counter.url}/tensors/{counter.count['handle']}"), 204)
    refusal(api.http.get(f"{counter.url}/tensors/{counter.count['handle']}"), 404, "not-found")
    assert counter.describe()["bytes"] == 0
    ok(api.http.delete(counter.url), 204)
    refusal(counter.send(), 410, "context-lost")


def test_an_uploaded_tensor_is_copied_for_an_aliased_parameter(api):
    counter, start = Counter(api), upload(api, np.int32(10))
    assert [counter.step(inputs=[start, start], steps=steps, feed=[[0, 0]]) for steps in (1, 3, 1)] == [20, 40, 20]


def test_steps_touch_neither_the_store_nor_the_queue(api):
    def traces():
        files = {path: path.stat().st_mtime_ns for path in api.data.rglob("*") if "-shm" not in path.name}
        return files, api.metric("hlod_jobs_total")

    counter, one = Counter(api), upload(api, np.int32(1))
    counter.step(inputs=[counter.count, one])
    before = traces()
    assert [counter.step(inputs=[counter.count, one]) for _ in range(3)] == [2, 3, 4]
    assert traces() == before


def test_a_module_and_a_safetensors_file_can_run_in_a_context(api):
    counter = Counter(api)
    counter.count = ok(api.http.post("/v1/run", json=counter.fields(source=COUNTER)))["outputs"][0]
    body = dump_tensors({"1": np.int32(5)}, {"handle.0": counter.count["handle"]})
    query = {"context": counter.context["id"], "keep": "0", "steps": 2, "feed": "[[0,0]]"}
    arrays, metadata = load_tensors(ok(api.http.post(counter.path, content=body, params=query, headers=SAFETENSORS)))
    assert arrays == {"1": 11} and "handle.0" in metadata


@pytest.mark.parametrize(
    ("changes", "kind", "message"),
    [
        ({"keep": [2]}, "invalid-request", "no result 2"),
        ({"feed": [[0, 0], [1, 0]]}, "invalid-request", "only one result"),
        ({"feed": [[0, 7]]}, "invalid-request", "2 parameters"),
        ({"steps": 0}, "invalid-request", "steps"),
        ({"context": None}, "invalid-request", "need a `context`"),
        ({"context": None, "keep": []}, "unknown-tensor", "needs the run field `context`"),
        ({"emulate": True}, "invalid-request", "not opened with it"),
        ({"inputs": []}, "invalid-inputs", "must be 2"),
        ({"headers": ASYNC}, "invalid-request", "not a job"),
    ],
)
def test_a_refused_run_consumes_nothing(api, changes, kind, message):
    counter = Counter(api)
    counter.step()
    assert message in refusal(counter.send(**changes), 422, kind)["detail"]
    refusal(counter.send(inputs=[counter.count, tensor(1.0)]), 422, "invalid-inputs")
    assert counter.step() == 2


def test_what_takes_another_device_or_several_is_refused(api):
    counter = Counter(api)
    refusal(api.http.post("/v1/contexts", json={"target": "sm_90"}), 409, "no-device")
    refusal(api.http.post("/v1/contexts", json={"devices": 1000}), 409, "no-device")
    replicated = COUNTER.replace("counter,", "counter, replica_count=2,")
    assert (
        "only whole arrays"
        in refusal(api.http.post("/v1/run", json=counter.fields(source=replicated)), 409, "no-device")["detail"]
    )
    refusal(api.http.post("/v1/run", json=counter.fields(source=COUNTER, target="sm_90")), 409, "no-device")


def test_random_inputs_that_cannot_fit_are_refused_before_they_are_drawn(api):
    counter = Counter(api)
    reply = api.http.post("/v1/run", json=counter.fields(source=scale(2, size=2**30), inputs="random", keep=[]))
    assert "4,294,967,296 bytes of memory, and the limit" in refusal(reply, 422, "out-of-memory")["detail"]
    assert counter.step() == 1


@pytest.mark.parametrize("body", ['{"idle_seconds": NaN}', '{"devices": 0}', "[]"])
def test_odd_options_open_no_context(api, body):
    refusal(api.http.post("/v1/contexts", content=body), 422, "invalid-request")


def test_a_context_that_asks_never_to_expire_gets_the_servers_limit(api):
    context = ok(api.http.post("/v1/contexts", content='{"idle_seconds": 1e999}'), 201)
    assert context["idle_seconds"] == Settings().max_context_idle_seconds


def test_steps_in_a_files_metadata_are_not_ignored_without_a_context(api):
    def send(fields):
        body = dump_tensors({"0": np.int32(0), "1": np.int32(1)}, {"fields": fields})
        return api.http.post(Counter(api).path, content=body, headers=SAFETENSORS)

    assert "needs a `context`" in refusal(send('{"steps": 5}'), 422, "invalid-request")["detail"]
    ok(send("the caller's own note"))


def test_retries_step_once_even_when_they_overlap(api):
    counter, key = Counter(api), {"Idempotency-Key": "again"}
    counter.step()
    with ThreadPoolExecutor(4) as pool:
        answers = list(pool.map(lambda _: ok(counter.send(key, steps=200, feed=[[0, 0]])), range(4)))
    assert answers == [answers[0]] * 4
    assert "another request" in refusal(counter.send(key), 422, "invalid-request")["detail"]
    counter.count = answers[0]["outputs"][0]
    assert counter.step() == 202


def test_a_stream_names_its_handles_then_gives_each_step_and_is_repeated_for_a_retry(api):
    counter, streams = Counter(api), []
    for _ in range(2):
        with counter.stream(3, {"Idempotency-Key": "stream"}) as reply:
            streams.append(list(events_of(reply)))
    (_, first), *steps, (_, answer) = streams[0]
    assert [name for name, _ in streams[0]] == ["handles", "step", "step", "step", "answer"]
    assert [outputs(step) for _, step in steps] == [[1], [2], [3]]
    assert (answer["outputs"][0], answer["steps"], streams[1]) == (first["outputs"][0], 3, streams[0])


def test_after_a_hang_up_the_handles_hold_the_last_finished_step(api):
    counter, neighbour, key = Counter(api), Counter(api), {"Idempotency-Key": "cut"}
    fields = {"inputs": [number(0), number(1)]}
    with counter.stream(10**7, key, **fields) as reply:
        counter.count = next(events := events_of(reply))[1]["outputs"][0]
        assert neighbour.step() == 1  # the stream does not keep the device to itself
        del events
    count = counter.fetch()
    with counter.stream(10**7, key, **fields) as reply:
        assert [*events_of(reply)][-1][1]["steps"] == count < 10**7
    assert counter.step() == count + 1


def test_a_time_limit_ends_the_run_and_no_context(api):
    counter, looping = Counter(api), Counter(api)
    counter.step(), looping.step()
    endless = programs.endless() | {"timeout": 0.2}
    compiled(api, endless["source"])
    refusal(api.http.post("/v1/run", json=endless | {"context": looping.context["id"]}), 504, "timed-out")
    refusal(api.http.post("/v1/run", json=endless), 504, "timed-out")  # a job
    assert (counter.step(), looping.step()) == (2, 2)


def test_a_hang_up_or_a_close_stops_a_run_that_would_hold_the_device_for_ever(api):
    counter, looping = Counter(api), Counter(api)
    path = f"/v1/executables/{compiled(api, programs.COUNT)['id']}/run"
    with pytest.raises(httpx.ReadTimeout):
        api.http.post(path, json={"inputs": [upload(api, np.float32(-1))]}, timeout=0.3)
    assert counter.step() == 1
    with pytest.raises(httpx.ReadTimeout):
        fields = {"inputs": [tensor(-1)], "context": looping.context["id"]}
        api.http.post(path, json=fields, headers={"Idempotency-Key": "loop"}, timeout=0.3)
    ok(api.http.delete(looping.url), 204)
    assert counter.step() == 2


def test_a_context_has_an_owner_a_memory_limit_and_an_idle_limit(api, other):
    counter = Counter(api, max_bytes=6)
    counter.step()
    for reply in (
        other.http.get(counter.url),
        other.http.delete(counter.url),
        other.http.post(counter.path, json=counter.fields()),
    ):
        refusal(reply, 404, "not-found")
    theirs = Counter(other)
    refusal(theirs.send(inputs=[counter.count, number(1)]), 422, "unknown-tensor")
    assert "limit is 6" in refusal(counter.send(keep="all"), 422, "out-of-memory")["detail"]
    assert counter.step() == 2
    brief = Counter(api, idle_seconds=0.2)
    until(lambda: api.http.get(brief.url).status_code == 410)


def test_uploaded_tensors_stay_on_the_device_until_it_is_full(api):
    size = MiB // 8
    paths = [f"/v1/executables/{compiled(api, scale(factor, size=size))['id']}/run" for factor in (2, 3)]
    context = ok(api.http.post("/v1/contexts"), 201)["id"]

    def first_of(ref, path=paths[0]):
        reply = api.http.post(path, json={"context": context, "inputs": [ref]})
        return outputs(reply.json())[0][0] if reply.is_success else reply.json()["type"]

    first, *others = (upload(api, np.full(size, value, np.float32)) for value in range(1, 11))
    assert first_of(first) == 2
    (api.data / "tensors" / first["ref"]).unlink()  # so that only the device has it
    assert [first_of(first, path) for path in paths] == [2, 3]
    assert [first_of(ref) for ref in others] == list(range(4, 22, 2))
    assert first_of(first).endswith("unknown-tensor")


@pytest.mark.parametrize("dtype", ["bf16", "s4", "c128"])
def test_a_tensor_arrives_in_pieces_in_any_order(api, other, dtype):
    array = (np.arange(60).reshape(3, 20) % 7).astype(DTYPES[dtype])
    last = array.nbytes - 1
    assert ok(put(api, array, 25, 41), 202)["missing"] == [[0, 24], [41, last]]
    assert ok(put(other, array), 202)["missing"] == [[0, last]]
    assert ok(put(api, array, 0, 30), 202)["missing"] == ok(put(api, array), 202)["missing"] == [[41, last]]
    assert ok(put(api, array, 41, last + 1))["ref"] == tensor_ref(array)
    assert load_tensors(ok(api.http.get(f"/v1/tensors/{tensor_ref(array)}"))).arrays["0"].tolist() == array.tolist()
    assert not list((api.data / "pieces").iterdir())


def test_wrong_pieces_are_refused_and_store_nothing(api):
    array = np.arange(8, dtype=np.float32)
    path = f"/v1/tensors/{tensor_ref(array)}"
    assert "not the one" in refusal(put(api, array, 0, 32, bytes(32)), 422, "invalid-request")["detail"]
    for span, body in [("bytes 0-3/31", bytes(4)), ("bytes 30-33/32", bytes(4)), ("bytes 0-3/32", b"x"), ("all", b"")]:
        reply = api.http.put(f"{path}?dtype=f32&shape=8", headers={"Content-Range": span}, content=body)
        refusal(reply, 422, "invalid-request")
    refusal(api.http.put(f"{path}?dtype=f32&shape=-8", content=array.tobytes()), 422, "invalid-request")
    huge = {"Content-Range": f"bytes */{10**15}"}
    refusal(api.http.put(f"{path}?dtype=u8&shape={10**15}", headers=huge), 413, "too-large")
    assert api.http.head(path).status_code == 404
    ok(api.http.put(f"{path}?dtype=f32&shape=8", content=array.tobytes()))


def test_a_tensor_goes_when_every_key_has_withdrawn_it(api, other):
    path = f"/v1/tensors/{upload(api, np.float32([4, 2]))['ref']}"
    refusal(other.http.delete(path), 404, "not-found")
    upload(other, np.float32([4, 2]))
    assert [api.http.delete(path).status_code, api.http.head(path).status_code] == [204, 204]
    assert [other.http.delete(path).status_code, api.http.head(path).status_code] == [204, 404]


def test_when_the_process_dies_every_context_is_lost_and_new_ones_work(api):
    counter, streaming = Counter(api), Counter(api)
    counter.step()
    with streaming.stream(10**7) as reply:
        next(events := events_of(reply))
        os.kill(counter.context["pid"], signal.SIGKILL)
        _, *steps, (name, problem) = [("step", {"outputs": [number(0)]}), *events]
    assert [outputs(step)[0] for _, step in steps] == list(range(1, len(steps) + 1))
    assert (name, problem["status"]) == ("problem", 410)
    refusal(counter.send(), 410, "context-lost")
    assert Counter(api).step() == 1


def test_a_fleet_steps_through_any_api_even_without_redis_and_keeps_used_tensors(site):
    site.settings |= {"store_bytes": 200_000, "hold_seconds": 0, "context_port": (port := free_port())}
    first, second = site.start_cluster(apis=2).apis
    counter, one = Counter(first), upload(first, np.int32(1))
    assert counter.step(inputs=[counter.count, one]) == 1
    for value in range(3):
        ok(put(second, array := np.full(90_000, value, np.uint8), 0, 500), 202)
        ok(put(first, array, 500, array.nbytes))
    assert first.http.head(f"/v1/tensors/{one['ref']}").status_code == 204
    with socket.create_connection((LOOPBACK, port)) as stranger:
        stranger.sendall(bytes(64))
        assert stranger.recv(1) == b""
    counter.api = second
    assert counter.step() == 2
    site.redis.kill()
    assert counter.step() == 3
    site.workers[0].kill()
    until(lambda: second.http.get(counter.url).status_code == 410)
    refusal(counter.send(), 410, "context-lost")


def test_an_api_that_cannot_connect_to_its_worker_still_does_runs_by_reference(site, tmp_path):
    with socket.socket() as closed:  # it is bound and does not listen, as if a firewall refused the connection
        closed.bind((LOOPBACK, 0))
        port = closed.getsockname()[1]
        (tmp_path / "sitecustomize.py").write_text(
            "from hlod_schemas import jobs\n"
            "init = jobs.Endpoint.__init__\n"
            f"jobs.Endpoint.__init__ = lambda self, **fields: init(self, **fields | dict(port={port}))"
        )
        path = os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])
        api = site.start_api(environment={"PYTHONPATH": path}).ready()
        assert "HLOD_CONTEXT_HOST" in refusal(api.http.post("/v1/contexts"), 503, "unavailable")["detail"]
        fields = {"inputs": [upload(api, np.ones(4, np.float32))]}
        answer = ok(api.http.post(f"/v1/executables/{compiled(api, scale(2))['id']}/run", json=fields))
    assert list(outputs(answer)[0]) == [2] * 4
