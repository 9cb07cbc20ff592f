"""Runs dumps of real models on random inputs, and compares their results with XLA:CPU's."""

import argparse
import math
import re
import sys
from typing import Any

import numpy as np

from benchmarks import corpus
from benchmarks.compiling import TARGET, timed_compile
from hlod_runtime import Executable, open_device
from hlod_runtime.bundle import TensorSpec
from hlod_runtime.dtypes import DTYPES
from hlod_runtime.tensors import Array

TOLERANCE = 1e-4  # of a result's distance from XLA's, over the length of XLA's; enough for sums of f32 in another order
TOLERANCE_WITH_TF32 = 1e-2
_PARAMETER = re.compile(r"([\w.\-]+) = \S+ parameter\((\d+)\)")


def sensible_input(name: str, spec: TensorSpec, generator: np.random.Generator) -> Array:
    """Weights keep an activation's size from layer to layer, and variances are positive."""
    noise = generator.standard_normal(spec.shape, np.float32)
    if spec.dtype[0] in "psu":
        values = generator.integers(2 if spec.dtype == "pred" else 8, size=spec.shape)
    elif re.search("__(var|scale)__", name):
        values = 1 + noise.clip(-3, 3) / 10
    elif "kernel" in name:
        values = noise / math.sqrt(math.prod(spec.shape[:-1]))
    else:
        values = noise if len(spec.shape) > 1 else noise / 10
    return np.asarray(values).astype(DTYPES[spec.dtype])


def distance(program: corpus.Program, device: str) -> float:
    """The largest relative distance between one of hlod's results and XLA's."""
    opened = open_device(device)
    bundle = timed_compile(program.text, TARGET if device == "emulator" else opened.target).bundle
    names = {int(number): name for name, number in _PARAMETER.findall(program.text.partition("\nENTRY ")[2])}
    generator = np.random.default_rng(0)
    inputs = [sensible_input(names[n], spec, generator) for n, spec in enumerate(bundle.manifest.parameters)]
    pairs = zip(Executable(bundle, opened).run(inputs).outputs, _on_xla(program.text, inputs), strict=True)
    return float(np.max([_relative_distance(ours, theirs) for ours, theirs in pairs]))


def _relative_distance(ours: Array, theirs: Any) -> float:
    found, expected = np.asarray(ours, np.float64), np.asarray(theirs, np.float64)
    return float(np.linalg.norm(found - expected) / (np.linalg.norm(expected) or 1))


def _on_xla(text: str, inputs: list[Array]) -> list[Any]:
    import jax
    from jax._src.lib import _jax, xla_client

    cpu, proto = jax.devices("cpu")[0], xla_client.hlo.hlo_module_from_text(text).as_serialized_hlo_module_proto()
    compiled = cpu.client.compile_and_load(_jax.mlir.hlo_to_stablehlo(proto), [cpu])
    return list(compiled.execute([jax.device_put(x, cpu) for x in inputs]))


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.dump_answers", description=__doc__)
    parser.add_argument("names", nargs="+", metavar="DUMP")
    parser.add_argument("--device", default="emulator")
    arguments = parser.parse_args()
    programs = {program.name: program for program in corpus.read(corpus.shared("corpus/dumps"))}
    if unknown := set(arguments.names) - set(programs):
        parser.error(f"there is no dump {min(unknown)!r}")
    tolerance, passed = TOLERANCE_WITH_TF32 if arguments.device.startswith("cuda") else TOLERANCE, True
    for name in arguments.names:
        found = distance(programs[name], arguments.device)
        passed &= found <= tolerance
        print(f"{name}: {found:.1e} from XLA:CPU's, {'ok' if found <= tolerance else 'WRONG'}", flush=True)
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
