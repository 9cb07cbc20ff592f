"""Kernels written with the tile layer. They go through `Kernel`, as those of the compiler's schedules do."""

from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np

from hlod_compiler import backends
from hlod_compiler.hlo.shapes import Shape
from hlod_compiler.kernels import tiles
from hlod_compiler.kernels.buffers import Buffer, flat_memref, shared_arrays, shared_bytes_of
from hlod_compiler.kernels.conversions import convert
from hlod_compiler.kernels.function import Argument, Kernel
from hlod_compiler.kernels.indices import ZERO, lane
from hlod_compiler.kernels.numbers import Number
from hlod_compiler.kernels.positions import fold, lies_in
from hlod_compiler.kernels.schedules.config import Machine
from hlod_ir.diagnostics import NOWHERE
from hlod_runtime.devices.calls import Launch
from hlod_runtime.dtypes import DTYPES
from hlod_targets import TARGETS
from tests.backends import kernels


def kernel_of(body, arguments, shared=(), *, blocks=1, threads=32, target="sm_90", **attributes):
    """Calls `body(thread, *buffers)`, with the arguments and then the shared arrays. Each is a (type, size) pair."""
    arguments, shared = ([Shape(dtype, (size,)) for dtype, size in each] for each in (arguments, shared))

    def emit(thread):
        builder = thread.builder
        buffers = [Buffer(builder, memref, shape) for memref, shape in zip(builder.arguments, arguments, strict=True)]
        body(thread, *buffers, *shared_arrays(builder, shared))

    attributes = {"blocks": blocks, "threads": threads, "shared_bytes": shared_bytes_of(shared), **attributes}
    outputs, machine = [Argument(shape, 16, True) for shape in arguments], Machine(TARGETS[target], True)
    return Kernel("tiled", "0", machine, [], outputs, [SimpleNamespace(emit=emit, **attributes)], None, NOWHERE)


def run(kernel, device, *values):
    """Gives the arguments as the kernel leaves them. Those beyond `values` start as zeros."""
    arrays = [np.zeros(each.shape.size, DTYPES[each.shape.dtype]) for each in kernel.outputs]
    for array, given in zip(arrays, values, strict=False):
        array[:] = np.ravel(given)
    return kernels.run(kernel.function(), arrays, device, kernel.shared_bytes)


def emulate(kernel, shared_bytes=None):
    """Runs it for its faults and its traffic, without the time that ptxas takes."""
    device, target = kernels.device_named("emulator"), kernel.machine.target
    files = {"k.ll": backends.llvm_ir(kernel.function(), target), "k.ptx": f".target {target.architecture}"}
    loaded = device.load_kernel({path: text.encode() for path, text in files.items()}, "k.cubin", "k")
    buffers = tuple(device.allocate(flat_memref(each.shape).nbytes) for each in kernel.outputs)
    shared_bytes = kernel.shared_bytes if shared_bytes is None else shared_bytes
    with device.counting_traffic() as launches:
        device.launch(loaded, Launch((kernel.blocks, 1, 1), (kernel.threads, 1, 1), shared_bytes, buffers))()
    return launches[0]


@dataclass
class Product:
    """[m, k] @ [k, n]. A block of four warps takes 64 x 32 of the result, and each warp 16 rows of that.

    While one stage of shared memory is multiplied, the next ones are on their way. k is a multiple of 8, n one of 32.
    """

    dtype: str
    m: int
    k: int
    n: int
    depth: int = 32  # how much of k a stage holds
    stages: int = 2
    padding: int = 8  # after each row in shared memory, so that eight rows lie in different banks

    ROWS, COLUMNS, THREADS = 64, 32, 128

    def kernel(self, target="sm_90"):
        arguments = [(self.dtype, size) for size in (self.m * self.k, self.k * self.n, self.m * self.n)]
        sizes = self.ROWS * (self.depth + self.padding), self.depth * (self.COLUMNS + self.padding)
        shared = [(self.dtype, self.stages * size) for size in sizes]
        blocks = -(-self.m // self.ROWS) * (self.n // self.COLUMNS)
        return kernel_of(self.emit, arguments, shared, blocks=blocks, threads=self.THREADS, target=target)

    def emit(self, thread, a, b, result, a_tiles, b_tiles):
        builder, (warp, place) = thread.builder, divmod(thread.number, 32)
        down, across = divmod(thread.block, self.n // self.COLUMNS)
        top, left = down * self.ROWS, across * self.COLUMNS

        def in_a(turn, row, column):
            return (turn % self.stages * self.ROWS + row) * (self.depth + self.padding) + column

        def in_b(turn, row, column):
            return (turn % self.stages * self.depth + row) * (self.COLUMNS + self.padding) + column

        def copy_tile(target, where, turn, dims, source, source_dims, corner):
            for first in range(0, dims[0] * dims[1], self.THREADS * 8):
                row, column = divmod(thread.number * 8 + first, dims[1])
                i, j = corner[0] + row, corner[1] + column
                exists = lies_in(builder, i, source_dims[0]) & lies_in(builder, j, source_dims[1])
                tiles.copy_async(target, where(turn, row, column), source, i * source_dims[1] + j, exists)

        def fetch(turn):
            copy_tile(a_tiles, in_a, turn, (self.ROWS, self.depth), a, (self.m, self.k), (top, turn * self.depth))
            copy_tile(b_tiles, in_b, turn, (self.depth, self.COLUMNS), b, (self.k, self.n), (turn * self.depth, left))
            tiles.commit_copies(builder)

        def step(turn, sums):
            tiles.wait_for_copies(builder, self.stages - 2)
            thread.barrier()
            fetch(turn + (self.stages - 1))
            row, column = place % 16, place // 16 * 8
            for k in range(0, self.depth, 16):
                lhs = tiles.load_matrices(a_tiles, in_a(turn, warp * 16 + row, column + k))
                for n in range(0, self.COLUMNS, 16):
                    rhs = tiles.load_matrices(b_tiles, in_b(turn, row + k, column + n), transposed=True)
                    for half in (0, 2):
                        at = n // 4 + half
                        sums[at : at + 2] = tiles.mma(lhs, rhs[half : half + 2], sums[at : at + 2])
            return sums

        for turn in range(self.stages - 1):
            fetch(ZERO + turn)
        zeros = [Number.of(builder, 0, "f32")] * (self.COLUMNS // 4)
        sums = fold(builder, -(-self.k // self.depth), zeros, step, lanes=2, unrolled=1)
        tiles.wait_for_copies(builder, 0)
        for number, pair in enumerate(sums):
            row, column = top + warp * 16 + place // 4 + number % 2 * 8, left + place % 4 * 2 + number // 2 * 8
            with builder.when(lies_in(builder, row, self.m).value):
                result.store(row * self.n + column + lane(2), convert(pair, self.dtype))
