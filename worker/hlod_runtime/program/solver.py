"""The `solver` ops, each of which is another spelling of a library call and is bound through its record.

The compiler writes only potrf's, for `lmhlo_gpu.cholesky`. The others are here because stored bundles hold them.
"""

from hlod_ir.library import calls
from hlod_ir.library.record import Invocation, LibraryCall
from hlod_runtime.enums import WIDE_TYPES, choice
from hlod_runtime.program.binder import Binder, Fields, Handler, nothing
from hlod_runtime.program.blas import IS_LOWER
from hlod_runtime.program.library_calls import bind_invocation

_SVD_ATTRIBUTES = {"none": {"compute_uv": False}, "thin": {"full_matrices": False}, "full": {"full_matrices": True}}


def _bind(binder: Binder, op: Fields, call: LibraryCall, **attributes: bool) -> None:
    """Binds the op as `call`. Its operands have the names that the record gives its sizes and its arrays."""
    sizes = {name: getattr(op, name) for array in call.operands for name in array.dims}
    invocation = Invocation(call, choice(op.type, WIDE_TYPES), [op.count], sizes | attributes)
    buffers = [getattr(op, array.name) for array in call.arrays]
    bind_invocation(binder, invocation, buffers, {"a": op.lda} if call is calls.POTRF else None)


HANDLERS: dict[str, Handler] = {
    "tfrt_gpu.solver.create": nothing,
    "tfrt_gpu.solver.potrf.batch": lambda binder, op: _bind(binder, op, calls.POTRF, lower=choice(op.fill, IS_LOWER)),
    "tfrt_gpu.solver.getrf.batch": lambda binder, op: _bind(binder, op, calls.GETRF),
    "tfrt_gpu.solver.geqrf.batch": lambda binder, op: _bind(binder, op, calls.GEQRF),
    "tfrt_gpu.solver.orgqr.batch": lambda binder, op: _bind(binder, op, calls.ORGQR),
    "tfrt_gpu.solver.syevd.batch": lambda binder, op: _bind(binder, op, calls.SYEVD, lower=choice(op.fill, IS_LOWER)),
    "tfrt_gpu.solver.gesvd.batch": lambda binder, op: _bind(
        binder, op, calls.GESVDJ, **choice(op.vectors, _SVD_ATTRIBUTES)
    ),
}
