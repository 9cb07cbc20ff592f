"""Splits whole arrays into the shards that a program's devices take, and joins the shards that they give.

This is for programs from `shard_map` and `pmap`. Each of their parameters and results has a `sharding`, and its spec
describes one shard. `spec.whole` describes the array that a caller sees.
"""

from collections.abc import Callable, Sequence
from types import EllipsisType

import numpy as np

from hlod_runtime import tensors
from hlod_runtime.bundle import Manifest, TensorSpec
from hlod_runtime.dtypes import DTYPES
from hlod_runtime.errors import BadInputs
from hlod_runtime.tensors import Array


def split(spec: TensorSpec, whole: Array) -> list[Array]:
    """Returns each device's shard, as a view of the array, which must fit `spec.whole`."""
    return [whole[window] for window in _windows(spec)]


def join(spec: TensorSpec, shard_on: Callable[[int], Array]) -> Array:
    """Returns the whole array. `shard_on` gives a device's shard, and is called only once for each tile."""
    assert spec.sharding
    devices = next(group for group in spec.sharding.groups if 0 in group)  # where copies differ, JAX shows this one
    if len(devices) == 1:
        return shard_on(0)
    whole, windows = np.empty(spec.whole.shape, DTYPES[spec.dtype]), _windows(spec)
    for device in devices:
        whole[windows[device]] = shard_on(device)
    return whole


def split_inputs(manifest: Manifest, inputs: Sequence[Array]) -> list[list[Array]]:
    """Returns each device's inputs. Raises BadInputs if the whole arrays do not fit the program."""
    if faults := list(tensors.mismatches([spec.whole for spec in manifest.parameters], inputs)):
        raise BadInputs(*faults)
    by_parameter = list(map(split, manifest.parameters, inputs))
    return [[shards[device] for shards in by_parameter] for device in range(manifest.devices)]


def join_outputs(manifest: Manifest, outputs: Sequence[Sequence[Array]]) -> list[Array]:
    """Returns the whole results, given each device's outputs."""
    by_result = zip(*outputs, strict=True)
    return [join(spec, shards.__getitem__) for spec, shards in zip(manifest.results, by_result, strict=True)]


def _windows(spec: TensorSpec) -> list[tuple[slice | EllipsisType, ...]]:
    """Returns the index of each device's shard. The ellipsis keeps a scalar an array."""
    assert spec.sharding
    return [
        (*(slice(start, start + size) for start, size in zip(starts, spec.shape, strict=True)), ...)
        for starts in spec.sharding.starts(spec.shape)
    ]
