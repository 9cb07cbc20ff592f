"""lmhlo.custom_call. A target resolves against this table and nothing else."""

from hlod_compiler.hlo.advice import why_unknown
from hlod_compiler.lowering.library_ops.dynamic import SIZE_BYTES, size_offsets
from hlod_compiler.lowering.to_tfrt import solver
from hlod_compiler.lowering.to_tfrt.builder import FunctionBuilder, Lowering
from hlod_ir.core import Op
from hlod_ir.diagnostics import Fault, require


def _slice_to_dynamic(f: FunctionBuilder, op: Op) -> None:
    data, *sizes, output = op.operands
    f.overwritable(output, data)
    for size, offset in zip(sizes, size_offsets(output), strict=False):
        f.copy(f.part_of(output, offset, SIZE_BYTES), f.buffer(size))


def _pad_to_static(f: FunctionBuilder, op: Op) -> None:
    dynamic, data, *sizes = op.operands
    f.overwritable(data, dynamic)
    for size, offset in zip(sizes, size_offsets(dynamic), strict=False):
        f.copy(f.buffer(size), f.part_of(dynamic, offset, SIZE_BYTES))


_DYNAMIC = {"SliceToDynamic": _slice_to_dynamic, "PadToStatic": _pad_to_static}


def _custom_call(f: FunctionBuilder, op: Op) -> None:
    target = op.attrs["call_target_name"]
    if target in solver.CALLS:
        lowering, count = solver.CALLS[target]
    elif target in _DYNAMIC:
        lowering, count = _DYNAMIC[target], 2 + sum(len(data.type.shape) for data in op.operands[:1])
    else:
        raise Fault(why_unknown(target))
    require(len(op.operands) == count, f"{target} takes {count} buffers, not {len(op.operands)}")
    lowering(f, op)


LOWERINGS: dict[str, Lowering] = {"lmhlo.custom_call": _custom_call}
