"""Many clients send a cluster mixed requests, and check every answer, while its processes are killed at random."""

import os
import random
import signal
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import httpx

from tests.service import programs
from tests.service.counters import COUNTER, number
from tests.service.processes import PATIENCE, until

VICTIMS = ("child", "worker", "api", "redis", "contexts")


def storm(site, requests, clients, kills_of_each, seed=0):
    """Counts how the requests ended: `right`, `wrong`, `lost` or a problem's type.

    One in twenty opens a context and counts in it. That ends rightly with the right count, or with a 410.
    """
    chance, endings = random.Random(seed), []
    victims = chance.sample(VICTIMS * kills_of_each, len(VICTIMS) * kills_of_each)
    with ThreadPoolExecutor(clients) as pool:
        for turn, victim in enumerate(victims):  # a share of the requests each, so that every kill meets some in flight
            endings += [pool.submit(_caller(site, each).ending) for each in range(turn, requests, len(victims))]
            time.sleep(chance.uniform(0.05, 0.4))
            _kill(site, victim, chance)
    return Counter(ending.result() for ending in endings)


def _caller(site, seed):
    return (_Counting if random.Random(-seed).random() < 0.05 else _Caller)(site, seed)


def _kill(site, victim, chance):
    if victim == "contexts":
        os.kill(_Counting(site, 0).open_context()["pid"], signal.SIGKILL)
        return
    if victim == "child":
        worker = chance.choice(site.workers)
        child = worker.ready().children()[0]
        os.kill(child, signal.SIGKILL)
        until(lambda: child not in worker.children())
        return
    process = chance.choice({"worker": site.workers, "api": site.apis, "redis": [site.redis]}[victim])
    process.kill()
    process.start()
    if victim != "redis":
        process.ready()


class _Caller:
    """A client that tries again after 429, 503 and a lost connection. It never sends a job again."""

    def __init__(self, site, number):
        self._apis, self._chance = site.apis, random.Random(number)
        self._factor, self._name = number % 40 + 2, f"storm{number % 200}"
        self._kind = self._chance.choice(["compile", "lower", "run", "run", "mistake"])
        self._polls = self._chance.random() < 0.5
        self._give_up_at = time.monotonic() + PATIENCE

    def ending(self):
        self._give_up_at = time.monotonic() + PATIENCE
        try:
            reply = self._send("POST", *self._request(), programs.ASYNC if self._polls else {})
            if reply.status_code == 202:
                reply = self._result_of(reply.headers["location"])
        except TimeoutError:
            return "lost"
        if reply.status_code == 404:
            return "lost"
        if reply.status_code >= 500:
            return reply.json()["type"]
        return "right" if self._is_right(reply) else "wrong"

    def _request(self):
        source = programs.scale(self._factor, self._name)
        return {
            "compile": ("/v1/compile", {"source": source, "target": "sm_90"}),
            "lower": ("/v1/lower", {"source": source, "stage": "hlo"}),
            "run": ("/v1/run", programs.scaling(self._factor, self._name)),
            "mistake": ("/v1/compile", {"source": source.replace("multiply", "mulitply")}),
        }[self._kind]

    def _is_right(self, reply):
        if self._kind == "mistake" or reply.status_code != 200:
            return self._kind == "mistake" and reply.json()["diagnostics"][0]["line"] == 7
        if self._kind == "run":
            return programs.outputs(reply.json()) == [[self._factor * x for x in (1, 2, 3, 4)]]
        return (reply.json()["name"] if self._kind == "compile" else reply.text.split()[1].strip(",")) == self._name

    def _result_of(self, location):
        while self._send("GET", location).json().get("state") in ("queued", "running"):
            self._pause()
        return self._send("GET", f"{location}/result")

    def _send(self, method, path, fields=None, headers=None):
        while True:
            with suppress(httpx.TransportError):
                reply = self._chance.choice(self._apis).http.request(method, path, json=fields, headers=headers)
                if reply.status_code not in (429, 503):
                    return reply
            self._pause()

    def _pause(self):
        if time.monotonic() > self._give_up_at:
            raise TimeoutError
        time.sleep(0.5)


class _Counting(_Caller):
    """A client that counts in a context, through any API, and repeats a step whose answer it did not get."""

    def open_context(self):
        return programs.ok(self._send("POST", "/v1/contexts"), 201)

    def ending(self):
        self._give_up_at = time.monotonic() + PATIENCE
        try:
            compiled = self._send("POST", "/v1/compile", {"source": COUNTER})
            return self._count(compiled.json()["id"]) if compiled.is_success else compiled.json()["type"]
        except TimeoutError:
            return "lost"

    def _count(self, executable_id):
        fields, count = {"context": self.open_context()["id"], "keep": [0], "steps": 3, "feed": [[0, 0]]}, number(0)
        for expected in range(3, 63, 3):
            key, inputs = {"Idempotency-Key": str(expected)}, {"inputs": [count, number(1)]}
            reply = self._send("POST", f"/v1/executables/{executable_id}/run", fields | inputs, key)
            if not reply.is_success:
                return "right" if reply.status_code == 410 else reply.json()["type"]
            count, copy = reply.json()["outputs"]
            if programs.outputs({"outputs": [copy]}) != [expected]:
                return "wrong"
            time.sleep(0.05)
        return "right"
