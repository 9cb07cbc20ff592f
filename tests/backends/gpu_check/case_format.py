"""Stands in for a corpus's `tools/cases.py`. A tensor can also ask for a mishap in the process that decodes it."""

import ctypes
import json
import sys

import numpy as np

from hlod_runtime import DeviceFailure

broken = False


def read(folder):
    for path in sorted(folder.rglob("*.json")):
        for case in json.loads(path.read_text()):
            yield case | {"group": path.stem}


def decode(tensor):
    global broken
    mishap = tensor.get("mishap")
    broken |= mishap == "device fault"
    if broken:  # as after a GPU fault, nothing works again in this process
        raise DeviceFailure("an illegal memory access was encountered")
    if mishap == "crash":
        ctypes.string_at(0)
    if mishap == "XLA crashes" and "jax" in sys.modules:
        ctypes.string_at(0)
    if "random" in tensor:
        values = np.random.default_rng(tensor["random"]).standard_normal(tensor["shape"], np.float32)
        return values + (mishap == "XLA differs" and "jax" in sys.modules)
    return np.float32(tensor["values"])


def mismatch(case, outputs):
    found = [output.tolist() for output in outputs]
    return None if found == case["expected"] else f"it gave {found}"
