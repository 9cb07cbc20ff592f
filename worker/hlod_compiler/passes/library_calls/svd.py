"""Rewrites JAX's `gesvd` call as its `gesvdj` call, so that the devices need only one SVD."""

from hlod_compiler.hlo import build
from hlod_compiler.hlo.backend_config import flag
from hlod_compiler.hlo.custom_calls import GESVD
from hlod_compiler.hlo.graph import Instruction
from hlod_compiler.hlo.verifier import inferred_shape
from hlod_ir.diagnostics import Diagnostic, InvalidModule
from hlod_ir.library.calls import GESVDJ

# gesvdj has buffers for U and V even where it does not compute them, and thin ones are the smaller.
_VALUES_ALONE = "{compute_uv = false, full_matrices = false}"


def is_gesvd(op: Instruction) -> bool:
    return op.attrs.get("custom_call_target") == GESVD


def as_gesvdj(call: Instruction) -> Instruction:
    """Returns gesvd's results, from a call of gesvdj.

    gesvdj gives V, where gesvd gives Vᴴ, and gives it before U if it is `transposed`.
    """
    config = call.attrs["backend_config"]
    compute_uv = flag(config, "compute_uv", default=True)
    own_config = config if compute_uv else _VALUES_ALONE
    svd = build.op(
        "custom-call", *call.operands, shape=call.shape, custom_call_target=GESVDJ.target, backend_config=own_config
    )
    svd.shape = inferred_shape(svd)
    a, values, u, v, info = build.leaves(svd)
    if compute_uv:
        vectors = [u, _adjoint(v)][:: -1 if flag(config, "transposed", default=False) else 1]
    else:
        vectors = [build.full(unused.dtype, unused.dims, 0) for unused in call.shape.elements[2:4] if unused.is_array]
    result = build.make_tuple([a, values, *vectors, info])
    if result.shape != call.shape.plain:
        message = f"this SVD gives {result.shape}, but {call.shape} is written"
        raise InvalidModule([Diagnostic(call.location, message)])
    return result


def _adjoint(x: Instruction) -> Instruction:
    *batch, rows, columns = range(x.shape.rank)
    if x.shape.kind == "complex":
        x = build.op("complex", build.op("real", x), build.op("negate", build.op("imag", x)))
    return build.transpose(x, [*batch, columns, rows])
