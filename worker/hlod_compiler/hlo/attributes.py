"""Defines the values of HLO's structured attributes."""

from typing import NamedTuple


class WindowDimension(NamedTuple):
    size: int = 1
    stride: int = 1
    low: int = 0
    high: int = 0
    base_dilation: int = 1
    dilation: int = 1
    reversed: bool = False

    @property
    def extent(self) -> int:
        return (self.size - 1) * self.dilation + 1

    def positions(self, base: int) -> int:
        """Says how many times the window fits a dimension of size `base`."""
        padded = self.low + self.high + ((base - 1) * self.base_dilation + 1 if base else 0)
        return max(0, (padded - self.extent) // self.stride + 1)


Window = tuple[WindowDimension, ...]


class Padding(NamedTuple):
    low: int = 0
    high: int = 0
    interior: int = 0


class Slice(NamedTuple):
    start: int
    limit: int
    stride: int = 1


class DimLabels(NamedTuple):
    """A convolution's dimension labels, one character a dimension, as in `b01f_01io->b01f`."""

    input: str
    kernel: str
    output: str

    def orders(self) -> tuple[tuple[int, ...], ...]:
        """Returns where N, C and the spatial dimensions are in the input and the output, and O and I in the kernel.

        In the kernel too, the spatial dimensions follow.
        """
        spatial = "".join(map(str, range(len(self.input) - 2)))
        return tuple(
            tuple(map(labels.index, leading + spatial))
            for labels, leading in zip(self, ("bf", "oi", "bf"), strict=True)
        )


class DotDimensions(NamedTuple):
    lhs_batch: tuple[int, ...]
    rhs_batch: tuple[int, ...]
    lhs_contracting: tuple[int, ...]
    rhs_contracting: tuple[int, ...]


class GemmConfig(NamedTuple):
    """The settings of a GEMM, which computes activation(alpha lhs rhs + beta addend + bias).

    The addend is there only if beta is not 0.
    """

    dimensions: DotDimensions
    alpha: complex = 1
    beta: float = 0
    algorithm: int | None = None
    precision: tuple[str, ...] = ()  # none at all forbids TF32
    epilogue: str = "DEFAULT"  # or BIAS, BIAS_RELU, BIAS_GELU


class ConvConfig(NamedTuple):
    scale: float = 1
    side_input_scale: float = 0
    relu: bool = False
    algorithm: int = -1
    tensor_ops: bool = False
    knobs: tuple[tuple[int, int], ...] = ()
