"""Gives a fusion from hand-written LMHLO the rewrites that the passes give to our own fusions."""

from hlod_compiler.hlo import build
from hlod_compiler.hlo.graph import Computation
from hlod_compiler.hlo.shapes import Shape
from hlod_compiler.passes.fusion.reductions import accumulate_in_f32
from hlod_compiler.passes.rewrite import rewrite
from hlod_compiler.passes.sorting.ties import without_ties


def to_kernel_form(body: Computation, schedule: str) -> list[Shape]:
    """Rewrites a fusion's body in place. Gives the shapes of any results that it has gained, which need buffers."""
    added = []
    if body.root.opcode == "sort" and body.root.attrs["is_stable"] and not schedule:
        count, body.root = len(body.root.operands), without_ties(body.root)
        added = [operand.shape for operand in body.root.operands[count:]]
    body.root = build.one_or_tuple(build.leaves(body.root))
    rewrite(body, accumulate_in_f32)
    return added
