"""Turns `stack.at[i].set(layer)` into a `dynamic-update-slice`, where `i` counts the turns and so stays in range.

JAX writes it as a scatter, which drops a window that is out of range. `stack[i]` is a dynamic slice, which moves the
window back inside. Once the two are known to agree, a layer that is read, edited and put back need not be copied.
"""

from hlod_compiler.hlo.graph import postorder
from hlod_compiler.passes.simplify.constants import evaluate_integers
from hlod_compiler.passes.simplify.loops.open_loop import OpenLoop
from hlod_compiler.passes.simplify.loops.scans import counters_of
from hlod_compiler.passes.simplify.scatters import as_update


def update_counted_layers(loop: OpenLoop) -> None:
    if not loop.op.attrs["body"].find("scatter"):
        return
    scatters = [op for op in loop.body() if op.opcode == "scatter" and op.operands[1].shape.size == 1]
    counters = counters_of(loop) if scatters else {}
    for op in scatters if counters else ():
        start = op.operands[1]
        while start.opcode in ("broadcast", "reshape"):
            start = start.operands[0]
        values = evaluate_integers(postorder([start], counters), counters).get(start)
        if values is not None and (update := as_update(op, start, range(values.min(), int(values.max()) + 1))):
            for made in postorder([update], {*op.operands, start}):
                made.location = op.location
            op.become(update)
            loop.is_edited = True
