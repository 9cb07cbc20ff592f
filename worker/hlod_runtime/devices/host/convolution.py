"""cuDNN's convolutions, on the host.

Every engine works on channels-last f32 or f64 tensors, with x padded. A tensor that is not like that already is
staged in the workspace. The engines differ in how they multiply the patches of x with the filter:

    IM2COL     gathers whole patches for a tile of pixels, and does one GEMM a tile
    PER_TAP    gathers one tap at a time, and does a GEMM for each: less to gather at once, and more GEMMs
    DIRECT     multiplies and adds in place, for depthwise convolutions, whose GEMMs would have one column

The first two have one knob, TILE: the pixels in a tile, as a power of two.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from functools import partial

import numpy as np
from numpy.lib.stride_tricks import as_strided

from hlod_runtime.devices.base import ALIGNMENT
from hlod_runtime.devices.calls import Action, Buffer
from hlod_runtime.devices.convolution import Convolution, TensorLayout
from hlod_runtime.devices.engines import Engine, PlanRefused
from hlod_runtime.devices.host import native
from hlod_runtime.devices.host.blas import matmul
from hlod_runtime.devices.host.elementwise import WITH_BIAS, apply
from hlod_runtime.devices.host.memory import array_of
from hlod_runtime.dtypes import DTYPES
from hlod_runtime.tensors import Array

ENGINES_VERSION = 1  # part of every plan's key: raise it when an engine or a knob changes its meaning
IM2COL, PER_TAP, DIRECT = 0, 1, 2
TILE = 0
TILE_POWERS = range(21)

_copy = partial(apply, "a")


class HostConvolutions:
    def candidates(self, convolution: Convolution) -> Iterator[Engine]:
        if convolution.w.dims[1] == 1 < convolution.groups:
            yield Engine(DIRECT, {})
        whole = (convolution.y.size // convolution.y.dims[1] - 1).bit_length()
        for engine in (IM2COL, PER_TAP) if math.prod(convolution.w.dims[2:]) > 1 else (IM2COL,):
            for power in dict.fromkeys(min(power, whole) for power in (10, 8, 12)):
                yield Engine(engine, {TILE: power})

    def build(self, convolution: Convolution, engine: Engine) -> "_Plan":
        if engine == (DIRECT, {}) and convolution.w.dims[1] == 1:
            return _DirectPlan(convolution)
        if engine.id in (IM2COL, PER_TAP) and list(engine.knobs) == [TILE] and engine.knobs[TILE] in TILE_POWERS:
            return _GemmPlan(convolution, 1 << engine.knobs[TILE], per_tap=engine.id == PER_TAP)
        raise PlanRefused(f"the host has no engine {engine.id} with the knobs {engine.knobs} for this convolution")


class _Plan(ABC):
    """Stages the tensors. x and y are indexed [n, spatial..., feature], and w [o, taps..., i] or [taps..., i, o]."""

    def __init__(self, convolution: Convolution, outputs_last: bool) -> None:
        self.convolution, self.rank, self.outputs_last = convolution, len(convolution.stride), outputs_last
        self._dtype = "f64" if convolution.x.dtype == "f64" else "f32"
        spatial = range(2, 2 + self.rank)
        self._orders = dict.fromkeys("xwyz", (0, *spatial, 1)) | ({"w": (*spatial, 1, 0)} if outputs_last else {})
        self.areas: dict[str, tuple[int, ...]] = {}  # the shapes of the arrays in the workspace
        for name in "xwy":
            tensor, order = convolution.tensors[name], self._orders[name]
            margins = (0, *convolution.padding, 0) if name == "x" else (0,) * len(order)
            if any(margins) or tensor.dtype != self._dtype or not _lies_in_order(tensor, order):
                self.areas[name] = tuple(tensor.dims[d] + 2 * margin for d, margin in zip(order, margins, strict=True))

    @property
    def workspace_bytes(self) -> int:
        return sum(map(self._area_bytes, self.areas.values()))

    def bind(self, buffers: Mapping[str, Buffer], workspace: Buffer) -> Action:
        convolution, written = self.convolution, self.convolution.written
        given = {name: self._view(name, buffer) for name, buffer in buffers.items()}
        arrays = given | self._scratch_arrays(workspace)
        interior = (
            slice(pad, pad + size) for pad, size in zip(convolution.padding, convolution.x.dims[2:], strict=True)
        )
        unpadded = arrays | {"x": arrays["x"][:, *interior]}
        actions: list[Action] = [native.clear(arrays["x"])] if written != "x" and any(convolution.padding) else []
        actions += [_copy(unpadded[name], given[name]) for name in "xwy" if name != written and name in self.areas]
        if "z" in given and given["z"].ctypes.data != arrays["y"].ctypes.data:
            actions.append(_copy(arrays["y"], given["z"]))
        actions += self.multiply(self._patches(arrays["x"]), arrays)
        if convolution.bias:
            formula = WITH_BIAS["relu" if convolution.relu else "none"]
            actions.append(apply(formula, given["y"], arrays["y"], given["bias"]))
        elif written in self.areas:
            actions.append(_copy(given[written], unpadded[written]))
        return native.in_order(actions)

    @abstractmethod
    def multiply(self, patches: Array, arrays: dict[str, Array]) -> Iterator[Action]:
        """Makes the written tensor, as alpha times the convolution plus alpha2 times what it holds."""

    def _patches(self, x: Array) -> Array:
        """Returns a view of x that is indexed [group, n, output pixel..., tap..., i]."""
        convolution, (between_images, *steps, item) = self.convolution, x.strides
        (images, _, *pixels), (_, inputs, *taps) = convolution.y.dims, convolution.w.dims
        moves = [
            step * by
            for spacing in (convolution.stride, convolution.dilation)
            for step, by in zip(steps, spacing, strict=True)
        ]
        shape = (convolution.groups, images, *pixels, *taps, inputs)
        patches = as_strided(x, shape, (inputs * item, between_images, *moves, item))
        return np.flip(patches, tuple(range(-1 - self.rank, -1))) if convolution.reversed else patches

    def _view(self, name: str, buffer: Buffer) -> Array:
        tensor = self.convolution.tensors[name]
        if name == "bias":
            return array_of(buffer, tensor.dtype, [tensor.size])
        return array_of(buffer, tensor.dtype, tensor.dims, tensor.strides).transpose(self._orders[name])

    def _scratch_arrays(self, workspace: Buffer) -> dict[str, Array]:
        arrays, offset = {}, 0
        for name, shape in self.areas.items():
            arrays[name] = array_of(workspace.view(offset, self._area_bytes(shape)), self._dtype, shape)
            offset += self._area_bytes(shape)
        return arrays

    def _area_bytes(self, shape: tuple[int, ...]) -> int:
        return -(-math.prod(shape) * DTYPES[self._dtype].itemsize // ALIGNMENT) * ALIGNMENT


class _GemmPlan(_Plan):
    def __init__(self, convolution: Convolution, tile_pixels: int, per_tap: bool) -> None:
        w, (images, _, height, *rest) = convolution.w, convolution.y.dims
        super().__init__(convolution, outputs_last=w.strides[0] < w.strides[1])
        self._per_tap, self._row_pixels = per_tap, math.prod(rest)
        self._rows = min(max(tile_pixels // self._row_pixels, 1), images * height)
        self._gathers = math.prod(w.dims[2:]) > 1 or max(convolution.stride) > 1
        if self._gathers:
            depth = convolution.x.dims[1] * (1 if per_tap else math.prod(w.dims[2:]))
            self.areas["columns"] = (self._rows * self._row_pixels * depth,)

    def multiply(self, patches: Array, arrays: dict[str, Array]) -> Iterator[Action]:
        convolution, kind = self.convolution, self.convolution.kind
        if kind == "backward_input" and self._gathers:
            yield native.clear(arrays["x"])
        for pixels, windows, weights, first_tap in self._pieces(patches, arrays["w"]):
            y, columns = self._by_group(arrays["y"])[:, pixels], self._by_group(arrays["x"])[:, pixels]
            if self._gathers:
                gathered = arrays["columns"][: windows.size].reshape(windows.shape)
                columns = gathered.reshape(*y.shape[:2], -1)
                if kind != "backward_input":
                    yield _copy(gathered, windows)
            if kind == "forward":
                yield matmul(columns, weights, y, convolution.alpha, convolution.alpha2 if first_tap else 1)
            elif kind == "backward_filter":
                yield matmul(columns.mT, y, weights, beta=pixels.start > 0)
            else:
                yield matmul(y, weights.mT, columns)
                if self._gathers:
                    yield apply("a + b", windows, windows, gathered)

    def _pieces(self, patches: Array, w: Array) -> Iterator[tuple[slice, Array, Array, bool]]:
        """Yields each GEMM's pixels, their patches, the filter as [group, tap and i, o], and whether it is tap 0."""
        groups, (outputs, inputs, *taps) = self.convolution.groups, self.convolution.w.dims
        weights = self._by_group(w) if self.outputs_last else w.reshape(groups, outputs // groups, -1).mT
        start = 0
        for tile in self._tiles(patches):
            pixels = slice(start, start := start + tile.shape[1] * tile.shape[2] * self._row_pixels)
            if self._per_tap:
                for number, tap in enumerate(np.ndindex(*taps)):
                    yield pixels, tile[..., *tap, :], weights[:, number * inputs : (number + 1) * inputs], number == 0
            else:
                yield pixels, tile, weights, True

    def _tiles(self, patches: Array) -> list[Array]:
        """Cuts the patches into tiles, each of several whole images or of several rows of one."""
        images, height = patches.shape[1:3]
        some_images, rows = max(self._rows // height, 1), self._rows
        corners = ((image, row) for image in range(0, images, some_images) for row in range(0, height, rows))
        return [patches[:, image : image + some_images, row : row + rows] for image, row in corners]

    def _by_group(self, array: Array) -> Array:
        """Reshapes [..., feature] to [group, ..., feature of the group], with the middle dimensions made one."""
        groups = self.convolution.groups
        return array.reshape(-1, groups, array.shape[-1] // groups).swapaxes(0, 1)


class _DirectPlan(_Plan):
    def __init__(self, convolution: Convolution) -> None:
        super().__init__(convolution, outputs_last=True)
        if convolution.alpha != 1:
            self.areas["scaled"] = (*convolution.w.dims[2:], 1, convolution.w.dims[0])

    def multiply(self, patches: Array, arrays: dict[str, Array]) -> Iterator[Action]:
        """All three are viewed as [n, pixel..., tap..., group, o], and the written one sums over what it lacks."""
        convolution, y, w = self.convolution, arrays["y"], arrays["w"]
        written, groups = convolution.written, convolution.groups
        if convolution.alpha != 1:
            yield apply("a * b", arrays["scaled"], w, np.full(w.shape[-1], convolution.alpha, w.dtype))
            w = arrays["scaled"]
        if not convolution.alpha2:
            yield native.clear(arrays[written])
        elif convolution.alpha2 != 1:
            yield apply("a * b", y, y, np.full(y.shape[-1], convolution.alpha2, y.dtype))
        views = {
            "x": np.moveaxis(patches, 0, -2),
            "w": w.reshape(*w.shape[:-2], groups, -1),
            "y": y.reshape(*y.shape[:-1], *[1] * self.rank, groups, -1),
        }
        yield apply("out + a * b", views.pop(written), *views.values())


def _lies_in_order(tensor: TensorLayout, major_to_minor: tuple[int, ...]) -> bool:
    strides = [tensor.strides[d] for d in major_to_minor if tensor.dims[d] > 1]
    return strides == sorted(strides, reverse=True)
