"""The shape rules of the start and done ops into which XLA's scheduler splits an op.

A start gives (operands, result, context...).
"""

from hlod_compiler.hlo.rules import control
from hlod_compiler.hlo.rules.checks import check_same, declared
from hlod_compiler.hlo.rules.protocols import InstructionLike
from hlod_compiler.hlo.shapes import Shape
from hlod_ir.diagnostics import require

_SYNCHRONOUS = {
    **dict.fromkeys(("async", "fusion", "call"), control.call),
    "copy": control.first_operand,
    "all-gather": control.all_gather,
    "all-to-all": control.all_to_all,
    "reduce-scatter": control.reduce_scatter,
    "collective-permute": control.collective_permute,
}
STARTS, DONES = (" ".join(f"{name}-{step}" for name in _SYNCHRONOUS) for step in ("start", "done"))


def result_index(op: InstructionLike) -> int:
    return 0 if op.opcode.startswith("copy-") else 1


def start(op: InstructionLike) -> Shape:
    parts = declared(op).elements
    require(len(parts) >= 2, f"{op.opcode} gives a tuple of its operands and its result")
    result, rule = parts[result_index(op)], _SYNCHRONOUS[op.opcode.removesuffix("-start")]
    check_same("the result and its place in the tuple", [rule(op.copy(op.operands, result)), result])
    return declared(op)


def later(op: InstructionLike) -> Shape:
    (started,), (kind, step) = op.operands, op.opcode.rsplit("-", 1)
    sound = started.opcode in (f"{kind}-start", f"{kind}-update") and len(started.shape.elements) >= 2
    require(sound, f"{op.opcode} takes a {kind}-start")
    return (started.shape if step == "update" else started.shape.elements[result_index(op)]).plain
