"""The products that get kernels of our own, where a library would need a widened copy or more steps."""

from hlod_compiler.hlo.graph import Module
from hlod_compiler.options import Options
from hlod_compiler.passes.layouts import lay_out_signature
from hlod_compiler.passes.products.few_rows import fuse_few_rows, has_few_rows
from hlod_compiler.passes.products.ragged import fuse_ragged_dots


def fuse_products(module: Module, options: Options) -> None:
    if options.machine.is_host:
        return
    for computation in module.sequences():
        found = {op.opcode for op in computation.instructions() if op.opcode == "ragged-dot" or has_few_rows(op)}
        if found:
            lay_out_signature(module)  # now, so that the kernels can absorb its transposes
        if "ragged-dot" in found:
            fuse_ragged_dots(computation)
        if "dot" in found:
            fuse_few_rows(computation, options.machine)
