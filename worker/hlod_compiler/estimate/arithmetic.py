"""The arithmetic of one op in a kernel: its operations, and the time that the machine takes to issue them."""

from hlod_compiler.estimate.cost import matrix_rate, scalar_rate
from hlod_compiler.hlo.graph import Computation, Instruction
from hlod_compiler.hlo.ops import ELEMENTWISE
from hlod_compiler.passes.fusion.costs import fan_in
from hlod_targets import Target

# These are numbers of machine instructions. An elementwise op is one.
_TAP = 5  # to find, load and add one element of a window or of a dot, when one thread goes through them all
_EXCHANGE = 23  # to load, compare and store one pair of one array in a sort


def arithmetic(op: Instruction, count: int, target: Target, matrix_share: float, sort_steps: int) -> tuple[int, float]:
    """Gives the operations and the seconds that `count` elements of an op take. One that only moves data has none.

    A dot runs on tensor cores at `matrix_share` of their rate, or without them if that is 0.
    """
    if op.opcode in ELEMENTWISE:
        operations = instructions = count
    elif op.opcode == "dot" and matrix_share:
        rate = matrix_rate(target, op.operands[0].dtype, tf32="highest" not in op.attrs["operand_precision"])
        operations = 2 * count * fan_in(op)
        return operations, operations / (matrix_share * rate)
    elif op.opcode in ("dot", "convolution"):
        operations, instructions = 2 * count * fan_in(op), _TAP * count * fan_in(op)
    elif op.opcode == "reduce":
        operations = instructions = count * fan_in(op) * _size(op.attrs["to_apply"])
    elif op.opcode in ("reduce-window", "select-and-scatter"):
        windows, callee = (count, "to_apply") if op.opcode == "reduce-window" else (op.operands[1].shape.size, "select")
        operations = windows * fan_in(op) * _size(op.attrs[callee])
        instructions = operations + _TAP * windows * fan_in(op)
    elif op.opcode in ("scatter", "scan"):
        given = op.operands[-1 if op.opcode == "scatter" else 0]
        operations = instructions = given.shape.size * _size(op.attrs["to_apply"])
    elif op.opcode == "sort":
        pairs = count // 2 * sort_steps
        operations, instructions = pairs * _size(op.attrs["to_apply"]), _EXCHANGE * pairs * len(op.operands)
    else:
        return 0, 0.0
    return operations, 2 * instructions / scalar_rate(target, op.operands[0].dtype)  # a rate counts an FMA as two


def _size(callee: Computation) -> int:
    """Gives the operations in one call of a combiner or a comparator."""
    return sum(op.opcode in ELEMENTWISE for op in callee.instructions())
