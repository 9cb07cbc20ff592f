"""Lowers the ops that concern replicas: their ids, and the collectives, which go to NCCL.

A collective's transfers are recorded on the handle of its replica groups, and then run together.
"""

from collections.abc import Callable, Iterable
from typing import Any

from hlod_compiler.hlo.nccl import transfer_type
from hlod_compiler.lowering.fields import rows, shape_of
from hlod_compiler.lowering.library_ops.collectives import read_reduction, replica_groups
from hlod_compiler.lowering.to_tfrt.builder import FunctionBuilder, Lowering
from hlod_ir.core import Op, Value
from hlod_ir.dialects import operands_of

Recorder = Callable[[FunctionBuilder, Op, Value], None]


def _collective(record: Recorder) -> Lowering:
    def lower(f: FunctionBuilder, op: Op) -> None:
        groups = replica_groups(op) if "replica_groups" in op.attrs else ()
        handle = f.from_context("tfrt_gpu.ccl.group", groups=[list(group) for group in groups])
        record(f, op, handle)
        f.effect("tfrt_gpu.ccl.execute", f.stream, handle)

    return lower


def _reducing(name: str) -> Recorder:
    def record(f: FunctionBuilder, op: Op, handle: Value) -> None:
        for source, target in _pairs(op):
            type, reduction = read_reduction(op, shape_of(source).dtype)
            f.effect(name, handle, *f.buffers([source, target]), type=type, reduction=reduction)

    return record


def _all_gather(f: FunctionBuilder, op: Op, handle: Value) -> None:
    for source, target in _pairs(op):
        _move(f, "tfrt_gpu.ccl.all_gather", handle, source, target)


def _all_to_all(f: FunctionBuilder, op: Op, handle: Value) -> None:
    for peer, (source, target) in enumerate(_pairs(op)):
        if "split_dimension" in op.attrs:
            _move(f, "tfrt_gpu.ccl.all_to_all", handle, source, target)
        else:
            type, rank = transfer_type(shape_of(source).dtype), f.shared_constant("i32", peer)
            f.effect("tfrt_gpu.ccl.send", handle, f.buffer(source), rank, type=type)
            f.effect("tfrt_gpu.ccl.recv", handle, f.buffer(target), rank, type=type)


def _permute(f: FunctionBuilder, op: Op, handle: Value) -> None:
    source, target = op.operands
    _move(f, "tfrt_gpu.ccl.permute", handle, source, target, pairs=[*map(list, rows(op, "source_target_pairs"))])


def _move(f: FunctionBuilder, name: str, handle: Value, source: Value, target: Value, **attrs: Any) -> None:
    f.effect(name, handle, *f.buffers([source, target]), type=transfer_type(shape_of(source).dtype), **attrs)


def _pairs(op: Op) -> Iterable[tuple[Value, Value]]:
    operands = operands_of(op)
    return zip(operands["inputs"], operands["outputs"], strict=True)


LOWERINGS: dict[str, Lowering] = {
    "lmhlo.replica_id": lambda f, op: f.effect("tfrt_gpu.replica_id", f.stream, f.buffer(op.operands[0])),
    "lmhlo.partition_id": lambda f, op: f.fill(f.buffer(op.operands[0]), 0),
    "lmhlo.all_reduce": _collective(_reducing("tfrt_gpu.ccl.all_reduce")),
    "lmhlo.reduce_scatter": _collective(_reducing("tfrt_gpu.ccl.reduce_scatter")),
    "lmhlo.all_gather": _collective(_all_gather),
    "lmhlo.all_to_all": _collective(_all_to_all),
    "lmhlo.collective_permute": _collective(_permute),
    # There is one stream, so whatever follows the start already waits for it.
    "lmhlo_gpu.all_reduce_start": _collective(_reducing("tfrt_gpu.ccl.all_reduce")),
    "lmhlo_gpu.all_reduce_done": lambda f, op: None,
}
