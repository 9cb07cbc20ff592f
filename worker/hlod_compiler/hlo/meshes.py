"""Meshes of devices, and the ways in which HLO text spells a list of devices.

A list is held as an array of device numbers. Its dimensions are the axes of a mesh, or the tiles of a sharding.
The functions that read text raise a ValueError if it is malformed.
"""

import math
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Devices = NDArray[np.int64]
Groups = tuple[tuple[int, ...], ...]

MOST_DEVICES = 1 << 16
AXIS_NAME = r"""(?:"(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+')"""
_AXIS_SIZE = re.compile(rf"({AXIS_NAME})\s*=\s*(\d{{1,9}})")
_AXIS = re.compile(rf"({AXIS_NAME})(?::\((\d{{1,9}})\)(\d{{1,9}}))?")
_IOTA = re.compile(r"\[([\d,\s]+)\](?:T\(([\d,\s]+)\))?")
_IOTA_GROUPS = re.compile(r"\[(\d{1,9}),(\d{1,9})\]<=(.*)")
MESH_GROUPS = (
    rf"mesh\[((?:{AXIS_NAME}|[^\]'\"])*+)\](?:,\s*device_ids=\(((?:[^()]|\([^()]*+\))*+)\))?"
    rf"\s*\{{((?:{AXIS_NAME}|[^}}'\"])*+)\}}"
)


class Axis(NamedTuple):
    """An axis of a mesh, or a factor of one: `'x':(2)4` is the middle one of x's factors 2, 4 and the rest."""

    name: str
    before: int  # the product of the more major factors
    size: int


class Mesh(NamedTuple):
    sizes: dict[str, int]  # by the axes' names, major first
    devices: Devices  # flat

    @classmethod
    def read(cls, axes: str, devices: str | None) -> "Mesh":
        """Reads the sizes from text such as `'x'=2,'y'=4`. With no list of devices, they are in their own order."""
        sizes = {name[1:-1]: int(size) for name, size in _AXIS_SIZE.findall(axes)}
        count = math.prod(sizes.values())
        return cls(sizes, device_list(devices or f"[{count}]", count))

    def axes(self, text: str) -> list[Axis]:
        """Returns the axes that the text names, in its order."""
        found = [(name[1:-1], before, size) for name, before, size in _AXIS.findall(text)]
        if unknown := [name for name, _, _ in found if name not in self.sizes]:
            raise ValueError(f"the mesh has no axis {unknown[0][:80]!r}")
        return [Axis(name, int(before or 1), int(size or self.sizes[name])) for name, before, size in found]

    def along(self, axes: Sequence[Axis]) -> Devices:
        """Returns a row for each set of devices that differ only along these axes, of which the first is major."""
        factors: list[Axis] = []
        for name, size in self.sizes.items():
            done = 1
            for axis in [*sorted(axis for axis in axes if axis.name == name and axis.size != 1), Axis(name, size, 1)]:
                if not axis.before * axis.size or axis.before % done:
                    raise ValueError(f"the parts of the axis {name[:80]!r} overlap, or do not divide it")
                factors += [Axis(name, done, axis.before // done), axis]
                done = axis.before * axis.size
        factors = [factor for factor in factors if factor.size > 1]
        minor = [factors.index(axis) for axis in axes if axis.size > 1]
        order = [*(d for d in range(len(factors)) if d not in minor), *minor]
        arranged = self.devices.reshape([factor.size for factor in factors]).transpose(order)
        return arranged.reshape(-1, math.prod(axis.size for axis in axes))


def device_list(text: str, count: int) -> Devices:
    """Reads the numbers below `count`, each once: in full as `0,2,1,3`, or as a transposed range, `[2,2]T(1,0)`."""
    if not 0 < count <= MOST_DEVICES:
        raise ValueError(f"there must be from 1 to {MOST_DEVICES} devices")
    if iota := _IOTA.fullmatch(text.strip()):
        dims = numbers(iota[1])
        return np.arange(count).reshape(dims).transpose(numbers(iota[2]) if iota[2] else range(len(dims))).ravel()
    if sorted(devices := numbers(text)) != list(range(count)):
        raise ValueError(f"it must name each of the devices 0 to {count - 1} once")
    return np.array(devices)


def numbers(text: str) -> list[int]:
    values = [int(number) for number in text.split(",")]
    if not all(0 <= value <= MOST_DEVICES for value in values):
        raise ValueError(f"a number of devices must be from 0 to {MOST_DEVICES}")
    return values


def compact_groups(text: str) -> Groups | None:
    """Reads replica groups that are spelled `[2,2]<=[4]` or `mesh['x'=2,'y'=2] {'y'}`. Other text gives None."""
    if found := _IOTA_GROUPS.fullmatch(text):
        return as_groups(device_list(found[3], int(found[1]) * int(found[2])).reshape(int(found[1]), -1))
    if found := re.fullmatch(MESH_GROUPS, text):
        mesh = Mesh.read(found[1], found[2])
        return as_groups(mesh.along(mesh.axes(found[3])))
    return None


def as_groups(rows: Devices) -> Groups:
    return tuple(map(tuple, rows.tolist()))
