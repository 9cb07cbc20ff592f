"""Scatters many updates into a small array. Each block combines its share in shared memory first.

Take the counts of 16,777,216 numbers in 256 bins, with 512 threads and 4 lanes. Each of 512 blocks clears its own 256
bins, and then takes 32,768 of the numbers, whose atomic additions stay within its multiprocessor. At the end it adds
its bins to the result. So 131,072 atomics wait for each other in global memory, and not 16 million.
"""

from collections.abc import Iterator

from hlod_compiler.hlo.combiners import MONOIDS, combiner, identity
from hlod_compiler.hlo.graph import Instruction
from hlod_compiler.hlo.shapes import ELEMENT_TYPES, Shape
from hlod_compiler.kernels.buffers import Buffer, shared_arrays, shared_bytes_of
from hlod_compiler.kernels.conversions import convert, to_bits
from hlod_compiler.kernels.indices import Index, lane, variable
from hlod_compiler.kernels.numbers import Number, constant, numbers_in, when
from hlod_compiler.kernels.positions import lies_in, number_of, opaque, repeat
from hlod_compiler.kernels.schedules.config import Config, Machine
from hlod_compiler.kernels.schedules.grid import Thread, ceil_div
from hlod_compiler.kernels.schedules.scatter import Scatter, combine_atomically

_THREADS = 512
_FEWEST_UPDATES = 256  # for each bin; with fewer, the atomics of a plain scatter seldom meet
_FEWEST_IN_A_BLOCK = 4  # updates for each bin, which pay for clearing the bins and for adding them to the result


def is_histogram(machine: Machine, op: Instruction) -> bool:
    """Says whether a scatter's updates collide often, and whether its result fits in shared memory."""
    if machine.is_host or op.attrs["unique_indices"] or op.attrs["to_apply"].lone_opcode not in MONOIDS:
        return False
    bins, target = _bins(op), machine.target
    has_atomics = bins.kind != "complex" and ELEMENT_TYPES[bins.dtype].bits >= 32
    is_crowded = op.operands[-1].shape.size >= _FEWEST_UPDATES * bins.size > 0
    return has_atomics and is_crowded and bins.nbytes <= min(target.shared_bytes // 2, target.portable_shared_bytes)


def _bins(op: Instruction) -> Shape:
    """Gives the shape of a block's bins. Halves are combined in f32."""
    return Shape("f32" if op.dtype in ("f16", "bf16") else op.dtype, (op.shape.size,))


class Histogram:
    name = "histogram"

    def __init__(self, machine: Machine, op: Instruction, config: Config | None = None) -> None:
        self.op, self.scatter, self.bins = op, Scatter(machine, op), _bins(op)
        (self.update,), self.opcode = self.scatter.updates, op.attrs["to_apply"].lone_opcode
        lanes = machine.lanes([self.update, self.scatter.indices], self.update.shape.size, self.update.dims[-1])
        self.config = config or Config(_THREADS, lanes, unroll=2)
        self.threads, self.vectors = self.config.threads, self.update.shape.size // self.config.lanes
        self.blocks = min(
            ceil_div(self.vectors, self.threads * self.config.unroll),
            ceil_div(machine.target.resident_threads, self.threads),
            self.update.shape.size // (_FEWEST_IN_A_BLOCK * self.bins.size),
        )
        self.shared_bytes = shared_bytes_of([self.bins])

    def alternatives(self) -> Iterator[Config]:
        for threads, unroll in ((1024, 2), (256, 2), (_THREADS, 4), (_THREADS, 1)):
            yield self.config._replace(threads=threads, unroll=unroll)

    def emit(self, thread: Thread) -> None:
        builder, (bins,) = thread.builder, shared_arrays(thread.builder, [self.bins])
        empty = constant(builder, identity(self.opcode, self.bins.dtype), self.bins.dtype)
        dealt = ceil_div(self.bins.size, self.threads) * self.threads

        def clear(slot: Index) -> None:
            with when(lies_in(builder, slot, self.bins.size)):
                bins.store(slot, empty)

        def add_to_result(slot: Index) -> None:
            total = bins.load(slot.confined(self.bins.size))
            with when(lies_in(builder, slot, self.bins.size) & to_bits(total).ne(to_bits(empty))):
                combine_atomically(
                    thread, self.op.attrs["to_apply"], thread.outputs[0], slot, convert(total, self.op.dtype)
                )

        thread.share(dealt, clear)
        thread.barrier()
        turns = ceil_div(self.vectors, self.blocks * self.threads * self.config.unroll)
        repeat(builder, turns, lambda turn: self._count(thread, bins, turn * self.blocks + thread.block))
        thread.barrier()
        thread.share(dealt, add_to_result)

    def _count(self, thread: Thread, bins: Buffer, chunk: Index) -> None:
        """Combines a chunk of updates into the bins. All its loads come before its first atomic."""
        builder, (threads, lanes, unroll, *_) = thread.builder, self.config
        updates: list[list[Number]] = []
        for turn in range(unroll):
            item = (chunk * unroll + turn) * threads + thread.number
            position = opaque(builder, item, self.vectors) * lanes + lane(lanes)
            target, fits = self.scatter.target(thread, position)
            new = convert(thread.emitter.element(self.update, position), self.bins.dtype)
            updates.append(
                [fits & lies_in(builder, item, self.vectors), number_of(builder, target), *numbers_in([new])]
            )
        combine = combiner(self.opcode, self.bins.dtype)
        for vectors in updates:
            for n in range(lanes):
                fits, at, new = (x.holding(builder.lane(x.value, n)) for x in vectors)
                with when(fits):
                    combine_atomically(thread, combine, bins, variable(at.value, self.bins.size), new)
