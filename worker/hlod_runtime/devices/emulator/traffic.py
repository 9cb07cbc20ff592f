"""How well a launch uses global and shared memory, counted as a profiler would.

A request is one execution of one instruction by one warp. Global memory answers it with whole 32-byte sectors, and
shared memory in wavefronts.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from hlod_runtime.devices.emulator.banks import phases_and_wavefronts
from hlod_runtime.devices.emulator.faults import WARP
from hlod_runtime.devices.emulator.instrument import Access, Instrumented
from hlod_runtime.tensors import Array

SECTOR = 32
WIDE = 16


@dataclass
class Traffic:
    """Global memory is counted in bytes. Those that several lanes of a request ask for count once."""

    kernel: str
    sizes: list[int]  # of the arguments
    read: list[int]  # from each argument
    used: int = 0  # read or written
    wide: int = 0  # the part of that in accesses of 128 bits
    moved: int = 0  # in the sectors that those lie in
    wavefronts: int = 0  # of shared memory, with those that conflicts add
    conflicts_by_line: Counter[int] = field(default_factory=Counter)  # of the kernel's LLVM IR

    @property
    def bank_conflicts(self) -> int:
        return self.conflicts_by_line.total()

    def add(self, code: Instrumented, trace: Array, starts_of_arguments: Sequence[int]) -> None:
        """Counts one block's accesses. `trace` has a row of site, thread and address for each, in their order."""
        trace = trace[np.argsort(trace[:, 0], kind="stable")]
        sites, starts = np.unique(trace[:, 0], return_index=True)
        for site, rows in zip(sites.tolist(), np.split(trace, starts)[1:], strict=True):
            access, (_, threads, addresses) = code.accesses[site], rows.T
            requests = _occurrences(threads) * WARP + threads // WARP
            if access.regions[0] >= len(code.parameters):
                self._add_shared(site, access, requests, threads % WARP, addresses)
            elif (made := addresses != 0).any():  # a copy that fills with zeros has no address
                first = addresses[made][0]  # a whole block makes the same choice of arguments
                argument = next(n for n in access.regions if 0 <= first - starts_of_arguments[n] < self.sizes[n])
                self._add_global(access, argument, requests[made], addresses[made])

    def _add_global(self, access: Access, argument: int, requests: Array, addresses: Array) -> None:
        used = _distinct(requests, addresses) * access.bytes
        ends = np.unique([*range(0, access.bytes, SECTOR), access.bytes - 1])
        self.moved += _distinct(requests[:, None], (addresses[:, None] + ends) // SECTOR) * SECTOR
        self.used += used
        self.wide += used if access.align >= WIDE else 0
        self.read[argument] += 0 if access.writes else used

    def _add_shared(self, line: int, access: Access, requests: Array, lanes: Array, addresses: Array) -> None:
        """A vector that is longer than its alignment takes several instructions, which all meet the same conflicts."""
        phases, wavefronts = phases_and_wavefronts(requests, lanes, addresses, access.align)
        instructions = access.bytes // access.align
        self.wavefronts += wavefronts * instructions
        if wavefronts > phases:
            self.conflicts_by_line[line] += (wavefronts - phases) * instructions


def _occurrences(threads: Array) -> Array:
    """Returns, for each entry, how many earlier ones are of the same thread."""
    order = np.argsort(threads, kind="stable")
    counts = np.empty_like(threads)
    counts[order] = np.arange(len(threads)) - np.searchsorted(threads[order], threads[order])
    return counts


def _distinct(requests: Array, places: Array) -> int:
    offsets = places - places.min()
    return len(np.unique(requests * (offsets.max() + 1) + offsets))
