"""What child processes do with hlod. A job raises Unavailable for a program that is to be skipped."""

import base64
import dataclasses
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from benchmarks import run_time
from benchmarks.checks.tensors import inputs_of, sampled
from benchmarks.compiling import KernelCache, timed_compile
from benchmarks.corpus import Program, Unavailable, case_format
from hlod_compiler import Options, frontends
from hlod_ir.diagnostics import InvalidModule
from hlod_runtime import Bundle, DeviceUnavailable, Executable, OutOfMemory, open_device

_device = cache(open_device)
_kernels = KernelCache()


def compile_case(program: Program, target: str) -> bytes:
    """What the compiler refuses says nothing about the device, so it is skipped."""
    try:
        return _compile(program, target, _kernels, precision="highest")[0]  # the tolerances rule out TF32
    except InvalidModule as refusal:
        raise Unavailable(f"the compiler refuses it: {refusal.diagnostics[0].message}") from refusal


def compile_for_race(program: Program, target: str) -> tuple[bytes, float]:
    return _compile(program, target, None)


def check(program: Program, bundle: bytes, device: str) -> str | None:
    """Returns what is wrong with the case's results, if anything is."""
    replicas = program.case.get("replicas", 1)
    with _loaded(bundle, device, replicas) as executable:
        inputs = program.tensors()
        each = len(inputs) // replicas
        shares = [inputs[replica * each : (replica + 1) * each] for replica in range(replicas)]
        infeed = program.tensors("infeed")
        results = (
            executable.run_replicas(shares, infeed=infeed) if replicas > 1 else [executable.run(inputs, infeed=infeed)]
        )
    outputs = [*(output for result in results for output in result.outputs), *results[0].outfeed]
    return case_format().mismatch(program.case, outputs)


def race(program: Program, bundle: bytes, device: str) -> dict[str, Any]:
    with _loaded(bundle, device, 1) as executable:
        inputs, started = inputs_of(program), time.perf_counter()
        results = [sampled(output) for output in executable.run(inputs).outputs]
        first_run_s = time.perf_counter() - started  # with binding, tuning and transfers
        ms = executable.run(inputs, repeat=run_time.REPEAT).execute_ms
    moved = sum(spec.nbytes for spec in (*executable.manifest.parameters, *executable.manifest.results))
    estimated_ms = executable.manifest.estimate["ms"]
    return {"ms": ms, "estimated_ms": estimated_ms, "first_run_s": first_run_s, "bytes": moved, "results": results}


def copy_ms(device: str) -> float:
    return run_time.copy_ms(_device(device))


def _compile(program: Program, target: str, kernels: KernelCache | None, **options: object) -> tuple[bytes, float]:
    options |= program.case.get("options", {})
    if unknown := options.keys() - {field.name for field in dataclasses.fields(Options)}:
        raise Unavailable(f"hlod has no option {min(unknown)}")
    compiled = timed_compile(program.text or _translated(program), target, kernels, **options)
    return compiled.bundle.to_bytes(), compiled.cpu_seconds


def _translated(program: Program) -> frontends.Translation:
    data = base64.b64decode(program.case["file_b64"])
    if (language := frontends.language_of(data)) not in frontends.FRONT_ENDS:
        raise Unavailable("it is in no format that hlod reads")
    return frontends.translate(language, frontends.Request(data))


@contextmanager
def _loaded(data: bytes, name: str, replicas: int) -> Iterator[Executable]:
    bundle, device = Bundle.from_bytes(data), _device(name)
    try:
        with device.in_use():
            try:
                device.for_replicas(max(replicas, bundle.manifest.devices))
            except DeviceUnavailable as reason:
                raise Unavailable(str(reason)) from reason
            # Inputs that the card cannot hold may not fit in the host's memory either, so they are never made.
            device.allocate(sum(argument.nbytes for argument in bundle.manifest.arguments))
        yield Executable(bundle, device)
    except OutOfMemory as reason:
        raise Unavailable(f"it needs more memory than {name} has") from reason
