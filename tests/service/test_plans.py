"""/v1/plans, and the plans that runs leave there."""

import io
import zipfile

from hlod_worker.self_check.programs import cudnn_attention
from tests.service.programs import (
    attention_plan,
    compiled,
    convolution,
    gemm_plan,
    kernel_plan,
    ok,
    plan,
    product_and_softmax,
    refusal,
)


def look_up(api, problem, **fields):
    return api.http.post("/v1/plans/lookup", json={"problem": problem, **fields})


def run(api, source):
    return ok(api.http.post("/v1/run", json={"source": source, "inputs": "random"}))


def tunings(api):
    return api.metric("hlod_plans_total", source="tuned")


def test_a_run_leaves_a_plan_for_each_of_its_problems(api):
    (problem,) = compiled(api, convolution(5))["convolutions"]
    refusal(look_up(api, problem), 404, "not-found")
    run(api, convolution(5))
    found = ok(look_up(api, problem))
    assert (found["problem"], found["device"]) == (problem, api.workers()[0]["plan_device"])
    assert ok(api.http.get(f"/v1/plans/{found['key']}")) == ok(look_up(api, problem, device=found["device"])) == found
    for bare in (problem, problem | {"device": found["device"]}):
        assert ok(api.http.post("/v1/plans/lookup", json=bare)) == found
    assert found["device"] in refusal(look_up(api, problem, device="another"), 404, "not-found")["detail"]

    timed = api.metric("hlod_plan_candidates_timed_total")
    run(api, convolution(5, "another_module"))
    assert api.metric("hlod_plan_candidates_timed_total") == timed > 0


def test_a_plan_that_is_deleted_or_refused_is_tuned_again(api):
    (problem,) = run(api, convolution(6))["executable"]["convolutions"]
    found, before = ok(look_up(api, problem)), tunings(api)
    ok(api.http.delete(f"/v1/plans/{found['key']}"), 204)
    refusal(api.http.delete(f"/v1/plans/{found['key']}"), 404, "not-found")
    run(api, convolution(6))
    assert tunings(api) == before + 1

    ok(api.http.post("/v1/plans/import", json={"items": [found | {"engine": 9999}]}))
    run(api, convolution(6))
    assert tunings(api) == before + 2
    assert ok(look_up(api, problem))["engine"] != 9999


def test_autotune_writes_the_plan_into_the_program(api):
    def program(executable):
        bundle = ok(api.http.get(f"/v1/executables/{executable['id']}/bundle"))
        return zipfile.ZipFile(io.BytesIO(bundle)).read("program.mlir").decode()

    plain, tuned = (compiled(api, convolution(7), autotune=autotune) for autotune in (False, True))
    engine = ok(look_up(api, tuned["convolutions"][0]))["engine"]
    assert tuned["key"].keys() - plain["key"].keys() == {"plans"}
    assert program(plain) != program(tuned)
    assert f"{engine}" in program(tuned)
    assert compiled(api, convolution(7), autotune=True) == tuned | {"cached": True}
    assert ok(api.http.post("/v1/lower?stage=tfrt_gpu&autotune=true", content=convolution(7))).decode() == program(
        tuned
    )
    results = [
        ok(api.http.post(f"/v1/executables/{each['id']}/run", json={"inputs": "random"})) for each in (plain, tuned)
    ]
    assert results[0]["outputs"] == results[1]["outputs"]


def test_plans_are_imported_as_they_are_listed(api):
    plans = [plan(device, features=101) for device in ("A100", "H100", "B200")]
    assert ok(api.http.post("/v1/plans/import", json={"items": plans})) == {
        "imported": 3,
        "added": 3,
        "replaced": 0,
        "kept": 0,
    }
    assert "'A100'" in refusal(look_up(api, plans[0]["problem"]), 422, "invalid-request")["detail"]
    pages = [ok(api.http.get("/v1/plans?limit=2"))]
    while pages[-1]["next"]:
        pages.append(ok(api.http.get("/v1/plans", params={"limit": 2, "cursor": pages[-1]["next"]})))
    assert [item for page in pages for item in page["items"]] == ok(api.http.get("/v1/plans"))["items"]
    assert ok(api.http.post("/v1/plans/import", json=pages[0])) == {"imported": 2, "added": 0, "replaced": 2, "kept": 0}


def test_one_bad_plan_spoils_an_import(api):
    reply = api.http.post("/v1/plans/import", json={"items": [plan(features=102), plan(engine=-5)]})
    assert "items.1.engine" in refusal(reply, 422, "invalid-request")["detail"]
    refusal(look_up(api, plan(features=102)["problem"]), 404, "not-found")
    refusal(api.http.get("/v1/plans?limit=0"), 422, "invalid-request")


def listed(api, **filters):
    return ok(api.http.get("/v1/plans", params={"limit": 1000, **filters}))["items"]


def test_autotune_leaves_a_plan_for_a_gemm_and_for_a_kernel_and_a_run_leaves_none(api):
    problems = run(api, product_and_softmax(11))["executable"]["problems"]
    assert [problem["kind"] for problem in problems] == ["gemm", "kernel"]
    for problem in problems:
        refusal(look_up(api, problem), 404, "not-found")
    tuned = compiled(api, product_and_softmax(11), autotune=True)
    found = [ok(api.http.post("/v1/plans/lookup", json=problem)) for problem in problems]
    assert tuned["problems"] == [each["problem"] for each in found] == problems and not tuned["convolutions"]
    for each in found:
        assert ok(api.http.get(f"/v1/plans/{each['key']}")) == each
        assert each in listed(api, kind=each["problem"]["kind"]) and each not in listed(api)

    timed = api.metric("hlod_plan_candidates_timed_total")
    assert compiled(api, product_and_softmax(11), autotune=True) == tuned | {"cached": True}
    assert "plans" in compiled(api, product_and_softmax(11, "another_module"), autotune=True)["key"]
    assert api.metric("hlod_plan_candidates_timed_total") == timed

    before = tunings(api)
    ok(api.http.delete(f"/v1/plans/{found[1]['key']}"), 204)
    compiled(api, product_and_softmax(11), autotune=True)
    assert tunings(api) == before + 1


def test_attention_that_cudnn_has_is_a_problem_with_a_plan_like_any_other(api):
    source = cudnn_attention.PROGRAMS[1].module()
    request = {"source": source, "target": "sm_90", "inputs": "random", "emulate": True}
    problem, _ = ok(api.http.post("/v1/run", json=request))["executable"]["problems"]
    assert (problem["kind"], problem["lengths"], problem["bias"]["dims"]) == ("attention", True, [1, 2, 40, 48])
    ok(api.http.post("/v1/plans/import", json={"items": [attention_plan("Loom", problem=problem)]}))
    assert listed(api, kind="attention", device="Loom") == [ok(look_up(api, problem))]
    assert not listed(api, device="Loom")


def test_the_listing_takes_a_kind_and_a_part_of_a_devices_name(api):
    plans = [plan("Abacus 1"), gemm_plan("Abacus 2"), kernel_plan("Abacus 2"), kernel_plan("Slide rule")]
    ok(api.http.post("/v1/plans/import", json={"items": plans}))
    counts = {kind: len(listed(api, kind=kind, device="bacus")) for kind in ("convolution", "gemm", "attention", "all")}
    assert counts == {"convolution": 1, "gemm": 1, "attention": 0, "all": 3}
    assert [each["problem"]["kind"] for each in listed(api, device="Abacus")] == ["forward"]
    assert refusal(api.http.get("/v1/plans?kind=fft"), 422, "invalid-request")["detail"].startswith("kind: ")


def test_an_import_can_keep_the_faster_plan(api):
    def sent(times, query="", **fields):
        items = [gemm_plan("Stopwatch", m, time_ms=ms) for m, ms in enumerate(times, 1)]
        return api.http.post(f"/v1/plans/import{query}", json={"items": items, **fields})

    ok(sent([2, 2]))
    assert ok(sent([1, 3, 3], "?keep=faster")) == {"imported": 2, "added": 1, "replaced": 1, "kept": 1}
    assert ok(sent([5], keep="faster"))["kept"] == 1
    assert sorted(each["time_ms"] for each in listed(api, kind="gemm", device="Stopwatch")) == [1, 2, 3]
    assert refusal(sent([1], "?keep=slower"), 422, "invalid-request")["detail"].startswith("keep: ")


def test_a_problem_that_is_not_valid_is_refused_by_the_name_of_its_field(api):
    def detail(problem):
        return refusal(look_up(api, problem), 422, "invalid-request")["detail"]

    assert detail(gemm_plan()["problem"] | {"m": -1}).startswith("problem.m: ")
    assert detail(plan()["problem"] | {"stride": "wide"}).startswith("problem.stride: ")
    for problem in ({"kind": "fft"}, {"kind": []}, {}, 7):
        assert "`kind` is one of forward, " in detail(problem)
