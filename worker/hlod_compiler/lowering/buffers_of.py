"""Finds which bytes a memref stands for."""

from hlod_ir.core import Value
from hlod_ir.diagnostics import Fault


def extent(memref: Value) -> tuple[Value, int, int]:
    """Returns the memref that this one is a view of, or else itself, with the offset and the size in bytes."""
    root, offset = memref, 0
    while root.op and root.op.name == "memref.view":
        root, shift = root.op.operands
        if not shift.op or shift.op.name != "arith.constant":
            raise Fault("the offset of a view must be an arith.constant")
        offset += shift.op.attrs["value"]
    return root, offset, memref.type.nbytes
