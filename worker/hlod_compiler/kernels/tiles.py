"""Provides the instructions that tiled kernels are written with: tensor core products, and the loads that feed them.

A warp holds a matrix as fragments: each thread has pairs of neighbouring elements, and a pair is a Number of two lanes.
Below, a thread's place in its warp is 4 * g + t. Only `any_in_block` and `fast_exp2` exist on the host too.
"""

from collections.abc import Sequence
from functools import reduce
from operator import or_
from typing import Any

from hlod_compiler.kernels.buffers import Buffer
from hlod_compiler.kernels.builder import Builder, lanes_of
from hlod_compiler.kernels.indices import Index
from hlod_compiler.kernels.numbers import REGISTER_TYPES, Number, where
from hlod_compiler.kernels.positions import number_of
from hlod_ir.core import Value
from hlod_ir.types import F32, I1, vector

HALVES = ("bf16", "f16")
COPY_BYTES = 16


def mma(a: Sequence[Number], b: Sequence[Number], c: Sequence[Number]) -> list[Number]:
    """Gives the fragments of A @ B + C, where A is 16 x 16 and B is 16 x 8. The whole warp must call it together.

    A and B hold bf16 or f16, and C and the result hold f32. A scalar stands for both lanes of a pair. With k = 2 * t:

        a: A[g, k:k+2], A[g+8, k:k+2], A[g, k+8:k+10], A[g+8, k+8:k+10]
        b: B[k:k+2, g], B[k+8:k+10, g]
        c: C[g, k:k+2], C[g+8, k:k+2]
    """
    builder, half, operands = a[0].builder, a[0].dtype, [*a, *b, *c]
    assert half in HALVES and [[x.dtype for x in each] for each in (a, b, c)] == [[half] * 4, [half] * 2, ["f32"] * 2]
    assert all(lanes_of(x.value) <= 2 for x in operands)
    op = builder.add("nvvm.mma.sync", [builder.spread(x.value, 2) for x in operands], [vector(2, F32)] * 2)
    return [Number(builder, result, "f32") for result in op.results]


def load_matrices(buffer: Buffer, position: Index, *, transposed: bool = False) -> list[Number]:
    """Reads four 8 x 8 matrices of halves from shared memory. The whole warp must call it together.

    The thread at place 8 * m + r gives the `position` of row r of matrix m, which must be aligned to 16 bytes.
    Result m is the pair M[g, 2t:2t+2] of that matrix, or M[2t:2t+2, g] if `transposed`.
    """
    builder, dtype = buffer.builder, buffer.shape.dtype
    assert dtype in HALVES and buffer.is_shared
    attrs: dict[str, Any] = {"transpose": True} if transposed else {}
    op = builder.add("nvgpu.ldmatrix", _address(buffer, position), [vector(2, REGISTER_TYPES[dtype])] * 4, **attrs)
    return [Number(builder, result, dtype) for result in op.results]


def copy_async(target: Buffer, at: Index, source: Buffer, position: Index, exists: Number | None = None) -> None:
    """Starts to copy 16 bytes from a global buffer to a shared one. Both places must be aligned to 16 bytes.

    Where `exists` is false it writes zeros and reads nothing, so `position` may then lie outside the source.
    This thread may use the bytes after `commit_copies` and `wait_for_copies`, and others after a barrier beyond that.
    """
    assert target.is_shared and not source.is_shared and target.shape.dtype == source.shape.dtype
    builder, operands = target.builder, [*_address(target, at), *_address(source, position)]
    size = Number.of(builder, COPY_BYTES, "s32")
    if exists is not None:
        assert lanes_of(exists.value) == 1
        size = where(exists, size, 0)
    builder.add("nvvm.cp.async.shared.global", [*operands, size.value])


def commit_copies(builder: Builder) -> None:
    """Makes a group of the copies that this thread has started since its last group. A group may be empty."""
    builder.add("nvvm.cp.async.commit.group")


def wait_for_copies(builder: Builder, pending: int) -> None:
    """Waits until all of this thread's groups of copies have arrived, except for the newest `pending` groups."""
    assert pending >= 0
    builder.add("nvvm.cp.async.wait.group", pending=pending)


def any_in_block(condition: Number) -> Number:
    """Says whether the condition holds in any lane of any thread of the block. It is also a barrier."""
    builder, lanes = condition.builder, range(lanes_of(condition.value))
    mine = reduce(or_, [condition.holding(builder.lane(condition.value, lane)) for lane in lanes])
    return condition.holding(builder.add("nvvm.barrier0.or", [mine.value], [I1]).result)


def fast_exp2(x: Number) -> Number:
    """Gives 2 to the power of an f32, in one instruction on a GPU. A result that would be subnormal is zero."""
    assert x.dtype == "f32"
    return x.apply("math.exp2", fastmath="afn")


def _address(buffer: Buffer, position: Index) -> list[Value]:
    assert position.lanes == 1
    return [buffer.memref, number_of(buffer.builder, buffer.offsets(position)[0]).value]
