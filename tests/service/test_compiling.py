"""/v1/compile, /v1/lower and /v1/executables."""

import gzip
import io
import json
import socket
import zipfile

import pytest

from hlod_runtime.bundle import executable_id
from tests.service.processes import LOOPBACK
from tests.service.programs import compiled, fresh, ok, refusal, scale

ZIP = {"Accept": "application/zip"}
GZIP = {"Content-Encoding": "gzip"}
STAGES = {
    "hlo": "HloModule",
    "graph": '"op": "fusion"',
    "lmhlo": "lmhlo.",
    "gpu": "gpu.launch_func",
    "llvm": "define ",
    "ptx": ".entry",
    "tfrt_gpu": "!tfrt_gpu.stream",
}


def test_an_executable_describes_itself(api):
    executable = compiled(api, scale(7, "described", size=96), target="sm_90")
    assert (executable["name"], executable["target"], executable["cached"]) == ("described", "sm_90", False)
    assert executable["parameters"][0].pop("name") == "x"  # which is the caller's, and is not stored under the id
    assert executable["parameters"] == executable["results"] == [{"dtype": "f32", "shape": [96]}]
    assert (executable["launches"], executable["library_calls"], executable["convolutions"]) == (1, 0, [])
    assert executable["kernels"][0]["registers"] > 0
    assert executable["timings_ms"]
    assert ok(api.http.get(f"/v1/executables/{executable['id']}")) == executable | {"cached": True}


def test_a_repeated_request_reaches_no_worker(api):
    first, jobs = compiled(api, source := fresh()), api.metric("hlod_jobs_total")
    assert compiled(api, source) == first | {"cached": True}
    assert api.metric("hlod_jobs_total") == jobs
    assert api.metric("hlod_request_index_total", cache="hit") >= 1


def test_the_parts_of_the_key_explain_a_miss(api):
    first, other = (compiled(api, scale(factor, "keyed"), target="sm_90") for factor in (2, 3))
    assert first["id"] == executable_id(first["key"]) != other["id"]
    assert sum(first["key"][part] != other["key"][part] for part in first["key"]) == 1


def test_a_kernel_serves_later_modules(api):
    compiled(api, scale(11, "first_user"))
    before = [api.metric("hlod_kernels_total", cache=cache) for cache in ("hit", "miss")]
    assert not compiled(api, scale(11, "second_user"))["cached"]
    assert [api.metric("hlod_kernels_total", cache=cache) for cache in ("hit", "miss")] == [before[0] + 1, before[1]]


@pytest.mark.parametrize(
    "send",
    [
        lambda text: {"content": text, "headers": {"Content-Type": "application/x-www-form-urlencoded"}},
        lambda text: {"content": text.replace("\n", "\r\n").encode("utf-8-sig")},
        lambda text: {"content": "// a comment\n\n" + text.replace("  ", "\t").replace("factors", "renamed")},
        lambda text: {"content": gzip.compress(text.encode()), "headers": GZIP},
        lambda text: {"content": iter([text[:50].encode(), text[50:].encode()])},
        lambda text: {"json": {"source": "\ufeff" + text, "target": "host"}},
        lambda text: {
            "content": gzip.compress(json.dumps({"source": text}).encode("utf-8-sig")),
            "headers": GZIP | {"Content-Type": "application/json; charset=utf-8"},
        },
    ],
    ids=["form", "windows", "restyled", "gzip", "chunked", "json", "json-gzip"],
)
def test_however_a_module_is_sent_it_has_one_id(api, send):
    assert ok(api.http.post("/v1/compile", **send(scale(5))))["id"] == compiled(api, scale(5))["id"]


def test_a_bundle_is_immutable_and_has_an_etag(api):
    direct = api.http.post("/v1/compile?target=sm_90", content=scale(2, "a.b-c"), headers=ZIP)
    assert direct.headers["content-disposition"] == 'attachment; filename="a_b-c.hlod"'
    manifest = json.loads(zipfile.ZipFile(io.BytesIO(ok(direct))).read("manifest.json"))
    path = f"/v1/executables/{manifest['id']}/bundle"
    assert ok(fetched := api.http.get(path)) == direct.content
    assert "immutable" in fetched.headers["cache-control"]
    assert ok(api.http.get(path, headers={"If-None-Match": fetched.headers["etag"]}), 304) == b""


@pytest.mark.parametrize("stage", STAGES)
def test_every_stage_can_be_had_of_a_text_and_of_an_executable(api, stage):
    lowered = api.http.post("/v1/lower", params={"stage": stage}, json={"source": scale(2)})
    assert STAGES[stage] in ok(lowered).decode()
    assert lowered.headers["content-type"].startswith("text/plain")
    path = f"/v1/executables/{compiled(api, scale(2), target='sm_90')['id']}/ir/{stage}"
    text, jobs = ok(api.http.get(path)), api.metric("hlod_jobs_total")
    assert STAGES[stage] in text.decode()
    assert (ok(api.http.get(path)), api.metric("hlod_jobs_total")) == (text, jobs)


def test_an_unknown_stage_is_told_the_stages(api):
    reply = api.http.get(f"/v1/executables/{compiled(api, scale(2))['id']}/ir/sass")
    assert "'tfrt_gpu'" in refusal(reply, 422, "invalid-request")["detail"]


def test_only_lower_keeps_the_callers_names(api):
    assert b"factors" in ok(api.http.post("/v1/lower?stage=hlo&optimize=false", content=scale(2)))
    assert b"factors" not in ok(api.http.get(f"/v1/executables/{compiled(api, scale(2), optimize=False)['id']}/ir/hlo"))


def test_a_fault_has_its_line_column_and_instruction(api):
    source = scale(2).replace("ROOT y = f32[4]", "ROOT y = f32[5]")
    (diagnostic,) = refusal(api.http.post("/v1/compile", content=source), 422, "invalid-module")["diagnostics"]
    assert (diagnostic["line"], diagnostic["instruction"]) == (7, "y")
    assert diagnostic["column"] > 0


@pytest.mark.parametrize(
    ("path", "sent", "message"),
    [
        ("/v1/compile?taget=sm_90", {}, "taget: unknown option"),
        ("/v1/compile?target=sm_35", {}, "target: Input should be 'sm_80'"),
        ("/v1/compile?verify=false", {}, "verify: unknown option"),
        ("/v1/compile?source=x", {}, "belongs in the body"),
        ("/v1/compile?timeout=nan", {}, "timeout"),
        ("/v1/lower", {}, "stage: Field required"),
        ("/v1/run", {"json": {"source": "", "inputs": [[1, 2]]}}, "inputs.0: must be a JSON object"),
        ("/v1/compile", {"json": {"hlo": "x"}}, "source: Field required"),
        ("/v1/compile", {"json": ["x"]}, "must be a JSON object"),
        ("/v1/compile", {"content": scale(2), "headers": {"Content-Type": "application/json"}}, "is not JSON"),
        ("/v1/compile", {"content": gzip.compress(b"HloModule m")}, "Content-Encoding: gzip"),
        ("/v1/compile", {"content": b"HloModule m\n\xff"}, "line 2: this is not UTF-8"),
        ("/v1/compile", {"content": scale(2).encode("utf-16")}, "Save a text file as UTF-8"),
        ("/v1/compile", {"content": json.dumps({"source": scale(2)})}, "Content-Type: application/json"),
        ("/v1/run", {}, 'takes {"source"'),
        ("/v1/run", {"content": gzip.compress(b"{}")}, "Content-Encoding: gzip"),
        ("/v1/tensors", {"content": '{"dtype": "f32", "shape": [], "values": 1}'}, "Content-Type: application/json"),
    ],
)
def test_a_bad_request_says_what_is_wrong(api, path, sent, message):
    assert message in refusal(api.http.post(path, **sent or {"content": scale(2)}), 422, "invalid-request")["detail"]


def test_a_wrong_address_is_named(api):
    assert "POST /v1/v1/compile." in refusal(api.http.post("/v1/v1/compile"), 404, "not-found")["detail"]
    assert "GET /v1/compile." in refusal(api.http.get("/v1/compile"), 405, "method-not-allowed")["detail"]
    assert "64 lower-case" in refusal(api.http.get("/v1/executables/283020bbc6e7"), 404, "not-found")["detail"]
    assert refusal(api.http.get("/v1/plans?limit=0"), 422, "invalid-request")["detail"].startswith("limit: ")


def test_a_bad_encoding_is_refused(api):
    refusal(api.http.post("/v1/compile", content=gzip.compress(bytes(999))[:-9], headers=GZIP), 400, "bad-request")
    refusal(api.http.post("/v1/compile", content=b"x", headers={"Content-Encoding": "br"}), 415, "unsupported-encoding")


@pytest.mark.parametrize(
    ("path", "sent"),
    [
        ("/v1/compile", lambda: {"content": iter([bytes(2**16)] * 17)}),
        ("/v1/lower?stage=hlo", lambda: {"content": gzip.compress(bytes(2**20)) * 500, "headers": GZIP}),
        ("/v1/run", lambda: {"json": {"source": " " * (2**20 + 1)}}),
    ],
    ids=["chunked", "gzip", "source"],
)
def test_a_text_past_the_limit_is_refused(api, path, sent):
    assert "HLOD_MAX_TEXT_BYTES" in refusal(api.http.post(path, **sent()), 413, "too-large")["detail"]


def test_a_length_past_the_limit_is_refused_before_the_body_is_sent(api):
    with socket.create_connection((LOOPBACK, api.port)) as connection:
        connection.sendall(b"POST /v1/compile HTTP/1.1\r\nHost: localhost\r\nContent-Length: 99999999999\r\n\r\n")
        assert connection.recv(100).startswith(b"HTTP/1.1 413")


def test_the_compilers_limits_are_settings(api):
    chain = "".join(f"  x{n + 1} = f32[] negate(x{n})\n" for n in range(1001))
    source = f"HloModule long\nENTRY main {{\n  x0 = f32[] parameter(0)\n{chain}}}"
    detail = refusal(api.http.post("/v1/compile", content=source), 422, "invalid-module")["detail"]
    assert "1000" in detail.replace(",", "")


@pytest.mark.parametrize("part", ["bundles", "sources", "executables"])
@pytest.mark.parametrize("damage", [lambda path: path.unlink(), lambda path: path.write_bytes(path.read_bytes()[:99])])
def test_an_artifact_lost_behind_its_index_is_compiled_again(api, part, damage):
    first = compiled(api, source := fresh())
    bundle = ok(api.http.get(path := f"/v1/executables/{first['id']}/bundle"))
    damage(api.data / part / first["id"])
    refusal(api.http.get(path), 404, "not-found")
    assert not compiled(api, source)["cached"]
    assert ok(api.http.get(path)) == bundle


@pytest.mark.parametrize("route", ["compile", "run"])
def test_a_bundle_with_a_changed_byte_is_never_served_or_run(api, route):
    path = api.data / "bundles" / compiled(api, source := fresh())["id"]
    sound = path.read_bytes()
    path.write_bytes(sound[:200] + bytes([sound[200] ^ 1]) + sound[201:])
    if route == "compile":
        assert sound.startswith(ok(api.http.post("/v1/compile", content=source, headers=ZIP)))
    else:
        ok(api.http.post("/v1/run", json={"source": source, "inputs": "random"}))
    assert path.read_bytes() == sound


def test_the_docs_describe_every_route_with_no_dangling_reference(api):
    document = ok(api.http.get("/openapi.json"))
    assert "target" in [parameter["name"] for parameter in document["paths"]["/v1/compile"]["post"]["parameters"]]
    referred = {text.split('"')[0] for text in json.dumps(document).split('"#/components/schemas/')[1:]}
    assert {"Executable", "Problem", "Tensor"} <= referred <= document["components"]["schemas"].keys()
