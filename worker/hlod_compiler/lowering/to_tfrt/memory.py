"""Launches, copies, feeds and the other ops that need no library."""

from hlod_compiler.lowering.library_ops.dynamic import fed_shapes, size_offsets
from hlod_compiler.lowering.to_tfrt.builder import Emitter, FunctionBuilder, Lowering
from hlod_ir.core import Op, Value
from hlod_ir.dialects import tfrt
from hlod_ir.types import SCALARS, memref

_RNG_STATE = memref((2,), SCALARS["ui64"])
_RNG_SEED = 0x7012395  # XLA's


def _launch(f: FunctionBuilder, op: Op) -> None:
    name = op.attrs["kernel"].name

    def load(loader: Emitter, context: Value) -> Value:
        module = loader.value("tfrt_gpu.module.load", context, file=f"kernels/{name}.{f.program.kernel_suffix}")
        return loader.value("tfrt_gpu.module.get_function", module, name=name)

    kernel = f.once(f"load_{name}", f.context, load)
    sizes = [f.shared_constant("ui64", size) for size in (op.attrs["blocks"], 1, 1, op.attrs["threads"], 1, 1)]
    shared_bytes = f.shared_constant("ui32", op.attrs.get("dynamic_shared_memory_size", 0))
    operands = [f.stream, kernel, *sizes, shared_bytes, f.chain, *f.buffers(op.operands)]
    f.chain = f.body.add("tfrt_gpu.function.launch", operands, [tfrt.CHAIN]).result


def _allocate(f: FunctionBuilder, op: Op) -> None:
    f.roots[op.result] = f.allocate(op.result.type.nbytes)


def _feed(f: FunctionBuilder, op: Op) -> None:
    for array, shape in zip(op.operands, fed_shapes(op), strict=True):
        buffer = f.part_of(array, 0, size_offsets(array).stop) if shape.dynamic else f.buffer(array)
        f.effect(op.name.replace("lmhlo", "tfrt_gpu"), f.stream, buffer, shape=shape.text())


def reset_rng_state(f: FunctionBuilder) -> None:
    """Every run starts from the same state, so that it gives the same numbers."""
    nbytes = _RNG_STATE.nbytes
    f.rng_state = Value(_RNG_STATE)
    f.roots[f.rng_state] = f.allocate(nbytes)
    f.copy(f.buffer(f.rng_state), f.constant_buffer(_RNG_SEED.to_bytes(nbytes, "little"), 0, nbytes))


def _advance_rng_state(f: FunctionBuilder, op: Op) -> None:
    assert f.rng_state
    f.overwritable(op.operands[0], f.rng_state)
    f.effect("tfrt_gpu.mem.increment", f.buffer(f.rng_state), f.stream, delta=op.attrs["delta"])


LOWERINGS: dict[str, Lowering] = {
    # A view or a global becomes a buffer where it is first used.
    **dict.fromkeys(("arith.constant", "memref.view", "memref.get_global"), lambda f, op: None),
    "memref.dealloc": lambda f, op: None,  # the runtime binds each allocation once, for all runs
    "gpu.launch_func": _launch,
    "memref.alloc": _allocate,
    "gpu.memcpy": lambda f, op: f.copy(*f.buffers(op.operands)),
    "gpu.memset": lambda f, op: f.fill(f.buffer(op.operands[0]), op.attrs["bits"]),
    "lmhlo.infeed": _feed,
    "lmhlo.outfeed": _feed,
    "lmhlo.rng_get_and_update_state": _advance_rng_state,
    "lmhlo.replica_id": lambda f, op: f.effect("tfrt_gpu.replica_id", f.stream, f.buffer(op.operands[0])),
    "lmhlo.partition_id": lambda f, op: f.fill(f.buffer(op.operands[0]), 0),
}
