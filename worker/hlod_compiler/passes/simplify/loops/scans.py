"""Lets a scan write its outputs over its inputs.

JAX scans a decoder's cache as an input and stacks the new cache as an output, which makes two caches. But turn i reads
only layer i of the one, and writes only layer i of the other. So one array can be both, and is updated in place.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from hlod_compiler.hlo.graph import Instruction, postorder
from hlod_compiler.hlo.loops import Loops
from hlod_compiler.passes.simplify.constants import evaluate_integers, splat_value
from hlod_compiler.passes.simplify.loops.open_loop import OpenLoop
from hlod_compiler.passes.simplify.updates import without_reshapes

_MOST_TURNS = 1 << 20

Rows = tuple[int, bytes]  # a dimension, and the position along it that each turn touches


def overwrite_scanned_inputs(loop: OpenLoop) -> None:
    outputs = [slot for slot in loop.carried if loop.next[slot].opcode == "dynamic-update-slice"]
    inputs = [slot for slot in loop.invariants if loop.initial[slot] in loop.expendable]
    if not outputs or not inputs or not (counters := counters_of(loop)):
        return
    users = loop.users()
    inputs = [slot for slot in inputs if users[slot] and all(user.opcode == "dynamic-slice" for user in users[slot])]
    rows_read = {slot: {_rows(user, user.operands[1:], user.dims, counters) for user in users[slot]} for slot in inputs}
    # Those that are an edit of an input choose first.
    for output in sorted(outputs, key=lambda slot: _edited_array(loop.next[slot]) not in rows_read):
        update = loop.next[output]
        if users[output] != [update] or users[update] != [output] or update.operands[0] is not output:
            continue
        rows = _rows(update, update.operands[2:], update.operands[1].dims, counters)
        alike = [slot for slot, read in rows_read.items() if rows and read == {rows} and slot.shape == output.shape]
        if alike:
            source = edited if (edited := _edited_array(update)) in alike else alike[0]
            for reader in users[source]:
                reader.operands = (output, *reader.operands[1:])
            loop.initial[output], loop.is_edited = loop.initial[source], True
            del rows_read[source]


def counters_of(loop: OpenLoop) -> dict[Instruction, NDArray[Any]]:
    """Returns the value in each turn of the slots that start at a constant and move by a constant."""
    turns = loop.op.attrs["trip_count"] or Loops().trip_count(loop.op)
    counters = {}
    for slot in loop.carried if turns and turns <= _MOST_TURNS else ():
        following, start = loop.next[slot], splat_value(loop.initial[slot])
        if slot.dtype not in ("s32", "s64") or slot.dims or start is None or following.operands[:1] != (slot,):
            continue
        if following.opcode in ("add", "subtract") and (step := splat_value(following.operands[1])) is not None:
            steps = np.arange(turns or 0) * (step if following.opcode == "add" else -step)
            counters[slot] = (start + steps).astype(f"int{slot.dtype[1:]}")
    return counters


def _rows(
    op: Instruction, starts: tuple[Instruction, ...], sizes: tuple[int, ...], counters: dict[Instruction, NDArray[Any]]
) -> Rows | None:
    """Returns the rows that the turns take, or None unless they take those of one dimension, each exactly once."""
    dims = op.operands[0].dims
    cut = [d for d, size in enumerate(sizes) if size != dims[d]]
    if len(cut) != 1 or sizes[cut[0]] != 1:
        return None
    positions = evaluate_integers(postorder([starts[cut[0]]], counters), counters).get(starts[cut[0]])
    if (
        positions is None
        or positions.shape != (dims[cut[0]],)
        or (np.sort(positions) != np.arange(positions.size)).any()
    ):
        return None
    return cut[0], positions.astype(np.int64).tobytes()


def _edited_array(update: Instruction) -> Instruction | None:
    """Returns the array whose window, with some updates of its own, is what `update` writes."""
    x = without_reshapes(update.operands[1])
    while x.opcode in ("dynamic-update-slice", "scatter", "transpose"):
        x = without_reshapes(x.operands[0])
    return x.operands[0] if x.opcode == "dynamic-slice" else None
