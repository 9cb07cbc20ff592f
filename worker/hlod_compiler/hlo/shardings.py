"""Reads and writes shardings in XLA's own spelling, such as `{devices=[2,1,2]<=[4] last_tile_dim_replicate}`."""

import math
import re
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from hlod_compiler.hlo.meshes import Devices, Groups, as_groups, device_list, numbers
from hlod_ir.diagnostics import Fault
from hlod_runtime.bundle import Sharding

_ONE = re.compile(r"\{(?:replicated|manual|devices=)(?:[^{}]|\{[^{}]*+\})*+\}")
_TILED = re.compile(
    r"\{devices=\[([\d,]+)\](?:<=)?(\S+?)(?: (last_tile_dim_replicate)| last_tile_dims=\{([\w,\s]*+)\})?"
    r"(?: metadata=\{.*\})?\}"
)


class Placement(NamedTuple):
    """Where an array lies on one side of a manual computation."""

    sharding: Sharding
    summands: Groups  # of an unreduced array: the devices whose shards add up to one tile. Empty for any other


def split_list(text: str) -> list[str]:
    """Returns each of the shardings in a list of them."""
    return _ONE.findall(text)


@lru_cache(maxsize=256)
def read_placement(text: str) -> Placement | None:
    """Reads one sharding. It gives None for `{replicated}` and `{manual}`, which name no devices."""
    if text.startswith(("{replicated", "{manual")):
        return None
    try:
        if not (found := _TILED.fullmatch(text)):
            raise ValueError("it should look like {devices=[2,1,2]<=[4] last_tile_dim_replicate}")
        dims = numbers(found[1])
        kinds = ["replicated"] if found[3] else re.findall(r"\w+", found[4] or "")
        if (rank := len(dims) - len(kinds)) < 0:
            raise ValueError("it has more last tile dimensions than dimensions")
        devices = device_list(found[2], math.prod(dims)).reshape(dims)
    except ValueError as error:
        raise Fault(f"the sharding {text[:80]} cannot be read: {error}") from None
    groups = as_groups(devices.reshape(math.prod(dims[:rank]), -1).T)
    summands: Groups = ()
    if "unreduced" in kinds:
        d = rank + kinds.index("unreduced")
        summands = as_groups(devices.swapaxes(d, -1).reshape(-1, dims[d]))
    return Placement(Sharding(tuple(dims[:rank]), tuple(sorted(groups))), summands)


def placement_text(tiles: list[int], summands: int, rows: Devices) -> str:
    """Writes a sharding. A row lists the devices of one copy of the array: by tile, and within that by summand."""
    dims, kinds = [*tiles, *[summands] * (summands > 1), len(rows)], "unreduced, " * (summands > 1)
    listed = ",".join(map(str, rows.T.ravel().tolist()))
    return f"{{devices=[{','.join(map(str, dims))}]{listed} last_tile_dims={{{kinds}replicated}}}}"


def sharding_text(sharding: Sharding) -> str:
    return placement_text(list(sharding.tiles), 1, np.array(sharding.groups))
