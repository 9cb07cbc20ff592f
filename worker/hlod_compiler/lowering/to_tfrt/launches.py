"""Lowers a kernel's launch. The kernel is loaded from its file in the bundle the first time that it is needed."""

from hlod_compiler.lowering.to_tfrt.builder import Emitter, FunctionBuilder, Lowering
from hlod_ir.core import Op, Value
from hlod_ir.dialects import tfrt
from hlod_runtime.problems import ATTENTION_OP


def _launch(f: FunctionBuilder, op: Op) -> None:
    if "attention" in op.attrs:
        operands = [f.stream, f.chain, *f.buffers(op.operands)]
        f.chain = f.body.add(ATTENTION_OP, operands, [tfrt.CHAIN], dict(op.attrs["attention"])).result
        return
    name = op.attrs["kernel"].name

    def load(loader: Emitter, context: Value) -> Value:
        module = loader.value("tfrt_gpu.module.load", context, file=f"kernels/{name}.{f.program.kernel_suffix}")
        return loader.value("tfrt_gpu.module.get_function", module, name=name)

    kernel = f.once(f"load_{name}", f.context, load)
    sizes = [f.shared_constant("ui64", size) for size in (op.attrs["blocks"], 1, 1, op.attrs["threads"], 1, 1)]
    shared_bytes = f.shared_constant("ui32", op.attrs.get("dynamic_shared_memory_size", 0))
    operands = [f.stream, kernel, *sizes, shared_bytes, f.chain, *f.buffers(op.operands)]
    f.chain = f.body.add("tfrt_gpu.function.launch", operands, [tfrt.CHAIN]).result


LOWERINGS: dict[str, Lowering] = {"gpu.launch_func": _launch}
