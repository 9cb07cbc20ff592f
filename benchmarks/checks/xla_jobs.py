"""What child processes do with XLA. They may run in the peer's Python, which has only JAX."""

import time
from pathlib import Path
from typing import Any

import jax
import numpy as np

from benchmarks import xla_run
from benchmarks.checks.tensors import inputs_of, sampled
from benchmarks.corpus import Program

jax.config.update("jax_enable_x64", True)


def describe() -> str:
    return f"JAX {jax.__version__} on {jax.devices()[0].device_kind}"


def compile_to(path: str, program: Program) -> float:
    """Saves the executable, and returns the seconds that it took to compile."""
    started = time.perf_counter()
    executable = xla_run.load(program.text)
    seconds = time.perf_counter() - started
    Path(path).write_bytes(xla_run.serialize(executable))
    return seconds


def race(path: str | None, program: Program, repeat: int) -> dict[str, Any]:
    """With no saved executable, it compiles the program itself."""
    executable = xla_run.deserialize(Path(path).read_bytes()) if path else xla_run.load(program.text)
    inputs = jax.device_put(inputs_of(program))
    ms = xla_run.median_ms(executable, inputs, repeat)
    return {"ms": ms, "results": [sampled(np.asarray(output)) for output in executable.execute(inputs)]}
