"""Holds an example request for each route, and the meaning of each part of a path, for the OpenAPI document.

The examples are shell commands that work in this order after `SETUP`, and a test runs them so.
"""

SETUP = """\
cat > double.hlo <<'END'
HloModule double
ENTRY main {
  x = f32[2] parameter(0)
  ROOT y = f32[2] add(x, x)
}
END"""

_JSON = "-H 'Content-Type: application/json'"
_TENSOR = '{"dtype": "f32", "shape": [2], "values": [1, 2]}'
_PROBLEM = '{"kind": "gemm", "dtype": "f32", "result_dtype": "f32", "m": 8, "n": 8, "k": 8, "ld": [8, 8, 8]}'

EXAMPLES = {
    "POST /v1/compile": 'ID=$(curl --data-binary @double.hlo "$HLOD/v1/compile" | jq -r .id)',
    "POST /v1/lower": 'curl --data-binary @double.hlo "$HLOD/v1/lower?stage=ptx&target=sm_90"',
    "POST /v1/run": """jq -Rs '{source: ., inputs: "random", encoding: "values"}' double.hlo |
  curl -d @- "$HLOD/v1/run\"""",
    "POST /v1/executables/{id}/run": f"""curl "$HLOD/v1/executables/$ID/run" \\
  -d '{{"inputs": [{_TENSOR}], "encoding": "values"}}'""",
    "GET /v1/executables/{id}": 'curl "$HLOD/v1/executables/$ID"',
    "GET /v1/executables/{id}/bundle": 'curl "$HLOD/v1/executables/$ID/bundle" -o double.hlod',
    "GET /v1/executables/{id}/ir/{stage}": 'curl "$HLOD/v1/executables/$ID/ir/llvm"',
    "GET /v1/jobs/{id}": """JOB=$(curl -H 'Prefer: respond-async' --data-binary @double.hlo "$HLOD/v1/compile" |
  jq -r .id)
curl "$HLOD/v1/jobs/$JOB\"""",
    "GET /v1/jobs/{id}/events": 'curl -N "$HLOD/v1/jobs/$JOB/events"',
    "GET /v1/jobs/{id}/result": 'curl "$HLOD/v1/jobs/$JOB/result"',
    "DELETE /v1/jobs/{id}": 'curl -X DELETE "$HLOD/v1/jobs/$JOB"',
    "POST /v1/tensors": f"""REF=$(curl "$HLOD/v1/tensors" {_JSON} \\
  -d '{_TENSOR}' | jq -r '.items[0].ref')""",
    "HEAD /v1/tensors/{ref}": 'curl -I "$HLOD/v1/tensors/$REF"',
    "GET /v1/tensors/{ref}": 'curl "$HLOD/v1/tensors/$REF" -o tensor.safetensors',
    "DELETE /v1/tensors/{ref}": 'curl -X DELETE "$HLOD/v1/tensors/$REF"',
    "PUT /v1/tensors/{ref}": """REF=$(printf 'u8[4]abcd' | sha256sum | cut -c -64)
curl -X PUT "$HLOD/v1/tensors/$REF?dtype=u8&shape=4" -H 'Content-Range: bytes 0-1/4' --data-binary ab
curl -X PUT "$HLOD/v1/tensors/$REF?dtype=u8&shape=4" -H 'Content-Range: bytes 2-3/4' --data-binary cd""",
    "POST /v1/contexts": """CONTEXT=$(curl -d '{"idle_seconds": 60}' "$HLOD/v1/contexts" | jq -r .id)
HANDLE=$(curl -d '{"inputs": "random"}' "$HLOD/v1/executables/$ID/run?context=$CONTEXT&keep=all" |
  jq -r '.outputs[0].handle')""",
    "GET /v1/contexts/{context}": 'curl "$HLOD/v1/contexts/$CONTEXT"',
    "GET /v1/contexts/{context}/tensors/{handle}": 'curl "$HLOD/v1/contexts/$CONTEXT/tensors/$HANDLE?encoding=values"',
    "DELETE /v1/contexts/{context}/tensors/{handle}": 'curl -X DELETE "$HLOD/v1/contexts/$CONTEXT/tensors/$HANDLE"',
    "POST /v1/contexts/{context}/release": """jq -n --arg handle "$HANDLE" '{handles: [$handle]}' |
  curl -d @- "$HLOD/v1/contexts/$CONTEXT/release\"""",
    "DELETE /v1/contexts/{context}": 'curl -X DELETE "$HLOD/v1/contexts/$CONTEXT"',
    "POST /v1/plans/import": f"""PROBLEM='{_PROBLEM}'
jq -n "{{items: [{{problem: $PROBLEM, device: \\"example\\", engine: 0, knobs: {{}},
  workspace_bytes: 0, time_ms: 0.01, tuned_at: now | todate}}]}}" | curl -d @- "$HLOD/v1/plans/import\"""",
    "GET /v1/plans": 'curl "$HLOD/v1/plans?kind=all&limit=10"',
    "POST /v1/plans/lookup": 'KEY=$(curl -d "$PROBLEM" "$HLOD/v1/plans/lookup?device=example" | jq -r .key)',
    "GET /v1/plans/{key}": 'curl "$HLOD/v1/plans/$KEY"',
    "DELETE /v1/plans/{key}": 'curl -X DELETE "$HLOD/v1/plans/$KEY"',
    "GET /v1/workers": 'curl "$HLOD/v1/workers"',
    "GET /healthz": 'curl "$HLOD/healthz"',
    "GET /readyz": 'curl "$HLOD/readyz"',
    "GET /metrics": 'curl "$HLOD/metrics"',
}

PATH_PARAMETERS = {
    "contexts/{context}": "The context's `id`",
    "tensors/{handle}": "The `handle` of a result that a run has kept",
    "executables/{id}": "The executable's `id`, from the answer of a compile",
    "ir/{stage}": "The stage to print",
    "jobs/{id}": "The job's `id`, from the answer to a request with `Prefer: respond-async`",
    "plans/{key}": "The plan's `key`",
    "tensors/{ref}": "The SHA-256 of the tensor's type, such as `f32[2,3]`, followed by its bytes",
}
