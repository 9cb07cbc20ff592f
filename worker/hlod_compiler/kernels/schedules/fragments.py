"""Reads the tensor cores' fragments from a tile in shared memory, for attention and the products alike."""

from collections.abc import Sequence

from hlod_compiler.kernels import tiles
from hlod_compiler.kernels.buffers import Buffer
from hlod_compiler.kernels.indices import Index, coordinates, position_of
from hlod_compiler.kernels.numbers import Number
from hlod_compiler.kernels.schedules.config import WARP
from hlod_compiler.kernels.schedules.grid import Thread


def load_fragments(
    thread: Thread, buffer: Buffer, corner: Sequence[Index], *, along_first: bool, transposed: bool
) -> list[Number]:
    """Reads 16 x 16 halves of a [stage, line, element] array, from `corner` on, as four matrices of 8 x 8.

    The second matrix lies below the first, or beside it if `along_first`.
    """
    known, pitch = thread.builder.known, buffer.shape.dims[2]
    key = "offset in a fragment", pitch, along_first
    if key not in known:  # a kernel has hundreds of these loads
        slow, fast, line = coordinates(thread.number % WARP, (2, 2, 8))
        down, along = (slow, fast) if along_first else (fast, slow)
        known[key] = (down * 8 + line) * pitch + along * 8
    return tiles.load_matrices(buffer, position_of(corner, buffer.shape.dims) + known[key], transposed=transposed)
