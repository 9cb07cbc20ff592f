import os
import uuid

import httpx
import pytest

from hlod_schemas.settings import Settings
from tests.service.gpus import PretendGpu
from tests.service.processes import LOOPBACK, Site, free_port, temporary_site


@pytest.fixture
def site(tmp_path):
    with Site(tmp_path) as site:
        yield site


@pytest.fixture
def gpu(tmp_path):
    return PretendGpu(tmp_path / "gpu")


@pytest.fixture(scope="session")
def api():
    """An embedded service for the tests that leave it as they found it, but for what it has stored."""
    with temporary_site(max_text_bytes="1MiB", max_tensor_bytes="4MiB", max_run_bytes="64MiB") as site:
        api = site.start_api(max_instructions=1000, max_queued_jobs=3, workers=2).ready()
        api.data = site.data / "v1"
        yield api


@pytest.fixture(scope="session")
def _redis():
    with temporary_site() as site:
        yield site.start_redis()


@pytest.fixture
def empty_redis(_redis):
    _redis.client.flushall()
    return _redis


@pytest.fixture(scope="session")
def _s3():
    from moto.server import ThreadedMotoServer

    port = free_port()
    server = ThreadedMotoServer(LOOPBACK, port, verbose=False)
    server.start()
    yield f"http://{LOOPBACK}:{port}"
    server.stop()


@pytest.fixture
def bucket(_s3):
    """Gives the variables that lead to an empty bucket on a local S3 server."""
    name = uuid.uuid4().hex
    httpx.put(f"{_s3}/{name}", trust_env=False).raise_for_status()
    return {
        "HLOD_S3": f"s3://{name}/hlod",
        "AWS_ENDPOINT": _s3,
        "AWS_REGION": "us-east-1",
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": "dummy",
    }


@pytest.fixture
def settings_for(request, tmp_path, monkeypatch):
    """Makes the settings of an `embedded`, a `cluster` or an `s3` store, for use in this process."""
    for name in [name for name in os.environ if name.startswith(("HLOD_", "AWS_"))]:
        monkeypatch.delenv(name)

    def make(form, **fields):
        if form != "embedded":
            fields["redis"] = request.getfixturevalue("empty_redis").url
        for name, value in request.getfixturevalue("bucket").items() if form == "s3" else ():
            monkeypatch.setenv(name, value)
        return Settings(data=tmp_path, **fields)

    return make
