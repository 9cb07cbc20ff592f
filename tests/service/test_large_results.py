"""A JSON result takes little more memory than its text, and `values` has a limit."""

import json
import tracemalloc

import numpy as np
import pytest

from hlod_schemas import tensor_json
from hlod_schemas.problems import Failure
from hlod_schemas.tensor_json import dump_json
from hlod_schemas.tensors import MAX_VALUES, Tensor
from tests.service.programs import compiled, ok, refusal

# Were it to start, it would never end.
ENDLESS_AND_EMPTY = """
body { ROOT s = pred[] parameter(0) }
condition { ROOT s = pred[] parameter(0) }
ENTRY e {
  go = pred[] parameter(0)
  loop = pred[] while(go), condition=condition, body=body
  zero = f32[] constant(0)
  empty = f32[100000000,0] broadcast(zero), dimensions={}
  ROOT both = (f32[100000000,0], pred[]) tuple(empty, loop)
}"""


def asking(go, **fields):
    return {"inputs": [{"dtype": "pred", "shape": [], "values": go}], "encoding": "values", "timeout": 30, **fields}


def test_too_many_values_are_refused_before_the_run(api):
    path = f"/v1/executables/{compiled(api, ENDLESS_AND_EMPTY)['id']}/run"
    assert f"{MAX_VALUES:,}" in refusal(api.http.post(path, json=asking(True)), 422, "invalid-request")["detail"]
    empty, _ = ok(api.http.post(path, json=asking(False, preview=8)))["outputs"]
    assert empty == {"dtype": "f32", "shape": [0], "values": [], "full_shape": [100000000, 0]}
    assert ok(api.http.post(path, json=asking(False, encoding="b64")))["outputs"][0]["b64"] == ""

    context = ok(api.http.post("/v1/contexts", json={"target": "host"}), 201)["id"]
    refusal(api.http.post(path, json=asking(True, context=context)), 422, "invalid-request")
    kept, _ = ok(api.http.post(path, json=asking(False, context=context, keep=[0])))["outputs"]
    fetched = api.http.get(f"/v1/contexts/{context}/tensors/{kept['handle']}?encoding=values")
    refusal(fetched, 422, "invalid-request")
    api.http.delete(f"/v1/contexts/{context}").raise_for_status()


def test_the_limit_is_on_all_of_an_answer():
    half = np.zeros((MAX_VALUES // 2, 0), np.float32)
    with pytest.raises(Failure, match="numbers and lists"):
        dump_json({"outputs": [half], "outfeed": [half]}, "values")


@pytest.mark.parametrize("encoding", ["b64", "values"])
@pytest.mark.parametrize("dtype", [np.float32, np.complex64, np.int64, np.bool_])
def test_the_pieces_join_up(monkeypatch, encoding, dtype):
    monkeypatch.setattr(tensor_json, "_VALUES_A_PIECE", 7)
    monkeypatch.setattr(tensor_json, "_BYTES_A_PIECE", 6)
    for shape in [(), (20,), (9, 2), (2, 3, 11), (1, 1, 8), (20, 0), (0, 20), (2, 9, 0)]:
        array = np.arange(np.prod(shape, dtype=int)).reshape(shape).astype(dtype).T
        assert json.loads(dump_json(array, encoding)) == Tensor.from_array(array, encoding).model_dump()


@pytest.mark.parametrize(("encoding", "count"), [("b64", 1 << 22), ("values", 1 << 19)])
def test_encoding_takes_little_more_memory_than_the_text(encoding, count):
    array = np.random.default_rng(0).standard_normal(count, np.float32)
    tracemalloc.start()
    try:
        size, (_, peak) = len(dump_json({"outputs": [array]}, encoding)), tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 1.4 * size
