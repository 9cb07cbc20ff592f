"""XLA, which runs in a Python of its own."""

import json
import os
import subprocess
import tempfile
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.corpus import ROOT, Program, Unavailable, shared
from benchmarks.disk_cache import cached


def python() -> Path:
    path = Path(os.environ.get("HLOD_PEER_PYTHON") or ROOT / ".peer" / "bin" / "python")
    if not path.exists():
        raise Unavailable(f"there is no {path}; `make bench` makes it, or set HLOD_PEER_PYTHON to a Python with JAX")
    return path


@cache
def version() -> str:
    return _call(python(), "-c", "from importlib.metadata import version; print(version('jax'))").strip()


def compile_for_gpu(programs: Sequence[Program]) -> list[dict[str, Any]]:
    """What XLA:GPU spends on each, and what it makes of it."""
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, f"{program.name}.hlo") for program in programs]
        for path, program in zip(paths, programs, strict=True):
            path.write_text(program.text)
        output = _call(python(), shared("tools/xla_gpu_compile.py"), "--gemm", "cublas", *paths)
    return [json.loads(line) for line in output.splitlines()]


def optimized_for_gpu(program: Program) -> str:
    """Gives XLA:GPU's optimised module for an H100, with its Triton GEMMs on, or "" if XLA refuses the program."""
    return cached(version(), program.text, lambda: _optimize(program.text))


def _optimize(text: str) -> bytes:
    """A refusal is an answer worth keeping. Any other failure, such as a lack of memory, may not happen again."""
    with tempfile.TemporaryDirectory() as folder:
        (source := Path(folder, "module.hlo")).write_text(text)
        try:
            _call(python(), shared("tools/xla_gpu_compile.py"), "--gemm", "triton", "--dump", folder, source)
        except Unavailable as failure:
            if '"error": ' not in str(failure):
                raise
            return b""
        return source.with_suffix(".optimised.hlo").read_bytes()


def run_ms(programs: Sequence[Program], platform: str, repeat: int, interpreter: Path | None = None) -> list[float]:
    """XLA's time for each, on the corpus's inputs. `platform` is `cpu` or `cuda`."""
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, f"{program.name}.npz") for program in programs]
        for path, program in zip(paths, programs, strict=True):
            arrays = program.tensors()
            about = {"text": program.text, "inputs": [(array.dtype.name, array.shape) for array in arrays]}
            np.savez(path, *(array.reshape(-1).view(np.uint8) for array in arrays), about=json.dumps(about))
        script = Path(__file__).with_name("xla_run.py")
        output = _call(interpreter or python(), script, str(repeat), *paths, platform=platform)
    return [float(line) for line in output.splitlines()]


def _call(*command: Path | str, platform: str = "cpu") -> str:
    settings = {"JAX_PLATFORMS": platform, "XLA_PYTHON_CLIENT_PREALLOCATE": "false", "PYTHONSAFEPATH": "1"}
    done = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)
    if done.returncode:
        raise Unavailable(f"the peer failed with status {done.returncode}:\n{(done.stderr + done.stdout)[-2000:]}")
    return done.stdout
