"""Real processes on loopback, for tests and benchmarks: Redis, APIs and workers.

`python -m tests.service.processes embedded|cluster` starts a service, prints its address and runs until SIGTERM.
"""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import httpx
import redis
from prometheus_client.parser import text_string_to_metric_families

ROOT = Path(__file__).resolve().parents[2]
LOOPBACK = "127.0.0.1"
PATIENCE = 90  # only what has gone wrong takes this long

_given_ports = set()


def until(condition, what="the condition"):
    """Waits for a true value, and returns it."""
    give_up_at = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < give_up_at, f"gave up waiting for {what}"
        time.sleep(0.05)
    return value


def free_port():
    while True:
        with socket.create_server((LOOPBACK, 0)) as listener:
            if (port := listener.getsockname()[1]) not in _given_ports:
                _given_ports.add(port)
                return port


def is_alive(pid):
    with suppress(FileNotFoundError, ProcessLookupError):
        return ") Z " not in Path(f"/proc/{pid}/stat").read_text()
    return False


def children_of(pid):
    return [int(child) for file in Path(f"/proc/{pid}/task").glob("*/children") for child in file.read_text().split()]


def redis_server():
    unpacked = ROOT / ".tools" / "redis" / "bin" / "redis-server"
    if not (shutil.which("redis-server") or unpacked.exists()):
        subprocess.run([Path(__file__).with_name("get-redis.sh"), unpacked.parents[1]], check=True, stdout=sys.stderr)
    return shutil.which("redis-server") or str(unpacked)


def clean_environment(**settings):
    """Returns the environment without the variables that could point at somebody's real Redis or bucket."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("HLOD_", "AWS_"))}
    return inherited | {f"HLOD_{name.upper()}": str(value) for name, value in settings.items()}


class Process:
    """A process that can be killed and started again. Its output goes to one file throughout."""

    def __init__(self, command, log_file, environment=None):
        self.command, self.log_file, self.environment = [str(part) for part in command], log_file, environment
        self.start()

    def start(self):
        with open(self.log_file, "ab") as log:
            self.popen = subprocess.Popen(self.command, env=self.environment, stdout=log, stderr=log)

    @property
    def pid(self):
        return self.popen.pid

    def kill(self):
        self.popen.kill()
        self.popen.wait()

    def terminate(self):
        self.popen.terminate()

    def wait(self):
        return self.popen.wait(PATIENCE)

    def log(self):
        return self.log_file.read_text()

    def wait_for(self, condition):
        def holds():
            assert self.popen.poll() is None, f"{self.command} has exited:\n{self.log()}"
            with suppress(httpx.TransportError, redis.RedisError):
                return condition()

        until(holds, self.command)
        return self


class Redis(Process):
    def __init__(self, folder, command=("redis-server", "--appendonly", "yes")):
        port = free_port()
        self.url = f"redis://{LOOPBACK}:{port}"
        self.client = redis.Redis(LOOPBACK, port, decode_responses=True)
        where = ["--bind", LOOPBACK, "--port", port, "--dir", folder, "--save", ""]
        super().__init__([redis_server(), *command[1:], *where], folder / "redis.log")

    def start(self):
        super().start()
        self.wait_for(self.client.ping)


class Node(Process):
    """An `hlod serve`, or an `hlod worker` with its probes."""

    def __init__(self, arguments, port, log_file, environment):
        self.port, self.url = port, f"http://{LOOPBACK}:{port}"
        self.http = httpx.Client(base_url=self.url, timeout=PATIENCE, trust_env=False)
        super().__init__([sys.executable, "-m", "hlod", *arguments], log_file, environment)

    def ready(self):
        return self.wait_for(lambda: self.http.get("/readyz").status_code == 200)

    def fork_server(self):
        (pid,) = [pid for pid in children_of(self.pid) if "forkserver" in Path(f"/proc/{pid}/cmdline").read_text()]
        return pid

    def children(self):
        """Returns the processes that do this node's jobs, and the one that holds its contexts."""
        return children_of(self.fork_server())

    def events(self):
        return [json.loads(line) for line in self.log().splitlines()]

    def workers(self):
        return self.http.get("/v1/workers").json()["items"]

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = [sample for family in families for sample in family.samples if sample.name == name]
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())


class Site:
    """The processes of one service, over one folder. Keywords are settings, for all of them or for one."""

    def __init__(self, folder, **settings):
        self.folder, self.data = folder, folder / "data"
        self.settings = {"data": self.data, "workers": 1, "device": "host"} | settings
        self.processes, self.apis, self.workers = [], [], []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in reversed(self.processes):
            process.kill()

    def add(self, process):
        self.processes.append(process)
        return process

    def start_redis(self, **options):
        self.redis = self.add(Redis(self.folder, **options))
        self.settings["redis"] = self.redis.url
        return self.redis

    def start_api(self, arguments=("serve",), environment=None, **settings):
        port = free_port()
        self.apis.append(self._start(arguments, port, environment, settings | {"port": port}))
        return self.apis[-1]

    def start_worker(self, arguments=("worker",), environment=None, **settings):
        port = free_port()
        self.workers.append(self._start(arguments, port, environment, settings | {"probe_port": port}))
        return self.workers[-1]

    def start_cluster(self, apis=1, workers=1, environment=None):
        self.start_redis()
        nodes = [self.start_worker(environment=environment) for _ in range(workers)]
        for node in nodes + [self.start_api(environment=environment) for _ in range(apis)]:
            node.ready()
        return self

    def _start(self, arguments, port, environment, settings):
        variables = clean_environment(**self.settings | settings) | (environment or {})
        return self.add(Node(arguments, port, self.folder / f"{arguments[0]}-{port}.log", variables))


@contextmanager
def temporary_site(**settings):
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="hlod-", ignore_cleanup_errors=True)))
        yield stack.enter_context(Site(folder, **settings))


def main(form):
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    with temporary_site() as site:
        api = site.start_cluster(apis=2, workers=2).apis[0] if form == "cluster" else site.start_api(workers=2).ready()
        print(api.url, flush=True)
        signal.pause()


if __name__ == "__main__":
    main(sys.argv[1])
