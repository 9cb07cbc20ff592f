"""The host's choices for a GEMM: how many threads share it, and the tiles in which each hands its part to BLAS.

OpenBLAS copies the factors of a large product into a layout of its own first, and on some processors has kernels for
small ones that skip the copy. A product with a short side cannot pay for the copy, so it is often faster in tiles.
"""

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import scipy

from hlod_runtime.devices.calls import Action, Buffer
from hlod_runtime.devices.engines import Engine, PlanRefused
from hlod_runtime.devices.gemm import UNTUNED, GemmShape
from hlod_runtime.devices.host import blas, threads
from hlod_runtime.devices.host.blas import Split

ENGINES_VERSION = 1  # part of every plan's key: raise it when an engine or a knob changes its meaning
SPLIT = 1  # the engine whose knobs are the fields of a Split, in their order
_MOST_TILES = 256  # each is a call that takes time to bind

# Tiles of m, n and k. Those for a transposed `a`, whose rows lie along k, keep k long.
_TILES = {False: ((128, 64, 64), (64, 24, 512), (0, 0, 16)), True: ((32, 32, 0), (16, 64, 0), (0, 8, 0))}


class HostGemms:
    def __init__(self, hardware: str) -> None:
        self._hardware = hardware

    @property
    def plan_device(self) -> str:
        cores = f"{threads.CORES} core{'s' * (threads.CORES > 1)}"
        return f"{self._hardware}, {cores}, SciPy {scipy.__version__}, GEMM engines {ENGINES_VERSION}"

    def candidates(self, gemm: GemmShape) -> Iterator[Engine]:
        sizes = gemm.m, gemm.n, gemm.k
        usual = Split.usual(gemm.batch, *sizes)
        splits = [usual]
        for wanted in (usual.threads, 4 * usual.threads, usual.threads // 4):
            shared = Split.among(wanted, gemm.batch, gemm.m, gemm.n)
            for tile in ((0, 0, 0), *_TILES[gemm.trans_a != "N"]):
                cut = (side if side < size else 0 for side, size in zip(tile, sizes, strict=True))
                splits.append(Split(shared.threads, shared.axis, *cut))
        yield UNTUNED
        for split in list(dict.fromkeys(splits))[1:]:
            if _fits(split, gemm):
                yield Engine(SPLIT, dict(enumerate(split)))

    def build(self, gemm: GemmShape, engine: Engine) -> "_Plan":
        if engine == UNTUNED:
            return _Plan(gemm, None)
        knobs = range(len(Split._fields))
        if engine.id == SPLIT and engine.knobs.keys() == set(knobs):
            split = Split(*(engine.knobs[knob] for knob in knobs))
            if _fits(split, gemm):
                return _Plan(gemm, split)
        raise PlanRefused(f"the host has no engine {engine.id} with the knobs {engine.knobs} for this GEMM")


class _Plan(NamedTuple):
    gemm: GemmShape
    split: Split | None

    @property
    def workspace_bytes(self) -> int:
        return blas.workspace_bytes(self.gemm.at(0))

    def bind(self, buffers: Mapping[str, Buffer], workspace: Buffer) -> Action:
        return blas.gemm(self.gemm.on(buffers), workspace, self.split)


def _fits(split: Split, gemm: GemmShape) -> bool:
    if not (1 <= split.threads <= threads.CORES and split.axis in range(3) and min(split) >= 0):
        return False
    sides = zip((gemm.m, gemm.n, gemm.k), (split.tile_m, split.tile_n, split.tile_k), strict=True)
    return math.prod(-(-size // (tile or size)) for size, tile in sides) <= _MOST_TILES
