"""Moves cheap ops from ahead of a loop into it, where they fuse into whatever reads them.

A scan over dimension 1 of its weights starts with a transpose of them all, and each turn then reads one layer:

    w' = transpose(w)                    while:
    while:                        =>       layer = transpose(dynamic-slice(w, 0, i, 0))
      layer = dynamic-slice(w', i, 0, 0)
"""

from collections.abc import Sequence

from hlod_compiler.hlo.graph import Instruction
from hlod_compiler.hlo.ops import ELEMENTAL, ELEMENTWISE
from hlod_compiler.passes.fusion.spaces import transposition_of
from hlod_compiler.passes.simplify.constants import splat_value
from hlod_compiler.passes.simplify.loops.open_loop import OpenLoop, is_resident
from hlod_compiler.passes.simplify.loops.windows import Users
from hlod_compiler.passes.simplify.slices import slice_first

_SINKABLE = ELEMENTWISE | {
    *("transpose", "reshape", "broadcast", "iota", "copy", "bitcast-convert"),
    *("slice", "dynamic-slice", "reverse", "pad", "concatenate"),
}
_MOST_SUNK = 24  # ops for one array; dequantising takes about ten


def sink_producers(loop: OpenLoop) -> None:
    users = loop.users()
    for slot in loop.invariants:
        x = loop.initial[slot]
        if x.opcode == "iota" or splat_value(x) is not None:
            loop.compute_inside(slot, _copied_inside(loop, x, [x, *x.operands]))
        elif not x.shape.is_array or not users[slot]:
            continue
        elif loop.windows.is_read_in_windows(slot, users) and (ops := _sinkable_ops(x)):
            loop.compute_inside(slot, _copied_inside(loop, x, ops))
            slice_first(slot, users[slot], set(loop.next))
        elif x.opcode == "broadcast" and _only_kernels_read(slot, users):
            loop.compute_inside(slot, _copied_inside(loop, x, [x]))


def _sinkable_ops(x: Instruction) -> Sequence[Instruction]:
    """Returns the ops that make `x`, as far back as moving them leaves the least to be kept in memory.

    There may be none.
    """
    ops: list[Instruction] = []
    inputs, least, count = [x], x.shape.nbytes, 0
    while len(ops) < _MOST_SUNK and (movable := [op for op in inputs if _can_move(op)]):
        ops.append(max(movable, key=lambda op: op.shape.nbytes))
        inputs = [op for op in dict.fromkeys([*inputs, *ops[-1].operands]) if op not in ops]
        kept = sum(op.shape.nbytes for op in inputs if not is_resident(op))
        # The transpose of a temporary saves a kernel, unless the windows would then be gathered element by element.
        if kept < least or (kept == least and count == len(ops) - 1 and _is_free_inside(ops[-1])):
            least, count = kept, len(ops)
    return ops[:count]


def _can_move(op: Instruction) -> bool:
    return op.opcode in _SINKABLE and bool(op.dims) and not op.shape.layout


def _is_free_inside(op: Instruction) -> bool:
    return op.opcode == "reshape" or (op.opcode == "transpose" and not transposition_of(op))


def _only_kernels_read(x: Instruction, users: Users) -> bool:
    """Says whether only kernels read `x`.

    If a library or another loop read it, it would be written out on every turn.
    """
    return all(
        user.opcode in ELEMENTAL
        and user.opcode not in ("dot", "convolution")
        and (user.opcode not in ("reshape", "transpose", "convert") or _only_kernels_read(user, users))
        for user in users[x]
    )


def _copied_inside(loop: OpenLoop, x: Instruction, ops: Sequence[Instruction]) -> Instruction:
    """Copies the `ops` that make `x` into the loop, over slots that bring in whatever else they read."""
    copies: dict[Instruction, Instruction] = {}

    def copy(op: Instruction) -> Instruction:
        if op not in copies:
            is_copied = op in ops or (op.opcode == "constant" and not op.dims)
            copies[op] = op.copy(map(copy, op.operands)) if is_copied else loop.slot_for(op)
        return copies[op]

    return copy(x)
