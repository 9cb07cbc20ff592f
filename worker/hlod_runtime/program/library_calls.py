"""Binds a library call through its record, which says how much of each buffer the library will touch."""

from collections.abc import Mapping, Sequence

from hlod_ir.diagnostics import require
from hlod_ir.library.calls import LIBRARY_CALLS
from hlod_ir.library.record import Invocation
from hlod_runtime.devices.calls import Buffer, Matrices
from hlod_runtime.errors import DeviceUnavailable
from hlod_runtime.program import memory
from hlod_runtime.program.binder import Binder, Fields, Handler


def bind_invocation(
    binder: Binder,
    invocation: Invocation,
    buffers: Sequence[Buffer],
    leading_dims: Mapping[str, int] | None = None,
    step_name: str | None = None,
) -> None:
    """Takes a buffer for each of the record's arrays. Those that `leading_dims` does not name are packed."""
    call = invocation.call
    names = ", ".join(array.name for array in call.arrays)
    require(len(buffers) == len(call.arrays), f"{call.target} takes the buffers ({names}), but has {len(buffers)}")
    arrays: dict[str, Matrices | None] = {}
    for array, buffer in zip(call.arrays, buffers, strict=True):
        if array.written_if and not invocation.attributes[array.written_if]:
            arrays[array.name] = None
            memory.clear(binder, buffer)
            continue
        rows, columns = (*invocation.dims_of(array), 1, 1)[:2]
        ld, dtype = (leading_dims or {}).get(array.name, max(rows, 1)), invocation.type_of(array).dtype
        stride = ld * columns if rows else 0
        # Making this checks that the matrices lie inside the buffer.
        arrays[array.name] = Matrices(
            buffer, dtype, rows, columns, ld, stride, invocation.count if array.is_batched else 1
        )
    if 0 in invocation.result_types[0].dims:  # a library may refuse empty matrices, and there is nothing to compute
        for array in call.arrays[len(call.operands) :]:
            if (result := arrays[array.name]) and not result.empty:
                memory.clear(binder, result.buffer.holding(result.count * result.stride, result.dtype))
        return
    implementation = binder.device.library_call(call.target)
    if implementation is None:
        raise DeviceUnavailable(f"{binder.device.name} has no implementation of {call.target}")
    binder.enqueue(implementation(**arrays, **invocation.attributes), step_name, mergeable=not call.may_wait)


def _call(binder: Binder, op: Fields) -> None:
    require(op.target in LIBRARY_CALLS, f"this release of hlod has no library call {op.target!r}")
    invocation = Invocation(LIBRARY_CALLS[op.target], op.type, [op.count], op.parameters)
    bind_invocation(binder, invocation, op.buffers, step_name=op.target)


HANDLERS: dict[str, Handler] = {"tfrt_gpu.library.call": _call}
