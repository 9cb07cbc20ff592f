"""Checks control flow, custom calls, and the other ops that the runtime does itself."""

from collections.abc import Sequence

from hlod_compiler.hlo.shapes import Shape
from hlod_compiler.lowering.buffers_of import extent
from hlod_compiler.lowering.fields import shape_of
from hlod_compiler.lowering.library_ops.dynamic import fed_shapes, size_offsets
from hlod_compiler.lowering.library_ops.records import has_record
from hlod_compiler.lowering.verify.checks import Check, expect, expect_apart, expect_exactly
from hlod_compiler.lowering.verify.linear_algebra import check_against_record
from hlod_ir.core import Op, Value
from hlod_ir.diagnostics import require
from hlod_ir.dialects import operands_of


def _one_buffer(name: str, expected: Shape) -> Check:
    return lambda op: expect(name, shape_of(op.operands[0]), expected)


def _while(op: Op) -> None:
    expect("the condition", shape_of(op.operands[0]), Shape("pred"))
    require(0 <= op.attrs.get("trip_count", 0) < 1 << 63, "trip_count is out of range")


def _case(op: Op) -> None:
    index, branches = shape_of(op.operands[0]), len(op.regions)
    sound = (index == Shape("s32") and branches > 0) or (index == Shape("pred") and branches == 2)
    require(sound, f"the index must be s32[], or pred[] with two branches, but is {index} with {branches}")


def _custom_call(op: Op) -> None:
    """Checks a custom call. A target that we do not know is refused later, when it is to be lowered."""
    target, operands = op.attrs["call_target_name"], operands_of(op)
    if has_record(op):
        check_against_record(op)
    elif target == "SliceToDynamic":
        _check_dynamic(target, operands["outputs"], operands["inputs"])
    elif target == "PadToStatic":
        _check_dynamic(target, operands["inputs"], operands["outputs"])


def _check_dynamic(target: str, joined: Sequence[Value], parts: Sequence[Value]) -> None:
    sound = len(joined) == 1 and len(parts) == 1 + len(joined[0].type.shape)
    require(sound, f"{target} goes between one dynamic array, and its data and a size for each dimension")
    (dynamic,), (data, *sizes) = joined, parts
    expect_exactly("the data", shape_of(data), shape_of(dynamic))
    for size in sizes:
        expect("a size", shape_of(size), Shape("s32"))
    _check_room_for_sizes(dynamic)
    expect_apart([dynamic], [data], {0: 0})


def _check_room_for_sizes(dynamic: Value) -> None:
    root, offset, _ = extent(dynamic)
    needed, held = size_offsets(dynamic).stop, root.type.nbytes - offset
    require(needed <= held, f"{dynamic.type} and its sizes need {needed} bytes, but their buffer has {held}")


def _feed(op: Op) -> None:
    for array, shape in zip(op.operands, fed_shapes(op), strict=True):
        if shape.dynamic:
            _check_room_for_sizes(array)
    if op.name == "lmhlo.infeed":
        expect_apart(op.operands, [])


CHECKS: dict[str, Check] = {
    "lmhlo.while": _while,
    "lmhlo.case": _case,
    "lmhlo.custom_call": _custom_call,
    "lmhlo.infeed": _feed,
    "lmhlo.outfeed": _feed,
    "lmhlo.rng_get_and_update_state": _one_buffer("the state", Shape("u64", (2,))),
    "lmhlo.replica_id": _one_buffer("the output", Shape("u32")),
    "lmhlo.partition_id": _one_buffer("the output", Shape("u32")),
}
