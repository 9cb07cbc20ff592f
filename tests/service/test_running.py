"""/v1/run, /v1/executables/{id}/run and /v1/tensors."""

import json
import re

import numpy as np
import pytest
import safetensors.numpy

from hlod_schemas.tensor_files import dump_tensors, load_tensors
from hlod_schemas.tensors import tensor_ref
from tests.service.programs import arrays, compiled, fresh, ok, outputs, refusal, scale, scaling, tensor

SAFETENSORS = {"Content-Type": "application/x-safetensors"}

SUBTRACT = """HloModule subtract
ENTRY main {
  a = f32[2,3]{0,1} parameter(0)
  b = f32[2,3] parameter(1)
  difference = f32[2,3] subtract(a, b)
  ROOT both = (f32[2,3], f32[2,3]) tuple(difference, b)
}"""
ALL_REDUCE = """HloModule all_reduce, replica_count=2
sum {
  a = f32[] parameter(0)
  b = f32[] parameter(1)
  ROOT c = f32[] add(a, b)
}
ENTRY main {
  x = f32[2] parameter(0)
  ROOT y = f32[2] all-reduce(x), replica_groups={}, to_apply=sum
}"""
FEEDS = """HloModule feeds
ENTRY main {
  start = token[] after-all()
  fed = (f32[2], token[]) infeed(start)
  x = f32[2] get-tuple-element(fed), index=0
  read = token[] get-tuple-element(fed), index=1
  negated = f32[2] negate(x)
  written = token[] outfeed(negated, read), outfeed_shape=f32[2]
  ROOT y = f32[2] add(x, x)
}"""
A, B = np.arange(6, dtype=np.float32).reshape(2, 3), np.full((2, 3), 10, np.float32)


def run_path(api, source, **options):
    return f"/v1/executables/{compiled(api, source, **options)['id']}/run"


@pytest.mark.parametrize(
    ("fields", "device", "target"), [({}, "host", "host"), ({"emulate": True}, "emulator", "sm_90")]
)
def test_a_run_compiles_for_what_is_at_hand(api, fields, device, target):
    result = ok(api.http.post("/v1/run", json=scaling(2) | fields | {"repeat": 3}))
    assert (outputs(result), result["outfeed"]) == ([[2, 4, 6, 8]], [])
    assert (result["device"], result["executable"]["target"]) == (device, target)
    assert result.keys() == {"executable", "device", "outputs", "outfeed", "timings_ms"}
    assert result["timings_ms"]["execute"] > 0


def test_curl_can_send_and_read_plain_numbers(api):
    inputs = [{"dtype": "f32", "shape": [4], "values": [1, "NaN", "-Infinity", 0.5]}]
    form = {"Content-Type": "application/x-www-form-urlencoded"}
    reply = api.http.post(
        run_path(api, scale(2)) + "?encoding=values", content=json.dumps({"inputs": inputs}), headers=form
    )
    assert ok(reply)["outputs"] == [{"dtype": "f32", "shape": [4], "values": [2, "NaN", "-Infinity", 1]}]


def test_an_executable_stays_loaded(api):
    path, misses = run_path(api, fresh()), api.metric("hlod_loads_total", cache="miss")
    results = [outputs(ok(api.http.post(path, json={"inputs": [tensor([n] * 4)]}))) for n in range(5)]
    assert results == [[[3 * n] * 4] for n in range(5)]
    assert api.metric("hlod_loads_total", cache="miss") - misses <= len(api.workers())


def test_a_profile_times_each_kernel(api):
    result = ok(api.http.post("/v1/run", json={"source": scale(2), "inputs": "random", "profile": True}))
    assert list(result["kernel_ms"]) == [kernel["name"] for kernel in result["executable"]["kernels"]]


def test_replicas_have_inputs_and_outputs_of_their_own(api):
    path = run_path(api, ALL_REDUCE)
    result = ok(api.http.post(path, json={"replica_inputs": [[tensor([1, 2])], [tensor([10, 20])]]}))
    assert [arrays(each)[0].tolist() for each in result["replica_outputs"]] == [[11, 22], [11, 22]]
    assert len(ok(api.http.post(path, json={"inputs": "random"}))["replica_outputs"]) == 2
    assert (
        "2 replicas" in refusal(api.http.post(path, json={"inputs": [tensor([1, 2])]}), 422, "invalid-inputs")["detail"]
    )
    uneven = {"replica_inputs": [[tensor([1, 2])], [tensor([1])]]}
    assert "replica 1" in refusal(api.http.post(path, json=uneven), 422, "invalid-inputs")["detail"]


def test_feeds_go_in_and_come_out(api):
    path = run_path(api, FEEDS)
    assert "infeed" in refusal(api.http.post(path), 422, "invalid-inputs")["detail"]
    result = ok(api.http.post(path, json={"infeed": [tensor([1, 2])]}))
    assert (outputs(result), arrays(result["outfeed"])[0].tolist()) == ([[2, 4]], [-1, -2])
    file = ok(api.http.post(path, content=dump_tensors({"infeed.0": np.float32([1, 2])}), headers=SAFETENSORS))
    assert {name: array.tolist() for name, array in load_tensors(file).arrays.items()} == {
        "0": [2, 4],
        "outfeed.0": [-1, -2],
    }


@pytest.mark.parametrize(
    ("inputs", "messages"),
    [
        ([tensor(A, np.int32), tensor(B.T)], ["input 0 must be f32[2,3]", "input 1 must be f32[2,3]"]),
        ([tensor(A)], ["the number of inputs must be 2, but is 1"]),
        ([tensor(A) | {"b64": "AAAA"}, tensor(B) | {"b64": "!"}], ["inputs[0]: f32[2,3] takes", "inputs[1]: b64"]),
    ],
)
def test_every_fault_in_the_inputs_is_listed(api, inputs, messages):
    problem = refusal(api.http.post(run_path(api, SUBTRACT), json={"inputs": inputs}), 422, "invalid-inputs")
    for message, diagnostic in zip(messages, problem["diagnostics"], strict=True):
        assert message in diagnostic["message"]


def test_a_target_that_no_worker_has_is_a_conflict(api):
    for reply in (
        api.http.post("/v1/run", json=scaling() | {"target": "sm_90"}),
        api.http.post(run_path(api, scale(2), target="sm_90"), json={"inputs": "random"}),
        api.http.post("/v1/compile?target=sm_90&autotune=true", content=scale(2)),
    ):
        assert re.search(r"sm_90.*\. Available: host", refusal(reply, 409, "no-device")["detail"])
    refusal(api.http.post("/v1/run", json=scaling() | {"target": "host", "emulate": True}), 422, "invalid-request")


def test_a_run_past_the_memory_limit_is_refused_and_costs_no_child(api):
    restarts = api.metric("hlod_child_restarts_total")
    reply = api.http.post("/v1/run", json={"source": scale(2, size=2**28), "inputs": "random"})
    assert "HLOD_MAX_RUN_BYTES" in refusal(reply, 422, "out-of-memory")["detail"]
    refusal(api.http.post("/v1/tensors", content=bytes(2**22 + 1)), 413, "too-large")
    assert api.metric("hlod_child_restarts_total") == restarts


def test_safetensors_are_answered_in_kind_unless_json_is_asked_for(api):
    path, body = run_path(api, SUBTRACT), safetensors.numpy.save({"0": A, "1": B})
    file = ok(api.http.post(path + "?repeat=2", content=body, headers=SAFETENSORS))
    np.testing.assert_equal(safetensors.numpy.load(file), {"0": A - B, "1": B})
    assert json.loads(load_tensors(file).metadata["report"])["device"] == "host"
    result = ok(api.http.post(path, content=body, headers=SAFETENSORS | {"Accept": "application/json"}))
    assert outputs(result) == [(A - B).tolist(), B.tolist()]
    refusal(api.http.post(path, content=body[:-1], headers=SAFETENSORS), 422, "invalid-request")


def test_an_uploaded_tensor_is_passed_by_reference(api):
    path, weights = run_path(api, SUBTRACT), B + 0.5
    ref = tensor_ref(weights)
    request = {"inputs": [tensor(A), {"ref": ref}]}
    assert ref in refusal(api.http.post(path, json=request), 422, "unknown-tensor")["detail"]
    assert api.http.head(f"/v1/tensors/{ref}").status_code == 404

    uploaded = ok(api.http.post("/v1/tensors", content=safetensors.numpy.save({"layer.w": weights})))
    assert uploaded == {"items": [{"name": "layer.w", "ref": ref, "dtype": "f32", "shape": [2, 3]}]}
    assert ok(api.http.post("/v1/tensors", json=tensor(weights)))["items"][0]["ref"] == ref
    assert api.http.head(f"/v1/tensors/{ref}").status_code == 204
    np.testing.assert_equal(safetensors.numpy.load(ok(api.http.get(f"/v1/tensors/{ref}"))), {"0": weights})

    assert outputs(ok(api.http.post(path, json=request)))[0] == (A - weights).tolist()
    file = ok(api.http.post(path, content=dump_tensors({"0": A}, {"ref.1": ref}), headers=SAFETENSORS))
    np.testing.assert_equal(load_tensors(file).arrays["0"], A - weights)
    bad = dump_tensors({"0": A}, {"ref.1": "../index.sqlite"})
    refusal(api.http.post(path, content=bad, headers=SAFETENSORS), 422, "invalid-request")


def test_an_answered_request_leaves_nothing_behind(api):
    results = set((api.data / "results").glob("*"))
    ok(api.http.post("/v1/run", json=scaling()))
    assert set((api.data / "results").glob("*")) == results


@pytest.mark.parametrize("encoding", ["b64", "values"])
def test_an_array_of_the_most_dimensions_goes_in_and_out(api, encoding):
    array = np.full([1] * 64, 1 + 2j)
    (stored,) = ok(api.http.post("/v1/tensors", content=dump_tensors({"0": array})))["items"]
    assert (stored["ref"], stored["shape"]) == (tensor_ref(array), [1] * 64)
    source = f"ENTRY e {{ x = c128{stored['shape']} parameter(0) }}"
    asked = {"source": source, "inputs": [{"ref": stored["ref"]}], "encoding": encoding}
    assert outputs(ok(api.http.post("/v1/run", json=asked))) == [array.tolist()]


def test_a_preview_has_the_first_elements_in_row_major_order_and_is_no_input(api):
    given = {"dtype": "f32", "shape": [2, 3], "values": [[0, 1, 2], [3, 4, 5]]}
    asked = {"source": "ENTRY e { x = f32[2,3]{0,1} parameter(0) }", "inputs": [given], "encoding": "values"}
    assert ok(api.http.post("/v1/run?preview=6", json=asked))["outputs"] == [given]
    (cut,) = ok(api.http.post("/v1/run?preview=4", json=asked))["outputs"]
    assert cut == {"dtype": "f32", "shape": [4], "values": [0, 1, 2, 3], "full_shape": [2, 3]}
    assert "only a preview of f32[2,3]" in api.http.post("/v1/run", json=asked | {"inputs": [cut]}).json()["detail"]


def test_safetensors_without_their_content_type_are_told_of_it(api):
    path = f"/v1/executables/{compiled(api, scale(2))['id']}/run"
    reply = api.http.post(path, content=dump_tensors({"0": np.ones(4, np.float32)}))
    assert "Content-Type: application/x-safetensors" in refusal(reply, 422, "invalid-request")["detail"]


def test_emulating_cannot_stand_in_for_a_gpu_to_tune_on(api):
    reply = api.http.post("/v1/run", json=scaling() | {"emulate": True, "autotune": True})
    assert "as `autotune` needs" in refusal(reply, 409, "no-device")["detail"]
