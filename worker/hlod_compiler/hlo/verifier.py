"""Checks each instruction against its op's definition."""

from hlod_compiler.hlo.graph import ELIDED, Instruction, Module
from hlod_compiler.hlo.ops import OPS
from hlod_compiler.hlo.shapes import Shape
from hlod_ir.diagnostics import Fault, Faults, require


def inferred_shape(op: Instruction) -> Shape:
    definition = OPS[op.opcode]
    if len(op.operands) not in definition.operands:
        least = "" if len(definition.operands) == 1 else "at least "
        raise Fault(f"{op.opcode} takes {least}{definition.operands.start} operands, but has {len(op.operands)}")
    if definition.kinds:
        for operand in op.operands:
            if not operand.shape.is_array or operand.shape.kind not in definition.kinds:
                raise Fault(f"{op.opcode} takes {' or '.join(definition.kinds)} arrays, not {operand.shape}")
    return definition.rule(op)


def verify(op: Instruction) -> None:
    expected = inferred_shape(op)
    if expected != op.shape and expected != op.shape.plain:
        raise Fault(f"this {op.opcode} gives {expected}, but {op.shape} is written")


def verify_module(module: Module) -> None:
    """Checks a graph that passes have changed. Raises InvalidModule."""
    faults = Faults()
    for computation in module.computations():
        own = set(computation.parameters)
        for op in computation.instructions():
            with faults.at(op.location):
                require(op.opcode != "parameter" or op in own, f"{computation.name} reads another's parameter")
                require(not op.has_effect or op in computation.effects, f"the effect of this {op.opcode} has no place")
                if op.opcode not in ("parameter", ELIDED):
                    verify(op)
    faults.raise_any()
