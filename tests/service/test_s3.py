"""Reads from an S3 server that is slow, or stalls."""

import threading
import time
from datetime import timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from hlod_schemas.problems import Failure
from hlod_store.s3_blobs import S3Blobs
from tests.service.processes import LOOPBACK

BODY = bytes(range(16))


class Trickle(BaseHTTPRequestHandler):
    """Sends the body a byte at a time. On the first request it falls silent halfway."""

    def do_GET(self):
        start = int(self.headers.get("Range", "bytes=0-").removeprefix("bytes=").partition("-")[0])
        self.send_response(206 if start else 200)
        self.send_header("Content-Length", len(BODY) - start)
        self.send_header("Content-Range", f"bytes {start}-{len(BODY) - 1}/{len(BODY)}")
        self.send_header("ETag", '"1"')
        self.send_header("Last-Modified", self.date_time_string(0))
        self.end_headers()
        for byte in BODY[start:] if start else BODY[:8]:
            self.wfile.write(bytes([byte]))
            time.sleep(0.1)
        self.rfile.read(0 if start else 1)  # until the client hangs up

    def log_message(self, *_):
        pass


@pytest.fixture
def _endpoint(settings_for, monkeypatch):
    with ThreadingHTTPServer((LOOPBACK, 0), Trickle) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://{LOOPBACK}:{server.server_port}")
        for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_REGION"):
            monkeypatch.setenv(name, "dummy")
        yield
        server.shutdown()


def test_a_slow_read_goes_on_and_a_stalled_one_is_resumed(_endpoint, monkeypatch):
    monkeypatch.setattr("hlod_store.s3_blobs._STALL", timedelta(seconds=0.6))
    assert S3Blobs("s3://bucket").read("name") == BODY


def test_an_endpoint_that_is_forbidden_is_explained(_endpoint, monkeypatch):
    monkeypatch.setenv("AWS_ALLOW_HTTP", "false")
    with pytest.raises(Failure, match="http://, which AWS_ALLOW_HTTP forbids"):
        S3Blobs("s3://bucket")
