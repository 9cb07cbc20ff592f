"""Checks collectives. NCCL moves flat chunks, so a dimension that is split or joined must be the major one."""

from hlod_compiler.hlo.shapes import Shape
from hlod_compiler.lowering.buffers_of import extent
from hlod_compiler.lowering.fields import rows, shape_of
from hlod_compiler.lowering.library_ops.collectives import read_reduction, replica_groups
from hlod_compiler.lowering.regions import read_computation
from hlod_compiler.lowering.verify.checks import Check, expect_apart, expect_as_in_hlo, expect_layout
from hlod_ir.core import Op, Value
from hlod_ir.diagnostics import Fault, require
from hlod_ir.dialects import operands_of


def _buffers(op: Op) -> tuple[list[Value], list[Value]]:
    operands = operands_of(op)
    return list(operands["inputs"]), list(operands["outputs"])


def _check(op: Op, opcode: str, dimension_name: str = "") -> None:
    inputs, outputs = _buffers(op)
    dimensions = (op.attrs[dimension_name],) if dimension_name in op.attrs else ()
    combiner = read_computation(op.body) if op.regions else None
    groups = replica_groups(op)
    expect_as_in_hlo(opcode, inputs, outputs, replica_groups=groups, dimensions=dimensions, to_apply=combiner)
    for number, (source, target) in enumerate(zip(inputs, outputs, strict=True)):
        if combiner:
            read_reduction(op, shape_of(source).dtype)
        # Any operand of an all-to-all without a dimension may end up in any output.
        peer = inputs[0] if opcode == "all-to-all" and not dimensions else source
        _check_layouts([shape_of(buffer) for buffer in (peer, source, target)], dimensions)
        expect_apart([target], inputs, {0: number} if opcode == "all-reduce" else None)


def _check_layouts(shapes: list[Shape], major: tuple[int, ...]) -> None:
    largest = max(shapes, key=lambda shape: shape.size)
    layout = (*(d for d in largest.minor_to_major if d not in major), *major)
    for shape in shapes:
        expect_layout("a buffer of this collective", shape, layout)


def _permute(op: Op) -> None:
    source, target = op.operands
    expect_as_in_hlo("collective-permute", [source], [target], source_target_pairs=rows(op, "source_target_pairs"))
    _check_layouts([shape_of(source), shape_of(target)], ())
    expect_apart([target], [source])


def _all_reduce_done(op: Op) -> None:
    token, *buffers = op.operands
    if token.op is None or token.op.name != "lmhlo_gpu.all_reduce_start":
        raise Fault("the token must come from an lmhlo_gpu.all_reduce_start")
    inputs, outputs = ([*map(extent, group)] for group in _buffers(token.op))
    sound = [*map(extent, buffers)] in (outputs, inputs + outputs)
    require(sound, "the buffers must be the outputs of the all_reduce_start, or its inputs and then its outputs")


CHECKS: dict[str, Check] = {
    "lmhlo.all_reduce": lambda op: _check(op, "all-reduce"),
    "lmhlo.reduce_scatter": lambda op: _check(op, "reduce-scatter", "scatter_dimension"),
    "lmhlo.all_gather": lambda op: _check(op, "all-gather", "all_gather_dimension"),
    "lmhlo.all_to_all": lambda op: _check(op, "all-to-all", "split_dimension"),
    "lmhlo.collective_permute": _permute,
    "lmhlo_gpu.all_reduce_start": lambda op: _check(op, "all-reduce"),
    "lmhlo_gpu.all_reduce_done": _all_reduce_done,
}
