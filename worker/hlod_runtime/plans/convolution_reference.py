"""Inputs for a convolution, and its right answer at a sample of its elements, found with none of a library's engines.

Neither costs more for larger tensors. An input is a short random block, which the device repeats. One of the two
factors is mostly zeros, spread evenly, so an element of the answer is a sum of few products.
"""

import itertools
import math

import numpy as np

from hlod_runtime.devices.convolution import Convolution, TensorLayout
from hlod_runtime.dtypes import DTYPES
from hlod_runtime.plans.convolution_sample import sample_of
from hlod_runtime.plans.trial_data import TOLERANCES
from hlod_runtime.tensors import Array, Bytes

_FACTORS = {"y": ("w", "x"), "x": ("w", "y"), "w": ("y", "x")}  # of each written tensor; the sparse one is first
_PRODUCTS = 1 << 18  # in the whole sample's sums
_BLOCK = 1 << 14  # elements


class Pattern:
    """A tensor's elements in the order of its memory. They repeat, and only every `step`-th is not zero.

    Neither the step nor the period shares a factor with a dimension, so no two neighbouring images, rows or features
    are alike.
    """

    def __init__(self, tensor: TensorLayout, generator: np.random.Generator, step: int = 1) -> None:
        self.tensor, self.step = tensor, _coprime(step, tensor.size)
        count = min(_coprime(max(_BLOCK // self.step, 5), tensor.size), -(-tensor.size // self.step))
        self._values = generator.uniform(-0.25, 0.25, count).astype(DTYPES[tensor.dtype]).astype(np.float64)

    def block(self) -> Bytes:
        """Returns one period."""
        block = np.zeros(min(self._values.size * self.step, self.tensor.size), DTYPES[self.tensor.dtype])
        block[:: self.step] = self._values
        return block.view(np.uint8)

    def at(self, offsets: Array) -> Array:
        """Returns the elements at these offsets, which must be multiples of the step."""
        return np.asarray(self._values[offsets // self.step % self._values.size])


class Reference:
    """Holds the inputs of a convolution, and its answer at a sample of its elements."""

    def __init__(self, convolution: Convolution) -> None:
        tensors, written = convolution.tensors, convolution.written
        generator, self._dtype = np.random.default_rng(0), DTYPES[tensors[written].dtype]
        self.sample = sample_of(tensors[written], generator)
        offsets, sparse = self.sample.offsets, _FACTORS[written][0]
        terms = tensors[sparse].size // (convolution.x if written == "x" else convolution.y).dims[1]
        step = -(-terms * offsets.size // _PRODUCTS)
        self.inputs = {
            name: Pattern(tensor, generator, step if name == sparse else 1)
            for name, tensor in tensors.items()
            if name != written
        }
        answer = _convolve(convolution, self.inputs, offsets)
        if convolution.bias:
            answer = convolution.alpha * answer + self.inputs["bias"].at(_indices(convolution.y, offsets)[1])
        if convolution.alpha2:
            answer += convolution.alpha2 * self.inputs["z"].at(offsets)
        multiplied_in = "tf32" if convolution.tf32 and convolution.x.dtype == "f32" else convolution.x.dtype
        tolerance = max(TOLERANCES[multiplied_in], TOLERANCES[convolution.y.dtype])
        self._allowed = tolerance * (abs(answer) + np.sqrt(np.mean(answer**2)))
        self._answer = np.maximum(answer, 0) if convolution.relu else answer

    def accepts(self, runs: Bytes) -> bool:
        """Says whether the output is right, given the sample's runs of it one after another."""
        return bool((abs(runs.view(self._dtype).astype(np.float64) - self._answer) <= self._allowed).all())


def _convolve(convolution: Convolution, inputs: dict[str, Pattern], offsets: Array) -> Array:
    """Pairs each wanted element with the sparse factor's nonzeros for its feature, and sums what the pairs multiply."""
    written, (outputs, group_inputs, *taps) = convolution.written, convolution.w.dims
    sparse, dense = (inputs[name] for name in _FACTORS[written])
    nonzeros = np.arange(0, sparse.tensor.size, sparse.step)
    wanted, known = _indices(convolution.tensors[written], offsets), _indices(sparse.tensor, nonzeros)

    def x_feature(w: list[Array]) -> Array:
        return np.asarray(w[0] // (outputs // convolution.groups) * group_inputs + w[1])

    if written == "w":
        element, term = _matches(wanted[0], known[1])
    else:
        element, term = _matches(wanted[1], known[0] if written == "y" else x_feature(known))
    wanted, known = [each[element] for each in wanted], [each[term] for each in known]
    w, image = (wanted, known) if written == "w" else (known, wanted)

    # The dense factor is at the other end of each pair's tap, unless that lies in the padding or between strides.
    strides, inside = dense.tensor.strides, np.ones(element.size, bool)
    places = image[0] * strides[0] + (w[0] if written == "x" else x_feature(w)) * strides[1]
    for axis, (tap, pixel) in enumerate(zip(w[2:], image[2:], strict=True)):
        reach = (taps[axis] - 1 - tap if convolution.reversed else tap) * convolution.dilation[axis]
        if written == "x":
            other, between = np.divmod(pixel + convolution.padding[axis] - reach, convolution.stride[axis])
            inside &= between == 0
        else:
            other = pixel * convolution.stride[axis] + reach - convolution.padding[axis]
        inside &= (other >= 0) & (other < dense.tensor.dims[2 + axis])
        places += other * strides[2 + axis]
    return np.bincount(element, sparse.at(nonzeros)[term] * dense.at(places) * inside, offsets.size).astype(np.float64)


def _indices(tensor: TensorLayout, offsets: Array) -> list[Array]:
    return [offsets // max(stride, 1) % size for size, stride in zip(tensor.dims, tensor.strides, strict=True)]


def _matches(left: Array, right: Array) -> tuple[Array, Array]:
    """Returns every i and j for which left[i] equals right[j]."""
    order = np.argsort(right)
    first, end = np.searchsorted(right[order], [left, left + 1])
    i = np.repeat(np.arange(left.size), end - first)
    return i, order[np.arange(i.size) + (end - np.cumsum(end - first))[i]]


def _coprime(least: int, other: int) -> int:
    return next(number for number in itertools.count(least) if math.gcd(number, other) == 1)
