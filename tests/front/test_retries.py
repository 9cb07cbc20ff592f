"""The client against a server that answers from a script."""

import json
import threading
from datetime import UTC, datetime, timedelta
from email.utils import format_datetime
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

import hlod
from hlod_schemas.problems import MEDIA_TYPE, ErrorCode
from tests.service.processes import LOOPBACK, free_port

HANG_UP = None
LOWERED = (200, {}, "the text")
WITHDRAWN = (200, {}, "{}")


def problem(code, **headers):
    document = code.problem("not now")
    return document.status, {"Content-Type": MEDIA_TYPE, **headers}, document.model_dump_json()


def job(state, *stages, id="7"):
    return json.dumps({"id": id, "state": state, "stages": stages})


@pytest.fixture
def scripted():
    script, heard = [], []

    class Handler(BaseHTTPRequestHandler):
        def answer(self):
            self.rfile.read(int(self.headers.get("content-length", 0)))
            heard.append(f"{self.command} {self.path.partition('?')[0]}")
            if (step := script.pop(0)) is HANG_UP:
                return
            self.send_response(step[0])
            for name, value in step[1].items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(step[2].encode())

        do_GET = do_POST = do_DELETE = answer

    def lower(*steps, **settings):
        script.extend(steps)
        with hlod.Client(f"http://{LOOPBACK}:{server.server_port}", **settings) as client:
            return client.lower("a module", "hlo")

    lower.heard = heard
    with HTTPServer((LOOPBACK, 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield lower
        server.shutdown()
    assert not script


def test_busy_answers_and_lost_connections_are_retried_with_backoff(scripted, pauses):
    steps = problem(ErrorCode.QUEUE_FULL), HANG_UP, problem(ErrorCode.UNAVAILABLE), (502, {}, "<html>"), LOWERED
    assert scripted(*steps) == "the text"
    assert all(0.125 * 2**number <= pause <= 0.25 * 2**number for number, pause in enumerate(pauses))
    assert len(pauses) == 4


def test_retry_after_is_honoured_as_seconds_and_as_a_date(scripted, pauses):
    soon = format_datetime(datetime.now(UTC) + timedelta(seconds=500), usegmt=True)
    scripted(*(problem(ErrorCode.QUEUE_FULL, **{"Retry-After": value}) for value in ("7", soon, "soonish")), LOWERED)
    assert 7 <= pauses[0] < 8
    assert 100 < pauses[1] < 501
    assert pauses[2] <= 1


def test_it_gives_up_with_the_last_answer(scripted, pauses):
    with pytest.raises(hlod.Unavailable, match="not now"):
        scripted(HANG_UP, problem(ErrorCode.QUEUE_FULL), retries=1)
    with pytest.raises(hlod.Unavailable):
        scripted(problem(ErrorCode.UNAVAILABLE, **{"Retry-After": "86400"}))
    assert len(pauses) == 1


@pytest.mark.parametrize(
    ("step", "error"),
    [
        (problem(ErrorCode.INVALID_MODULE), hlod.InvalidModule),
        (problem(ErrorCode.TIMED_OUT), hlod.TimedOut),
        (problem(ErrorCode.INTERNAL), hlod.ServiceError),
        ((404, {}, "<html>"), hlod.Unreachable),
    ],
)
def test_other_answers_are_final(scripted, pauses, step, error):
    with pytest.raises(error):
        scripted(step)
    assert not pauses


def test_a_closed_port_is_unreachable_and_the_urls_password_stays_secret(pauses):
    with pytest.raises(hlod.Unreachable, match=f"cannot reach http://{LOOPBACK}"):
        hlod.Client(f"http://me:secret@{LOOPBACK}:{free_port()}", retries=3).plans()
    assert len(pauses) == 3


@pytest.mark.parametrize("url", ["ftp://localhost", "http://", "localhost:port", "localhost:99999"])
def test_a_bad_url_is_refused_at_once(url):
    with pytest.raises(hlod.InvalidRequest, match="URL"):
        hlod.Client(url)


def test_a_watched_job_that_is_lost_is_sent_again_and_each_attempt_is_withdrawn(scripted, pauses):
    accepted, joined, stages = (202, {}, job("queued")), (202, {}, job("running", id="7-8")), []
    cut_short = (200, {}, f"data: {job('running', 'parse')}\n\n")
    whole = (200, {}, f": waiting\n\ndata: {job('succeeded', 'parse', 'hlo')}\n\n")
    steps = accepted, cut_short, joined, WITHDRAWN, whole, LOWERED, WITHDRAWN
    assert scripted(*steps, progress=stages.append) == "the text"
    assert stages == ["parse", "retry", "parse", "hlo"]
    assert (scripted.heard[3], scripted.heard[-1]) == ("DELETE /v1/jobs/7", "DELETE /v1/jobs/7-8")


def test_an_interrupt_cancels_a_watched_job(scripted):
    def interrupt(_):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        scripted(
            (202, {}, job("queued")), (200, {}, f"data: {job('running', 'parse')}\n\n"), LOWERED, progress=interrupt
        )
    assert scripted.heard[-1] == "DELETE /v1/jobs/7"
