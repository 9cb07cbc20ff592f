"""Contexts in Python, through a service and in process."""

import base64
import gc
import json
from pathlib import Path

import httpx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import save_file
from typer.testing import CliRunner

import hlod
from benchmarks.examples import chat, model, random_weights, train
from hlod.cli import app
from hlod_schemas.contexts import Call, Kind
from hlod_schemas.jobs import RunTask
from hlod_schemas.runs import RunOptions, StepOptions
from hlod_schemas.tensors import tensor_ref
from tests.service.counters import COUNTER
from tests.service.processes import until
from tests.support import normal

TINY = model.Llama(layers=1, heads=2, key_heads=1, head_size=8, epsilon=1e-5, theta=100.0)


@pytest.fixture
def context(client):
    with client.context() as context:
        yield context


def advance(state, scale, *, power=1):
    return {"x": state["x"] * scale**power, "n": state["n"] + 1}, state["x"].sum()


def test_results_stay_as_arrays_and_donated_ones_are_deleted(context):
    step = hlod.jit(advance, context, donate_argnums=0, static_argnames="power")
    first = step({"x": np.ones(3, np.float32), "n": 0}, 2.0, power=2)[0]
    second, total = step(state=first, scale=2.0, power=2)
    assert isinstance(total, hlod.Array) and (second["x"].shape, second["x"].dtype) == ((3,), np.float32)
    assert (second["x"].tolist(), int(second["n"]), float(total)) == ([16] * 3, 2, 12)
    assert first["x"].is_deleted()
    with pytest.raises(hlod.InvalidInputs, match="donated"):
        step(first, 2.0, power=2)
    assert context.describe().bytes == 20
    del second
    gc.collect()
    until(lambda: context._service.describe(context.id).bytes == 4)  # with no other request to carry the release
    context.close()
    with pytest.raises(hlod.ContextLost):
        np.asarray(total)


def test_stablehlo_and_exports_run_in_a_context(context):
    double, x = jax.jit(lambda x: 2 * x, donate_argnums=0), np.ones(3, np.float32)
    export = jax.export.export(double, platforms=["cuda"])(x)
    for source in (double.lower(x).as_text(), export):
        (x,) = context.run(context.compile(source), [given := x])
    assert given.is_deleted() and hlod.jit(export.call, context)(x).tolist() == [8] * 3


def test_a_binary_source_runs_in_a_context_over_http(service):
    export = jax.export.export(jax.jit(lambda: jnp.arange(3) * 2), platforms=["cuda"])()
    with hlod.Client(service.url) as client, client.context() as context:
        fields = {"source_b64": base64.b64encode(export.serialize()).decode(), "context": context.id, "keep": "all"}
        (kept,) = service.http.post("/v1/run", json=fields).json()["outputs"]
        fetched = service.http.get(f"/v1/contexts/{context.id}/tensors/{kept['handle']}?encoding=values")
    assert fetched.json()["values"] == [0, 2, 4]


def test_a_stream_that_is_cut_after_its_handles_repeats_its_first_step_for_a_retry():
    with hlod.Client() as client, client.context() as context:
        task = RunTask(
            program=context.compile(COUNTER).id, options=RunOptions(), payload_format="json", result_format="json"
        )
        call = Call(verb="run", context=context.id, task=task, steps=StepOptions(), stream=True, idempotency_key="cut")
        first, second = (context._service._respond(call, b'{"inputs": "random"}') for _ in range(2))
        assert next(first).kind is Kind.HANDLES
        first.close()
        assert [frame.kind for frame in second] == [Kind.HANDLES, Kind.STEP, Kind.ANSWER]


def test_an_answer_that_the_machine_has_no_room_for_is_refused_and_consumes_nothing(monkeypatch):
    with hlod.Client() as client, client.context() as context:
        compiled = context.compile(COUNTER)
        count, _ = context.run(compiled, [0, 1])
        with monkeypatch.context() as patch:
            patch.setattr("hlod_worker.memory.host_bytes", lambda: 10)
            for too_large in (count.item, lambda: context.run(compiled, [count, 1], keep=[0])):
                with pytest.raises(hlod.Error, match="Fetch less"):
                    too_large()
        assert count.item() == 1


def test_static_and_donated_arguments_are_checked_and_need_no_context(client):
    x = normal(2, 3)
    total = hlod.jit(lambda x, axis: 2 * x.sum(axis, keepdims=True) + x, client, static_argnums=-1, donate_argnames="x")
    np.testing.assert_allclose([total(x, 0), total(x, axis=0)], [2 * x.sum(0) + x] * 2, 1e-5)
    with pytest.raises(ValueError, match="both static and donated"):
        hlod.jit(advance, client, static_argnums=1, donate_argnames="scale")
    with pytest.raises(ValueError, match="no positional parameter 2"):
        hlod.jit(advance, client, donate_argnums=2)


def test_a_stream_can_be_left_early(context):
    counter = context.compile(COUNTER)
    with context.stream(counter, {"step": 1, "count": 0}, steps=10**6, keep=[0], feed=[(0, 0)]) as stream:
        assert next(steps := iter(stream)) == (1,)
        with pytest.raises(hlod.InvalidRequest, match="streaming"):
            np.asarray(stream.kept[0])
        assert next(steps) == (2,)
    count = int(stream.kept[0])
    assert 2 <= count < 10**6
    assert context.run(counter, [stream.kept[0], 2], keep=[], steps=3, feed=[(1, 0)]) == (count + 6,) * 2


def test_parameters_go_by_the_names_of_the_callers_own_compile(client):
    first, renamed = (client.compile(text) for text in (COUNTER, COUNTER.replace("step", "by.7")))
    assert first.id == renamed.id
    assert first(step=2, count=1) == renamed(1, by=2) == (3, 3)
    with pytest.raises(hlod.InvalidInputs, match="no parameter 'step'"):
        renamed(count=1, step=2)


def test_loaded_bundles_share_a_context_with_no_service():
    with hlod.Client() as client:
        client.compile(COUNTER).save("add.hlod")
        client.compile(COUNTER.replace("add(", "multiply(")).save("multiply.hlod")
        weight = client.upload(np.int32(5))
    add, multiply = hlod.load("add.hlod"), hlod.load("multiply.hlod")
    with add.context() as context:
        total, _ = context.run(add, {"count": 1, "step": 2})
        assert int(context.run(multiply, [total, weight])[0]) == 15


def test_a_lost_answer_is_asked_for_again_and_does_not_step_twice(service, monkeypatch, pauses):
    send, lost = httpx.Client.send, set()

    def lose_first_answers(http, request, **options):
        response = send(http, request, **options)
        if (key := request.headers.get("idempotency-key")) and key not in lost:
            lost.add(key)
            response.read()
            raise httpx.ReadError("lost")
        return response

    monkeypatch.setattr(httpx.Client, "send", lose_first_answers)
    with hlod.Client(service.url) as client, client.context() as context:
        counter = context.compile(COUNTER)
        count, _ = context.run(counter, [context.run(counter, [0, 1])[0], 1])
        assert list(context.stream(counter, [count, 1], steps=2, keep=[0], feed=[(0, 0)])) == [(3,), (4,)]
    assert len(lost) == 3


def test_a_model_is_uploaded_from_its_files_in_pieces_and_again_if_it_is_dropped(service, monkeypatch):
    monkeypatch.setattr("hlod._remote._PIECE_BYTES", 1000)
    arrays = {"large": normal(40, 50).astype(jnp.bfloat16), "small": normal(3)}
    Path("model").mkdir()
    for name, array in arrays.items():
        save_file({name: array}, f"model/{name}.safetensors")
    printed = CliRunner().invoke(app, ["upload", "model", "--server", service.url]).stdout
    assert json.loads(printed) == {name: tensor_ref(array) for name, array in arrays.items()}
    with hlod.Client(service.url) as client, client.context() as context:
        large = client.upload_model("model")["large"]
        assert service.http.delete(f"/v1/tensors/{large.ref}").status_code == 204
        assert hlod.jit(jnp.negative, context)(large).tolist() == (-arrays["large"]).tolist()
        Path("cut.safetensors").write_bytes(Path("model/large.safetensors").read_bytes()[:-1])
        with pytest.raises(hlod.InvalidRequest, match=r"cut\.safetensors: this is not a valid"):
            client.upload_model("cut.safetensors")


@pytest.mark.parametrize("emulate", [False, True])
def test_the_chat_example_gives_jaxs_tokens(service, emulate):
    weights, history = random_weights(TINY, width=32, vocabulary=50), []
    with hlod.Client(service.url) as client, client.context(emulate=emulate) as context:
        talk = chat.Chat(context, TINY, jax.tree.map(client.upload, weights), 40, precision="highest")
        for taken in (3, 6):  # the first answer is left early, as it is at its last token
            talk.read(prompt := [3, 1, 4, taken])
            tokens = talk.write(6)
            answer = [next(tokens) for _ in range(taken)]
            tokens.close()
            assert answer == chat.reference(TINY, weights, history + prompt, taken, 40)
            history += prompt + answer[:-1]


def test_the_training_example_gives_jaxs_losses(service):
    frozen, trained = train.split(TINY, random_weights(TINY, width=32, vocabulary=50), 1)
    batches = np.tile(np.arange(9, dtype=np.int32), (4, 1))
    expected = [loss for _, loss in train.train(jax.jit, TINY, frozen, trained, batches)]
    with hlod.Client(service.url) as client, client.context() as context:
        steps = train.train(lambda f, **options: hlod.jit(f, context, **options), TINY, frozen, trained, batches)
        np.testing.assert_allclose([loss for _, loss in steps], expected, rtol=1e-5)
    assert expected[-1] < expected[0]
