"""Schedules in which each thread works alone, on whole vectors of elements.

Take `f32[1000,64]`, with 256 threads and 4 lanes. Thread t of block b computes the elements from 4 (256 b + t) on, so a
warp reads and writes 512 bytes in a row. That takes 16,000 threads, or 63 blocks, and the last 128 threads do nothing.
With `unroll` 2 there would be half as many blocks, and a thread would also take the vector 256 further on.
"""

import math
from collections.abc import Iterator

from hlod_compiler.hlo.graph import Instruction
from hlod_compiler.kernels.indices import coordinates, lane, position_of
from hlod_compiler.kernels.movement import window_starts
from hlod_compiler.kernels.schedules.config import Config, Machine
from hlod_compiler.kernels.schedules.grid import Results, Thread, ceil_div, run_length


class Loop:
    """Computes arrays of one size."""

    name = "loop"

    def __init__(self, machine: Machine, results: Results, config: Config | None = None) -> None:
        self.machine, self.results, self.roots = machine, results, [op for op, _ in results]
        self.size, self.extent = self.roots[0].shape.size, run_length(self.roots)
        self.config = config or Config(machine.threads, machine.lanes(self.roots, self.size, self.extent))
        self.vectors = self.size // self.config.lanes
        self.threads, self.blocks = (
            self.config.threads,
            ceil_div(self.vectors, self.config.threads * self.config.unroll),
        )

    def alternatives(self) -> Iterator[Config]:
        yield from (
            self.config._replace(lanes=n) for n in self.machine.lane_choices(self.roots, self.size, self.extent)
        )
        for threads in self.machine.block_sizes(128, 512):
            for unroll in (1, 2, 4):
                if unroll == 1 or self.vectors % (threads * unroll) == 0:
                    yield self.config._replace(threads=threads, unroll=unroll)

    def emit(self, thread: Thread) -> None:
        lanes, unroll = self.config.lanes, self.config.unroll
        if unroll == 1:
            with thread.item_of_grid(self.vectors) as item:
                thread.write(self.results, item * lanes + lane(lanes))
            return
        items = [(thread.block * unroll + turn) * self.threads + thread.number for turn in range(unroll)]
        positions = [item * lanes + lane(lanes) for item in items]
        for position in positions:  # the emitter remembers these, so all the loads come before the first store
            for root in self.roots:
                thread.emitter.element(root, position)
        for position in positions:
            thread.write(self.results, position)


class Update:
    """A dynamic-update-slice that writes just its window, into an output that already holds the operand.

    To put one row of 64 into `f32[2048,64]`, 16 threads each read the row's number and write 4 elements there.
    """

    name = "update"

    def __init__(self, machine: Machine, op: Instruction, config: Config | None = None, output: int = 0) -> None:
        self.machine, self.op, self.update, self.output = machine, op, op.operands[1], output
        self.results = [(op, output)]
        self.size, self.extent = self.update.shape.size, math.gcd(run_length([self.update]), *self.update.dims[-1:])
        self.config = config or Config(machine.threads, machine.lanes([self.update], self.size, self.extent))
        self.threads, self.blocks = self.config.threads, ceil_div(self.size // self.config.lanes, self.config.threads)

    def alternatives(self) -> Iterator[Config]:
        for lanes in self.machine.lane_choices([self.update], self.size, self.extent):
            yield from (Config(threads, lanes) for threads in self.machine.block_sizes(128))

    def emit(self, thread: Thread) -> None:
        lanes = self.config.lanes
        with thread.item_of_grid(self.size // lanes) as item:
            position = item * lanes + lane(lanes)
            starts = window_starts(thread.emitter, self.op, self.op.operands[2:], self.update.dims)
            at = [start + x for start, x in zip(starts, coordinates(position, self.update.dims), strict=True)]
            element = thread.emitter.element(self.update, position)
            thread.outputs[self.output].store(position_of(at, self.op.dims), element)
