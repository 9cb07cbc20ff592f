"""Defines a module without tuples, tokens or views, as steps that read and write logical buffers."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from hlod_compiler.hlo.graph import Instruction
from hlod_compiler.hlo.shapes import Shape
from hlod_runtime.bundle import TensorSpec

Role = Literal["temporary", "read-only", "result"]


@dataclass(eq=False, slots=True)
class LogicalBuffer:
    """The bytes of one value, before they have a place. Several logical buffers may end up in the same memory."""

    nbytes: int
    role: Role = "temporary"  # an aliased parameter's is a result
    constant: Instruction | None = None


class Array(NamedTuple):
    """A buffer, read as a shape."""

    buffer: LogicalBuffer
    shape: Shape


@dataclass(eq=False, slots=True)
class Step:
    instruction: Instruction  # of a copy that we add, the one that needs it
    inputs: Sequence[Array]
    outputs: Sequence[Array]
    is_copy: bool = False
    blocks: Sequence["Block"] = ()  # a loop's condition and body, or the branches
    trip_count: int | None = None


@dataclass(slots=True)
class Block:
    steps: list[Step] = field(default_factory=list)
    kept: Sequence[Array] = ()  # what must still hold its value at the end
    ends_loop: bool = False  # it is a branch that a loop's body takes only in its last pass

    def walk(self, depth: int = 0) -> Iterator[tuple[Step, int]]:
        """Yields every step, with the number of blocks around it.

        A branch that ends a loop counts as lying outside that loop.
        """
        for step in self.steps:
            yield step, depth
            for block in step.blocks:
                yield from block.walk(depth - 1 if block.ends_loop else depth + 1)


class FlatProgram(NamedTuple):
    body: Block
    parameters: list[tuple[int, Array]]  # each with the number of the HLO parameter that it is a leaf of
    results: list[Array]


def new_array(shape: Shape, role: Role = "temporary") -> Array:
    if shape.dynamic:
        return Array(LogicalBuffer(TensorSpec(shape.dtype, shape.dims, (), shape.dynamic).nbytes, role), shape)
    return Array(LogicalBuffer(shape.nbytes, role), shape)
