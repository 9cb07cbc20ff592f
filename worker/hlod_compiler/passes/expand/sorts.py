"""Rewrites top-k as a stable sort and a slice.

`passes/sorting` later selects from the rows in place of sorting them.
"""

from hlod_compiler.hlo import build
from hlod_compiler.hlo.graph import Computation, Instruction
from hlod_compiler.hlo.shapes import Shape
from hlod_compiler.passes.rewrite import Rule


def _top(op: Instruction, comparator: Computation) -> Instruction:
    """Returns the first k of each row, and their positions.

    The comparator takes two values, and may take their positions too.
    """
    (x,), k = op.operands, op.shape.elements[0].dims[-1]
    last, shapes = x.shape.rank - 1, [Shape(dtype) for dtype in (x.dtype, "s32") for _ in "lr"]
    is_before = build.computation(
        comparator.name, shapes, lambda *pairs: comparator.cloned_onto(pairs[: len(comparator.parameters)])[0]
    )
    ordered = build.op(
        "sort", x, build.iota("s32", x.dims, last), dimensions=(last,), is_stable=True, to_apply=is_before
    )
    return build.map_leaves(ordered, lambda result: build.slice_along(result, last, 0, k))


def _total_order(dtype: str, direction: str) -> Computation:
    order = "TOTAL" if Shape(dtype).kind == "float" else "PARTIAL"
    return build.computation(
        "compare", [Shape(dtype)] * 2, lambda a, b: build.op("compare", a, b, direction=direction, order=order)
    )


def _topk(op: Instruction) -> Instruction:
    return _top(op, _total_order(op.operands[0].dtype, "GT" if op.attrs["largest"] else "LT"))


def _topk_call(op: Instruction) -> Instruction:
    return _top(op, op.callees[0] if op.callees else _total_order(op.operands[0].dtype, "GT"))


RULES: dict[str, Rule] = {"topk": _topk, "TopK": _topk_call}
