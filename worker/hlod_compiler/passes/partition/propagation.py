"""Keeps arrays in shards outside manual computations, wherever a shard can be made without the whole array."""

import math

from hlod_compiler.hlo.combiners import is_pointwise
from hlod_compiler.hlo.graph import Computation, Instruction
from hlod_compiler.hlo.shapes import Shape
from hlod_runtime.bundle import Sharding

# These two opcodes exist only during the pass. Each has one operand, and the attribute `sharding`.
SPLIT = "split-into-shards"
JOIN = "join-shards"


def split(x: Instruction, sharding: Sharding | None) -> Instruction:
    if not sharding or math.prod(sharding.tiles) == 1:
        return x
    return Instruction(SPLIT, Shape(x.dtype, sharding.shard_shape(x.dims)), (x,), {"sharding": sharding}, x.location)


def join(x: Instruction, sharding: Sharding | None) -> Instruction:
    if not sharding or math.prod(sharding.tiles) == 1:
        return x
    return Instruction(JOIN, Shape(x.dtype, sharding.whole_shape(x.dims)), (x,), {"sharding": sharding}, x.location)


class Shards:
    """Makes the shards of one computation's arrays, each once."""

    def __init__(self, through_elementwise: bool) -> None:
        self._through_elementwise = through_elementwise
        self._made: dict[tuple[Instruction, Sharding], Instruction] = {}

    def simplified(self, op: Instruction) -> Instruction | None:
        """Moves a split towards the parameters, until it cancels a join or meets an op that needs whole arrays."""
        if op.opcode == SPLIT and self._needs_no_split(op.operands[0], op.attrs["sharding"]):
            return self.of(op.operands[0], op.attrs["sharding"])
        return None

    def of(self, x: Instruction, sharding: Sharding) -> Instruction:
        if (x, sharding) not in self._made:
            if not self._needs_no_split(x, sharding):
                shard = split(x, sharding)
            elif x.opcode == JOIN:
                shard = x.operands[0]
            else:
                operands = x.operands if x.opcode == "broadcast" else [self.of(y, sharding) for y in x.operands]
                shard = x.copy(operands, Shape(x.dtype, sharding.shard_shape(x.dims)))
            self._made[x, sharding] = shard
        return self._made[x, sharding]

    def existing_shardings(self, computation: Computation) -> dict[Instruction, Sharding]:
        """Returns the sharding of each array that is joined from shards, or is computed elementwise from one."""
        found: dict[Instruction, Sharding] = {}
        for op in computation.instructions():
            if op.opcode == JOIN:
                found[op] = op.attrs["sharding"]
            elif self._through_elementwise and is_pointwise(op) and (sharded := [x for x in op.operands if x in found]):
                found[op] = found[sharded[0]]
        return found

    def _needs_no_split(self, x: Instruction, sharding: Sharding) -> bool:
        if x.opcode == JOIN:
            return bool(x.attrs["sharding"] == sharding)
        if x.opcode == "broadcast":
            return self._through_elementwise and all(sharding.tiles[d] == 1 for d in x.attrs["dimensions"])
        return self._through_elementwise and is_pointwise(x)
