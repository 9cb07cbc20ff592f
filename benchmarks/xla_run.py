"""Prints XLA's milliseconds for each program that peer.py saved: `xla_run.py REPEAT FILE...`.

It runs in the peer's Python, on the platform in JAX_PLATFORMS. JAX has no public way to run HLO text.
"""

import json
import statistics
import sys
import time
from typing import Any

import jax
import numpy as np
from jax._src import compiler
from jax._src.interpreters import mlir
from jax._src.lib.mlir import ir
from jaxlib import _hlo, _jax

# Runs go back to back, so that on a GPU the dispatch of one hides behind the work of another.
RUNS_A_BATCH = {"cpu": 4, "gpu": 32}
BYTES_A_BATCH = 8 << 30


def load(text: str) -> Any:
    device = jax.devices()[0]
    if device.platform == "cpu":  # where the associative form of a scan can abort the process
        text = text.replace("is_associative=true", "is_associative=false")
    proto = _hlo.hlo_module_from_text(text).as_serialized_hlo_module_proto()
    with mlir.make_ir_context():
        module = ir.Module.parse(_jax.mlir.hlo_to_stablehlo(proto))
    return device.client.compile_and_load(module, *_placement())


def serialize(executable: Any) -> bytes:
    return jax.devices()[0].client.serialize_executable(executable)


def deserialize(data: bytes) -> Any:
    return jax.devices()[0].client.deserialize_executable(data, *_placement())


def _placement() -> tuple[Any, Any]:
    return _jax.DeviceList((jax.devices()[0],)), compiler.get_compile_options(num_replicas=1, num_partitions=1)


def median_ms(executable: Any, inputs: list[Any], repeat: int) -> float:
    batch_ms(executable, inputs)  # warms up
    return statistics.median(batch_ms(executable, inputs) for _ in range(repeat))


def batch_ms(executable: Any, inputs: list[Any]) -> float:
    """Each run has its own inputs, since a program may donate them."""
    size = sum(array.nbytes for array in inputs)
    runs = max(2, min(RUNS_A_BATCH[jax.default_backend()], BYTES_A_BATCH // max(size, 1)))
    batch = jax.block_until_ready([[jax.numpy.array(array) for array in inputs] for _ in range(runs)])
    start = time.perf_counter()
    jax.block_until_ready([executable.execute(arguments) for arguments in batch])
    return (time.perf_counter() - start) * 1e3 / runs


def main(repeat: str, *paths: str) -> None:
    jax.config.update("jax_enable_x64", True)
    for path in paths:
        with np.load(path) as saved:
            about = json.loads(saved["about"].item())
            inputs = [saved[f"arr_{n}"].view(dtype).reshape(shape) for n, (dtype, shape) in enumerate(about["inputs"])]
        print(median_ms(load(about["text"]), jax.device_put(inputs), int(repeat)), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
