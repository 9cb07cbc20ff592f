"""Chooses the elements of a convolution's result that tuning reads back: short runs, however large the result is."""

import itertools
from typing import NamedTuple

import numpy as np

from hlod_runtime.devices.convolution import TensorLayout
from hlod_runtime.tensors import Array

RUNS = 256
RUN_LENGTH = 16


class Sample(NamedTuple):
    starts: Array  # in elements
    length: int

    @property
    def offsets(self) -> Array:
        return (self.starts[:, None] + np.arange(self.length)).ravel()


def sample_of(tensor: TensorLayout, generator: np.random.Generator) -> Sample:
    """A small tensor is taken whole. Otherwise a run starts at each corner, and others form a Latin hypercube.

    So every index of a dimension no longer than RUNS is met: each image, each border and each feature.
    """
    if tensor.size <= RUNS * RUN_LENGTH:
        return Sample(np.zeros(1, np.int64), tensor.size)
    corners = list(itertools.product(*((0, size - 1) for size in tensor.dims)))
    spread = [generator.permutation(np.linspace(0, size - 1, RUNS).round().astype(np.int64)) for size in tensor.dims]
    starts = np.concatenate([corners, np.transpose(spread)]) @ tensor.strides
    return Sample(np.unique(np.minimum(starts, tensor.size - RUN_LENGTH)), RUN_LENGTH)
