"""Hands the parameters that stand for elided constants down to the loops and branches that read them."""

from collections.abc import Mapping, Sequence
from functools import partial

from hlod_compiler.hlo import build
from hlod_compiler.hlo.graph import CONTROL_FLOW, ELIDED, Computation, Instruction, Module
from hlod_compiler.hlo.shapes import Shape, tuple_of
from hlod_compiler.passes.expand.forms import element_of_tuple
from hlod_compiler.passes.rewrite import rewrite

Values = Mapping[int, Instruction]  # by the number of the entry's parameter


def pass_elided_constants(module: Module) -> None:
    """Extends each loop's state and each branch's argument by the elided constants that it reads.

    Calls must have been inlined.
    """
    if module.elided_constants:
        _supply(module.entry, dict(enumerate(module.entry.parameters)))


def _supply(computation: Computation, values: Values) -> Computation:
    rewrite(computation, partial(_supplied, values), {ELIDED, "get-tuple-element", *CONTROL_FLOW})
    return computation


def _supplied(values: Values, op: Instruction) -> Instruction | None:
    if op.opcode == ELIDED:
        return values[op.attrs["number"]]
    needed = {number: values[number] for number in sorted(_numbers_in(op))} if op.opcode in CONTROL_FLOW else {}
    if not needed:
        return element_of_tuple(op) if op.opcode == "get-tuple-element" else None
    if op.opcode == "conditional":
        arguments = [build.make_tuple([*_parts(argument), *needed.values()]) for argument in op.operands[1:]]
        branches = tuple(_with_constants_appended(branch, needed, returns_them=False) for branch in op.callees)
        return op.copy([op.operands[0], *arguments], branch_computations=branches)
    start = build.make_tuple([*_parts(op.operands[0]), *needed.values()])
    condition = _with_constants_appended(op.attrs["condition"], needed, returns_them=False)
    body = _with_constants_appended(op.attrs["body"], needed, returns_them=True)
    return _from_parts(op.shape, _parts(op.copy([start], start.shape, condition=condition, body=body)))


def _numbers_in(op: Instruction) -> set[int]:
    if op.opcode == ELIDED:
        return {op.attrs["number"]}
    inner = (each for callee in op.callees for each in callee.find(ELIDED, *CONTROL_FLOW))
    return set().union(*map(_numbers_in, inner))


def _with_constants_appended(computation: Computation, needed: Values, returns_them: bool) -> Computation:
    """Returns a copy of the computation whose one parameter ends with the needed values."""
    shape = computation.parameters[0].shape
    own = shape.elements if shape.is_tuple else (shape,)
    parameter = build.parameter(0, tuple_of([*own, *(value.shape for value in needed.values())]))
    parts = _parts(parameter)
    root, effects = computation.cloned_onto([_from_parts(shape, parts)])
    root = build.make_tuple([*_parts(root), *parts[len(own) :]]) if returns_them else root
    values = dict(zip(needed, parts[len(own) :], strict=True))
    return _supply(Computation(computation.name, [parameter], root, effects), values)


def _parts(x: Instruction) -> list[Instruction]:
    return build.elements(x) if x.shape.is_tuple else [x]


def _from_parts(shape: Shape, parts: Sequence[Instruction]) -> Instruction:
    return build.make_tuple(parts[: len(shape.elements)]) if shape.is_tuple else parts[0]
