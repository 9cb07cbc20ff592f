"""Bitonic sort, in place, in outputs that already hold the operands.

Rows are taken as padded to a power of two and laid end to end. Stage s sorts runs of 2^(s+1) places: its first step
pairs each place with its mirror image in the run, and the others with the place 2^(s-1), ..., 2, 1 away. Every step
puts the lesser element first, so padding never has to move, and a pair that includes it is skipped. Steps that stay
within a tile run in shared memory, all in one launch.

Take a row of 5,000 with a tile of 2,048. It counts as 8,192 places, which need 13 stages. The first launch runs 11 of
them within each tile. Stage 11 has one step across tiles, and stage 12 has two. Each of these steps is a launch, and so
is the rest of each stage, which makes six launches.
"""

import math
from collections.abc import Iterator, Sequence

from hlod_compiler.hlo.graph import Instruction
from hlod_compiler.hlo.shapes import ELEMENT_TYPES
from hlod_compiler.kernels.buffers import Buffer, shared_buffers
from hlod_compiler.kernels.indices import Index, position_of, variable
from hlod_compiler.kernels.numbers import Element, Number, loop, numbers_in, when, where
from hlod_compiler.kernels.positions import lies_in, number_of
from hlod_compiler.kernels.schedules.config import Config, Machine
from hlod_compiler.kernels.schedules.grid import Schedule, Thread, ceil_div, power_of_two_above, power_of_two_below

_LARGEST_TILE, _SMALLEST_TILE = 2048, 512
_MOST_SHARED_BYTES = 32 << 10
_BLOCKS_AT_ONCE = 4  # that a multiprocessor should have the shared memory for


def sort_launches(machine: Machine, op: Instruction, config: Config | None) -> list[Schedule]:
    """A kernel that is launched several times is the same object each time."""
    network = _Network(machine, op, config)
    if network.length < 2:
        return []
    in_tile = min(network.padded, network.tile).bit_length() - 1
    launches: list[Schedule] = [_WithinTiles(network, in_tile, from_scratch=True)]
    after_mirror: list[Schedule] = [_WithinTiles(network, in_tile, from_scratch=False)]
    for stage in range(in_tile, network.padded.bit_length() - 1):
        launches += [_AcrossTiles(network, stage, mirrored=True), *after_mirror]
        after_mirror.insert(0, _AcrossTiles(network, stage, mirrored=False))
    return launches


class _Network:
    def __init__(self, machine: Machine, op: Instruction, config: Config | None) -> None:
        (d,), dims = op.attrs["dimensions"], op.operands[0].dims
        self.comparator, self.dtypes = op.attrs["to_apply"], [operand.dtype for operand in op.operands]
        self.outer, self.length, self.inner = math.prod(dims[:d]), dims[d], math.prod(dims[d + 1 :])
        self.padded = power_of_two_above(self.length)
        self.places = self.outer * self.inner * self.padded
        self.machine, self.width = machine, sum(ELEMENT_TYPES[dtype].nbytes for dtype in self.dtypes)
        room = machine.target.shared_bytes // (1 if machine.is_host else _BLOCKS_AT_ONCE)
        self.config = config or self._with_tile(
            min(max(self.padded, _SMALLEST_TILE), _LARGEST_TILE), machine.threads, room
        )
        self.tile, self.threads = self.config.tile, self.config.threads

    def _with_tile(self, tile: int, threads: int, room: int = _MOST_SHARED_BYTES) -> Config:
        tile = min(tile, power_of_two_below(max(min(room, _MOST_SHARED_BYTES) // self.width, 2)))
        return Config(min(threads, tile // 2), tile=tile)

    def alternatives(self) -> Iterator[Config]:
        for threads in self.machine.block_sizes(512):
            yield from (self._with_tile(tile, threads) for tile in (2 * self.tile, self.tile, max(self.tile // 2, 2)))

    def holds_an_element(self, thread: Thread, place: Index) -> Number:
        return lies_in(thread.builder, place, self.places) & lies_in(thread.builder, place % self.padded, self.length)

    def position(self, place: Index) -> Index:
        row, column = divmod(place.confined(self.places), self.padded)
        at = [row // self.inner, column.confined(self.length), row % self.inner]
        return position_of(at, (self.outer, self.length, self.inner))

    def put_in_order(self, thread: Thread, buffers: Sequence[Buffer], first: Index, second: Index) -> None:
        pairs = [(buffer.load(second), buffer.load(first)) for buffer in buffers]
        (swap,) = numbers_in(thread.emitter.call(self.comparator, [element for pair in pairs for element in pair]))
        with when(swap):
            for buffer, (lesser, greater) in zip(buffers, pairs, strict=True):
                buffer.store(first, lesser)
                buffer.store(second, greater)


def _partners(pair: Number, step: Number, mirrored: Number, places: int) -> tuple[Index, Index]:
    distance = step.like(1) << step
    first = (pair >> step << step + 1) | pair & distance - 1
    return variable(first.value, places), variable((first ^ where(mirrored, 2 * distance - 1, distance)).value, places)


class _SortLaunch:
    name = "sort"

    def __init__(self, network: _Network) -> None:
        self.network, self.config, self.threads = network, network.config, network.threads

    def alternatives(self) -> Iterator[Config]:
        return self.network.alternatives()


class _AcrossTiles(_SortLaunch):
    def __init__(self, network: _Network, step: int, mirrored: bool) -> None:
        super().__init__(network)
        self.step, self.mirrored = step, mirrored
        self.blocks = ceil_div(network.places // 2, network.threads)

    def emit(self, thread: Thread) -> None:
        network, builder = self.network, thread.builder
        builder.largest_index = max(builder.largest_index, network.places)
        with thread.item_of_grid(network.places // 2) as item:
            pair = number_of(builder, item)
            first, second = _partners(
                pair, pair.like(self.step), Number.of(builder, self.mirrored, "pred"), network.places
            )
            with when(network.holds_an_element(thread, second)):
                network.put_in_order(thread, thread.outputs, network.position(first), network.position(second))


class _WithinTiles(_SortLaunch):
    """Runs the first `steps` stages from scratch, or the last `steps` steps of a later one."""

    def __init__(self, network: _Network, steps: int, from_scratch: bool) -> None:
        super().__init__(network)
        self.steps, self.from_scratch = steps, from_scratch
        self.blocks = ceil_div(network.places, network.tile)

    def emit(self, thread: Thread) -> None:
        network, builder = self.network, thread.builder
        tiles, start = shared_buffers(builder, network.dtypes, network.tile), thread.block * network.tile

        def copy(place: Index, inwards: bool) -> None:
            position = network.position(start + place)
            with when(network.holds_an_element(thread, start + place)):
                for tile, output in zip(tiles, thread.outputs, strict=True):
                    if inwards:
                        tile.store(place, output.load(position))
                    else:
                        output.store(position, tile.load(place))

        def exchange(item: Index, step: Number, mirrored: Number) -> None:
            first, second = _partners(number_of(builder, item), step, mirrored, network.tile)
            with when(network.holds_an_element(thread, start + second)):
                network.put_in_order(thread, tiles, first, second)

        def run_stage(stage: Number, _: object = None) -> list[Element]:
            def run_step(done: Number, _: object) -> list[Element]:
                mirrored = done.eq(0) if self.from_scratch else Number.of(builder, False, "pred")
                thread.share(network.tile // 2, lambda item: exchange(item, stage - done, mirrored))
                thread.barrier()
                return []

            return loop(stage + 1, [], run_step)

        thread.share(network.tile, lambda place: copy(place, inwards=True))
        thread.barrier()
        if self.from_scratch:
            loop(Number.of(builder, self.steps, "index"), [], run_stage)
        else:
            run_stage(Number.of(builder, self.steps - 1, "index"))
        thread.share(network.tile, lambda place: copy(place, inwards=False))
