"""How shared memory serves a request. It has 32 banks of 4 bytes, and each gives one word in a wavefront.

A request goes in phases of 128 bytes: the whole warp where a lane takes up to 4 bytes, each half of it where a lane
takes 8, and each quarter where a lane takes 16. Lanes conflict if they are in one phase and want different words of
one bank. The eight rows of one matrix of `ldmatrix` are such a quarter.
"""

import numpy as np

from hlod_runtime.devices.emulator.faults import WARP
from hlod_runtime.tensors import Array

BANKS, WORD = 32, 4


def phases_and_wavefronts(requests: Array, lanes: Array, addresses: Array, width: int) -> tuple[int, int]:
    """Counts them for accesses of `width` aligned bytes. Each wavefront after a phase's first is a conflict."""
    width = max(width, WORD)
    groups = BANKS * WORD // width  # aligned accesses share all of their banks or none, so a group acts as one bank
    places = addresses // width - addresses.min() // width
    span = int(places.max()) + 1
    phases, places = np.divmod(np.unique((requests * WARP + lanes // groups) * span + places), span)
    _, phases = np.unique(phases, return_inverse=True)
    count = int(phases.max()) + 1
    depths = np.bincount(phases * groups + places % groups, minlength=count * groups).reshape(count, groups)
    return count, int(depths.max(axis=1).sum())
