"""Times several plans for one problem, so that the times differ as they would in a program.

The plans take turns, so a change in the machine's load or clock falls on all of them. Short work is repeated within
one timing, which on a GPU is one graph, or the cost of a launch would hide the differences. A GPU's cache is emptied
before each timing, and each repeat has buffers of its own, or all but the first would find their data in the cache.
"""

import itertools
import math
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress

from hlod_runtime.devices.base import Device
from hlod_runtime.devices.calls import Action, Buffer, in_order
from hlod_runtime.devices.engines import Plan
from hlod_runtime.errors import OutOfMemory

FEWEST_ROUNDS, MOST_ROUNDS = 2, 7
_TIMING_MS = 0.2  # how long one timing should last
_MOST_REPEATS = 16
_FINALISTS = 3
_HOPELESS = 1.25  # times the best so far

Buffers = Mapping[str, Buffer]


def time_in_turns(
    device: Device, plans: Sequence[Plan], buffers: Buffers, deadline: float, *, keep_first: bool
) -> list[list[float]]:
    """Returns each plan's milliseconds for one run, from each round that it took part in.

    After the first rounds only the best few go on, and with them the first plan if `keep_first` is set.
    """
    workspace = device.allocate(max(plan.workspace_bytes for plan in plans))
    once_ms = device.time_ms(plans[0].bind(buffers, workspace))
    repeats = min(math.ceil(_TIMING_MS / max(once_ms, 1e-6)), _MOST_REPEATS)
    empty_cache, copies = _cold_buffers(device, buffers, repeats, spare=device.budget.left - workspace.size)
    actions = [_repeated(device, [plan.bind(each, workspace) for each in copies], repeats) for plan in plans]
    timings: list[list[float]] = [[] for _ in plans]
    running = list(range(len(plans)))
    for rounds in range(1, MOST_ROUNDS + 1):
        for number in running:
            empty_cache()
            timings[number].append(device.time_ms(actions[number]) / repeats)
        if rounds >= FEWEST_ROUNDS:
            best = sorted(running, key=lambda number: min(timings[number]))[:_FINALISTS]
            finalists = {number for number in best if min(timings[number]) <= _HOPELESS * min(timings[best[0]])}
            running = [number for number in running if number in finalists or (keep_first and number == 0)]
            if len(running) == 1 or time.perf_counter() > deadline:
                break
        running.reverse()  # so that none always follows the same rival
    return timings


def _cold_buffers(device: Device, buffers: Buffers, repeats: int, spare: float) -> tuple[Action, list[Buffers]]:
    """Returns work that empties the device's cache, and copies of the buffers. Both give way where memory is short."""
    size, copies = sum(buffer.size for buffer in buffers.values()), [buffers]
    empty_cache: Action = in_order([])
    if device.cache_bytes and size + device.cache_bytes <= spare:
        with suppress(OutOfMemory):
            empty_cache = device.clear(device.allocate(device.cache_bytes))
            # Once the copies exceed the cache, the first has left it by the time its turn comes again.
            wanted = min(repeats, 1 + 2 * device.cache_bytes // max(size, 1))
            while len(copies) < wanted and (len(copies) + 1) * size + device.cache_bytes <= spare:
                copies.append({name: device.allocate(buffer.size) for name, buffer in buffers.items()})
                for name, copy in copies[-1].items():
                    device.copy(copy, buffers[name])()
    return empty_cache, copies


def _repeated(device: Device, actions: Sequence[Action], repeats: int) -> Action:
    merged = in_order(device.merge(list(itertools.islice(itertools.cycle(actions), repeats))))
    if repeats > 1:
        merged()  # a graph is captured in its first run
    return merged
