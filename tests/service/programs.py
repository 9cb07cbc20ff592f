"""Small modules whose answers are plain to see, and ways to send them."""

import itertools
import math

import numpy as np

from hlod_schemas.tensors import Tensor
from tests.service.processes import until

ASYNC = {"Prefer": "respond-async"}

_numbers = itertools.count(1)


def scale(factor, name="scale", size=4):
    return f"""HloModule {name}

ENTRY main {{
  x = f32[{size}] parameter(0)
  factor = f32[] constant({factor})
  factors = f32[{size}] broadcast(factor), dimensions={{}}
  ROOT y = f32[{size}] multiply(x, factors)
}}
"""


def fresh():
    """Returns a module that no test has sent yet."""
    return scale(3, f"fresh{next(_numbers)}")


# It counts to its parameter, and for ever if that is negative. Nothing but running it can tell.
COUNT = """HloModule count

goes_on {
  state = (f32[], f32[]) parameter(0)
  now = f32[] get-tuple-element(state), index=0
  goal = f32[] get-tuple-element(state), index=1
  ROOT differs = pred[] compare(now, goal), direction=NE
}

step {
  state = (f32[], f32[]) parameter(0)
  now = f32[] get-tuple-element(state), index=0
  goal = f32[] get-tuple-element(state), index=1
  one = f32[] constant(1)
  next = f32[] add(now, one)
  ROOT after = (f32[], f32[]) tuple(next, goal)
}

ENTRY main {
  goal = f32[] parameter(0)
  zero = f32[] constant(0)
  start = (f32[], f32[]) tuple(zero, goal)
  end = (f32[], f32[]) while(start), condition=goes_on, body=step
  ROOT count = f32[] get-tuple-element(end), index=0
}
"""


def convolution(features=8, name="convolution"):
    return f"""HloModule {name}

ENTRY main {{
  x = f32[2,10,12,4] parameter(0)
  w = f32[3,3,4,{features}] parameter(1)
  ROOT y = f32[2,10,12,{features}] convolution(x, w), window={{size=3x3 pad=1_1x1_1}}, dim_labels=b01f_01io->b01f
}}
"""


def product_and_softmax(rows=24, name="product_and_softmax"):
    return f"""HloModule {name}

larger {{
  a = f32[] parameter(0)
  b = f32[] parameter(1)
  ROOT c = f32[] maximum(a, b)
}}

total {{
  a = f32[] parameter(0)
  b = f32[] parameter(1)
  ROOT c = f32[] add(a, b)
}}

ENTRY main {{
  x = f32[{rows},96] parameter(0)
  w = f32[96,128] parameter(1)
  scores = f32[{rows},128] dot(x, w), lhs_contracting_dims={{1}}, rhs_contracting_dims={{0}}
  lowest = f32[] constant(-inf)
  top = f32[{rows}] reduce(scores, lowest), dimensions={{1}}, to_apply=larger
  tops = f32[{rows},128] broadcast(top), dimensions={{0}}
  shifted = f32[{rows},128] subtract(scores, tops)
  powers = f32[{rows},128] exponential(shifted)
  zero = f32[] constant(0)
  sum = f32[{rows}] reduce(powers, zero), dimensions={{1}}, to_apply=total
  sums = f32[{rows},128] broadcast(sum), dimensions={{0}}
  ROOT y = f32[{rows},128] divide(powers, sums)
}}
"""


def tensor(values, dtype=np.float32):
    return Tensor.from_array(np.asarray(values, dtype)).model_dump()


def arrays(tensors):
    return [Tensor.model_validate(each).to_array() for each in tensors]


def endless():
    """Returns a request to run that never ends, and that equals no other."""
    return {"source": COUNT, "inputs": [tensor(-next(_numbers))]}


def scaling(factor=2, name="scale"):
    return {"source": scale(factor, name), "inputs": [tensor([1, 2, 3, 4])]}


def ok(reply, status=200):
    assert reply.status_code == status, reply.text
    return reply.json() if "json" in reply.headers.get("content-type", "") else reply.content


def refusal(reply, status, kind):
    problem = ok(reply, status)
    assert reply.headers["content-type"] == "application/problem+json"
    assert (problem["status"], problem["type"]) == (status, f"urn:hlod:problem:{kind}")
    return problem


def compiled(api, source, **options):
    return ok(api.http.post("/v1/compile", content=source, params=options))


def outputs(result):
    return [array.tolist() for array in arrays(result["outputs"])]


def assert_works(api):
    assert outputs(ok(api.http.post("/v1/run", json=scaling(2)))) == [[2, 4, 6, 8]]


def submit(api, request):
    return ok(api.http.post("/v1/run", json=request, headers=ASYNC), 202)["id"]


def job(api, job_id):
    return ok(api.http.get(f"/v1/jobs/{job_id}"))


def ended(api, job_id):
    until(lambda: job(api, job_id)["state"] not in ("queued", "running"), "the job's end")
    return job(api, job_id)


def executing(api, job_id):
    until(lambda: (now := job(api, job_id))["state"] == "running" and "run" in now["stages"], "the job's run")
    return job_id


def plan(device="H100, cuDNN 9.1", features=8, **changes):
    def dense(*dims):
        return {"dtype": "f32", "dims": list(dims), "strides": [math.prod(dims[after:]) for after in range(1, 5)]}

    tensors = {"x": dense(2, 4, 5, 5), "w": dense(features, 4, 1, 1), "y": dense(2, features, 5, 5)}
    problem = {"kind": "forward", **tensors, "stride": [1, 1], "padding": [0, 0], "dilation": [1, 1]}
    found = {"engine": 3, "knobs": {"2": 1}, "workspace_bytes": 0, "time_ms": 0.5, "tuned_at": "2026-01-01T00:00:00Z"}
    return {"problem": problem, "device": device, **found, **changes}


def gemm_plan(device="H100, cuBLAS 12.9.3", m=8, **changes):
    problem = {"kind": "gemm", "dtype": "bf16", "result_dtype": "f32", "m": m, "n": 4, "k": 2, "ld": [m, 2, m]}
    return plan(device, problem=problem, **changes)


def attention_plan(device="H100, cuDNN 9.19.0, frontend 1.26.0", **changes):
    tensors = {name: {"dtype": "bf16", "dims": [1, 2, 40, 32], "strides": [2560, 32, 64, 1]} for name in "qkvo"}
    problem = {"kind": "attention", **tensors, "causal": True, "digest": "7" * 64, "target": "sm_90"}
    return plan(device, **{"problem": problem, "engine": 1, "knobs": {}} | changes)


def kernel_plan(device="H100", digest="5" * 64, **changes):
    arrays = {"operands": ["f32[8,4]{1,0}"], "results": ["f32[8]{0}"]}
    problem = {"kind": "kernel", "digest": digest, "target": "sm_90", "op": "reduce", "schedule": "rows", **arrays}
    return plan(device, **{"problem": problem, "engine": 0, "knobs": {"threads": 128, "lanes": 4}} | changes)
