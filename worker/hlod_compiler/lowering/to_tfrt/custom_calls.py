"""Lowers `lmhlo.custom_call`. A target resolves against our own tables and nothing else."""

from hlod_compiler.hlo.advice import why_unknown
from hlod_compiler.hlo.conventions import convention_of_record
from hlod_compiler.hlo.strided import row_major
from hlod_compiler.lowering.fields import shape_of
from hlod_compiler.lowering.library_ops.dynamic import SIZE_BYTES, size_offsets
from hlod_compiler.lowering.library_ops.records import has_record, read_library_op
from hlod_compiler.lowering.to_tfrt.builder import FunctionBuilder, Lowering
from hlod_ir.core import Op
from hlod_ir.diagnostics import Fault, require
from hlod_ir.dialects import tfrt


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


def _library_call(f: FunctionBuilder, op: Op) -> None:
    """Lowers a call that has a record.

    An operand that the library overwrites is first copied to its result's buffer, unless that is its own.
    """
    invocation, inputs, outputs = read_library_op(op)
    call = invocation.call
    if convention_of_record(call).order_of([*map(shape_of, inputs + outputs)]) is row_major:
        invocation = invocation.transposed()
    for result, operand in call.overwrites.items():
        f.overwritable(outputs[result], inputs[operand])
    memrefs = dict(zip(call.operands + call.results, inputs + outputs, strict=True))
    operands = [f.stream, f.chain, *f.buffers(memrefs[array] for array in call.arrays)]
    attrs = {
        "target": call.target,
        "type": invocation.dtype,
        "count": invocation.count,
        "parameters": invocation.parameters,
    }
    f.chain = f.body.add("tfrt_gpu.library.call", operands, [tfrt.CHAIN], attrs).result


def _custom_call(f: FunctionBuilder, op: Op) -> None:
    target = op.attrs["call_target_name"]
    if has_record(op):
        _library_call(f, op)
    elif target in _DYNAMIC:
        count = 2 + sum(len(data.type.shape) for data in op.operands[:1])
        require(len(op.operands) == count, f"{target} takes {count} buffers, not {len(op.operands)}")
        _DYNAMIC[target](f, op)
    else:
        raise Fault(why_unknown(target))


LOWERINGS: dict[str, Lowering] = {"lmhlo.custom_call": _custom_call}
