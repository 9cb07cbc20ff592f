"""What many checks ask."""

from collections.abc import Callable, Sequence
from typing import Any

from hlod_compiler.hlo import build
from hlod_compiler.hlo.graph import Instruction
from hlod_compiler.hlo.ops import OPS
from hlod_compiler.hlo.shapes import Shape, one_or_tuple
from hlod_compiler.hlo.strided import has_layout
from hlod_compiler.hlo.verifier import inferred_shape
from hlod_compiler.lowering.buffers_of import extent
from hlod_compiler.lowering.fields import shape_of
from hlod_ir.core import Op, Value
from hlod_ir.diagnostics import Fault

Check = Callable[[Op], None]


def expect(name: str, found: Shape, expected: Shape) -> None:
    if found.plain != expected.plain:
        raise Fault(f"{name} must be {expected}, but is {found}")


def expect_layout(name: str, found: Shape, minor_to_major: Sequence[int]) -> None:
    if not has_layout(found, minor_to_major):
        raise Fault(f"{name} must be laid out as {found.with_layout(minor_to_major).text()}, but is {found.text()}")


def expect_exactly(name: str, found: Shape, expected: Shape) -> None:
    expect(name, found, expected)
    expect_layout(name, found, expected.minor_to_major)


def expect_as_in_hlo(opcode: str, inputs: Sequence[Value], outputs: Sequence[Value], **attrs: Any) -> None:
    """Holds buffers to the shape rule of the HLO op that they stand for."""
    operands = tuple(build.parameter(number, shape_of(buffer)) for number, buffer in enumerate(inputs))
    stated = one_or_tuple([shape_of(buffer) for buffer in outputs])
    expected = inferred_shape(Instruction(opcode, stated, operands, {**OPS[opcode].attrs, **attrs}))
    expect("the output", stated, one_or_tuple(list(expected.leaves())))


def expect_apart(outputs: Sequence[Value], inputs: Sequence[Value], in_place: Value | None = None) -> None:
    """A library must not write where it reads. Only the first output may be the very buffer `in_place`."""
    for number, output in enumerate(outputs):
        shared = [in_place] if in_place and (number or extent(in_place) != extent(output)) else []
        for other in (*inputs, *shared, *outputs[:number]):
            (root, start, size), (other_root, other_start, other_size) = extent(output), extent(other)
            if root is other_root and max(start, other_start) < min(start + size, other_start + other_size):
                raise Fault(f"the output {output.type} overlaps the buffer {other.type}")
