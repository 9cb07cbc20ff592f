"""Rewrites the collectives that the runtime has no call for, and asynchronous pairs, which run when they start."""

from functools import partial
from typing import Any

from hlod_compiler.hlo import build, nccl
from hlod_compiler.hlo.combiners import combiner
from hlod_compiler.hlo.graph import Computation, Instruction
from hlod_compiler.hlo.rules.asynchronous import DONES, STARTS, result_index
from hlod_compiler.hlo.shapes import ELEMENT_TYPES, NARROW_FLOATS, Shape, one_or_tuple, tuple_of
from hlod_compiler.passes.inline import flattened
from hlod_compiler.passes.rewrite import Rule
from hlod_ir.diagnostics import require

_WIDER = {
    **dict.fromkeys(("s2", "s4", "s16"), "s32"),
    **dict.fromkeys(("u2", "u4", "u16"), "u32"),
    **dict.fromkeys(NARROW_FLOATS, "f32"),  # NCCL has two of these, but would round after each addition
}
_SAME_WIDTH = {"f32": "s32", "f64": "s64"}


def _reduction(replicas: int | None, op: Instruction) -> Instruction | None:
    reducer = op.attrs["to_apply"]
    opcode, dtype = reducer.lone_opcode, reducer.root.dtype
    wide = _WIDER.get(dtype, dtype)
    if not (opcode and nccl.reduction(opcode, wide)):
        return build.assemble(op.shape, (_exchanged_and_folded(op, x, replicas) for x in _leaves(op)))
    by_keys = opcode in ("minimum", "maximum") and wide in _SAME_WIDTH  # NCCL's would drop a NaN
    sent = _SAME_WIDTH[wide] if by_keys else wide
    if sent == dtype:
        return None
    arrays = [build.convert(x, wide) for x in _leaves(op)]
    shape = one_or_tuple([Shape(sent, leaf.dims) for leaf in op.shape.leaves()])
    reduced = op.copy([_key(x, opcode) if by_keys else x for x in arrays], shape, to_apply=combiner(opcode, sent))
    reduced.opcode = op.opcode.removesuffix("-start")
    results = [_retyped(_ordered(x), wide) if by_keys else x for x in build.leaves(reduced)]
    return build.assemble(op.shape, (build.convert(x, dtype) for x in results))


def _key(x: Instruction, opcode: str) -> Instruction:
    """Maps floats to integers in the same order. A NaN becomes the one that wins, which maps back to a NaN."""
    dtype = _SAME_WIDTH[x.dtype]
    winner = ELEMENT_TYPES[dtype].integer_limits[opcode == "maximum"]
    return build.apply("select", build.compare(x, "NE", x), winner, _ordered(_retyped(x, dtype)))


def _ordered(bits: Instruction) -> Instruction:
    """Reverses the order of the negative integers. It is its own inverse."""
    flipped = build.apply("xor", bits, ELEMENT_TYPES[bits.dtype].integer_limits[1])
    return build.op("select", build.compare(bits, "LT", 0), flipped, bits)


def _retyped(x: Instruction, dtype: str) -> Instruction:
    return build.op("bitcast-convert", x, shape=Shape(dtype, x.dims))


def _exchanged_and_folded(op: Instruction, x: Instruction, replicas: int | None) -> Instruction:
    """Sends each replica every value that its result depends on, and has it reduce them itself."""
    if op.opcode != "reduce-scatter":
        return _folded(_gathered(op, x, replicas), 0, op.attrs["to_apply"])
    (d,), count = (
        op.attrs["dimensions"],
        tuple_of(operand.shape for operand in op.operands).nbytes // max(op.shape.nbytes, 1),
    )
    exchanged = build.op("all-to-all", x, dimensions=(d,), **_grouping(op))
    stacked = build.reshape(exchanged, (*x.dims[:d], count, x.dims[d] // max(count, 1), *x.dims[d + 1 :]))
    return _folded(stacked, d, op.attrs["to_apply"])


def _grouping(op: Instruction) -> dict[str, Any]:
    """Returns the op's groups without its channel, with which an all-to-all would name partitions."""
    return {name: op.attrs[name] for name in ("replica_groups", "constrain_layout")}


def _gathered(op: Instruction, x: Instruction, replicas: int | None) -> Instruction:
    """Gathers the `x` of each replica in the group, along a new first dimension."""
    sizes = {len(group) for group in op.attrs["replica_groups"]} or {replicas or 0}
    require(
        len(sizes) == 1 and 0 not in sizes,
        f"this {op.opcode} runs as an all-gather, so it needs replica_groups of one size",
    )
    shape = Shape(x.dtype, (sizes.pop(), *x.dims))
    return build.op("all-gather", build.reshape(x, (1, *x.dims)), shape=shape, dimensions=(0,), **_grouping(op))


def _from_first_replica(replicas: int | None, op: Instruction) -> Instruction:
    return build.reshape(build.slice_along(_gathered(op, op.operands[0], replicas), 0, 0, 1), op.dims)


def _folded(stacked: Instruction, d: int, reducer: Computation) -> Instruction:
    """Reduces along `d` with a scan, since the reducer has no known identity for a `reduce` to start from."""
    dims = stacked.dims[:d] + stacked.dims[d + 1 :]
    first, rest = build.slice_along(stacked, d, 0, 1), build.slice_along(stacked, d, 1, stacked.dims[d])
    shapes = [Shape(stacked.dtype, dims)] * 2
    body = build.computation(reducer.name, shapes, lambda x, total: build.op("map", total, x, to_apply=reducer))
    return build.op("scan", rest, build.reshape(first, dims), dimensions=(d,), num_carries=1, to_apply=body)


def _started(op: Instruction) -> Instruction:
    """Replaces a `-start` by the op itself.

    Only the matching `-done` reads it, and only its result, so the rest of its tuple is left blank.
    """
    at = result_index(op)
    parts = [build.assemble(shape, map(_blank, shape.leaves())) for shape in op.shape.elements]
    if op.opcode in ("async-start", "fusion-start", "call-start"):
        parts[at], _ = flattened(op.callees[0]).cloned_onto(op.operands)
    else:
        parts[at] = Instruction(op.opcode.removesuffix("-start"), op.shape.elements[at], op.operands, op.attrs)
    return build.make_tuple(parts)


def _blank(shape: Shape) -> Instruction:
    return build.full(shape.dtype, shape.dims, 0) if shape.is_array else build.op("after-all")


def _leaves(op: Instruction) -> list[Instruction]:
    return [leaf for operand in op.operands for leaf in build.leaves(operand)]


def rules(replicas: int | None) -> dict[str, Rule]:
    return {
        "all-reduce all-reduce-start reduce-scatter": partial(_reduction, replicas),
        "collective-broadcast": partial(_from_first_replica, replicas),
        "all-reduce-done": lambda op: None if op.operands[0].opcode == "all-reduce-start" else op.operands[0],
        STARTS: _started,
        "async-update": lambda op: op.operands[0],
        DONES: (lambda op: build.element(op.operands[0], result_index(op))),
    }
