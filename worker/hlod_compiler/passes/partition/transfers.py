"""Writes the slices and collectives that take an array from whole to shards and back."""

import numpy as np

from hlod_compiler.hlo import build
from hlod_compiler.hlo.combiners import combiner
from hlod_compiler.hlo.graph import Instruction
from hlod_compiler.hlo.meshes import Groups
from hlod_compiler.hlo.shapes import Shape
from hlod_compiler.passes.partition.propagation import JOIN, SPLIT
from hlod_compiler.passes.rewrite import by_opcode
from hlod_runtime.bundle import Sharding


def summed(x: Instruction, summands: Groups) -> Instruction:
    """Adds up an unreduced array. Outside a manual computation, every array has its full value."""
    return build.op("all-reduce", x, replica_groups=summands, to_apply=combiner("add", x.dtype)) if summands else x


def as_summands(x: Instruction, summands: Groups) -> Instruction:
    """Makes an unreduced array, in which the first device of each group has the value and the others have zeros."""
    if not summands:
        return x
    ranks = {device: rank for group in summands for rank, device in enumerate(group)}
    is_first = build.compare(_own_entry([ranks[device] for device in sorted(ranks)]), "EQ", 0)
    return build.apply("select", build.broadcast(is_first, x.dims), x, 0)


def _slice(op: Instruction) -> Instruction:
    sharding: Sharding = op.attrs["sharding"]
    by_dimension = zip(*sharding.starts(op.dims), strict=True)
    starts = [_own_entry(list(each)) if any(each) else build.constant("s64", 0) for each in by_dimension]
    return build.op("dynamic-slice", op.operands[0], *starts, dynamic_slice_sizes=op.dims)


def _gather(op: Instruction) -> Instruction:
    (x,), tiles, groups = op.operands, op.attrs["sharding"].tiles, op.attrs["sharding"].groups
    if not op.shape.size:
        return build.full(op.dtype, op.dims, 0)
    tiled = [d for d, count in enumerate(tiles) if count > 1]
    if len(tiled) == 1:
        return build.op("all-gather", x, shape=op.shape, dimensions=tuple(tiled), replica_groups=groups)
    row, shape = build.reshape(x, (1, *x.dims)), Shape(x.dtype, (len(groups[0]), *x.dims))
    stacked = build.op("all-gather", row, shape=shape, dimensions=(0,), replica_groups=groups)
    # A tile's number along a dimension goes just before the position within the tile.
    whole_dimensions = [*tiled, *range(x.shape.rank)]
    order = sorted(range(len(whole_dimensions)), key=whole_dimensions.__getitem__)
    by_tile = build.reshape(stacked, (*(tiles[d] for d in tiled), *x.dims))
    return build.reshape(build.transpose(by_tile, order), op.dims)


def _own_entry(by_device: list[int]) -> Instruction:
    table = build.op("constant", shape=Shape("s64", (len(by_device),)), literal=np.array(by_device, "<i8").tobytes())
    return build.reshape(build.op("dynamic-slice", table, build.op("replica-id"), dynamic_slice_sizes=(1,)), ())


RULE = by_opcode({SPLIT: _slice, JOIN: _gather})
