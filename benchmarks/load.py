"""The CPU time from a bundle's bytes to an executable that has yet to allocate."""

import gc
import statistics
import time

from benchmarks import corpus
from benchmarks.compiling import timed_compile
from benchmarks.figures import Figure, Section, table
from hlod_runtime import Bundle, Device, Executable, open_device

_LOADS = 21
_GOAL_MS = 40


def networks() -> Section:
    device, rows = open_device("emulator"), []  # it takes a GPU's bundle, and loads it as a GPU's device does
    for network in corpus.networks():
        bundle = timed_compile(network.text).bundle
        data = bundle.to_bytes()
        ms = statistics.median(_load_ms(data, device) for _ in range(_LOADS))
        rows.append((network.name, len(data) / 1e6, bundle.program.count("\n"), ms))
    name, *_, slowest = max(rows, key=lambda row: row[-1])
    what, measured = "Loading a network's bundle, before any allocation", f"{slowest:.0f} ms at worst ({name})"
    figure = Figure(what, f"at most {_GOAL_MS} ms", measured, slowest <= _GOAL_MS)
    return Section([figure], table(["Network", "MB", "Lines of program", "CPU ms"], rows))


def _load_ms(data: bytes, device: Device) -> float:
    gc.collect()
    started = time.process_time()
    Executable(Bundle.from_bytes(data), device)
    return (time.process_time() - started) * 1000
