"""Lowers allocations, views, copies and fills."""

from hlod_compiler.lowering.to_tfrt.builder import FunctionBuilder, Lowering
from hlod_ir.core import Op


def _allocate(f: FunctionBuilder, op: Op) -> None:
    f.roots[op.result] = f.allocate(op.result.type.nbytes)


LOWERINGS: dict[str, Lowering] = {
    # A view or a global becomes a buffer where it is first used.
    **dict.fromkeys(("arith.constant", "memref.view", "memref.get_global"), lambda f, op: None),
    "memref.dealloc": lambda f, op: None,  # the runtime binds each allocation once, for all runs
    "memref.alloc": _allocate,
    "gpu.memcpy": lambda f, op: f.copy(*f.buffers(op.operands)),
    "gpu.memset": lambda f, op: f.fill(f.buffer(op.operands[0]), op.attrs["bits"]),
}
