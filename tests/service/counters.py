"""A counter that lives in a context. Whatever happens to the service, its value says how many steps were done."""

import json

from tests.service.programs import compiled, ok, outputs, tensor

# It adds its second parameter to its first, in place, and also gives a copy of the sum.
COUNTER = """HloModule counter, input_output_alias={ {0}: (0, {}, may-alias) }

ENTRY main {
  count = s32[] parameter(0)
  step = s32[] parameter(1)
  next = s32[] add(count, step)
  ROOT both = (s32[], s32[]) tuple(next, next)
}
"""
EVENTS = {"Accept": "text/event-stream"}


def number(value):
    return tensor(value, "int32")


def events_of(reply):
    """Yields the name and the data of each server-sent event."""
    for line in reply.iter_lines():
        if line.startswith("event: "):
            name = line.removeprefix("event: ")
        elif line.startswith("data: "):
            yield name, json.loads(line.removeprefix("data: "))


class Counter:
    def __init__(self, api, **options):
        self.api, self.path = api, f"/v1/executables/{compiled(api, COUNTER)['id']}/run"
        self.context = ok(api.http.post("/v1/contexts", json=options), 201)
        self.url, self.count = f"/v1/contexts/{self.context['id']}", number(0)

    def fields(self, **changes):
        return {"context": self.context["id"], "inputs": [self.count, number(1)], "keep": [0]} | changes

    def send(self, headers=None, **changes):
        return self.api.http.post(self.path, json=self.fields(**changes), headers=headers)

    def stream(self, steps, headers=None, **changes):
        fields = self.fields(steps=steps, feed=[[0, 0]], **changes)
        return self.api.http.stream("POST", self.path, json=fields, headers=EVENTS | (headers or {}))

    def step(self, headers=None, **changes):
        self.count, copy = ok(self.send(headers, **changes))["outputs"]
        return outputs({"outputs": [copy]})[0]

    def fetch(self):
        return ok(self.api.http.get(f"{self.url}/tensors/{self.count['handle']}?encoding=values"))["values"]

    def describe(self):
        return ok(self.api.http.get(self.url))
