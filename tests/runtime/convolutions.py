"""A convolution as a test case: its program, its inputs, and its answer from the definition."""

from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from hlod_runtime.enums import CUDNN_DTYPES
from hlod_runtime.problems import CONVOLUTION_KINDS
from tests.runtime import programs
from tests.runtime.programs import exact, nans, random

_WRITTEN = {"forward": "y", "backward_input": "x", "backward_filter": "w"}


@dataclass(frozen=True)
class Case:
    kind: str = "forward"
    dtype: str = "f32"
    batch: int = 3
    inputs: int = 4
    outputs: int = 6
    groups: int = 1
    image: tuple = (9, 11)
    taps: tuple = (3, 2)
    stride: tuple = (1, 1)
    padding: tuple = (1, 0)
    dilation: tuple = (1, 1)
    reversed: bool = False
    layout: str = "last"  # of the channels: first or last; or hwio, which is last with that filter
    scales: tuple = ()  # alpha and alpha2, for a fused one
    relu: bool = False
    side_input: str = "z"

    @property
    def written(self):
        return _WRITTEN[self.kind]

    @property
    def dims(self):
        window = zip(self.image, self.taps, self.stride, self.padding, self.dilation, strict=True)
        pixels = [(size + 2 * pad - gap * (taps - 1) - 1) // step + 1 for size, taps, step, pad, gap in window]
        y = (self.batch, self.outputs, *pixels)
        w = (self.outputs, self.inputs // self.groups, *self.taps)
        fused = {"z": y, "bias": (1, self.outputs, *[1] * len(pixels))} if self.scales else {}
        return {"x": (self.batch, self.inputs, *self.image), "w": w, "y": y, **fused}

    def order(self, name):
        spatial = range(2, 2 + len(self.image))
        if self.layout == "first":
            return (0, 1, *spatial)
        return (*spatial, 1, 0) if (name, self.layout) == ("w", "hwio") else (0, *spatial, 1)

    def logical(self):
        arrays = {name: random(self.dtype, *dims, seed=ord(name[0])) for name, dims in self.dims.items()}
        read = self.scales and self.scales[1] and self.side_input == "y"
        return arrays if read else arrays | {self.written: nans(self.dtype, *self.dims[self.written])}

    def buffers(self):
        return {name: array.transpose(self.order(name)).copy() for name, array in self.logical().items()}

    def body(self, engine="-1, [], []"):
        def tensor(name):
            stored = np.empty([self.dims[name][d] or 1 for d in self.order(name)], np.uint8)
            return f"{list(self.dims[name])}, {list(stored.transpose(np.argsort(self.order(name))).strides)}"

        type = next(name for name, dtype in CUDNN_DTYPES.items() if dtype == self.dtype)
        operation = next(number for number, kind in CONVOLUTION_KINDS.items() if kind == self.kind)
        mode = "CUDNN_CONVOLUTION" if self.reversed else "CUDNN_CROSS_CORRELATION"
        tensors = ", ".join(map(tensor, "xyw"))
        spacings = ", ".join(str(list(spacing)) for spacing in (self.dilation, self.padding, self.stride))
        window = f"{mode}, {len(self.image)}, {spacings}, {operation}"
        if not self.scales:
            return f"""
                %plan = tfrt_gpu.dnn.build_convolution %dnn, {type}, {type}, {tensors}, {window}, {engine}
                %0 = tfrt_gpu.dnn.run_convolution %dnn, %stream, %plan, %x, %y, %w, %x, %ch"""
        return f"""
            %plan = tfrt_gpu.dnn.build_fused_convolution %dnn, {type}, {type}, {type}, {tensors}, {tensor("bias")},
                {window}, f64({self.scales[0]:e}), f64({self.scales[1]:e}), {1 if self.relu else 5}, {engine}
            %0 = tfrt_gpu.dnn.run_fused_convolution %dnn, %stream, %plan, %x, %y, %w, %{self.side_input}, %bias, %x, %ch
        """

    def bundle(self, engine="-1, [], []", **manifest):
        return programs.bundle(self.body(engine), self.buffers(), **manifest)

    def result(self, executable):
        buffers = self.buffers()
        return executable.run(list(buffers.values())).outputs[list(buffers).index(self.written)]

    def check(self, executable):
        programs.assert_close(
            self.result(executable),
            _answer(replace(self, layout="last")).transpose(self.order(self.written)),
            self.dtype,
        )

    def answer(self):
        given = {name: exact(array) for name, array in self.logical().items()}
        arrays = given | {self.written: np.zeros(self.dims[self.written])}
        x, w, y = (arrays[name] for name in "xwy")
        w = np.flip(w, tuple(range(2, w.ndim))) if self.reversed else w
        for pixel in np.ndindex(y.shape[2:]):
            for tap in np.ndindex(self.taps):
                at = np.multiply(pixel, self.stride) + np.multiply(tap, self.dilation) - self.padding
                if (at >= 0).all() and (at < self.image).all():
                    self._accumulate(x[:, :, *at], w[:, :, *tap], y[:, :, *pixel])
        if not self.scales:
            return arrays[self.written]
        y = self.scales[0] * y + given["bias"] + (self.scales[1] * given[self.side_input] if self.scales[1] else 0)
        return np.maximum(y, 0) if self.relu else y

    def _accumulate(self, x, w, y):
        for xs, ws, ys in zip(*map(np.split, (x, w, y), [self.groups] * 3, (1, 0, 1)), strict=True):
            if self.kind == "forward":
                ys += xs @ ws.T
            elif self.kind == "backward_input":
                xs += ys @ ws
            else:
                ws += ys.T @ xs


_answer = cache(Case.answer)
