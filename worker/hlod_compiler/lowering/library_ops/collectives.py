"""Reads a collective's replica groups and its reduction."""

from hlod_compiler.hlo import nccl
from hlod_compiler.lowering.fields import rows
from hlod_compiler.lowering.regions import read_computation
from hlod_ir.core import Op
from hlod_ir.diagnostics import Fault, require


def replica_groups(op: Op) -> tuple[tuple[int, ...], ...]:
    """Returns the groups, without the -1 that fills up the shorter ones. No group at all means one of every replica."""
    return tuple(tuple(replica for replica in group if replica != -1) for group in rows(op, "replica_groups"))


def read_reduction(op: Op, dtype: str) -> tuple[str, str]:
    """Returns NCCL's names for the type and the reduction."""
    combiner = read_computation(op.body)
    require(combiner.root.dtype == dtype, f"the region combines {combiner.root.dtype}, but a buffer holds {dtype}")
    if names := nccl.reduction(combiner.lone_opcode, dtype):
        return names
    raise Fault(f"NCCL has no such reduction of {dtype}: it has sums, products, minima and maxima")
