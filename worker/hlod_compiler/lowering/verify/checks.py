"""Holds the checks that the verifiers of many ops share."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from hlod_compiler.hlo import build
from hlod_compiler.hlo.conventions import Convention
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


def expect_apart(outputs: Sequence[Value], inputs: Sequence[Value], shared: Mapping[int, int] | None = None) -> None:
    """Checks that no output overlaps another buffer. It may be the very input that `shared` maps its number to."""
    for number, output in enumerate(outputs):
        root, start, size = own = extent(output)
        allowed = shared.get(number) if shared else None
        others = [other for at, other in enumerate(inputs) if at != allowed or extent(other) != own]
        for other in (*others, *outputs[:number]):
            other_root, other_start, other_size = extent(other)
            if root is other_root and max(start, other_start) < min(start + size, other_start + other_size):
                raise Fault(f"the output {output.type} overlaps the buffer {other.type}")


def expect_aliasing(convention: Convention, inputs: Sequence[Value], outputs: Sequence[Value]) -> None:
    """Checks that buffers are shared only as a library call's convention allows. The inputs are in HLO's order."""
    expect_apart(outputs, inputs, {**convention.overwrites, **convention.may_overwrite})
