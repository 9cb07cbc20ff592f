"""What a step costs when its tensors stay on the device, on the host.

python -m benchmarks.contexts
"""

import http.client
import json
import re
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np

import hlod
from benchmarks.examples import SMOLLM, chat, random_weights
from benchmarks.figures import Figure, Section, at_least, at_most, summary, table
from tests.service import programs
from tests.service.counters import Counter
from tests.service.processes import LOOPBACK, Node, temporary_site

IN_A_ROW, ROUNDS = 50, 20
TOKENS, TOKEN_ROUNDS, CACHE_LENGTH = 16, 5, 256
MB = 1 << 20
# It reads one element, so that its time is all the service's.
FIRST_ELEMENT = "ENTRY main {{\n w = f32[{}] parameter(0)\n ROOT y = f32[1] slice(w), slice={{[0:1]}}\n}}"


def on_the_host() -> Section:
    with temporary_site() as site:
        health_in_fleet, step_in_fleet = _tiny_step(site.start_cluster().apis[0])
    with temporary_site() as site:
        api = site.start_api().ready()
        (health, step), (small, large) = _tiny_step(api), _uploaded_weights(api)
    with temporary_site() as site:
        token = _token(site.start_api().ready())
    wire = max(token["streamed KB"], token["single KB"])
    figures = [
        at_most("A step of a tiny program in a context, over `/healthz`", 4, step / health),
        at_most("The same in a fleet", 10, step_in_fleet / health_in_fleet),
        at_most("A run with 256 MB of uploaded weights, over one with 64 KB", 1.5, large / small),
        Figure("A token of the chat example, on the wire", "at most 20 KB", f"{wire:.1f} KB", wire <= 20),
        at_most("A streamed token, over its `execute` time", 1.1, token["streamed"] / token["execute"]),
        at_least("Tokens a second through the service, over `jax.jit`'s", 1, token["jax"] / token["streamed"]),
        at_most(
            "A worker's memory with prefill and decode, over the weights'",
            1.5,
            token["copies"],
            " (one copy)" * (token["copies"] <= 1.5),
        ),
    ]
    rows = [
        ("/healthz, ms", health),
        ("A tiny step, ms", step),
        ("/healthz in a fleet, ms", health_in_fleet),
        ("A tiny step in a fleet, ms", step_in_fleet),
        ("A run with 64 KB uploaded, ms", small),
        ("A run with 256 MB uploaded, ms", large),
        ("A token's `execute`, ms", token["execute"]),
        ("A streamed token, ms", token["streamed"]),
        ("A token with `jax.jit`, ms", token["jax"]),
        ("A streamed token, KB", token["streamed KB"]),
        ("A token as a request of its own, KB", token["single KB"]),
    ]
    return Section(figures, table(["What", "Median"], rows))


def _medians_ms(*requests: Callable[[], object]) -> list[float]:
    """The requests take turns, so that a busy machine slows them alike."""
    times: list[list[float]] = [[] for _ in requests]
    for _ in range(ROUNDS):
        for request, own in zip(requests, times, strict=True):
            own += [_timed_ms(request) for _ in range(IN_A_ROW)]
    return [statistics.median(own) for own in times]


def _timed_ms(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return (time.perf_counter() - started) * 1000


def _ask(connection: http.client.HTTPConnection, path: str, fields: object = None) -> dict:
    connection.request("POST" if fields else "GET", path, json.dumps(fields).encode() if fields else None)
    reply = connection.getresponse()
    answer = json.loads(reply.read())
    assert reply.status == 200, answer
    return answer


def _tiny_step(api: Node) -> list[float]:
    counter, connection = Counter(api), http.client.HTTPConnection(LOOPBACK, api.port)
    fields = counter.fields()

    def step() -> None:
        fields["inputs"][0] = _ask(connection, counter.path, fields)["outputs"][0]

    return _medians_ms(lambda: _ask(connection, "/healthz"), step)


def _uploaded_weights(api: Node) -> list[float]:
    connection = http.client.HTTPConnection(LOOPBACK, api.port)

    def run_with(size: int) -> Callable[[], object]:
        path = f"/v1/executables/{programs.compiled(api, FIRST_ELEMENT.format(size // 4))['id']}/run"
        with hlod.Client(api.url) as client:
            fields = {"inputs": [{"ref": client.upload(np.ones(size // 4, np.float32)).ref}]}
        return lambda: _ask(connection, path, fields)

    return _medians_ms(run_with(64 << 10), run_with(256 * MB))


def _token(api: Node) -> dict[str, float]:
    """Measures the chat example at its real size. The weights are random, which changes no time."""
    weights, rounds = random_weights(SMOLLM), []
    in_jax, jitted = jax.device_put(weights), jax.jit(chat.decode, static_argnums=0, donate_argnums=2)
    state = chat.State(SMOLLM.empty_cache(CACHE_LENGTH, np.float32), np.int32(1), np.int32(0))

    def write_with_jax() -> None:
        nonlocal state
        for _ in range(TOKENS):
            state, token = jitted(SMOLLM, in_jax, state)
            int(token)

    with hlod.Client(api.url) as client, client.context() as context:
        pid = context.describe().pid
        empty, wire = _resident_bytes(pid), _Wire(client)
        talk = chat.Chat(context, SMOLLM, jax.tree.map(client.upload, weights), CACHE_LENGTH)
        talk.read([1, 2, 3])
        for _ in range(1 + TOKEN_ROUNDS):
            wire.take_kb()
            times = [time.perf_counter() for _ in talk.write(TOKENS + 2)]
            ours = {"streamed": (times[-1] - times[1]) * 1000 / TOKENS, "execute": talk.execute_ms}
            rounds.append(
                ours | {"streamed KB": wire.take_kb() / len(times), "jax": _timed_ms(write_with_jax) / TOKENS}
            )
        talk.state, token = talk.decode(SMOLLM, talk.weights, talk.state)
        int(token)
        copies = (_resident_bytes(pid) - empty) / sum(each.nbytes for each in weights.values())
        medians = {name: statistics.median(each[name] for each in rounds[1:]) for name in rounds[0]}
        return medians | {"single KB": wire.take_kb(), "copies": copies}


class _Wire:
    """Counts the bytes of a client's requests and answers, with their headers."""

    def __init__(self, client: hlod.Client) -> None:
        self._replies: list = []
        client._service._http.event_hooks["response"].append(self._replies.append)

    def take_kb(self) -> float:
        total = 0
        while self._replies:
            reply = self._replies.pop()
            headers = sum(
                len(name) + len(value) + 4 for name, value in (*reply.headers.raw, *reply.request.headers.raw)
            )
            total += len(reply.request.url.raw_path) + headers + len(reply.request.content) + reply.num_bytes_downloaded
        return total / 1000


def _resident_bytes(pid: int) -> int:
    return 1024 * int(re.findall(r"VmRSS:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[0])


if __name__ == "__main__":
    section = on_the_host()
    print(section.details, summary(section.figures), sep="\n\n")
