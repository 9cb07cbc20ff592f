"""A convolution as the libraries see it: its tensors, its window and what is fused into it."""

import math
from dataclasses import dataclass

from hlod_ir.diagnostics import require
from hlod_ir.types import order_of, strides_of
from hlod_runtime.dtypes import DTYPES

_WRITTEN = {"forward": "y", "backward_input": "x", "backward_filter": "w"}


@dataclass(frozen=True)
class TensorLayout:
    """Dimensions go N, C, spatial (O, I, spatial for a filter). Strides are in elements, and leave no gaps."""

    dtype: str
    dims: tuple[int, ...]
    strides: tuple[int, ...]

    def __post_init__(self) -> None:
        require(len(self.dims) == len(self.strides), f"the dimensions {self.dims} have the strides {self.strides}")
        dense = strides_of(self.dims, order_of(self.dims, self.strides))
        sound = all(size == 1 or a == b for size, a, b in zip(self.dims, self.strides, dense, strict=True))
        require(min(self.dims) >= 0 and (sound or not self.size), f"{self.strides} do not lay out {self.dims} densely")

    @property
    def size(self) -> int:
        return math.prod(self.dims)

    @property
    def nbytes(self) -> int:
        return self.size * DTYPES[self.dtype].itemsize


@dataclass(frozen=True)
class Convolution:
    """x, w and y are the forward convolution's, whichever is written.

    With a bias it is fused: y = alpha conv(x, w) + alpha2 z + bias, and then perhaps ReLU.
    """

    kind: str  # forward, backward_input or backward_filter
    x: TensorLayout
    w: TensorLayout
    y: TensorLayout
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    reversed: bool = False
    tf32: bool = False
    bias: TensorLayout | None = None
    alpha: float = 1.0
    alpha2: float = 0.0
    relu: bool = False

    def __post_init__(self) -> None:
        x, w, y = self.x.dims, self.w.dims, self.y.dims
        ranks = {len(x) - 2, len(w) - 2, len(y) - 2, len(self.stride), len(self.padding), len(self.dilation)}
        require(ranks in ({1}, {2}, {3}), "the tensors and the window must share a spatial rank of 1, 2 or 3")
        require(min(*self.stride, *self.dilation) > 0 <= min(self.padding), "the window's numbers are out of range")
        doubles = {tensor.dtype == "f64" for tensor in self.tensors.values()}
        require(len(doubles) == 1, "f64 cannot be mixed with another type")
        if self.empty:
            require(not (self.bias and self.y.size), "a fused convolution needs an input")
            return
        require(x[1] % w[1] == 0 and w[0] % self.groups == 0, f"the features of x {x} and w {w} make no groups")
        window = zip(x[2:], w[2:], self.stride, self.padding, self.dilation, strict=True)
        image = ((size + 2 * pad - gap * (taps - 1) - 1) // step + 1 for size, taps, step, pad, gap in window)
        require(y == (expected := (x[0], w[0], *image)), f"x {x} and w {w} give y {expected}, not {y}")
        if self.bias:
            require(self.kind == "forward", "only a forward convolution can be fused")
            require(self.bias.size == y[1], f"a bias of {self.bias.dims} does not fit {y[1]} features")

    @property
    def groups(self) -> int:
        return self.x.dims[1] // self.w.dims[1]

    @property
    def empty(self) -> bool:
        return not (self.x.size and self.w.size and self.y.size)

    @property
    def written(self) -> str:
        return _WRITTEN[self.kind]

    @property
    def tensors(self) -> dict[str, TensorLayout]:
        """Gives the tensors that are read or written, by name."""
        tensors = {"x": self.x, "w": self.w, "y": self.y, "z": self.y if self.alpha2 else None, "bias": self.bias}
        return {name: tensor for name, tensor in tensors.items() if tensor}
