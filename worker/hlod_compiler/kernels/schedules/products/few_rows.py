"""Computes products of few rows, whose time is that of reading the weights once.

Take `bf16[8,4096] @ convert(s8[4096,14336])`. A block of 16 warps takes a panel of 128 columns, so there are 112
blocks. In a warp, 8 sides stand abreast with 16 columns each, and so read 128 neighbouring bytes of a row of weights.
The 4 members of a side take 8 rows each, which makes a chunk of 32, and the warps take the 128 chunks in turn. A thread
loads its 8 vectors straight into registers, has the emitter convert them, and pairs them up as fragments for `mma`.
Nothing waits for another warp until the end, when the 16 warps' sums meet in shared memory. Then a thread adds them up
for one element, and the emitter computes whatever follows the product.

Where the weights' rows are the outputs, the vectors lie along the depth, and all else is the same.
"""

import dataclasses
from collections.abc import Iterator

from hlod_compiler.hlo.graph import Computation
from hlod_compiler.hlo.shapes import ELEMENT_TYPES
from hlod_compiler.kernels.buffers import shared_arrays, shared_bytes_of
from hlod_compiler.kernels.numbers import when
from hlod_compiler.kernels.positions import lies_in, opaque
from hlod_compiler.kernels.schedules.config import WARP, Config, Machine
from hlod_compiler.kernels.schedules.grid import Thread, ceil_div, power_of_two_below
from hlod_compiler.kernels.schedules.products.panels import Panels
from hlod_compiler.kernels.schedules.products.parts import Part, parts_of_products
from hlod_compiler.kernels.schedules.products.statistics import Statistics
from hlod_compiler.kernels.schedules.products.sums import MEMBERS, SIDES
from hlod_compiler.passes.fusion.in_place import results_of

_WIDEST_TILE = 128
_MOST_SUMS = 64  # registers of a thread
_BYTES_IN_FLIGHT = 64 << 10  # for a block, which was the fastest on an H100
_MOST_WEIGHTS_A_TURN = 256
_SECTOR_BYTES = 32


class FewRows:
    """Schedules the products. A config's `tile` is a panel's columns, and `unroll` multiplies a thread's share."""

    name = "few rows"
    resident_blocks = 1  # or ptxas would save registers for a second block, by holding loads back

    def __init__(self, machine: Machine, computation: Computation, config: Config | None = None) -> None:
        self.machine, self.parts = machine, parts_of_products(machine, computation)
        self.statistics = Statistics(machine, results_of(computation))
        self.tensor_cores = any(part.sums.lanes > 1 for part in self.parts)
        self.config = config or self._fitted(self._best_tile())
        self.panels = [Panels(part, self.config) for part in self.parts]
        self.threads, self.blocks = self.config.threads, sum(panels.blocks for panels in self.panels)
        self.shared_bytes = self._shared_bytes(self.config)

    def alternatives(self) -> Iterator[Config]:
        config = self.config
        others = [self._fitted(tile) for tile in (config.tile // 2, config.tile * 2) if tile in self._tiles()]
        others += [config._replace(threads=config.threads // 2), config._replace(unroll=config.unroll // 2)]
        return (each for each in others if each.unroll and each.threads >= WARP)

    def emit(self, thread: Thread) -> None:
        builder, block, shapes = thread.builder, thread.block, [op.shape.plain for op in self.statistics.values]
        thread = self.statistics.computed(thread, shared_arrays(builder, shapes))
        for panels in self.panels:
            with when(lies_in(builder, block, panels.blocks)):
                own = dataclasses.replace(thread, block=opaque(builder, block, panels.blocks, known=True))
                panels.compute(own, shared_arrays(builder, [*shapes, panels.shared])[-1])
            block -= panels.blocks

    def _tiles(self) -> list[int]:
        """Gives those whose sums fit in the registers, narrowest first."""
        if self.machine.is_host:
            return [1]
        tiles = [SIDES * max(part.sums.least_columns for part in self.parts)]
        while tiles[-1] < _WIDEST_TILE and all(_registers(part, 2 * tiles[-1]) <= _MOST_SUMS for part in self.parts):
            tiles.append(2 * tiles[-1])
        return [
            tile
            for tile in tiles
            if tile == tiles[0] or all(_can_load(part, tile, 1, _most_threads(part, tile)) for part in self.parts)
        ]

    def _best_tile(self) -> int:
        """Gives the widest panel of which there are enough. A wide one reads long rows and shares x among columns."""
        *wider, narrowest = self._tiles()[::-1]
        storage, multiprocessors = self.parts[0].weights[0].storage, self.machine.target.multiprocessors
        for tile in wider:
            blocks = sum(part.batch * ceil_div(part.columns, tile) for part in self.parts)
            sectors = tile // storage.widest_run * self.machine.target.vector_bytes // _SECTOR_BYTES
            enough = 0.65 if sectors > 2 or not storage.along_rows else 0.4 if sectors == 2 else 0.1
            if blocks >= enough * multiprocessors:
                return tile
        return narrowest

    def _fitted(self, tile: int) -> Config:
        """Gives the config with the most loads in flight that the depth, the registers and shared memory allow."""
        if self.machine.is_host:
            return Config(1, tile=tile)
        threads = min(_most_threads(part, tile) for part in self.parts)
        unroll = min(_most_unrolled(part, tile, threads) for part in self.parts)
        chunks = min(ceil_div(part.depth, unroll * part.least_height * MEMBERS) for part in self.parts)
        config = Config(min(threads, WARP * power_of_two_below(chunks)), unroll=unroll, tile=tile)
        while self._shared_bytes(config) > self.machine.target.portable_shared_bytes and config.threads > WARP:
            config = config._replace(threads=config.threads // 2)
        return config

    def _shared_bytes(self, config: Config) -> int:
        statistics = shared_bytes_of(op.shape.plain for op in self.statistics.values)
        return statistics + max(shared_bytes_of([Panels(part, config).shared]) for part in self.parts)


def _registers(part: Part, tile: int) -> int:
    return len(part.products) * part.sums.count(tile // SIDES) * part.sums.lanes


def _most_threads(part: Part, tile: int) -> int:
    """Gives the most threads that a block should have. Half as many have twice the registers each."""
    is_heavy = _registers(part, tile) > _MOST_SUMS // 2 or _bytes_of_x(part) > _BYTES_IN_FLIGHT // 1024
    return 256 if is_heavy else 512


def _bytes_of_x(part: Part) -> int:
    """Gives what a thread holds of x in a turn that is not unrolled."""
    return part.sums.count(1) * part.least_height * ELEMENT_TYPES[part.x[0].dtype].nbytes


def _can_load(part: Part, tile: int, unroll: int, threads: int) -> bool:
    weights = tile // SIDES * part.least_height * unroll
    is_short = weights * len(part.products) <= _MOST_WEIGHTS_A_TURN
    return is_short and weights * part.bytes_each * threads <= _BYTES_IN_FLIGHT


def _most_unrolled(part: Part, tile: int, threads: int) -> int:
    """Gives the largest `unroll` whose chunks divide the depth, and leave one for each warp."""

    def allows(unroll: int) -> bool:
        chunks, rest = divmod(part.depth, unroll * part.least_height * MEMBERS)
        has_room = (
            _can_load(part, tile, unroll, threads) and unroll * _bytes_of_x(part) * threads <= _BYTES_IN_FLIGHT // 2
        )
        return has_room and not rest and chunks >= threads // WARP

    return max([1, *filter(allows, (2, 4, 8))])
