"""Who is let in, and what a module's text can never become."""

import subprocess
import sys

import pytest

from hlod_api.middleware import AccessControl
from hlod_schemas.problems import Failure
from tests.service.processes import clean_environment, until
from tests.service.programs import compiled, fresh, ok, refusal, scale


def refused_start(tmp_path, *arguments):
    command = [sys.executable, "-m", "hlod", *arguments]
    done = subprocess.run(command, env=clean_environment(data=tmp_path), capture_output=True, text=True)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1), done.stderr
    return done.stderr


def test_it_listens_on_loopback_unless_told_otherwise(settings_for):
    assert settings_for("embedded").host == "127.0.0.1"


def test_it_will_not_start_beyond_loopback_without_keys(tmp_path):
    assert "set HLOD_API_KEYS, or pass --no-auth" in refused_start(tmp_path, "serve", "--host", "0.0.0.0")


def test_a_bad_start_is_one_line(tmp_path, api):
    assert "Address already in use" in refused_start(tmp_path, "serve", "--port", str(api.port))
    for url in ("localhost", "redis://127.0.0.1:99999", "redis://:se/cret@127.0.0.1:1"):
        assert refused_start(tmp_path, "worker", "--redis", url).startswith("hlod: error: --redis: must be like redis:")
    assert "needs --redis" in refused_start(tmp_path, "worker")


def test_keys_guard_v1_and_are_never_logged(site):
    api = site.start_api(api_keys="first-secret, second-secret", log_level="debug").ready()
    for given in ("", "Bearer", "Bearer first-secre", "Basic first-secret", "Bearer first-secret, second-secret"):
        reply = api.http.post("/v1/compile", content=scale(2), headers={"Authorization": given})
        refusal(reply, 401, "unauthorized")
        assert reply.headers["www-authenticate"] == "Bearer"
    for given in ("Bearer first-secret", "bearer second-secret"):
        ok(api.http.get("/v1/workers", headers={"Authorization": given, "Host": "hlod.example"}))
    for path in ("/healthz", "/metrics", "/docs"):
        ok(api.http.get(path))
    assert "-secre" not in api.log()


@pytest.mark.parametrize(
    ("settings", "headers", "is_let_in"),
    [
        ({}, {"host": "localhost:8470", "origin": "http://localhost:8470"}, True),
        ({}, {"host": "[::1]:8470"}, True),
        ({}, {"host": "localhost:8470", "origin": "http://localhost:3000"}, False),
        ({}, {"host": "localhost:8470", "origin": "null"}, False),
        ({}, {"host": "rebound.example:8470", "origin": "http://rebound.example:8470"}, False),
        ({}, {"host": "127.0.0.1.example"}, False),
        ({}, {"host": "[::"}, False),
        ({}, {"host": "192.0.2.1"}, False),
        ({"host": "0.0.0.0", "no_auth": True}, {"host": "192.0.2.1:8470"}, True),
        ({"host": "0.0.0.0", "no_auth": True}, {"host": "rebound.example"}, False),
        ({"allowed_hosts": "hlod.example"}, {"host": "localhost", "origin": "https://hlod.example"}, True),
        ({"allowed_hosts": "hlod.example"}, {"host": "HLOD.example:443"}, True),
        ({"api_keys": "k"}, {"host": "hlod.example", "origin": "https://other.example"}, False),
    ],
)
def test_only_our_own_pages_may_call(settings_for, settings, headers, is_let_in):
    access = AccessControl(settings_for("embedded", **settings))
    try:
        access.check("/", {name.encode(): value.encode() for name, value in headers.items()})
    except Failure as failure:
        assert (failure.problem.status, is_let_in) == (403, False)
    else:
        assert is_let_in


def test_a_foreign_page_gets_403(api):
    for headers in ({"Origin": "https://other.example"}, {"Host": "other.example"}):
        refusal(api.http.post("/v1/compile", content=scale(2), headers=headers), 403, "forbidden")


@pytest.mark.parametrize("route", ["executables/{}", "executables/{}/bundle", "jobs/{}", "plans/{}", "tensors/{}"])
def test_an_id_is_never_a_path(api, route):
    for bad in ("..%2Findex.sqlite", "%2E%2E", "0" * 64 + "%0A", "0" * 63 + "%00"):
        refusal(api.http.get("/v1/" + route.format(bad)), 404, "not-found")


def test_no_route_takes_a_bundle(api):
    bundle = ok(api.http.get(path := f"/v1/executables/{compiled(api, scale(2))['id']}/bundle"))
    assert api.http.post("/v1/compile", content=bundle, headers={"Content-Type": "application/zip"}).status_code == 422
    refusal(api.http.put(path, content=bundle), 405, "method-not-allowed")


def test_metadata_stays_text(api):
    noted = r'multiply(x, factors), metadata={op_name="\"\n} .entry smuggled() { \r\nX-Smuggled: 1"}'
    source = scale(2, "noted").replace("multiply(x, factors)", noted)
    assert compiled(api, source)["id"] == compiled(api, scale(2, "noted"))["id"]
    for stage in ("llvm", "ptx"):
        assert b"muggled" not in ok(api.http.post("/v1/lower", params={"stage": stage}, content=source))


def test_logs_are_json_and_carry_the_requests_id_to_the_worker(api):
    api.http.get("/v1/%0A%22forged%22")
    assert api.http.get("/healthz", headers={"X-Request-Id": 'a" b'}).headers["x-request-id"].isalnum()
    reply = api.http.post("/v1/compile", content=fresh(), headers={"X-Request-Id": "build-17"})
    assert reply.headers["x-request-id"] == "build-17"
    until(
        lambda: {each["message"] for each in api.events() if each.get("request_id") == "build-17"} == {"job", "request"}
    )


@pytest.mark.parametrize("path", ["/healthz", "/readyz"])
def test_a_probe_may_ask_with_head(api, path):
    assert api.http.head(path).status_code == 200
