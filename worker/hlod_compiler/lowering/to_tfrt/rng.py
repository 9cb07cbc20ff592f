"""Keeps the counter that `lmhlo.rng_get_and_update_state` reads and advances."""

from hlod_compiler.lowering.to_tfrt.builder import FunctionBuilder, Lowering
from hlod_ir.core import Op, Value
from hlod_ir.types import SCALARS, memref

_RNG_STATE = memref((2,), SCALARS["ui64"])
_RNG_SEED = 0x7012395  # XLA's


def reset_rng_state(f: FunctionBuilder) -> None:
    """Sets the counter to its first value, so that every run gives the same numbers."""
    nbytes = _RNG_STATE.nbytes
    f.rng_state = Value(_RNG_STATE)
    f.roots[f.rng_state] = f.allocate(nbytes)
    f.copy(f.buffer(f.rng_state), f.constant_buffer(_RNG_SEED.to_bytes(nbytes, "little"), 0, nbytes))


def _advance_rng_state(f: FunctionBuilder, op: Op) -> None:
    assert f.rng_state
    f.overwritable(op.operands[0], f.rng_state)
    f.effect("tfrt_gpu.mem.increment", f.buffer(f.rng_state), f.stream, delta=op.attrs["delta"])


LOWERINGS: dict[str, Lowering] = {"lmhlo.rng_get_and_update_state": _advance_rng_state}
