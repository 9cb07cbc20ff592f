"""Launches of host kernels: `void kernel(void** arguments, int64 first_block, int64 end_block)`."""

import numpy as np

from hlod_runtime.devices.calls import Action, Buffer, Launch
from hlod_runtime.devices.host import threads
from hlod_runtime.devices.host.native import CallList, Function

# Handing work to a thread takes about as long as streaming this much memory.
BYTES_A_THREAD = 1 << 20


def bind_launch(kernel: Function, launch: Launch) -> Action:
    slots = np.array([value.address if isinstance(value, Buffer) else value for value in launch.arguments], np.int64)
    size = sum(value.size for value in launch.arguments if isinstance(value, Buffer))
    shares = threads.shares(launch.grid[0], size // BYTES_A_THREAD)
    return threads.together(
        [CallList.of(kernel, slots.ctypes.data, blocks.start, blocks.stop, owners=(slots, launch)) for blocks in shares]
    )
