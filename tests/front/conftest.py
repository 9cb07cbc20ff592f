import os
import sys
from pathlib import Path

import pytest

import hlod
from tests.service.processes import LOOPBACK, temporary_site


@pytest.fixture(autouse=True)
def _own_environment(monkeypatch, tmp_path):
    """No test sees the user's store or service, and each finds this installation's `hlod` first."""
    for name in [name for name in os.environ if name.startswith(("HLOD_", "AWS_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HLOD_DATA", str(tmp_path / "store"))
    monkeypatch.setenv("HLOD_DEVICE", "host")
    monkeypatch.setenv("no_proxy", f"{LOOPBACK},localhost")
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def service():
    with temporary_site() as site:
        api = site.start_api().ready()
        api.data = site.data
        yield api


@pytest.fixture(scope="session")
def locked_service():
    with temporary_site() as site:
        yield site.start_api(api_keys="sesame").ready()


@pytest.fixture(params=["through a service", "in process"])
def url(request):
    return request.getfixturevalue("service").url if request.param == "through a service" else None


@pytest.fixture
def client(url):
    with hlod.Client(url) as client:
        yield client


@pytest.fixture
def pauses(monkeypatch):
    """Records the client's waits between tries, which are not taken."""
    taken = []
    monkeypatch.setattr("hlod._retries.sleep", taken.append)
    return taken
