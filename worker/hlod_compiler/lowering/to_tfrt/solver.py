"""cuSOLVER. Every routine works in place, so its matrix is first copied to the first output."""

from collections.abc import Sequence

from hlod_compiler.hlo.backend_config import flag
from hlod_compiler.lowering.fields import library_type, shape_of
from hlod_compiler.lowering.library_ops.solvers import Stack, read_stack
from hlod_compiler.lowering.to_tfrt.blas import LAPACK_TYPES, fill_mode
from hlod_compiler.lowering.to_tfrt.builder import FunctionBuilder, Lowering
from hlod_ir.core import Op, Value


class _Call:
    """The matrices that a routine overwrites."""

    def __init__(self, f: FunctionBuilder, given: Value, output: Value) -> None:
        self._f = f
        self._type = library_type(shape_of(given).dtype, LAPACK_TYPES, "cuSOLVER")
        self.stack: Stack = read_stack(shape_of(given), shape_of(output))
        self.a = f.overwritable(output, given)

    def run(self, routine: str, sizes: Sequence[int], *operands: Value, **attrs: str) -> None:
        f = self._f
        head = f.from_context("tfrt_gpu.solver.create"), f.stream, *map(f.size, sizes), self.a
        f.effect(
            f"tfrt_gpu.solver.{routine}.batch", *head, *operands, f.size(self.stack.batch), type=self._type, **attrs
        )


def _factorise(f: FunctionBuilder, given: Value, output: Value, info: Value, lower: bool) -> None:
    call = _Call(f, given, output)
    order = call.stack.rows
    call.run("potrf", [order], f.size(order), f.buffer(info), fill=fill_mode(lower != call.stack.transposed))


def _cholesky(f: FunctionBuilder, op: Op) -> None:
    given, output, _, info = op.operands
    _factorise(f, given, output, info, op.attrs["is_lower"])


def _potrf(f: FunctionBuilder, op: Op) -> None:
    given, output, info = op.operands
    _factorise(f, given, output, info, _flag(op, "lower"))


def _getrf(f: FunctionBuilder, op: Op) -> None:
    call = _Call(f, *op.operands[:2])
    call.run("getrf", call.stack[:2], *f.buffers(op.operands[2:]))


def _geqrf(f: FunctionBuilder, op: Op) -> None:
    call = _Call(f, *op.operands[:2])
    call.run("geqrf", call.stack[:2], *f.buffers(op.operands[2:]))


def _orgqr(f: FunctionBuilder, op: Op) -> None:
    reflectors, tau, output = op.operands
    call = _Call(f, reflectors, output)
    call.run("orgqr", [*call.stack[:2], *tau.type.shape[-1:]], f.buffer(tau))


def _syevd(f: FunctionBuilder, op: Op) -> None:
    call = _Call(f, *op.operands[:2])
    call.run("syevd", [call.stack.rows], *f.buffers(op.operands[2:]), fill=fill_mode(_flag(op, "lower")))


def _gesvdj(f: FunctionBuilder, op: Op) -> None:
    call = _Call(f, *op.operands[:2])
    vectors = "none" if not _flag(op, "compute_uv") else "full" if _flag(op, "full_matrices") else "thin"
    call.run("gesvd", call.stack[:2], *f.buffers(op.operands[2:]), vectors=vectors)


def _flag(op: Op, name: str) -> bool:
    return flag(op.attrs.get("backend_config", ""), name, default=True)


LOWERINGS: dict[str, Lowering] = {"lmhlo_gpu.cholesky": _cholesky}

# JAX's calls, with the number of buffers that each takes.
CALLS: dict[str, tuple[Lowering, int]] = {
    "cusolver_potrf_ffi": (_potrf, 3),
    "cusolver_getrf_ffi": (_getrf, 4),
    "cusolver_geqrf_ffi": (_geqrf, 3),
    "cusolver_orgqr_ffi": (_orgqr, 3),
    "cusolver_syevd_ffi": (_syevd, 4),
    "cusolver_gesvdj_ffi": (_gesvdj, 6),
}
