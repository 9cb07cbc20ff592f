"""Finds a backward pass that is given its softmax's statistics, and so has no maximum for a region to start from."""

from hlod_compiler.hlo import build
from hlod_compiler.hlo.combiners import combiner
from hlod_compiler.hlo.graph import Computation, Instruction
from hlod_compiler.hlo.shapes import other_dimensions
from hlod_compiler.passes.attention.region import is_row_maximum


def implied_maxima(computation: Computation) -> list[Instruction]:
    """Gives a maximum of the scores for each exp(scores - a value for each row) whose scores have none.

    Nothing reads these maxima, so the kernel that is made for one is dropped.
    """
    maxima = []
    differences = [op.operands[0] for op in computation.find("exponential")]
    taken = {op.operands[0] for op in computation.find("reduce") if is_row_maximum(op)} if differences else set()
    for difference in differences:
        if difference.opcode != "subtract" or difference.dtype != "f32" or difference.operands[0] in taken:
            continue
        scores, offset = difference.operands
        if offset.opcode == "broadcast" and offset.attrs["dimensions"]:
            keys = other_dimensions(scores.shape.rank, offset.attrs["dimensions"])
            lowest = build.constant("f32", float("-inf"))
            maxima.append(build.op("reduce", scores, lowest, dimensions=keys, to_apply=combiner("maximum", "f32")))
            maxima[-1].location = difference.location
            taken.add(scores)
    return maxima
