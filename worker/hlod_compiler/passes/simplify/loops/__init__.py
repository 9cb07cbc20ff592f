"""Rewrites a `while` and what it carries.

Each rewrite keeps a large array from being copied, or work from repeating.
"""

from hlod_compiler.hlo.graph import Computation, Instruction, Module
from hlod_compiler.hlo.loops import Loops
from hlod_compiler.hlo.shapes import tuple_of
from hlod_compiler.passes.simplify.loops.hoisting import hoist_invariant_work
from hlod_compiler.passes.simplify.loops.layers import update_counted_layers
from hlod_compiler.passes.simplify.loops.layouts import carry_untransposed
from hlod_compiler.passes.simplify.loops.open_loop import OpenLoop, Surroundings
from hlod_compiler.passes.simplify.loops.scans import overwrite_scanned_inputs
from hlod_compiler.passes.simplify.loops.sinking import sink_producers


class LoopRewriter:
    """A rewrite rule for the loops that a computation holds now."""

    def __init__(self, module: Module, computation: Computation) -> None:
        self._loops = {op for op in computation.find("while") if op.shape.is_tuple}
        self._surroundings = (
            Surroundings.of(computation, self._loops, _writable(module, computation)) if self._loops else {}
        )

    def __call__(self, op: Instruction) -> Instruction | None:
        if op not in self._loops:
            return None
        loop = OpenLoop(op, self._surroundings[op])
        update_counted_layers(loop)
        sink_producers(loop)
        carry_untransposed(loop)
        overwrite_scanned_inputs(loop)
        hoist_invariant_work(loop)
        return loop.closed()


def _writable(module: Module, computation: Computation) -> set[Instruction]:
    """Returns the given arrays that a computation may overwrite: donated parameters, or what a loop's body replaces."""
    paths = tuple_of(module.parameter_shapes).paths()
    donated = {paths[leaf] for leaf in module.aliases.values()}
    root, loops, writable = computation.root, Loops(), set()
    for op in computation.find("parameter", "get-tuple-element"):
        if op.shape.is_array:
            source, path, _ = loops.source(op)
            if source.opcode != "parameter":
                continue
            if computation is module.entry:
                is_writable = (source.attrs["number"], *path) in donated
            else:
                is_writable = root.shape == source.shape and loops.source(root, path)[:2] != (source, path)
            writable |= {op} if is_writable else set()
    return writable
