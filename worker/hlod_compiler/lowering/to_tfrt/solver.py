"""Lowers `lmhlo_gpu.cholesky` to the op that TensorFlow has for it. The runtime binds that through potrf's record."""

from hlod_compiler.hlo.conventions import CHOLESKY
from hlod_compiler.lowering.fields import library_type, shape_of
from hlod_compiler.lowering.library_ops.solvers import read_stack
from hlod_compiler.lowering.to_tfrt.blas import LAPACK_TYPES, fill_mode
from hlod_compiler.lowering.to_tfrt.builder import FunctionBuilder, Lowering
from hlod_ir.core import Op


def _cholesky(f: FunctionBuilder, op: Op) -> None:
    given, output, _, info = op.operands
    stack = read_stack(CHOLESKY, shape_of(given), shape_of(output))
    attrs = {
        "type": library_type(shape_of(given).dtype, LAPACK_TYPES, "cuSOLVER"),
        "fill": fill_mode(op.attrs["is_lower"] != stack.transposed),
    }
    a, handle = f.overwritable(output, given), f.from_context("tfrt_gpu.solver.create")
    operands = handle, f.stream, f.size(stack.rows), a, f.size(stack.rows), f.buffer(info), f.size(stack.batch)
    f.effect("tfrt_gpu.solver.potrf.batch", *operands, **attrs)


LOWERINGS: dict[str, Lowering] = {"lmhlo_gpu.cholesky": _cholesky}
