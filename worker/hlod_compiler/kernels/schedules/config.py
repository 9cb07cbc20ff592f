"""The choices that a schedule makes, and the facts of the machine that it makes them from."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from hlod_compiler.hlo.graph import Instruction, postorder
from hlod_compiler.hlo.shapes import ELEMENT_TYPES, REAL_PART
from hlod_targets import Target

WARP = 32
USUAL_BLOCK = 256
BUFFER_ALIGNMENT = 16  # bytes; what the arena promises of every buffer
_FEW_OPS = 12


class Config(NamedTuple):
    """Each schedule reads the fields that mean something to it. No config changes a result, but for a sum's order."""

    threads: int  # in a block
    lanes: int = 1  # neighbouring elements that a thread takes at once, as one vector
    unroll: int = 1  # vectors that a thread loads before it waits for any of them
    team: int = 1  # threads that share one row or column of a reduction
    tile: int = 1  # elements along a tile of shared memory


class Machine(NamedTuple):
    """The host is a machine whose blocks have one thread."""

    target: Target
    aligned: bool  # whether every buffer starts where a vector may
    shares_block: bool = False  # whether the schedule is one part of a kernel, and so must keep to the usual block

    @property
    def is_host(self) -> bool:
        return self.target.is_host

    @property
    def threads(self) -> int:
        return 1 if self.is_host else USUAL_BLOCK

    def block_sizes(self, *sizes: int) -> list[int]:
        """The usual one, and those of `sizes` that the schedule is free to take."""
        return [self.threads, *(() if self.is_host or self.shares_block else sizes)]

    def lanes(self, roots: Sequence[Instruction], size: int, extent: int, at_least: int = 1) -> int:
        """How many neighbouring elements a thread should take at once, of `size` that come in runs of `extent`."""
        ops = postorder(roots)
        most = self._widest_vector(roots, ops, size)
        # With too few elements to fill a GPU, threads are to spare, and lanes only make more code.
        pays = self.is_host or 2 * size >= self.target.resident_threads or len(ops) <= _FEW_OPS
        return math.gcd(most if pays else min(most, at_least), extent)

    def lane_choices(self, roots: Sequence[Instruction], size: int, extent: int) -> list[int]:
        """On the host, a vector of several registers gives the processor independent work to overlap."""
        most = self._widest_vector(roots, postorder(roots), size)
        wanted = (1,) if most == 1 else (2 * most, 4 * most, 8 * most) if self.is_host else (most, most // 2)
        return distinct(math.gcd(lanes, extent) for lanes in wanted)

    def _widest_vector(self, roots: Sequence[Instruction], ops: Sequence[Instruction], size: int) -> int:
        if not self.aligned or any(op.dtype in REAL_PART for op in ops):
            return 1
        if self.is_host:
            return self.target.vector_bytes // 4
        stored = [op for op in (*roots, *(op for op in ops if op.opcode == "parameter")) if op.shape.size >= size]
        widths = [ELEMENT_TYPES[op.dtype].nbytes for op in stored if op.shape.is_array]
        return self.target.vector_bytes // max(widths, default=4)


def distinct(choices: Iterable[int]) -> list[int]:
    return list(dict.fromkeys(choices))
