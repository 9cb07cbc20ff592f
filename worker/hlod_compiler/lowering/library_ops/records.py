"""Reads an op that stands for a library call with a record: an `lmhlo.custom_call`, or `lmhlo_gpu.cholesky`."""

from typing import NamedTuple

from hlod_compiler.hlo.rules.custom_calls import invocation_of
from hlod_compiler.lowering.fields import shape_of
from hlod_ir.core import Op, Value
from hlod_ir.diagnostics import require
from hlod_ir.dialects import operands_of
from hlod_ir.library.calls import LIBRARY_CALLS, POTRF
from hlod_ir.library.record import Invocation


class LibraryOp(NamedTuple):
    invocation: Invocation
    inputs: list[Value]
    outputs: list[Value]


def has_record(op: Op) -> bool:
    if op.name == "lmhlo.custom_call":
        return op.attrs["call_target_name"] in LIBRARY_CALLS
    return op.name == "lmhlo_gpu.cholesky"


def read_library_op(op: Op) -> LibraryOp:
    operands = operands_of(op)
    if op.name == "lmhlo_gpu.cholesky":
        call, config = POTRF, f"lower = {str(op.attrs['is_lower']).lower()}"
        inputs, outputs = [operands["input"]], [operands["output"], operands["info"]]
    else:
        call, config = LIBRARY_CALLS[op.attrs["call_target_name"]], op.attrs.get("backend_config", "")
        inputs, outputs = list(operands["inputs"]), list(operands["outputs"])
    names = ", ".join(array.name for array in call.results)
    require(len(outputs) == len(call.results), f"{call.target} gives the results ({names}), but has {len(outputs)}")
    return LibraryOp(invocation_of(call, [*map(shape_of, inputs)], config), inputs, outputs)
